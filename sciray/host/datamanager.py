"""The base class of the methods' data managers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from nerfstudio.data.datamanagers.base_datamanager import VanillaDataManager, VanillaDataManagerConfig
from nerfstudio.data.dataparsers.base_dataparser import DataparserOutputs
from nerfstudio.data.pixel_samplers import PixelSamplerConfig
from nerfstudio.data.utils.dataloaders import FixedIndicesEvalDataloader, RandIndicesEvalDataloader
from nerfstudio.data.utils.nerfstudio_collate import nerfstudio_collate
from torch import Tensor
from tyro.conf import Suppress

from sciray import distributed
from sciray.manifest import Manifest

type Targets = dict[str, Tensor]
"""The measurements that the model's outputs for a batch are compared with."""


@dataclass
class ScirayDataManagerConfig(VanillaDataManagerConfig):
    """Base config of the data managers. It extends the stock class because ns-render accepts no other."""

    # These configure the stock image cache and pixel sampler, which no sciray method uses.
    masks_on_gpu: Suppress[bool] = False
    images_on_gpu: Suppress[bool] = False
    train_num_images_to_sample_from: Suppress[int] = -1
    train_num_times_to_repeat_images: Suppress[int] = -1
    eval_num_images_to_sample_from: Suppress[int] = -1
    eval_num_times_to_repeat_images: Suppress[int] = -1
    eval_image_indices: Suppress[tuple[int, ...] | None] = (0,)
    collate_fn: Suppress[Callable[[Any], Any]] = field(default_factory=lambda: nerfstudio_collate)
    camera_res_scale_factor: Suppress[float] = 1.0
    patch_size: Suppress[int] = 1
    pixel_sampler: Suppress[PixelSamplerConfig] = field(default_factory=PixelSamplerConfig)

    def check_values(self) -> None:
        """Raise a `UserError` if an option has an invalid value. It is called before any data is read."""

    def resolve_paths(self) -> None:
        self.map_paths(Path.resolve)

    def map_paths(self, transform: Callable[[Path], Path]) -> None:
        """Apply `transform`, in place, to every path of this config and of its data parser's."""
        for config in (self, self.dataparser):
            for name, value in vars(config).items():
                if isinstance(value, Path):
                    setattr(config, name, transform(value))
        self.dataparser.data = self.data or self.dataparser.data


def compute_image_signature(images: np.ndarray) -> np.ndarray:
    """Return a fixed random projection of each of the (N, ...) `images`. Unlike a hash, it tolerates rounding."""
    weights = np.random.default_rng(0).standard_normal(images[0].size, np.float32) + 0.01
    finite_images = (np.nan_to_num(image, posinf=0, neginf=0) for image in images)
    return np.array([image.ravel().astype(float) @ weights for image in finite_images])


class ScirayDataManager[Batch, DataSpec](VanillaDataManager, ABC):
    """Reads a run's data on construction, and serves batches after `configure_batches`.

    `Batch` is the input of the model's `get_outputs`. `DataSpec` is what the model requires of the batches, such as
    the detector binning that matches its voxel size.
    """

    unsupported_export_message: str
    """The error of Nerfstudio's point cloud and mesh exporters. It names the exports to use instead."""
    is_configured = False
    """Whether batches are available. The pipeline sets it after `configure_batches`."""

    @abstractmethod
    def configure_batches(self, spec: DataSpec) -> None:
        """Prepare the training and held-out batches that `spec` describes."""

    @abstractmethod
    def get_train_batch(self, index: int) -> tuple[Batch, Targets]:
        """Return the training batch with `index`, which is unique across steps and ranks."""

    @abstractmethod
    def compute_signature(self) -> list[np.ndarray]:
        """Return arrays that identify the prepared training data: the measurements' first, then the geometry's."""

    @abstractmethod
    def get_training_manifest(self) -> Manifest:
        """Return the manifest of the measurements that are trained on."""

    @abstractmethod
    def get_notes(self) -> list[str]:
        """Return the corrections and warnings that apply to the training data."""

    def get_manifest(self) -> Manifest:
        """Return the training manifest, with the other files that the run reads."""
        return self.get_training_manifest()

    def is_consistent_with(self, result: Any, training_psnr: float | None) -> bool:
        """Return whether a run's `result` predicts these measurements as well as it did those of its training."""
        return False

    def restore_geometry(self, result: Any, signature: list[np.ndarray]) -> Any:
        """Switch to the geometry of a run's `result` and `signature`. Return the model's new metadata, or None."""

    def replace_outputs(self, train_outputs: DataparserOutputs, eval_outputs: DataparserOutputs) -> None:
        """Rebuild the datasets and the evaluation loaders from other data parser outputs."""
        self.train_dataparser_outputs = train_outputs
        self.train_dataset = self.dataset_type(train_outputs)
        self.eval_dataset = self.dataset_type(eval_outputs)
        self.setup_eval()

    def setup_train(self) -> None:
        """Skip the stock image cache and pixel sampler: `configure_batches` prepares the batches."""

    def setup_eval(self) -> None:
        self.fixed_indices_eval_dataloader = FixedIndicesEvalDataloader(self.eval_dataset, device=self.device)
        self.eval_dataloader = RandIndicesEvalDataloader(self.eval_dataset, device=self.device)

    def next_train(self, step: int) -> tuple[Batch, Targets]:
        if not self.is_configured:  # Outside training, only Nerfstudio's exporters request batches.
            raise SystemExit(f"error: {self.unsupported_export_message}")
        return self.get_train_batch(distributed.get_batch_index(step))
