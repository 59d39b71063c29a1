"""Loads gin files and resolves defaults. No other package uses gin's private names."""
