"""Terrain from descent images: sites, cameras, height maps, reflectance, map layers and the simulator."""
