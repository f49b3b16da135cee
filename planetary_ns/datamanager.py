"""The data manager of both planetary methods."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dataparsers.descent_dataset import DescentDataset, DescentMetadata, DescentOutputs
from planetary_ns.solver.fit import Observations
from sciray.errors import UserError
from sciray.host.datamanager import ScirayDataManager, ScirayDataManagerConfig, Targets, compute_image_signature
from sciray.host.lazy_module import require_initialized
from sciray.manifest import Manifest
from sciray.reading import ground_points
from sciray.terrain.descent import Descent
from sciray.terrain.site import Array, GroundPoints
from sciray.terrain.terrain import Terrain

HeightUnit = Literal["m", "km", "ft", "usft"]


@dataclass
class DescentDataManagerConfig(ScirayDataManagerConfig):
    """The batches of pixels, and the files of known heights."""

    _target: type = field(default_factory=lambda: DescentDataManager)
    prior: Path | None = None
    """Heights for the initial surface: a DEM, a point cloud (LAS, LAZ, PLY) or a CSV of points."""
    prior_sigma: float = 10.0
    """Standard deviation of the prior's heights, metres."""
    prior_unit: HeightUnit | None = None
    """Unit of the prior's heights. The default is read from the file."""
    prior_datum_height: float | None = None
    """Height of the prior's vertical datum, such as an areoid, in metres above the body's sphere. The default is read
    from the file."""
    altimetry: Path | None = None
    """Control points that constrain the result, in any format that the prior may have."""
    altimetry_sigma: float = 1.0
    """Standard deviation of the altimetry's heights in metres, unless the file has a sigma column."""
    altimetry_unit: HeightUnit | None = None
    """Unit of the altimetry's heights. The default is read from the file."""
    altimetry_datum_height: float | None = None
    """Height of the altimetry's vertical datum, in metres above the body's sphere. The default is read from the
    file."""
    train_num_rays_per_batch: int = 4096
    """Pixels in a training batch. `planetary` fits all pixels in every step, and uses the batch only for its log."""
    eval_num_rays_per_batch: int = 4096
    """Held-out pixels that are scored during training."""

    def check_values(self) -> None:
        super().check_values()
        for name in ("prior_sigma", "altimetry_sigma", "train_num_rays_per_batch", "eval_num_rays_per_batch"):
            value = getattr(self, name)
            if not 0 < value < math.inf:
                raise UserError(f"`{name}` must be positive, not {value}.")


class DescentDataManager(ScirayDataManager[Tensor, None]):
    """A batch is the (3, N) frame, row and column indices of pixels, and its target their (N, channels) `radiance`.

    Batches do not depend on the scene, so the data spec is None.
    """

    config: DescentDataManagerConfig
    dataset_type = DescentDataset
    train_dataparser_outputs: DescentOutputs
    unsupported_export_message = "this run holds a height field. Use `ns-export surface` or `ns-export dem`."
    _held_out_batch: tuple[Tensor, Targets] | None = None

    @property
    def descent(self) -> Descent:
        return self.train_dataparser_outputs.descent

    @property
    def held_out_mask(self) -> Array:
        """(F, rows, columns) the pixels that are not trained on."""
        return ~self.train_dataparser_outputs.split_mask

    @cached_property
    def observations(self) -> Observations:
        """The training images. They are copied to the device on first use, which a run that is only viewed avoids."""
        return Observations.from_descent(self.descent, self.held_out_mask, torch.device(self.device))

    def configure_batches(self, spec: None) -> None:
        images = self.descent.images
        candidates = np.argwhere(self.held_out_mask & np.isfinite(images[..., 0]))
        pixels = np.random.default_rng(0).permutation(candidates)[: self.config.eval_num_rays_per_batch].T
        radiance = torch.as_tensor(images[*pixels] / self.descent.white_level, device=self.device)
        self._held_out_batch = torch.as_tensor(pixels, device=self.device), {"radiance": radiance}

    def get_train_batch(self, index: int) -> tuple[Tensor, Targets]:
        channels, batch_size = self.observations.channels, self.config.train_num_rays_per_batch
        candidate_count = max(4 * batch_size, 4096)
        candidates = torch.stack(
            [torch.randint(size, (candidate_count,), device=self.device) for size in channels.shape[1:]]
        )
        is_valid = channels[0, *candidates].isfinite()
        # Boolean indexing would synchronise a GPU. Sorting puts the valid candidates first, and they repeat if too few.
        valid_first = is_valid.int().argsort(descending=True, stable=True)
        indices = torch.arange(batch_size, device=self.device) % is_valid.sum().clamp(min=1)
        pixels = candidates[:, valid_first[indices]]
        return pixels, {"radiance": channels[:, *pixels].T}

    def next_eval(self, step: int) -> tuple[Tensor, Targets]:
        return require_initialized(self._held_out_batch, "the held-out batch")

    def get_train_rays_per_batch(self) -> int:
        return self.config.train_num_rays_per_batch

    def get_eval_rays_per_batch(self) -> int:
        return self.config.eval_num_rays_per_batch

    def compute_signature(self) -> list[np.ndarray]:
        frames = self.descent.frames
        return [compute_image_signature(self.descent.images), frames.positions, frames.rotations, frames.lenses]

    def get_training_manifest(self) -> Manifest:
        return self.descent.manifest

    def get_manifest(self) -> Manifest:
        manifest = self.get_training_manifest()
        for role, path in (("prior", self.config.prior), ("altimetry", self.config.altimetry)):
            manifest = manifest.with_used_files(role, [path] if path else [])
        return manifest

    def get_notes(self) -> list[str]:
        return self.descent.list_warnings()

    def restore_geometry(self, result: Terrain, signature: list[np.ndarray]) -> DescentMetadata:
        _, positions, rotations, lenses = signature
        frames = replace(self.descent.frames, positions=positions, rotations=rotations, lenses=lenses)
        descent = replace(self.descent, frames=frames, site=result.site, notes=())
        self.replace_outputs(
            DescentOutputs.from_descent(descent, ~self.held_out_mask),
            DescentOutputs.from_descent(descent, self.held_out_mask),
        )
        self.__dict__.pop("observations", None)  # They refer to the previous poses.
        return self.train_dataset.metadata["descent"]

    def read_prior(self) -> GroundPoints | None:
        config = self.config
        return self._read_points(config.prior, config.prior_sigma, config.prior_unit, config.prior_datum_height)

    def read_altimetry(self) -> GroundPoints | None:
        config = self.config
        return self._read_points(
            config.altimetry, config.altimetry_sigma, config.altimetry_unit, config.altimetry_datum_height
        )

    def _read_points(
        self, path: Path | None, sigma: float, unit: HeightUnit | None, datum_height: float | None
    ) -> GroundPoints | None:
        if path is None:
            return None
        site, camera_positions = self.descent.site, self.descent.frames.positions
        return ground_points.read_ground_points(path, site, camera_positions, sigma, unit, datum_height)
