"""Reading of y-tal files, bare arrays, damaged files and measured captures."""

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat

from sciray.errors import UserError
from sciray.formats.nlos import ytal
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import Capture, Wall
from sciray.nlos.wall_points import build_capture_from_points
from sciray.reading.captures import read_capture
from tests.support.captures import get_shared_path
from trinlos_ns.weights import reconstruct


def make_random_capture(spot=None):
    return Capture(
        np.random.default_rng(0).random((9, 12, 40), np.float32), Wall((9, 12), (0.1, 0.05), (1, -2), spot), 0.01, 0.3
    )


@pytest.mark.parametrize("spot", [None, (0.5, 0.25)])
def test_ytal_round_trips(tmp_path, spot):
    ytal.write_capture(tmp_path / "A.HDF5", make_random_capture(spot))
    capture = read_capture(tmp_path)
    assert (capture.counts == make_random_capture().counts).all()
    assert (*capture.wall.pitch, *capture.wall.centre, capture.bin, capture.start) == pytest.approx(
        (0.1, 0.05, 1, -2, 0.01, 0.3)
    )
    assert capture.wall.spot == spot


def test_ytal_device_paths_are_subtracted(tmp_path):
    ytal.write_capture(tmp_path / "a.h5", make_random_capture())
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        device_paths = 2 * np.linalg.norm(file["sensor_grid_xyz"][()] - (0, 0, 1), axis=2)
        del file["H"]
        file["H"] = np.exp(-(((0.305 + 0.01 * np.arange(900))[:, None, None] - device_paths - 1) ** 2) / 0.03**2)
        file["t_accounts_first_and_last_bounces"][()] = True
    capture = read_capture(tmp_path)
    assert capture.counts @ capture.path_lengths / capture.counts.sum(2) == pytest.approx(1, abs=1e-3)


@given(st.permutations(range(108)))
def test_scan_order_does_not_affect_the_capture(order):
    capture = make_random_capture()
    points = np.stack(np.broadcast_arrays(capture.wall.x, capture.wall.y[:, None], 0), -1).reshape(-1, 3)[order]
    assert (
        build_capture_from_points(capture.counts.reshape(108, -1)[order], points, points, 0.01).counts == capture.counts
    ).all()


def test_bare_array_needs_its_scale(tmp_path):
    savemat(tmp_path / "a.mat", {"sig": make_random_capture().counts})
    with pytest.raises(UserError, match="`bin_ps` and `wall_size`"):
        read_capture(tmp_path)
    capture = read_capture(tmp_path, CaptureOptions(bin_ps=32, wall_size=1.1))
    assert (capture.bin, *capture.wall.pitch) == pytest.approx((0.0095934, 0.1, 0.1), rel=1e-4)


@pytest.mark.parametrize("name", ["a.mat", "a.hdf5"])
@pytest.mark.parametrize("content", [b"", b"not a capture" * 30])
def test_error_names_the_damaged_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        read_capture(tmp_path)


@pytest.mark.parametrize(
    ("path", "near", "far"),
    [
        ("otoole2018/data_s_u.mat", 0.58, 1.1),
        ("otoole2018/data_diffuse_s.mat", 0.505, 0.505),
        ("otoole2018/data_dot_chart_40cm.mat", 0.407, 0.407),
        ("ccsocr/statue", 0.97, 1.18),
        ("ccsocr/figure_4", 0.9, 0.99),
        ("cmu_ahn2019/TX_transient.mat", 1.01, 1.13),
        ("tsinghua_18m", 0.684, 0.684),
    ],
)
def test_measured_objects_are_at_their_known_depths(path, near, far):
    capture = read_capture(
        get_shared_path(f"real/nlos/{path}"), CaptureOptions(bin_ps=32, wall_size=0.82) if "tsinghua" in path else None
    )
    depths = reconstruct(capture, torch.device("cpu"))[0].points()[0][:, 2]
    assert np.mean((depths > near - 0.02) & (depths < far + 0.02)) > 0.8
