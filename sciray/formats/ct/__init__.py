"""Readers of CT scans, one module for each format. `sciray.reading.scans` has the table of formats."""
