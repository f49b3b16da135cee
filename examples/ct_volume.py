"""From a CT scan to a volume in Hounsfield units: python examples/ct_volume.py SCAN OUTPUT_DIR"""

import sys
from dataclasses import replace
from pathlib import Path

import sciray

WATER_ATTENUATION = 0.02  # 1/mm

scan = sciray.read(sys.argv[1])
print(f"{len(scan.geometry)} views of {scan.geometry.shape} pixels", *scan.notes, sep="\n")

preview = sciray.reconstruct(scan, "fdk")
volume = sciray.reconstruct(scan, "tv", like=preview.grid)
print(f"{volume.values.shape} voxels of {volume.grid.spacing[0]:.3g} {volume.unit}, centred on {volume.grid.centre}")

hounsfield = replace(volume, values=1000 * (volume.values / WATER_ATTENUATION - 1))
sciray.save(hounsfield, Path(sys.argv[2]) / "hounsfield.nii.gz", meaning="Hounsfield units")
