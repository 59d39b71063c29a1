"""Reads masks and drawings, and maps their values and names to class indices."""
