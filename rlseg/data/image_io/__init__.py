"""Decodes image files, and converts their pixels to 8-bit RGB."""
