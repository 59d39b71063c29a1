"""The DINOv2 vision transformer, with a reader for its published checkpoints."""
