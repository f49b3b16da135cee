"""The data manager of TriNLOS. A batch is one `TrainingSample`, which includes its ground truth."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from tyro.conf import Suppress

from dataparsers.transient_dataset import Example, TransientDataset
from sciray.host.datamanager import ScirayDataManager, ScirayDataManagerConfig, Targets, compute_image_signature
from sciray.host.lazy_module import require_initialized
from sciray.manifest import Manifest
from sciray.nlos.capture import Capture
from sciray.nlos.preparation import PreparedCapture, prepare_capture
from sciray.nlos.solver_config import PreparationConfig
from trinlos_ns.batches import SimulatedSamples, SupervisedSamples
from trinlos_ns.data_consistency import DataConsistency
from trinlos_ns.training_samples import AcquisitionSetup, TrainingSample


class Adaptation(NamedTuple):
    """The calibration of a single capture that has no ground truth."""

    forward_model: DataConsistency
    setup: AcquisitionSetup


@dataclass(frozen=True)
class TransientDataSpec:
    preparation: PreparationConfig
    adaptation: Adaptation | None
    """The setup to simulate. None trains on the captures' own ground truth."""


class _Batches(NamedTuple):
    spec: TransientDataSpec
    source: SupervisedSamples | SimulatedSamples
    held_out_sample: TrainingSample


@dataclass
class TransientDataManagerConfig(ScirayDataManagerConfig):
    """The transient captures."""

    _target: type = field(default_factory=lambda: TransientDataManager)
    train_num_rays_per_batch: Suppress[int] = 1
    eval_num_rays_per_batch: Suppress[int] = 1


class TransientDataManager(ScirayDataManager[TrainingSample, TransientDataSpec]):
    dataset_type = TransientDataset
    unsupported_export_message = "this run holds a depth map. Use `ns-export depth` or `ns-export volume`."

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._batches: _Batches | None = None
        self._prepared_references: dict[PreparationConfig, PreparedCapture] = {}

    @property
    def training_examples(self) -> list[Example]:
        return self.train_dataset.examples

    @property
    def held_out_examples(self) -> list[Example]:
        return self.eval_dataset.examples

    @property
    def reference_example(self) -> Example:
        """The capture whose scene is the run's result: the only one, or the first that is held out."""
        return self.held_out_examples[0]

    @property
    def is_supervised(self) -> bool:
        return self.reference_example.has_truth

    @property
    def spec(self) -> TransientDataSpec:
        return require_initialized(self._batches, "batches").spec

    def prepare_reference_capture(self, config: PreparationConfig) -> PreparedCapture:
        """Return the prepared capture of `reference_example`. It is computed once for each `config`."""
        if config not in self._prepared_references:
            capture = self.reference_example.load_capture()
            self._prepared_references[config] = prepare_capture(capture, config, torch.device(self.device))
        return self._prepared_references[config]

    def configure_batches(self, spec: TransientDataSpec) -> None:
        device = torch.device(self.device)
        source: SupervisedSamples | SimulatedSamples
        if spec.adaptation is None:
            source = SupervisedSamples(self.training_examples, self.reference_example, spec.preparation, device)
        else:
            has_imperfections = not spec.adaptation.forward_model.is_model_accurate
            source = SimulatedSamples(spec.adaptation.setup, has_imperfections, spec.preparation, device)
        self._batches = _Batches(spec, source, source.create_held_out_sample())

    def get_train_batch(self, index: int) -> tuple[TrainingSample, Targets]:
        return require_initialized(self._batches, "batches").source.create_training_sample(index), {}

    def next_eval(self, step: int) -> tuple[TrainingSample, Targets]:
        return require_initialized(self._batches, "batches").held_out_sample, {}

    def get_train_rays_per_batch(self) -> int:
        return 1

    def get_eval_rays_per_batch(self) -> int:
        return 1

    def get_training_manifest(self) -> Manifest:
        """Return the manifest of the first capture, with the directories of a supervised run."""
        manifest = self._first_capture.manifest
        if not self.is_supervised:
            return manifest
        manifest = manifest.with_used_files("training captures", [example.path for example in self.training_examples])
        return manifest.with_used_files("held-out captures", [example.path for example in self.held_out_examples])

    def get_notes(self) -> list[str]:
        return list(self._first_capture.notes)

    def compute_signature(self) -> list[np.ndarray]:
        """Return the signatures of the first capture's counts and geometry, and the number of training captures."""
        capture = self._first_capture
        return [
            compute_image_signature(capture.counts),
            np.array([*capture.wall.pitch, capture.bin, capture.start]),
            np.array([len(self.training_examples)]),
        ]

    @cached_property
    def _first_capture(self) -> Capture:
        return self.training_examples[0].load_capture()
