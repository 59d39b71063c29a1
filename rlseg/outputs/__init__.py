"""Writes the results of `predict` without overwriting files that it did not create."""
