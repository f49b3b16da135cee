"""Trains ghnaf on line integrals that are already in memory: python examples/ct_from_arrays.py OUTPUT_DIR"""

import sys
from pathlib import Path

import numpy as np

import sciray

angles = np.radians(np.arange(0, 360, 20))
geometry = sciray.Geometry.circular(angles, shape=(32, 32), pitch=(1, 1), source_distance=100, detector_distance=50)

# A ball of radius 6 mm and 0.05 /mm, whose line integrals are proportional to its chord lengths.
points, directions = geometry.lines(*np.indices(geometry.shape).reshape(2, -1))
distances = np.linalg.norm(np.cross(points - (2, 1, 0), directions), axis=-1)
projections = 0.05 * 2 * np.sqrt((6**2 - distances**2).clip(0)).reshape(-1, *geometry.shape)

volume = sciray.reconstruct(sciray.Scan(projections, geometry), "ghnaf", steps=20)
print(f"Attenuation inside the ball: {np.median(volume.values[volume.values > 0.025]):.3f} /mm")
sciray.save(volume, Path(sys.argv[1]) / "ball.nii.gz")
