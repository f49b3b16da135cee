"""Which file and variable of a capture is read, how it is interpreted, and what is listed as unused."""

from dataclasses import fields, replace

import cv2
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat
from scipy.spatial.transform import Rotation

from sciray.errors import UserError
from sciray.formats.nlos import converted, ytal
from sciray.formats.nlos.options import CaptureOptions
from sciray.nlos.capture import METERS_PER_PICOSECOND, Capture, Wall
from sciray.nlos.wall_points import FacingHints, build_capture_from_points
from sciray.reading.captures import find_captures, read_capture
from tests.support.captures import get_shared_path

WALL = Wall((9, 12), (0.1, 0.1))
COUNTS = np.random.default_rng(0).poisson(5, (9, 12, 40)).astype(np.float32)
POINTS = np.stack(np.broadcast_arrays(WALL.x, WALL.y[:, None], 0.0), -1)
SCALE = CaptureOptions(bin_ps=32, wall_size=1.1)
ROTATIONS = {
    "-z": Rotation.from_euler("y", 180, degrees=True),
    "+x": Rotation.from_euler("y", 90, degrees=True),
    "-x": Rotation.from_euler("y", -90, degrees=True),
    "-y": Rotation.from_euler("x", 90, degrees=True),
    "+y": Rotation.from_euler("xz", [90, 180], degrees=True),
}
"""Rotations of an upright setup, by the direction in which its scene then lies."""


def get_inferences(capture):
    return {inference.parameter: inference.value for inference in capture.manifest.inferences}


def get_unused_names(capture):
    return {path.rsplit("/", 1)[1] for paths in capture.manifest.unused_files.values() for path in paths}


def write_ytal(path, **data_sets):
    """Write COUNTS, then replace each named data set by its function of the stored values."""
    ytal.write_capture(path, Capture(COUNTS, WALL, 0.01))
    with h5py.File(path, "r+") as file:
        for name, transform in data_sets.items():
            values = transform(file[name][()])
            del file[name]
            file[name] = values
    return path


def rotate_vectors(rotation, vectors):
    return vectors @ rotation.as_matrix().T


@pytest.mark.parametrize("direction", ROTATIONS)
@pytest.mark.parametrize("has_normals", [True, False])
def test_rotated_ytal_setup_is_not_mirrored(tmp_path, direction, has_normals):
    names = [f"{device}_{name}" for device in ("laser", "sensor") for name in ("grid_xyz", "grid_normals", "xyz")]
    changes = dict.fromkeys(names, lambda vectors: rotate_vectors(ROTATIONS[direction], vectors))
    missing = ["laser_xyz", "sensor_xyz"] if has_normals else ["laser_grid_normals", "sensor_grid_normals"]
    capture = read_capture(write_ytal(tmp_path / "a.h5", **changes | dict.fromkeys(missing, lambda _: h5py.Empty("f"))))
    np.testing.assert_array_equal(capture.counts, COUNTS)
    assert get_inferences(capture)["facing"].startswith(direction)


@pytest.mark.parametrize("direction", ROTATIONS)
def test_rotated_zaragoza_setup_is_not_mirrored(tmp_path, direction):
    grid, normals = (
        np.moveaxis(rotate_vectors(ROTATIONS[direction], vectors), 2, 0) for vectors in (POINTS, 0 * POINTS + (0, 0, 1))
    )
    # From this far, the paths to all wall points are equal.
    device = rotate_vectors(ROTATIONS[direction], np.array([0, 0, 1e7]))
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file.update(data=np.moveaxis(COUNTS, 2, 0)[None, :, None], deltaT=0.01, t0=2e7)
        for name in ("laser", "camera"):
            file.update({f"{name}GridPositions": grid, f"{name}GridNormals": normals, f"{name}Position": device})
    capture = read_capture(tmp_path)
    np.testing.assert_allclose(capture.counts[..., :-1], COUNTS[..., :-1], atol=0.01)
    assert "normals" in capture.manifest.inferences[0].evidence


@settings(max_examples=20, derandomize=True)
@given(st.floats(-180, 180), st.floats(-35, 35))
def test_oblique_wall_is_rotated_into_the_plane_z_0(yaw, pitch):
    """Up to a pitch of 35 degrees, y is never the largest component of the normal, so y stays up."""
    rotation = Rotation.from_euler("xy", [pitch, yaw], degrees=True)
    points, hints = (
        rotate_vectors(rotation, POINTS + 1.5),
        FacingHints(normals=rotate_vectors(rotation, np.array([0.0, 0, 1]))),
    )
    capture = build_capture_from_points(COUNTS.reshape(108, -1), points, points, 0.01, hints=hints)
    np.testing.assert_array_equal(capture.counts, COUNTS)
    assert capture.wall.pitch == pytest.approx(WALL.pitch, rel=1e-3)


def test_facing_overrides_the_normals(tmp_path):
    path = write_ytal(tmp_path / "a.h5")
    np.testing.assert_array_equal(read_capture(path, CaptureOptions(facing="minus-z")).counts, COUNTS[:, ::-1])
    with pytest.raises(UserError, match="`facing='x'` lies in the wall"):
        read_capture(path, CaptureOptions(facing="x"))


@pytest.mark.parametrize(("h_format", "shape"), [(10, (12, 9)), (11, (1, 1, 12, 9)), (12, (108,)), (13, (1, 108))])
def test_ytal_spectrum_is_inverted_if_whole_and_rejected_if_a_band(tmp_path, h_format, shape):
    def write_spectrum(frequencies):
        return write_ytal(
            tmp_path / "a.h5",
            H=lambda counts: np.fft.fft(counts, axis=0).astype(np.complex64).reshape(40, *shape)[frequencies],
            H_format=lambda _: [h_format],
        )

    np.testing.assert_allclose(read_capture(write_spectrum(slice(None))).counts, COUNTS, atol=1e-4)
    for band in (slice(3, 20), slice(0, 21)):
        with pytest.raises(UserError, match=f"H_format is {h_format}.*time domain"):
            read_capture(write_spectrum(band))


def test_ytal_complex_histograms_and_unknown_formats_are_rejected(tmp_path):
    with pytest.raises(UserError, match="unfiltered"):
        read_capture(write_ytal(tmp_path / "a.h5", H=lambda counts: counts * 1j))
    with pytest.raises(UserError, match="H_format is 7"):
        read_capture(write_ytal(tmp_path / "a.h5", H_format=lambda _: [7]))


@pytest.mark.parametrize("point_count", [10, 128])
def test_variable_named_data_is_not_transposed_with_an_explicit_scale(tmp_path, point_count):
    counts = np.zeros((point_count, point_count, 512), np.uint8)
    counts[2, 7, 100] = 1
    savemat(tmp_path / "a.mat", {"data": counts})
    assert read_capture(tmp_path, SCALE).counts[2, 7, 100] == 1
    if point_count == 128:
        capture = read_capture(tmp_path)
        assert capture.counts[7, 2, 100] == 1
        assert get_inferences(capture).items() >= {"axes": "xyt", "bin_ps": "32 ps", "wall_size": "2 m"}.items()
    else:
        with pytest.raises(UserError, match="`bin_ps` and `wall_size`"):
            read_capture(tmp_path)


@pytest.mark.parametrize(
    ("variables", "bin_width", "spot"),
    [
        ({"deltaT": 32e-12}, 64 * METERS_PER_PICOSECOND, None),
        ({"deltaT": 0.003}, 0.006, None),
        ({"deltaT": 0.003, "laserGridPositions": np.tile([[0.1], [0], [0.2]], 108)}, 0.003, (0.1, 0.2)),
    ],
)
def test_netf_file_gives_its_bin_width_and_spot(tmp_path, variables, bin_width, spot):
    grid = rotate_vectors(ROTATIONS["-y"], POINTS).reshape(-1, 3).T
    geometry = {"cameraGridPositions": grid, "cameraPosition": [0, 0, 0], "hiddenVolumePosition": [0, -1.4, 0]}
    savemat(tmp_path / "a.mat", {"data": np.moveaxis(COUNTS, 2, 0), **geometry, **variables})
    capture = read_capture(tmp_path)
    np.testing.assert_array_equal(capture.counts, COUNTS)
    assert (capture.bin, capture.start, capture.wall.spot) == (pytest.approx(bin_width), 0, pytest.approx(spot))


def test_long_range_capture_supplies_its_own_scale():
    capture = read_capture(get_shared_path("real/nlos/long_range"))
    assert (capture.bin / METERS_PER_PICOSECOND, np.ptp(capture.wall.x)) == pytest.approx((32, 0.85))
    assert get_unused_names(capture) == {"H.mat:pulsewidth", "H.mat:radius"}


def test_lfe_spad_video_is_read_when_alone_or_named(tmp_path):
    def write_video(name, level):
        video = cv2.VideoWriter(str(tmp_path / name), cv2.VideoWriter.fourcc(*"mp4v"), 30, (16, 16))
        for _ in range(20):
            video.write(np.full((16, 16, 3), level, np.uint8))
        video.release()

    write_video("video-confocalspad-gray-full.mp4", 60)
    assert read_capture(tmp_path).counts == pytest.approx(60, abs=5)
    write_video("video-confocal-gray-full.mp4", 160)
    assert read_capture(tmp_path / "video-confocalspad-gray-full.mp4").counts == pytest.approx(60, abs=5)
    capture = read_capture(tmp_path)
    assert capture.counts == pytest.approx(160, abs=5)
    assert get_unused_names(capture) == {"video-confocalspad-gray-full.mp4"}


def test_other_files_are_listed_and_neither_block_nor_replace_the_capture(tmp_path):
    savemat(tmp_path / "scan.mat", {"rect_data": COUNTS, "width": 0.4, "exposure": 3})
    savemat(tmp_path / "setup.mat", {"laserpoints": POINTS})
    savemat(tmp_path / "sinogram.mat", {"CtDataLimited": {"sinogram": np.ones((20, 30))}})
    savemat(tmp_path / "result.mat", {"volume": 2 * COUNTS})
    np.save(tmp_path / "angles.npy", np.arange(5))
    (tmp_path / "empty.h5").touch()
    assert [file.name for _, file in find_captures(tmp_path)] == ["scan.mat"]
    capture = read_capture(tmp_path)
    assert (capture.manifest.format, capture.manifest.path) == ("MAT", str(tmp_path / "scan.mat"))
    unused = {"scan.mat:exposure", "setup.mat", "sinogram.mat", "result.mat", "angles.npy", "empty.h5"}
    assert get_unused_names(capture) == unused
    assert set(get_inferences(capture)) == {"axes", "bin_ps", "counts_variable", "spot", "time_zero", "wall_size"}
    assert set(get_inferences(capture)) <= {field.name for field in fields(CaptureOptions)}
    np.testing.assert_array_equal(read_capture(tmp_path / "result.mat", SCALE).counts, 2 * COUNTS)
    assert not find_captures(tmp_path / "setup.mat")


def test_non_planar_wall_is_rejected():
    with pytest.raises(UserError, match=r"sub_Sig\.mat.*flat wall"):
        read_capture(get_shared_path("real/nlos/ccsocr/non_planar_letters"))


@pytest.mark.parametrize("name", ["a.mat", "a.npz"])
def test_several_arrays_need_counts_variable(tmp_path, name):
    arrays = {"signal": COUNTS, "background": np.ones((9, 12, 50))}
    if name.endswith("mat"):
        savemat(tmp_path / name, arrays)
    else:
        np.savez(tmp_path / name, **arrays)
    with pytest.raises(UserError, match=r"signal and background.*`counts_variable`"):
        read_capture(tmp_path, SCALE)
    with pytest.raises(UserError, match=r"'sig'` is not among.*signal \(9x12x40\)"):
        read_capture(tmp_path, replace(SCALE, counts_variable="sig"))
    capture = read_capture(tmp_path, replace(SCALE, counts_variable="signal"))
    np.testing.assert_array_equal(capture.counts, COUNTS)
    assert get_unused_names(capture) == {f"{name}:background"}
    assert set(get_inferences(capture)) == {"axes", "spot", "time_zero"}


def test_axes_override_a_known_format(tmp_path):
    savemat(tmp_path / "a.mat", {"rect_data": COUNTS, "width": 0.4})
    np.testing.assert_array_equal(read_capture(tmp_path, CaptureOptions(axes="yxt")).counts, COUNTS)


def test_options_without_effect_are_rejected(tmp_path):
    path = write_ytal(tmp_path / "a.h5")
    np.save(tmp_path / "a.npy", COUNTS)
    for file, options, name in (
        (path, CaptureOptions(axes="xyt"), "axes"),
        (path, CaptureOptions(counts_variable="H"), "counts_variable"),
        (tmp_path / "a.npy", replace(SCALE, facing="z"), "facing"),
    ):
        with pytest.raises(UserError, match=f"`{name}` has no effect"):
            read_capture(file, options)


def test_converted_capture_keeps_its_notes_and_overrides(tmp_path):
    capture = read_capture(write_ytal(tmp_path / "a.h5"), CaptureOptions(gate_depth=0.0, depth_range=(0.1, 0.2)))
    converted.write_capture(tmp_path / "capture.h5", replace(capture, notes=("a note.",)))
    restored = read_capture(tmp_path / "capture.h5")
    assert (restored.notes, restored.gate_depth, restored.depth_range) == (("a note.",), 0, (0.1, 0.2))
    assert (restored.manifest.path, restored.manifest.source.path) == (
        str(tmp_path / "capture.h5"),
        str(tmp_path / "a.h5"),
    )
