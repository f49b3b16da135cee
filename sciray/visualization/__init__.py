"""Figures of a result with its measurements, for the viewer and the report. Each instrument has a `Visualizer`."""
