"""Evaluation reports: HTML pages, charts and text tables."""
