"""Draws masks, overlays and rollouts."""
