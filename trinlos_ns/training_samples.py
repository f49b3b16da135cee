"""Simulated captures with their ground truth, on random acquisition setups or on an estimate of the user's.

The distributions here define the training data of the shipped weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator

from sciray.errors import UserError
from sciray.nlos import shapes, simulate
from sciray.nlos.capture import Capture, Slices, Wall
from sciray.nlos.fourier import compute_max_path_length
from sciray.nlos.preparation import crop_to_slices
from sciray.nlos.preprocessing import preprocess_capture
from sciray.nlos.shapes import Mesh
from sciray.nlos.simulate import Detector
from sciray.nlos.solver_config import PreparationConfig, PreprocessingConfig
from sciray.nlos.surfels import GroundTruth
from sciray.nlos.transport import LAMBERTIAN, Material, TransientRenderer
from trinlos_ns.data_consistency import DataConsistency

MEDIUM_SLICE_COUNT = 44
_DEEP_SLICE_COUNT = 80
"""A scene with this many slices has two objects, one behind the other."""
_PITCH = 0.03
"""The pitch of a random setup in metres. The network's input does not depend on the scale."""
_MAX_ATTEMPT_COUNT = 100


@dataclass(frozen=True)
class TrainingSample:
    capture: Capture
    """Preprocessed, and cropped to `slices`."""
    slices: Slices
    truth: GroundTruth
    """With depths in metres."""

    @property
    def target(self) -> GroundTruth:
        """The ground truth with its depths as fractional slice indices, as the network predicts them."""
        return self.truth._replace(depth=(self.truth.depth - self.slices.first) / self.slices.step)


@dataclass(frozen=True)
class AcquisitionSetup:
    renderer: TransientRenderer
    detector: Detector
    slices: Slices


class _ObjectBounds(NamedTuple):
    """The depths are fractions of the slices' span, and the size is a fraction of the wall's."""

    near: float
    thickness: float
    max_size: float


_SINGLE_OBJECT_BOUNDS = (_ObjectBounds(0, 1, 0.85),)
_TWO_OBJECT_BOUNDS = (_ObjectBounds(0, 0.35, 0.6), _ObjectBounds(0.6, 0.35, 0.7))


def sample_setup(rng: Generator, point_count: int, config: PreparationConfig) -> AcquisitionSetup:
    """Return a random setup with `point_count` wall points along a side.

    60% are ideal, with a near and Lambertian scene. The others have the imperfections and materials of real ones.
    """
    is_ideal = rng.random() < 0.6
    wall_size = point_count * _PITCH
    spot = None
    if rng.random() < 0.18:
        spot_x, spot_y = rng.normal(0, 0.12 * wall_size, 2).tolist()
        spot = spot_x, spot_y
    wall = Wall((point_count, point_count), (_PITCH, _PITCH), spot=spot)
    near = wall_size * (rng.uniform(0.18, 0.55) if is_ideal else rng.uniform(0.3, 1.1))
    slice_count = rng.choice(
        [config.min_slice_count, MEDIUM_SLICE_COUNT, _DEEP_SLICE_COUNT],
        p=(0.57, 0.38, 0.05) if is_ideal else (0.55, 0.2, 0.25),
    )
    slices = Slices(near, config.slice_thickness_pitches * _PITCH, int(slice_count))

    detector = Detector(
        photon_count=_sample_log_uniform(rng, 25, 2500) * point_count**2,
        ambient_ratio=_sample_log_uniform(rng, 0.03, 0.5),
        jitter=_sample_log_uniform(rng, 0.15, 0.5) * _PITCH,
    )
    material = LAMBERTIAN
    start = 2 * near - rng.uniform(5, 25) * _PITCH
    end = compute_max_path_length(wall, slices)
    if not is_ideal:
        detector = Detector(
            photon_count=_sample_log_uniform(rng, 10, 4000) * point_count**2,
            ambient_ratio=_sample_log_uniform(rng, 0.03, 3),
            jitter=_sample_log_uniform(rng, 0.3, 3.5) * _PITCH,
        )
        detector = add_imperfections(detector, _PITCH, rng)
        retroreflective = Material(*rng.uniform((0, 0, 1), (0.7, 1, 1.5)))
        glossy = Material(_sample_log_uniform(rng, 1, 6), 1, 2)
        material = (LAMBERTIAN, LAMBERTIAN, retroreflective, retroreflective, glossy)[rng.integers(5)]
        end = min(end, 2 * slices.last + rng.uniform(5, 80) * _PITCH)
    bin_width = _sample_log_uniform(rng, 0.28, 0.45 if is_ideal else 1.0) * _PITCH
    bin_count = math.ceil((end - start) / bin_width)
    renderer = TransientRenderer(wall, max(start, 4 * _PITCH), bin_width, bin_count, material)
    return AcquisitionSetup(renderer, detector, slices)


def add_imperfections(detector: Detector, pitch: float, rng: Generator) -> Detector:
    """Return `detector` with random values for what a real capture does not reveal. `pitch` is in metres."""
    return replace(
        detector,
        tail_fraction=rng.uniform(0, 0.4),
        spot_sigma=(_sample_log_uniform(rng, 0.15, 1.3) * pitch, _sample_log_uniform(rng, 0.15, 1.3) * pitch),
        time_zero_error=_sample_log_uniform(rng, 0.05, 0.8) * pitch,
        wall_albedo_sigma=rng.uniform(0, 0.25),
        clutter_ratio=_sample_log_uniform(rng, 0.05, 4) * (rng.random() < 0.5),
    )


def estimate_setup(forward_model: DataConsistency) -> AcquisitionSetup:
    """Return the setup of a calibrated forward model. Its histograms start earlier, to expose the ambient level."""
    renderer = forward_model.renderer
    extra_bin_count = int(min(15 * renderer.wall.mean_pitch, renderer.start / 2) / renderer.bin_width)
    renderer = replace(
        renderer,
        start=renderer.start - extra_bin_count * renderer.bin_width,
        bin_count=renderer.bin_count + extra_bin_count,
    )
    photon_counts = forward_model.estimate_photon_counts()
    signal_count = min(max(photon_counts.signal, 1e4), 1e9)
    detector = Detector(signal_count, min(photon_counts.ambient / signal_count, 10), forward_model.jitter)
    return AcquisitionSetup(renderer, detector, forward_model.slices)


def simulate_sample(
    setup: AcquisitionSetup, rng: Generator, meshes: Sequence[Mesh], config: PreprocessingConfig, device: torch.device
) -> TrainingSample:
    """Return the capture of a random scene of procedural shapes and `meshes`. Scenes with no signal are redrawn."""
    slices, renderer = setup.slices, setup.renderer
    object_bounds = _TWO_OBJECT_BOUNDS if slices.count >= _DEEP_SLICE_COUNT else _SINGLE_OBJECT_BOUNDS
    for _ in range(_MAX_ATTEMPT_COUNT):
        scene = shapes.concatenate_meshes([_sample_object(setup, rng, meshes, bounds) for bounds in object_bounds])
        try:
            transients, truth = simulate.render_mesh(scene, renderer, device)
            capture = preprocess_capture(setup.detector.record_capture(transients, renderer, rng), config)
        except UserError:
            continue
        if truth.foreground.max() > 0.5:
            return TrainingSample(crop_to_slices(replace(capture, notes=()), slices), slices, truth)
    raise UserError(
        f"none of {_MAX_ATTEMPT_COUNT} simulated scenes at depths of {slices.first:.2f} to {slices.last:.2f} m gives a "
        f"signal within this capture's {renderer.bin_count} bins. Use `sciray reconstruct`."
    )


def _sample_object(setup: AcquisitionSetup, rng: Generator, meshes: Sequence[Mesh], bounds: _ObjectBounds) -> Mesh:
    wall, slices = setup.renderer.wall, setup.slices
    span = slices.last - slices.first
    near, thickness = slices.first + bounds.near * span, bounds.thickness * span
    size = wall.size * rng.uniform(0.35, bounds.max_size)
    # An imperfect setup cannot see steep surfaces, and would train the network to hallucinate them.
    is_planar = setup.detector.time_zero_error > 0 and rng.random() < 0.45
    mesh = shapes.sample_planar_targets(rng) if is_planar else shapes.sample_mesh(rng, meshes)
    mesh = mesh.fit_to_box(size, (0, 0, 0), 0.9 * thickness)
    max_depth_offset = max(0.9 * thickness - float(mesh.triangles[..., 2].max()), 0.15 * thickness)
    x, y = wall.centre + rng.uniform(-0.4, 0.4, 2) * (wall.size - size)
    depth = near + 0.08 * thickness + rng.uniform(0, max_depth_offset)
    return mesh.apply_transform(np.eye(3), np.array([x, y, depth]))


def _sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))
