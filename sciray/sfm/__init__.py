"""Structure from motion, which estimates camera poses from images, and their registration to telemetry."""
