"""Backward compatibility with runs of earlier formats."""
