"""Structure from motion on images without poses, and `ns-process-data descent`."""

from dataclasses import replace

import numpy as np
import pytest

from sciray.cli.main import main
from sciray.errors import UserError
from sciray.reading.descents import read_descent
from sciray.sfm.config import DEFAULT_SFM_CONFIG, SfmConfig
from sciray.sfm.lander_mask import detect_lander_mask
from sciray.sfm.pose_estimation import estimate_poses
from sciray.terrain import simulate
from tests.support import descents, surveys
from tests.support.captures import get_shared_path


@pytest.fixture(scope="module")
def vertical_descent():
    descent, _ = descents.simulate_descent(frames=7, pixels=256, drift=0, wobble=0)
    return descent


@pytest.fixture
def image_directory(vertical_descent, tmp_path):
    """The images of the vertical descent with a table of altitudes, but without poses or masks."""
    directory = descents.write_descent(vertical_descent, tmp_path / "raw")
    for path in (directory / "transforms.json", *directory.glob("*-mask.png")):
        path.unlink()
    altitudes = vertical_descent.frames.positions[:, 2:]
    surveys.write_table(directory / "radar.csv", "file,altitude", altitudes, vertical_descent.names)
    return directory


def process_descent(data, output_directory, *options):
    main(["process", "descent", "--data", str(data), "--output-dir", str(output_directory), *map(str, options)])
    return read_descent(output_directory)


def get_lens_options(descent):
    return "--fisheye", "--focal-length", descent.frames.get_lens(0).fx


def get_radial_coefficients(descent):
    lens = descent.frames.get_lens(0)
    return [lens.k1, lens.k2, lens.k3, lens.k4]


def compute_baselines(descent):
    return np.linalg.norm(np.diff(descent.frames.positions, axis=0), axis=1)


def estimate_image_poses(images, lens, config=DEFAULT_SFM_CONFIG):
    names = [str(index) for index in range(len(images))]
    return estimate_poses(
        names,
        images.__getitem__,
        lens.fx,
        fisheye=bool(lens.fisheye),
        masks_lander=False,
        distortion=None,
        config=config,
    )


def test_static_region_at_the_border_is_masked(flight):
    descent, _ = flight
    images = np.nan_to_num(descent.images[..., 0] / descent.white_level)
    images[:, 56:72, 96:] = 0.1
    mask = detect_lander_mask(list(images))
    assert mask[58:70, 98:].all()
    assert not mask[30:98, 30:85].any()


def test_poses_are_estimated_for_motion_along_the_optical_axis(vertical_descent, image_directory, tmp_path):
    descent = process_descent(image_directory, tmp_path / "out", *get_lens_options(vertical_descent))
    np.testing.assert_allclose(compute_baselines(descent), compute_baselines(vertical_descent), rtol=0.01)
    # Any fitted distortion would dome the ground.
    assert get_radial_coefficients(descent) == pytest.approx([0, 0, 0, 0], abs=1e-5)
    used_files = descent.manifest.source.used_files
    assert (len(used_files["images"]), used_files["telemetry"]) == (7, (str(image_directory / "radar.csv"),))
    with pytest.raises(SystemExit, match="--overwrite"):
        process_descent(image_directory, tmp_path / "out", *get_lens_options(vertical_descent))
    assert (tmp_path / "out/provenance.json").is_file()


def test_calibrated_distortion_is_held_fixed(vertical_descent, image_directory, tmp_path):
    options = *get_lens_options(vertical_descent), "--distortion", 0.002, -0.001, 0.0002
    descent = process_descent(image_directory, tmp_path / "out", *options)
    assert get_radial_coefficients(descent) == pytest.approx([0.002, -0.001, 0.0002, 0], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "--focal-length in pixels, or --field-of-view"),
        (("--distortion", 0.1, 0, 0), r"--distortion takes .* --fisheye .* not 0\.1 0 0"),
        (("--focal-length", 100, "--altitude", 0), "--altitude must be from"),
        (("--focal-length", 100, "--position-crs", "EPSG:32632"), "--position-crs has no effect"),
    ],
)
def test_command_errors_name_flags(image_directory, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        process_descent(image_directory, tmp_path / "out", *options)


def test_reading_images_without_poses_names_the_command(image_directory):
    with pytest.raises(UserError, match="ns-process-data descent"):
        read_descent(image_directory)


@pytest.mark.parametrize("lens_type", ["fisheye", "pinhole"])
def test_radial_distortion_is_recovered(lens_type):
    descent, truth = descents.simulate_descent(frames=7, pixels=256, drift=400, lens=lens_type)
    lens = descent.frames.get_lens(0)._replace(k1=0.04).with_max_radius()
    frames = replace(descent.frames, lenses=np.tile(lens, (7, 1)))
    posed = estimate_image_poses(simulate.render_images(truth, frames, 256, 5000, 0), lens)
    assert posed.frames.get_lens(0).k1 == pytest.approx(0.04, abs=0.004)
    assert "distortion was fitted" in " ".join(posed.notes)


def test_frame_of_noise_is_omitted_and_reported(vertical_descent):
    noise = np.random.default_rng(0).uniform(0.9, 1, vertical_descent.images.shape[1:])
    images = np.insert(vertical_descent.images, 3, noise, axis=0)
    posed = estimate_image_poses(images, vertical_descent.frames.get_lens(0))
    assert posed.names == list("0124567")
    assert "no pose was found for 3." in posed.notes


def test_pure_rotation_is_rejected(vertical_descent):
    images = [np.rot90(vertical_descent.images[0], count).copy() for count in range(4)]
    with pytest.raises(UserError, match=r"too close together|degrees apart"):
        estimate_image_poses(images, vertical_descent.frames.get_lens(0))


def test_convergence_limit_comes_from_the_config(vertical_descent):
    config = SfmConfig(min_self_calibration_angle=80)
    with pytest.raises(UserError, match=r"Under 80 degrees.*`refine_lens=False`"):
        estimate_image_poses(vertical_descent.images, vertical_descent.frames.get_lens(0), config)


def test_real_frames_with_a_small_convergence_angle_are_rejected(tmp_path):
    data = get_shared_path("real/terrain/change3_lcam_figure")
    with pytest.raises(SystemExit, match="degrees apart"):
        process_descent(data, tmp_path, "--focal-length", 421, "--altitude", 3000)
