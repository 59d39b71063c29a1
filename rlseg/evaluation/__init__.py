"""Scores a run's checkpoints on labelled images."""
