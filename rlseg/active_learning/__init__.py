"""Selects the unlabelled images to label next."""
