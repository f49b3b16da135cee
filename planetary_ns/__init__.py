"""Terrain from descent images: the methods `planetary` and `planetary-paper`."""
