"""Plain images are sorted into projections, flat fields and dark fields."""

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

from sciray.errors import UserError
from sciray.xray.frame_content import classify_field, compute_thumbnail
from tests.support.plain_scans import (
    COUNTS,
    DARKS,
    DEGREES,
    FLATS,
    GEOMETRY,
    LINE_INTEGRALS,
    RAW_VIEWS,
    SPHERES,
    get_inferences,
    list_unused_names,
    open_raw_scan,
    project_spheres,
    simulate_exposure,
    stack_frames,
    write_images,
    write_settings,
)


@pytest.fixture
def directory(tmp_path):
    write_images(tmp_path, "sample_{:03d}.tif", RAW_VIEWS)
    write_settings(tmp_path)
    return tmp_path


def assert_roles(raw_scan, flats=FLATS, darks=DARKS):
    for frames, expected in ((raw_scan.frames, RAW_VIEWS), (raw_scan.flats, flats), (raw_scan.darks, darks)):
        np.testing.assert_array_equal(stack_frames(frames), expected)


@pytest.mark.parametrize(
    ("flat_name", "dark_name"),
    [
        ("lite_{}.tif", "black_{}.tif"),
        ("FlatImage{}.tif", "DarkImage{}.tif"),
        ("openbeam_{}.tif", "closed_{}.tif"),
        ("brightfield{}.tif", "bg/{}.tif"),
        ("calibration_1{}.tif", "calibration_0{}.tif"),
    ],
)
def test_fields_with_any_name_are_applied(directory, flat_name, dark_name):
    flat_paths, dark_paths = write_images(directory, flat_name, FLATS), write_images(directory, dark_name, DARKS)
    raw_scan = open_raw_scan(directory)
    assert_roles(raw_scan)
    assert np.sqrt(np.nanmean((raw_scan.load_scan().projections - LINE_INTEGRALS) ** 2)) < 0.02
    assert [raw_scan.manifest.used_files[role] for role in ("flat fields", "dark fields")] == [flat_paths, dark_paths]
    assert {"flats", "darks"} <= set(get_inferences(raw_scan))


@pytest.mark.parametrize("name", ["flat_{}.tif", "lite_{}.tif"])
def test_flats_may_outnumber_the_views(directory, name):
    flats = simulate_exposure(np.zeros((100, *FLATS.shape[1:])))
    write_images(directory, name, flats)
    assert_roles(open_raw_scan(directory), flats, [])


def test_images_with_an_object_and_masks_are_listed_as_unused(directory):
    tifffile.imwrite(directory / "alignment.tif", simulate_exposure(project_spheres([37])[0]))
    tifffile.imwrite(directory / "holder.tif", simulate_exposure(project_spheres([0], [((0, 15, 9), 8, 0.05)])[0]))
    tifffile.imwrite(directory / "mask.tif", (FLATS[0] % 97 == 0).astype(np.uint8))
    tifffile.imwrite(directory / "integrals.tif", LINE_INTEGRALS[0].astype(np.float32))
    raw_scan = open_raw_scan(directory)
    assert_roles(raw_scan, [], [])
    assert list_unused_names(raw_scan) == {"alignment.tif", "holder.tif", "mask.tif", "integrals.tif"}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(0.15, 5), st.floats(0.6, 1.3), st.floats(0.9, 1.1), st.floats(0, 360), st.integers(0, 99))
def test_content_is_classified_for_any_object(density, size, drift, angle, seed):
    spheres = [(size * np.array(center), size * radius, density * value) for center, radius, value in SPHERES]
    *views, other_view = simulate_exposure(project_spheres([*DEGREES[6:18:2], angle], spheres), seed)
    flat, dark = (simulate_exposure(0, seed + 1, level) for level in (30_000 * drift, 0))
    views = [compute_thumbnail(view) for view in views]
    roles = [classify_field(compute_thumbnail(image), views) for image in (flat, dark, other_view)]
    assert roles == ["flats", "darks", None]


def test_options_select_and_disable_fields(directory):
    write_images(directory, "flat_{}.tif", FLATS // 2)
    write_images(directory, "dark_{}.tif", DARKS)
    write_images(directory, "later/{}.tif", FLATS)
    raw_scan = open_raw_scan(directory, flats="later", darks="none")
    assert_roles(raw_scan, FLATS, [])
    assert list_unused_names(raw_scan) == {"flat_0.tif", "flat_1.tif", "flat_2.tif", "dark_0.tif", "dark_1.tif"}
    with pytest.raises(UserError, match=r"`flats='white\*'` matches no image"):
        open_raw_scan(directory, flats="white*")


def test_flats_may_lie_outside_the_directory(tmp_path):
    write_images(tmp_path, "scan/{}.tif", RAW_VIEWS)
    write_images(tmp_path, "monday/{}.tif", FLATS)
    assert_roles(open_raw_scan(write_settings(tmp_path / "scan", flats="../monday/*.tif")), FLATS, [])


@pytest.mark.parametrize("names", [("flat", "dark"), ("arr_1", "arr_2")])
def test_fields_and_angles_inside_an_npz(tmp_path, names):
    fields = dict(zip(names, (FLATS[0], DARKS), strict=True))
    np.savez(tmp_path / "scan.npz", data=RAW_VIEWS, theta=np.radians(DEGREES), voltage=80, **fields)
    raw_scan = open_raw_scan(tmp_path / "scan.npz", **GEOMETRY)
    assert_roles(raw_scan, FLATS[:1])
    np.testing.assert_allclose(np.degrees(raw_scan.geometry.view_angles), DEGREES)
    assert list_unused_names(raw_scan) == {"scan.npz:voltage"}


def test_fields_at_the_ends_of_the_series_are_not_views(tmp_path):
    write_images(tmp_path, "image{}.tif", [*DARKS, *FLATS[:2], *RAW_VIEWS, FLATS[2]])
    raw_scan = open_raw_scan(write_settings(tmp_path))
    assert_roles(raw_scan)
    np.testing.assert_allclose(np.degrees(raw_scan.geometry.view_angles), DEGREES)
    assert_roles(open_raw_scan(tmp_path, darks="image[01].tif", flats="image[23].tif", last_view="drop"), FLATS[:2])


def test_empty_views_stay_in_the_series(tmp_path):
    beam_off = [DARKS[0], *RAW_VIEWS[1:]]
    object_outside = simulate_exposure(project_spheres(spheres=[((0, 15, 0), 3, 0.2)]))
    object_outside[[0, 1, -1]] = FLATS
    wide_plate = simulate_exposure(0.3 / np.abs(np.cos(np.radians(DEGREES))).clip(0.2)[:, None, None])
    for views in (beam_off, object_outside, wide_plate):
        tifffile.imwrite(tmp_path / "stack.tif", np.array(views))
        assert len(open_raw_scan(write_settings(tmp_path)).frames) == len(DEGREES)


def test_a_sample_may_be_named_like_a_field(tmp_path):
    for template, images in (("{}", RAW_VIEWS), ("flat_{}", FLATS), ("dark_{}", DARKS)):
        write_images(tmp_path, f"dark chocolate_{template}.tif", images)
    assert_roles(open_raw_scan(write_settings(tmp_path)))


def test_a_named_stack_takes_only_its_own_fields(tmp_path):
    for name, divisor in (("scan1", 1), ("scan2", 2), ("white_rock", 3)):
        tifffile.imwrite(tmp_path / f"{name}.tif", RAW_VIEWS // divisor)
        tifffile.imwrite(tmp_path / f"{name}_flat.tif", FLATS[0] // divisor)
    np.savez(tmp_path / "other.npz", data=RAW_VIEWS, dark=DARKS)
    assert_roles(open_raw_scan(tmp_path / "scan1.tif", **GEOMETRY, arc=360), FLATS[:1], [])


def test_two_series_need_a_pattern(tmp_path):
    write_images(tmp_path, "scan1_{}.tif", COUNTS)
    write_images(tmp_path, "scan2_{}.tif", RAW_VIEWS)
    write_settings(tmp_path)
    with pytest.raises(UserError, match=r"several series.*`images='scan1_\*\.tif'`"):
        open_raw_scan(tmp_path)
    assert_roles(open_raw_scan(tmp_path, images="scan2_*"), [], [])
    assert_roles(open_raw_scan(tmp_path / "scan2_7.tif"), [], [])


def test_reconstructed_slices_are_not_projections(directory):
    write_images(directory, "recon/{}.tif", np.random.default_rng(0).random((100, 8, 8), np.float32))
    assert_roles(open_raw_scan(directory), [], [])


def test_a_damaged_stack_is_not_replaced_by_its_flats(tmp_path):
    tifffile.imwrite(path := tmp_path / "stack.tif", RAW_VIEWS)
    path.write_bytes(path.read_bytes()[:50_000])
    write_images(tmp_path, "lite{}.tif", FLATS)
    with pytest.raises(UserError, match=r"stack\.tif is damaged"):
        open_raw_scan(write_settings(tmp_path))
