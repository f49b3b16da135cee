"""File formats of transient captures and hidden scenes. `sciray.reading.captures` selects the reader for a file."""
