"""X-ray physics: scans, geometry, projectors, classical reconstruction and simulation."""
