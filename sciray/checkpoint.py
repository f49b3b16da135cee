"""Reads and writes checkpoints. Each holds Nerfstudio's training state and the result, so an export needs no data."""

import io
import pickle
import zipfile
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sciray.errors import UserError
from sciray.migration import FORMAT_VERSION, list_migrations
from sciray.nlos.capture import Hidden, Slices, Wall
from sciray.provenance import Provenance, get_versions
from sciray.terrain.ground_grid import GroundGrid
from sciray.terrain.height_map import HeightMap
from sciray.terrain.photometry import Photometry
from sciray.terrain.site import GroundPoints, Site
from sciray.terrain.terrain import Terrain
from sciray.xray.compositing import CompositedGaussians
from sciray.xray.discrepancy import Discrepancy
from sciray.xray.gaussians import Ellipsoids, Gaussians
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.result import XrayResult
from sciray.xray.voxel_field import VoxelField

_RECORD_TYPES: dict[str, Any] = {
    "composited_gaussians": CompositedGaussians,
    "ground_grid": GroundGrid,
    "discrepancy": Discrepancy,
    "ellipsoids": Ellipsoids,
    "gaussians": Gaussians,
    "geometry": Geometry,
    "grid": Grid,
    "height_map": HeightMap,
    "hidden": Hidden,
    "voxel_field": VoxelField,
    "photometry": Photometry,
    "ground_points": GroundPoints,
    "site": Site,
    "slices": Slices,
    "terrain": Terrain,
    "wall": Wall,
    "xray_result": XrayResult,
}
"""The keys, and the names of each dataclass's fields, are part of the checkpoint format."""


def pack_record(value: Any) -> Any:
    """Convert a record to the dictionaries and tensors that `torch.load(weights_only=True)` accepts."""
    for name, record_type in _RECORD_TYPES.items():
        if isinstance(value, record_type):
            members = {member.name: pack_record(getattr(value, member.name)) for member in fields(record_type)}
            return {"record": name} | members
    if isinstance(value, np.ndarray):
        return {"array": torch.tensor(value.copy())}
    if isinstance(value, np.generic):
        return value.item()
    return value.detach() if isinstance(value, torch.Tensor) else value


def is_finite(packed: Any) -> bool:
    """Return whether all tensors of a packed record are finite. NumPy arrays are skipped: NaN marks missing data."""
    if isinstance(packed, dict):
        return "array" in packed or all(map(is_finite, packed.values()))
    return not isinstance(packed, torch.Tensor) or bool(packed.isfinite().all())


def unpack_record(packed: Any, device: torch.device | None = None) -> Any:
    """Invert `pack_record`, and move the tensors to `device`."""
    if not isinstance(packed, dict):
        return packed.to(device) if isinstance(packed, torch.Tensor) else packed
    if "array" in packed:
        return packed["array"].cpu().numpy()
    members = {name: unpack_record(member, device) for name, member in packed.items() if name != "record"}
    return _RECORD_TYPES[packed["record"]](**members)


def save_checkpoint(
    path: Path,
    training_state: dict[str, Any],
    result: XrayResult | Terrain | Hidden,
    history: dict[str, Any],
    provenance: Provenance | None = None,
) -> None:
    """Write a checkpoint. `history` maps the name of each curve to a list of (step, PSNR in dB)."""
    entries = {"version": FORMAT_VERSION, "result": pack_record(result), "history": history, "versions": get_versions()}
    if provenance is not None:
        entries["provenance"] = provenance.to_dict()
    # Serialised in memory first, because torch.save reports a full disk as an assertion failure, not an OSError.
    torch.save({**training_state, "sciray": entries}, stream := io.BytesIO())
    path.write_bytes(stream.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint without running code from it, and migrate it to the current format."""
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is damaged or truncated.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (RuntimeError, pickle.UnpicklingError):
        raise UserError(f"{path} is damaged, or holds objects other than tensors and plain data.") from None
    if "sciray" not in checkpoint:
        raise UserError(f"{path} was not written by a sciray method.")
    for migration in list_migrations(checkpoint["sciray"]["version"], path):
        migration.migrate_checkpoint(checkpoint)
    return checkpoint


def find_latest_checkpoint(directory: Path, pattern: str = "step-*.ckpt") -> Path:
    paths = sorted(directory.glob(pattern), key=lambda path: path.name)
    if not paths:
        raise UserError(f"there is no checkpoint in {directory}. Has the run saved one yet?")
    return paths[-1]


class SavedRun(NamedTuple):
    checkpoint_path: Path
    result: XrayResult | Terrain | Hidden
    provenance: Provenance
    """The provenance of the training. Its manifest names the checkpoint, and has the training data as its source."""


def read_run(config_path: Path, device: torch.device) -> SavedRun:
    """Read the latest checkpoint of the run whose config.yml or directory is `config_path`."""
    config_path.stat()
    run_directory = config_path if config_path.is_dir() else config_path.parent
    path = find_latest_checkpoint(run_directory, "[!.]*/step-*.ckpt")
    entries = load_checkpoint(path)["sciray"]
    if "provenance" in entries:
        provenance = Provenance.from_dict(entries["provenance"])
    else:
        provenance = Provenance("ns-train", versions=entries["versions"])
    manifest = provenance.manifest.derive_for_file("checkpoint", path)
    return SavedRun(path, unpack_record(entries["result"], device), replace(provenance, manifest=manifest))


def read_result(config_path: Path, device: torch.device) -> XrayResult | Terrain | Hidden:
    return read_run(config_path, device).result
