"""Converts predictions to polygon pre-annotations for annotation tools."""
