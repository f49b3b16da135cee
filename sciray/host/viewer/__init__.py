"""The viser viewer. Each instrument supplies a `Panel` with its controls."""
