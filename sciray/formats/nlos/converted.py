"""The HDF5 file of a capture that `ns-process-data nlos` writes. Lengths are in metres."""

from pathlib import Path
from typing import Any

import numpy as np

from sciray.formats import hdf5
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Capture, Wall

NAME = "sciray HDF5"


def is_recognized(path: Path) -> bool:
    return hdf5.is_sciray_file(path, "capture")


def write_capture(path: Path, capture: Capture) -> None:
    attributes = {
        "pitch": capture.wall.pitch,
        "centre": capture.wall.centre,
        "spot": capture.wall.spot,
        "bin": capture.bin,
        "start": capture.start,
        "gate_depth": capture.gate_depth,
        "depth_range": capture.depth_range,
    }
    with hdf5.create_sciray_file(path, "capture", capture.notes, capture.manifest) as file:
        file.attrs.update({name: value for name, value in attributes.items() if value is not None})
        file.create_dataset("counts", data=capture.counts, compression="gzip", compression_opts=1)


def read_record(path: Path, options: CaptureOptions) -> Capture:
    file = hdf5.open_sciray_file(path)
    counts = hdf5.read_values(file["counts"]).astype(np.float32)
    attributes = file.attrs
    pairs: dict[str, Any] = {
        name: tuple(attributes[name].tolist()) for name in ("pitch", "centre", "spot") if name in attributes
    }
    manifest, notes = hdf5.read_origin(file)
    return Capture(
        counts,
        Wall(counts.shape[:2], **pairs),
        bin=float(attributes["bin"]),
        start=float(attributes["start"]),
        notes=notes,
        manifest=manifest,
        gate_depth=float(attributes["gate_depth"]) if "gate_depth" in attributes else None,
        depth_range=tuple(attributes["depth_range"].tolist()) if "depth_range" in attributes else None,
    )
