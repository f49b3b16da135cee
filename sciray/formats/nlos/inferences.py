"""Records in a capture's manifest what a reader inferred."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sciray.nlos.capture import METERS_PER_PICOSECOND, Capture


def add_inference(capture: Capture, parameter: str, value: str, evidence: str) -> Capture:
    """Record a value that the option `parameter` overrides. `read_capture` drops the entry if that option is set."""
    return replace(capture, manifest=capture.manifest.with_inference(parameter, value, evidence))


def add_bin_width_inference(capture: Capture, evidence: str) -> Capture:
    return add_inference(capture, "bin_ps", f"{capture.bin / METERS_PER_PICOSECOND:.4g} ps", evidence)


def add_scale_inferences(capture: Capture, setup_name: str) -> Capture:
    """Record that the bin width and the wall size are those of a known setup, not from the file."""
    evidence = f"the file has no scale, and its layout is that of {setup_name}"
    capture = add_bin_width_inference(capture, evidence)
    return add_inference(capture, "wall_size", f"{np.ptp(capture.wall.x):.4g} m", evidence)


def add_time_zero_inference(capture: Capture) -> Capture:
    return add_inference(capture, "time_zero", "0 ps, the start of the histograms", "the file states no time zero")


def add_variables(capture: Capture, path: Path, name: str, evidence: str, unused_names: list[str]) -> Capture:
    """Record that the variable `name` of the file at `path` holds the counts, and that `unused_names` were not read."""
    unused = [f"{path}:{unused_name}" for unused_name in unused_names]
    manifest = capture.manifest.with_unused_files("a variable that is not part of the capture's layout", unused)
    return add_inference(replace(capture, manifest=manifest), "counts_variable", name, evidence)
