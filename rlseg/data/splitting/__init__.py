"""Assigns examples to the training, validation and evaluation splits."""
