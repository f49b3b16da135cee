"""Compares the solvers on a transient capture: python examples/hidden_scene.py CAPTURE OUTPUT_DIR"""

import sys
from pathlib import Path

import numpy as np

import sciray

capture = sciray.read(sys.argv[1])
print(f"{capture.wall.shape} points on a wall of {capture.wall.size:.2f} m", *capture.notes, sep="\n")

for method in ("rsd", "trinlos"):
    scene = sciray.reconstruct(capture, method)
    positions, brightness = scene.points()
    x, y, depth = np.average(positions, axis=0, weights=brightness)
    print(f"{method}: {len(positions)} points about x {x:.2f}, y {y:.2f}, {depth:.3f} m from the wall")
    sciray.save(scene, Path(sys.argv[2]) / method)
