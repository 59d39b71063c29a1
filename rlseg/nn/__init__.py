"""Layers and numerical operations that are independent of any backbone or method."""
