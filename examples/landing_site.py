"""Maps a descent, and finds its low-slope ground: python examples/landing_site.py DESCENT OUTPUT_DIR"""

import sys
from pathlib import Path

import numpy as np

import sciray

descent = sciray.read(sys.argv[1])
dem = sciray.reconstruct(descent, "planetary")
print(f"Heights from {np.nanmin(dem.heights):.1f} to {np.nanmax(dem.heights):.1f} m")

slope, uncertainty = dem.layers["slope"], dem.layers["uncertainty"]
is_safe = (slope < 5) & (uncertainty <= np.nanmedian(uncertainty))
east, north = dem.grid.coordinates(*np.nonzero(is_safe))
nearest = np.hypot(east, north).argmin()
print(
    f"The nearest low-uncertainty slope under 5 degrees is {east[nearest]:.0f} m east and {north[nearest]:.0f} m north"
)
sciray.save(dem, Path(sys.argv[2]) / "maps")
