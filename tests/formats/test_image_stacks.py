"""Every image of a TIFF, PNG or NumPy file is read with its stored values."""

import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from PIL import Image, ImageOps

from sciray.errors import UserError
from sciray.formats import images, metaimage
from tests.support.plain_scans import (
    COUNTS,
    GEOMETRY,
    LINE_INTEGRALS,
    get_inferences,
    open_raw_scan,
    stack_frames,
    write_images,
    write_settings,
)

COUNTS_8_BIT = (COUNTS // 120).astype(np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:.*stored as RGB")


def read_frames(directory, **options):
    write_settings(directory)
    return stack_frames(open_raw_scan(directory, **options).frames)


@pytest.mark.parametrize("part_sizes", [[12, 12], [1] * 24, [3, 4, 17], [23, 1]])
def test_appended_stack_is_read_whole(tmp_path, part_sizes):
    for part in np.split(COUNTS, np.cumsum(part_sizes)[:-1]):
        tifffile.imwrite(tmp_path / "stack.tif", part, append=True)
    np.testing.assert_array_equal(read_frames(tmp_path), COUNTS)


@pytest.mark.parametrize("part_count", [2, 5, 6, 8, 12, 20])
def test_multipage_files_are_joined_in_natural_order(tmp_path, part_count):
    paths = write_images(tmp_path, "part_{}.tif", np.array_split(COUNTS, part_count))
    raw_scan = open_raw_scan(write_settings(tmp_path))
    np.testing.assert_array_equal(stack_frames(raw_scan.frames), COUNTS)
    assert raw_scan.manifest.used_files["projections"] == paths
    assert get_inferences(raw_scan)["images"] == "part_*.tif"


@pytest.mark.parametrize("template", ["run_{}.tif", "run@{:04d}.tif"])
def test_unnumbered_first_part_is_joined(tmp_path, template):
    tifffile.imwrite(tmp_path / "run.tif", COUNTS[:9])
    write_images(tmp_path, template, [COUNTS[9:18], COUNTS[18:]], 1)
    np.testing.assert_array_equal(read_frames(tmp_path), COUNTS)


def test_named_stack_is_not_joined_with_its_neighbors(tmp_path):
    write_images(tmp_path, "sample_{}.tif", [COUNTS // 2, COUNTS])
    write_settings(tmp_path)
    np.testing.assert_array_equal(stack_frames(open_raw_scan(tmp_path / "sample_1.tif").frames), COUNTS)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("u2", {"compression": "lzw", "predictor": True}),
        ("u2", {"compression": "zstd"}),
        ("u2", {"byteorder": ">"}),
        ("u2", {"tile": (16, 16)}),
        ("u4", {}),
        ("f2", {}),
        ("f8", {"bigtiff": True}),
    ],
)
@pytest.mark.parametrize("is_stack", [False, True])
def test_sample_types_and_compressions(tmp_path, dtype, options, is_stack):
    values = COUNTS[:6].astype(dtype)
    write_images(tmp_path, "{}.tif", [values] if is_stack else values, **options)
    np.testing.assert_array_equal(read_frames(tmp_path), values)
    np.testing.assert_array_equal(images.decode_image(tmp_path / "0.tif")[..., 0], values[0])


@pytest.mark.parametrize("options", [{"imagej": True, "truncate": True}, {"truncate": True}, {"ome": True}])
def test_stacks_of_imagej_and_ome(tmp_path, options):
    tifffile.imwrite(tmp_path / "stack.tif", COUNTS, **options)
    np.testing.assert_array_equal(read_frames(tmp_path), COUNTS)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "view7.tif is damaged or truncated"),
        (lambda path: tifffile.imwrite(path, COUNTS[:2, :20]), "view7.tif holds 2 images"),
        (lambda path: tifffile.imwrite(path, COUNTS[7].T), r"view7.tif has \(48, 40\) rows and columns"),
    ],
)
def test_a_deviating_file_of_a_series_is_named(tmp_path, damage, message):
    write_images(tmp_path, "view{}.tif", COUNTS)
    tifffile.imwrite(tmp_path / "view3.tif", COUNTS[3], description="the largest file " * 99)
    damage(tmp_path / "view7.tif")
    with pytest.raises(UserError, match=message):
        read_frames(tmp_path)


def test_thumbnail_pages_are_not_views(tmp_path):
    with tifffile.TiffWriter(tmp_path / "stack.tif") as file:
        file.write(COUNTS[0, ::4, ::4])
        file.write(COUNTS)
        file.write(COUNTS[0], subfiletype=1)
    np.testing.assert_array_equal(read_frames(tmp_path), COUNTS)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("is_stack", [False, True])
def test_orientation_agrees_with_pillow(tmp_path, orientation, is_stack):
    write_images(
        tmp_path, "{}.tif", [COUNTS_8_BIT[:5]] if is_stack else COUNTS_8_BIT[:5], extratags=[(274, "H", 1, orientation)]
    )
    image = Image.fromarray(COUNTS_8_BIT[4])
    image.getexif()[274] = orientation
    np.testing.assert_array_equal(read_frames(tmp_path)[4], ImageOps.exif_transpose(image))


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("is_stack", [False, True])
def test_min_is_white_gives_positive_line_integrals(tmp_path, is_inverted, is_stack):
    values = 255 - COUNTS_8_BIT if is_inverted else COUNTS_8_BIT
    write_images(tmp_path, "{}.tif", [values] if is_stack else values, photometric="miniswhite")
    scan = open_raw_scan(write_settings(tmp_path)).load_scan()
    assert np.nanmean(np.abs(scan.projections - LINE_INTEGRALS)) < 0.02


@pytest.mark.parametrize("planes", ["contig", "separate"])
def test_gray_rgb_stack_is_read_and_color_is_rejected(tmp_path, planes):
    values = np.stack([COUNTS_8_BIT] * 3, -1 if planes == "contig" else 1)
    tifffile.imwrite(tmp_path / "stack.tif", values, photometric="rgb", planarconfig=planes)
    np.testing.assert_array_equal(read_frames(tmp_path), COUNTS_8_BIT)
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([COUNTS_8_BIT, COUNTS_8_BIT, COUNTS_8_BIT // 2], -1))
    with pytest.raises(UserError, match="colour"):
        read_frames(tmp_path)


def test_gray_palette_is_applied(tmp_path):
    palette = np.tile(257 * np.arange(255, -1, -1, dtype=np.uint16), (3, 1))
    tifffile.imwrite(tmp_path / "stack.tif", 255 - COUNTS_8_BIT, colormap=palette)
    np.testing.assert_array_equal(read_frames(tmp_path), COUNTS_8_BIT)


def test_brackets_in_a_name_are_literal(tmp_path):
    tifffile.imwrite(tmp_path / "scan [1].tif", COUNTS)
    tifffile.imwrite(tmp_path / "scan 1.tif", COUNTS // 2)
    raw_scan = open_raw_scan(tmp_path / "scan [1].tif", **GEOMETRY, arc=360)
    np.testing.assert_array_equal(stack_frames(raw_scan.frames), COUNTS)


def test_sinogram_order_is_an_option(tmp_path):
    write_images(tmp_path, "row{}.tif", COUNTS.swapaxes(0, 1))
    np.testing.assert_array_equal(read_frames(tmp_path, stack_order="sinograms"), COUNTS)


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_metaimage_of_64_bit_integers_from_itk(tmp_path, dtype):
    values = COUNTS.astype(dtype) + 2**40
    sitk.WriteImage(sitk.GetImageFromArray(values), tmp_path / "stack.mhd")
    np.testing.assert_array_equal(metaimage.read_volume(tmp_path / "stack.mhd").values, values)
    (tmp_path / "stack.mhd").write_text((tmp_path / "stack.mhd").read_text(), "utf-16")
    raw_scan = open_raw_scan(tmp_path / "stack.mhd", **GEOMETRY, arc=360)
    np.testing.assert_array_equal(stack_frames(raw_scan.frames), values)
    assert not raw_scan.manifest.unused_files
