"""One simulated capture, written in each research group's file layout."""

import cv2
import h5py
import numpy as np
import pytest
import torch
from scipy.io import savemat

from sciray.cli.main import main
from sciray.errors import UserError
from sciray.formats.nlos import hidden_scene
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import METERS_PER_PICOSECOND, Wall
from sciray.nlos.preprocessing import preprocess_capture
from sciray.nlos.solvers import reconstruct_fk
from sciray.reading.captures import read_capture
from tests.support import captures

BIN, POINT_COUNT = 32 * METERS_PER_PICOSECOND, 10
WALL = Wall((POINT_COUNT, POINT_COUNT), (2 / 9, 2 / 9))
POINTS = np.stack(np.broadcast_arrays(WALL.x, WALL.y[:, None], 0.0), -1)
TARGET, DEVICE = np.array([0.3, 0.5, 0.8]), np.array([0.2, -0.1, 1.5])


def compute_distances(point):
    return np.linalg.norm(POINTS - point, axis=-1)


def make_pulses(path_lengths, bin_count=512, bin_width=BIN):
    return (100 * np.exp(-(((np.arange(bin_count) + 0.5 - path_lengths[..., None] / bin_width) / 2) ** 2))).astype(
        np.float32
    )


def assert_path_lengths_match_target(capture, tolerance=0.002):
    wall = capture.wall
    points = np.stack(np.broadcast_arrays(wall.x, wall.y[:, None], 0.0), -1)
    detector_points = points if wall.spot is None else np.array([*wall.spot, 0])
    expected = sum(np.linalg.norm(ends - TARGET, axis=-1) for ends in (points, detector_points))
    weights = capture.counts * (capture.path_lengths > 0.5)
    np.testing.assert_allclose(weights @ capture.path_lengths / weights.sum(2), expected, atol=tolerance)


def save_mat_73(path, variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if isinstance(value, dict):
                file.update({f"{name}/{key}": np.atleast_2d(member).T for key, member in value.items()})
            else:
                file[name] = np.atleast_2d(value).T
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


CONFOCAL, SPOT = make_pulses(2 * compute_distances(TARGET)), POINTS[7, 2]
SPOT_PATHS = compute_distances(TARGET) + np.linalg.norm(SPOT - TARGET)
DEVICE_PATHS = compute_distances(DEVICE) + np.linalg.norm(SPOT - DEVICE)
SECONDS = {"ts": 32e-12}
MAT_VARIABLES = {
    "f-k copy": {"final_meas": CONFOCAL},
    "long range": {"sig_in": CONFOCAL, "timeRes": 32e-12, "width": 1.0},
    "wisconsin 2020": {
        "rect_data": make_pulses(SPOT_PATHS)[::-1].swapaxes(0, 1),
        "sampling_spacing": 2 / 9,
        "SPAD_index": [3, 3],
        **SECONDS,
    },
    "wisconsin rsd": {
        "total_rect_data": make_pulses(SPOT_PATHS).reshape(100, -1),
        "camera_pos": POINTS.reshape(-1, 3),
        "laser_pos": SPOT,
        **SECONDS,
    },
    "wisconsin 2019": {
        "dataset": {
            "data": make_pulses(SPOT_PATHS + DEVICE_PATHS - 1, 800).reshape(100, -1),
            "laserPos": POINTS.reshape(-1, 3),
            "cameraPos": SPOT,
            "laserOrigin": DEVICE,
            "cameraOrigin": DEVICE,
            "deltat": BIN,
            "t0": 1.0,
        }
    },
}


@pytest.mark.parametrize("save", [savemat, save_mat_73])
@pytest.mark.parametrize("name", MAT_VARIABLES)
def test_mat_formats_give_the_true_path_lengths(tmp_path, name, save):
    save(tmp_path / "scène 1.MAT", MAT_VARIABLES[name])
    capture = read_capture(tmp_path)
    assert_path_lengths_match_target(capture)
    is_bin_inferred = any(inference.parameter == "bin_ps" for inference in capture.manifest.inferences)
    assert is_bin_inferred == (name == "f-k copy")


def test_lindell_histograms_are_shifted_to_the_wall(tmp_path):
    delays = np.random.default_rng(0).integers(500, 2040, (POINT_COUNT, POINT_COUNT))
    delayed = [
        np.roll(histogram, delay)
        for histogram, delay in zip(
            make_pulses(2 * compute_distances(TARGET), 2048).reshape(100, -1), delays.ravel(), strict=True
        )
    ]
    save_mat_73(tmp_path / "meas_10min.mat", {"meas": np.reshape(delayed, (POINT_COUNT, POINT_COUNT, -1))})
    with pytest.raises(UserError, match=r"tof\.mat"):
        read_capture(tmp_path)
    savemat(tmp_path / "tof.mat", {"tofgrid": 32.0 * delays + 5})
    assert_path_lengths_match_target(read_capture(tmp_path))


@pytest.mark.parametrize("reorder_axes", [np.asarray, np.transpose])
@pytest.mark.parametrize("is_confocal", [True, False])
def test_zaragoza_device_paths_are_subtracted(tmp_path, reorder_axes, is_confocal):
    paths = 2 * compute_distances(TARGET) + 2 * compute_distances(DEVICE) if is_confocal else SPOT_PATHS + DEVICE_PATHS
    data = np.zeros((1, 900, 6, POINT_COUNT, POINT_COUNT), np.float32)
    data[0, :, 1] = np.moveaxis(make_pulses(paths - 0.5, 900), 2, 0)
    grid = np.moveaxis(POINTS, 2, 0)[[0, 2, 1]]
    device = DEVICE[[0, 2, 1]] * (1, -1, 1)
    with h5py.File(tmp_path / "bunny.hdf5", "w") as file:
        file["data"] = reorder_axes(data if is_confocal else data[..., None, None])
        file.update(
            cameraGridPositions=reorder_axes(grid),
            laserGridPositions=reorder_axes(grid if is_confocal else grid[:, 7:8, 2:3]),
        )
        file.update(cameraPosition=device, laserPosition=device, deltaT=BIN, t0=0.5)
    assert_path_lengths_match_target(read_capture(tmp_path))


def test_lfe_directory_gives_its_transient_and_truth(tmp_path):
    (scene := tmp_path / "0/bike/shine_0").mkdir(parents=True)
    wall = Wall((16, 16), (1 / 8, 1 / 8))
    paths = 2 * np.sqrt((wall.x - TARGET[0]) ** 2 + (wall.y[:, None] - TARGET[1]) ** 2 + TARGET[2] ** 2)
    frames = np.repeat(np.moveaxis(make_pulses(paths, 600, 0.01), 2, 0)[..., None], 3, 3)
    video = cv2.VideoWriter(str(scene / "video-confocal-gray-full.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 30, (16, 16))
    for frame in frames:
        video.write((2 * frame).astype(np.uint8))
    video.release()
    assert read_capture(scene).counts.argmax(2) == pytest.approx(paths / 0.01 - 0.5, abs=1.5)
    cv2.imwrite(str(scene / "light-1-0.5-4-1.hdr"), frames.reshape(-1, 16, 3))
    assert_path_lengths_match_target(read_capture(scene))
    for name in ("confocal-0-1-0.hdr", "depth-0-1-0.hdr"):
        cv2.imwrite(str(scene / name), np.float32(0.6 * np.eye(16)[..., None].repeat(3, 2)))
    assert hidden_scene.find_truth_directories(tmp_path) == [scene]
    assert np.nanmax(hidden_scene.read_truth(scene, wall)[1]) == pytest.approx(0.8, abs=0.01)


def test_bare_array_with_a_late_direct_return_needs_time_zero(tmp_path):
    device_paths = 2 * compute_distances(DEVICE)
    np.save(
        tmp_path / "a.npy",
        np.moveaxis(
            50 * make_pulses(device_paths, 1000) + make_pulses(device_paths + 2 * compute_distances(TARGET), 1000), 2, 0
        ),
    )
    with pytest.raises(UserError, match="`time_zero='direct'`"):
        read_capture(tmp_path, CaptureOptions(bin_ps=32, wall_size=2))
    options = ["--bin-ps", "32", "--wall-size", "2", "--time-zero", "direct"]
    main([*f"process nlos --data {tmp_path} --output-dir {tmp_path}/out".split(), *options])
    assert_path_lengths_match_target(read_capture(tmp_path / "out"), 0.004)
    np.save(tmp_path / "a.npy", make_pulses(SPOT_PATHS + 1000 * METERS_PER_PICOSECOND))
    assert_path_lengths_match_target(
        read_capture(tmp_path, CaptureOptions(bin_ps=32, wall_size=2, time_zero=1000.0, spot=tuple(SPOT[:2])))
    )


def test_zero_padded_border_stays_zero():
    capture = captures.simulate_letter(ambient_ratio=3)[0]
    capture.counts[:2] = capture.counts[:, -3:] = 0
    assert not preprocess_capture(capture).counts[:2].any()


def test_unsupported_geometries_are_rejected(tmp_path):
    savemat(tmp_path / "a.mat", MAT_VARIABLES["wisconsin 2020"])
    with pytest.raises(UserError, match="rsd"):
        reconstruct_fk(read_capture(tmp_path), torch.device("cpu"))
    curved_points = POINTS.reshape(-1, 3) + np.square(POINTS.reshape(-1, 3)[:, :1]) * (0, 0, 0.3)
    savemat(tmp_path / "a.mat", MAT_VARIABLES["wisconsin rsd"] | {"camera_pos": curved_points})
    with pytest.raises(UserError, match=r"a\.mat.*flat wall"):
        read_capture(tmp_path)


def test_inspect_states_the_geometry_in_units(tmp_path, capsys):
    savemat(tmp_path / "a.mat", MAT_VARIABLES["f-k copy"])
    main(["inspect", str(tmp_path)])
    assert {"bin width 32 ps", "wall size 2, 2 m", "scan confocal"} <= {
        " ".join(line.split()) for line in capsys.readouterr().out.splitlines()
    }
