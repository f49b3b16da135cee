"""Converts results to the files that users open."""
