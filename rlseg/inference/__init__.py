"""Runs a model on an image, and resamples its logits to the image's resolution."""
