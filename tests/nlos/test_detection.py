"""Objects are kept however dark they are beside another, and noise gets no depth."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch

import sciray
from sciray.errors import UserError
from sciray.nlos.capture import Capture, Slices, Wall
from sciray.nlos.preparation import prepare_capture
from sciray.nlos.rsd import propagate_rsd
from sciray.nlos.solver_config import DEFAULT_LCT_CONFIG
from sciray.nlos.solvers import reconstruct_lct

CPU = torch.device("cpu")
BIN_WIDTH, BIN_COUNT = 0.02, 150
WALL = Wall((24, 24), (0.04, 0.04))
PREPARATION = DEFAULT_LCT_CONFIG.preparation
METHODS = ["lct", "fk", "rsd", "trinlos"]


class Square(NamedTuple):
    """A Lambertian target of 0.3 m that faces the wall."""

    x: float
    depth: float
    albedo: float = 1.0

    def get_mask(self, wall, half_side):
        return np.outer(np.abs(wall.y) < half_side, np.abs(wall.x - self.x) < half_side)

    def measure_recall(self, scene):
        return np.mean(np.abs(scene.depth[self.get_mask(scene.wall, 0.12)] - self.depth) < 0.04)


BRIGHT, DARK = Square(-0.24, 0.5), Square(0.24, 1.0, 0.2)


def render_capture(squares, wall=WALL, photon_count=0, background=0.0):
    """Sum the closed-form three-bounce response of 20x20 patches of each square."""
    counts, offsets = np.zeros((*wall.shape, BIN_COUNT)), np.linspace(-0.1425, 0.1425, 20)
    for square in squares:
        x, y = (axis.ravel() for axis in np.meshgrid(square.x + offsets, offsets))
        outward = np.sqrt((wall.x[:, None] - x) ** 2 + (wall.y[:, None, None] - y) ** 2 + square.depth**2)
        back = outward if wall.spot is None else np.hypot(np.hypot(wall.spot[0] - x, wall.spot[1] - y), square.depth)
        weights = square.albedo * (square.depth / (outward * back)) ** 4
        position = (outward + back) / BIN_WIDTH - 0.5
        rows, columns, _ = np.indices(position.shape)
        for index in (position.astype(int), position.astype(int) + 1):
            np.add.at(counts, (rows, columns, index), weights * (1 - np.abs(position - index)))
    if photon_count:
        counts = np.random.default_rng(0).poisson(photon_count * counts / counts.sum() + background)
    return Capture(counts, wall, BIN_WIDTH)


@pytest.mark.parametrize(
    ("method", "spot", "photon_count"),
    [
        *((method, None, photon_count) for method in METHODS for photon_count in (0, 2e6)),
        *((method, (0.0, 0.0), 2e6) for method in ("rsd", "trinlos")),
    ],
)
def test_darker_deeper_object_is_kept(method, spot, photon_count):
    scene = sciray.reconstruct(render_capture([BRIGHT, DARK], replace(WALL, spot=spot), photon_count, 2.0), method)
    assert BRIGHT.measure_recall(scene) > 0.8
    assert DARK.measure_recall(scene) > 0.8
    assert np.isnan(scene.depth[np.abs(WALL.y) > 0.32]).all()
    assert scene.volume.shape == (scene.slices.count, *WALL.shape)
    profile = scene.volume[:, DARK.get_mask(WALL, 0.12)].sum(1) * (scene.slices.depths > 0.8)
    assert scene.slices.depths[profile.argmax()] == pytest.approx(DARK.depth, abs=0.03)
    if spot is None:
        dark_level, bright_level = (scene.intensity[square.get_mask(WALL, 0.1)].mean() for square in (DARK, BRIGHT))
        assert dark_level / bright_level == pytest.approx(DARK.albedo, rel=0.4)


@pytest.mark.parametrize("method", ["lct", "trinlos"])
def test_darker_object_at_the_same_depth_is_kept(method):
    dark = Square(0.24, 0.5, 0.08)
    assert dark.measure_recall(sciray.reconstruct(render_capture([BRIGHT._replace(x=-0.3), dark]), method)) > 0.8


def test_faint_object_between_the_direct_return_and_a_bright_object_is_kept():
    faint, bright = Square(0.24, 0.45, 0.015), Square(-0.24, 0.9)
    # The faint signal adds under 30% to the ambient level, which falls slowly towards the bright signal.
    background = 2e4 * np.exp(-np.arange(BIN_COUNT) / 2) + np.linspace(210, 190, BIN_COUNT)
    scene = sciray.reconstruct(render_capture([faint, bright], WALL, 2e6, background), "rsd")
    assert min(faint.measure_recall(scene), bright.measure_recall(scene)) > 0.8


@pytest.mark.parametrize("method", METHODS)
def test_ambient_light_gets_no_depth(method):
    capture = Capture(np.random.default_rng(1).poisson(3.0, (*WALL.shape, 100)), WALL, BIN_WIDTH)
    assert np.isnan(sciray.reconstruct(capture, method).depth).all()


BINS = np.arange(BIN_COUNT)
BACKGROUNDS = {
    "sparse": 0.02,
    "non-uniform over the wall": 500 * np.exp(-4 * (WALL.x**2 + (WALL.y[:, None] - 0.3) ** 2))[..., None],
    "hard gate": 50.0 * (np.abs(BINS - 80) < 50),
    "soft gate": 300 / (1 + np.exp((40 - BINS) / 2)),
    "direct return": 20 + 5000 * np.exp(-BINS / 3),
    "pile-up": 500 * np.exp(-BINS / BIN_COUNT),
}


@pytest.mark.parametrize("name", BACKGROUNDS)
def test_background_is_not_detected_as_an_object(name):
    counts = np.random.default_rng(2).poisson(BACKGROUNDS[name], (*WALL.shape, BIN_COUNT))
    prepared = prepare_capture(Capture(counts, WALL, BIN_WIDTH), PREPARATION, CPU)
    assert not prepared.layers
    assert "no pixel has a depth" in prepared.capture.notes[-1]


@pytest.mark.parametrize("method", ["lct", "fk", "rsd"])
def test_noise_beside_a_weak_object_gets_no_depth(method):
    square = Square(0.2, 0.7)
    scene = sciray.reconstruct(render_capture([square], WALL, 1.2e4, 6.0), method)
    assert square.measure_recall(scene) > 0.7
    assert np.isfinite(scene.depth[~square.get_mask(WALL, 0.28)]).mean() < 0.01


def test_noise_level_is_the_root_mean_square_of_the_field_of_noise():
    counts = np.random.default_rng(3).normal(0, 1, (*WALL.shape, BIN_COUNT))
    field = prepare_capture(Capture(counts, WALL, BIN_WIDTH), PREPARATION, CPU).detection_field
    ratios = (field.amplitudes / field.noise_levels)[:-5, 3:-3, 3:-3]
    assert np.sqrt(np.mean(ratios**2)) == pytest.approx(1, abs=0.25)


def test_depth_range_limits_the_result_and_the_note_names_the_peak_outside_it():
    capture = render_capture([BRIGHT, DARK], WALL, 2e6, 2.0)
    assert "hold only noise" in reconstruct_lct(capture, CPU)[1][-1]
    scene, notes = reconstruct_lct(replace(capture, depth_range=(0.3, 0.6)), CPU)
    assert np.nanmax(scene.depth) < 0.6
    assert float(notes[-1].split("A peak at ")[1][:4]) == pytest.approx(DARK.depth, abs=0.03)
    scene = reconstruct_lct(replace(capture, depth_range=(0.55, 1.1)), CPU)[0]
    assert DARK.measure_recall(scene) > 0.8
    assert np.nanmin(scene.depth) >= 0.55
    with pytest.raises(UserError, match="beyond the histograms"):
        reconstruct_lct(replace(capture, depth_range=(5.0, 6.0)), CPU)


def test_gate_depth_removes_the_earlier_counts():
    capture = render_capture([BRIGHT, DARK], WALL, 2e6, 2.0)
    assert prepare_capture(replace(capture, gate_depth=0.8), PREPARATION, CPU).capture.start == pytest.approx(
        1.6, abs=0.03
    )
    with pytest.raises(UserError, match="removes all counts"):
        prepare_capture(replace(capture, gate_depth=9.0), PREPARATION, CPU)


@pytest.mark.parametrize("dtype", [np.float64, np.int64, np.uint16])
def test_counts_of_any_real_type_give_the_same_scene(dtype):
    capture = render_capture([BRIGHT], WALL, 1e5, 1.0)
    converted = Capture(capture.counts.astype(dtype), WALL, BIN_WIDTH)
    np.testing.assert_array_equal(sciray.reconstruct(converted, "fk").depth, sciray.reconstruct(capture, "fk").depth)


@pytest.mark.parametrize("counts", [np.ones((24, 24)), np.ones((24, 20, 50)), np.ones((24, 24, 50), complex)])
def test_counts_that_do_not_match_the_wall_are_rejected(counts):
    with pytest.raises(UserError, match=r"shape \(rows, columns, bins\)"):
        Capture(counts, WALL, BIN_WIDTH)


@pytest.mark.parametrize("wall", [Wall((8, 9), (0.1, 0.1)), Wall((13, 8), (0.1, 0.1))])
def test_diffraction_of_one_wall_point_is_a_spherical_wave(wall):
    counts, slices, wavenumber = torch.zeros(*wall.shape, 100), Slices(2.0, 0.1, 1), 3.0
    counts[3, 4, 50] = 1
    capture = Capture(counts.numpy(), wall, 0.08)
    field = propagate_rsd(capture, counts, slices, np.array([wavenumber]), np.ones((1, 1)))[0, 0, :7, 1:8].numpy()
    distances = np.sqrt((wall.y[:7, None] - wall.y[3]) ** 2 + (wall.x[1:8] - wall.x[4]) ** 2 + 4)
    assert np.angle(field / np.exp(1j * wavenumber * (2 * distances - capture.path_lengths[50]))) == pytest.approx(
        0, abs=1e-3
    )
