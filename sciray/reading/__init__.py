"""Finds an input, reads it in whichever format it has, and prepares it for reconstruction."""
