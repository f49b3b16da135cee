"""The two sources of training samples: captures with ground truth, and simulations of the user's setup."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from dataparsers.transient_dataset import Example
from sciray.errors import UserError
from sciray.nlos.preparation import crop_to_slices, merge_slices, prepare_capture, round_up_slice_count
from sciray.nlos.solver_config import PreparationConfig
from sciray.nlos.surfels import GroundTruth
from trinlos_ns import training_samples
from trinlos_ns.training_samples import AcquisitionSetup, TrainingSample

_DEPTH_TOLERANCE = 0.05
"""Metres by which the median true depth may lie outside the detected depths."""


@dataclass(frozen=True)
class SupervisedSamples:
    """Draws captures with ground truth at random."""

    training_examples: list[Example]
    held_out_example: Example
    config: PreparationConfig
    device: torch.device

    def create_training_sample(self, index: int) -> TrainingSample:
        example_index = np.random.default_rng(index).integers(len(self.training_examples))
        return load_sample(self.training_examples[example_index], self.config, self.device)

    def create_held_out_sample(self) -> TrainingSample:
        return load_sample(self.held_out_example, self.config, self.device)


@dataclass(frozen=True)
class SimulatedSamples:
    """Simulates random scenes on `setup`. The seed 0 is held out."""

    setup: AcquisitionSetup
    has_imperfections: bool
    """Whether every second sample gets random imperfections. Trained on an ideal setup alone, the network would lose
    its robustness to a real one."""
    config: PreparationConfig
    device: torch.device

    def create_training_sample(self, index: int) -> TrainingSample:
        return self._simulate_sample(seed=index + 1)

    def create_held_out_sample(self) -> TrainingSample:
        return self._simulate_sample(seed=0)

    def _simulate_sample(self, seed: int) -> TrainingSample:
        rng, setup = np.random.default_rng(seed), self.setup
        if self.has_imperfections and seed % 2:
            detector = training_samples.add_imperfections(setup.detector, setup.renderer.wall.mean_pitch, rng)
            setup = replace(setup, detector=detector)
        return training_samples.simulate_sample(setup, rng, (), self.config.preprocessing, self.device)


def load_sample(example: Example, config: PreparationConfig, device: torch.device) -> TrainingSample:
    """Read and prepare a capture with ground truth. Its slices span all its detected objects."""
    capture = example.load_capture()
    prepared = prepare_capture(capture, config, device)
    true_intensity, true_depth = example.load_truth(capture.wall)
    slices = merge_slices(prepared.slices, [layer.slices for layer in prepared.layers])
    slices = replace(slices, count=round_up_slice_count(slices.count))
    median_depth = np.nanmedian(true_depth)
    if not slices.first - _DEPTH_TOLERANCE < median_depth < slices.last + _DEPTH_TOLERANCE:
        raise UserError(
            f"the true depths in {example.path} are near {median_depth:.2f} m, but its signal comes from "
            f"{slices.first:.2f} to {slices.last:.2f} m. They must be in metres from the wall."
        )
    # The truth is binned like the capture. The mean depth is over a pixel's foreground.
    binning = round(prepared.capture.wall.mean_pitch / capture.wall.mean_pitch)
    images = np.array([true_intensity, np.isfinite(true_depth), np.nan_to_num(true_depth)])
    intensity, foreground, weighted_depth = functional.avg_pool2d(
        torch.as_tensor(images, device=device).float(), binning
    )
    truth = GroundTruth(intensity, foreground, weighted_depth / foreground.clamp(min=1e-6))
    return TrainingSample(crop_to_slices(prepared.capture, slices), slices, truth)
