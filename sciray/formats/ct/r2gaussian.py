"""R2-Gaussian's meta_data.json, with one .npy of line integrals per view."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sciray.errors import UserError
from sciray.formats import text, volumes
from sciray.formats.ct import tigre
from sciray.formats.ct.options import ScanOptions
from sciray.manifest import Manifest
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

NAME = "R2-Gaussian"
OPTIONS = ()


def is_recognized(path: Path) -> bool:
    return path.name.lower() == "meta_data.json"


def read_record(path: Path, options: ScanOptions) -> RawScan:
    """The format names no length unit."""
    metadata = text.read_json(path)
    scanner = metadata["scanner"]
    shape = tuple(int(count) for count in scanner["ndetector"])
    pitch = np.array(scanner["sdetector"], float) / shape if "sdetector" in scanner else scanner["ddetector"]
    height, width = (float(size) for size in pitch)
    column_offset, vertical_offset = (float(offset) for offset in scanner.get("offdetector", (0, 0))[:2])

    def list_files(split: str) -> list[Path]:
        return [path.parent / view["file_path"].replace("\\", "/") for view in metadata.get(split) or ()]

    def load_image(file: Path) -> np.ndarray:
        image = volumes.read_array(file)
        if image.shape != shape:
            raise UserError(f"{file} is {image.shape}, but nDetector in {path} says {shape} rows and columns.")
        return np.array(image, np.float32)

    def load_views(split: str) -> Scan:
        angles = [view["angle"] for view in metadata[split]]
        stack = [load_image(file) for file in list_files(split)]
        return tigre.build_scan(
            scanner, angles, stack, pitch=(height, width), offset=(vertical_offset, column_offset), unit="input unit"
        )

    scan = load_views("proj_train")
    if metadata.get("proj_test"):
        scan = replace(scan, held_out=load_views("proj_test"))
    manifest = Manifest().with_used_files("projections", list_files("proj_train"))
    return replace(RawScan.from_scan(scan), manifest=manifest.with_used_files("test views", list_files("proj_test")))
