"""Utilities that every other package may use: errors, logging, files and downloads."""
