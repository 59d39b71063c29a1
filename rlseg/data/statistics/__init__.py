"""Inspects images and masks, and infers the classes and the pixel format from the results."""
