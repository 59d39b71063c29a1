"""Pairs mask files with their images."""
