"""Descents, known heights and maps. `descents.read_descent` reads any descent."""
