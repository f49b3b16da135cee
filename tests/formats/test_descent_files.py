"""Which images, masks and models of a descent are read, and what their tags and labels state."""

from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from sciray.errors import UserError
from sciray.formats.terrain import exif, image_files, pds_labels
from sciray.reading.descents import FORMATS, DescentOptions, load_descent, open_descent, read_descent
from tests.support import surveys
from tests.support.surveys import NAMES, POSITIONS

ALTITUDE_OPTIONS = DescentOptions(altitude=80.0)


def get_relative_paths(groups, directory):
    return sorted(Path(path).relative_to(directory).as_posix() for paths in groups.values() for path in paths)


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("cam1/a.jpg", "masks/cam1/a.jpg.png"),
        ("day1/cam1/a.jpg", "masks/day1/cam1/a.png"),
        ("a.jpg", "Masks/a.jpg.PNG"),
        ("a.jpg", "masks/A.tif"),
        ("a.jpg", "mask/a.jpg"),
        ("a.jpg", "images/a_mask.png"),
    ],
)
def test_masks_are_matched_to_their_image(tmp_path, image_name, mask_name):
    surveys.write_colmap_project(tmp_path, [image_name, "cam2/a.jpg", "z.jpg"])
    surveys.write_image(tmp_path / mask_name, 0)
    descent = read_descent(tmp_path, ALTITUDE_OPTIONS)
    is_masked = np.isnan(descent.images).all((1, 2, 3))
    assert np.array(descent.names)[is_masked].tolist() == [image_name]
    assert descent.manifest.used_files["masks"] == (str(tmp_path / mask_name),)


@pytest.mark.parametrize("prefix", ["{}/images/", "/moved/away/images/", "D:\\survey\\", "../images/"])
def test_absolute_image_names(tmp_path, prefix):
    files = [surveys.write_image(tmp_path / "images" / name) for name in ("cam1/a.jpg", "cam2/a.jpg")]
    names = [prefix.format(tmp_path) + name for name in ("cam1/a.jpg", "cam2/a.jpg")]
    assert image_files.locate_images(names, tmp_path, 0) == files
    mask = surveys.write_image(tmp_path / "masks/cam2/a.jpg.png")
    assert image_files.find_masks(names, files) == [None, mask]


@pytest.mark.parametrize(
    ("names", "message"),
    [(["cam1/a.jpg", "cam3/a.jpg"], "missing"), (["a"], "matches both"), (["b", "b"], "both match")],
)
def test_image_is_never_substituted(tmp_path, names, message):
    for name in ("cam1/a.jpg", "cam2/a.jpg", "b.jpg"):
        surveys.write_image(tmp_path / "images" / name)
    with pytest.raises(UserError, match=message):
        image_files.locate_images(names, tmp_path, 0)


def test_telemetry_distinguishes_equal_file_names_by_directory(tmp_path):
    names = [f"cam{index // 10}/{NAMES[index % 10]}" for index in range(20)]
    surveys.write_colmap_project(tmp_path, names)
    surveys.write_table(tmp_path / "log.csv", "file,x,y,z", POSITIONS[:14], names)
    surveys.assert_true_poses(read_descent(tmp_path))
    surveys.write_table(tmp_path / "log.csv", "file,x,y,z", POSITIONS[:10], NAMES)
    with pytest.raises(UserError, match="matches several frames"):
        read_descent(tmp_path)


def test_every_file_is_used_or_listed(tmp_path):
    surveys.write_colmap_project(tmp_path, NAMES[:6])
    surveys.write_colmap_model(tmp_path / "sparse/1", NAMES[:2])
    surveys.write_table(tmp_path / "log.csv", "file,x,y,z", POSITIONS)
    (tmp_path / "battery.csv").write_text("time,volts\n0,12\n")
    (tmp_path / "README.txt").write_text("Each image has an altitude\nin the log.\n")
    for name in ("images/blurred.jpg", "masks/blurred.png"):
        surveys.write_image(tmp_path / name)
    descent = read_descent(tmp_path)
    manifest = descent.manifest
    assert (manifest.format, manifest.path) == ("COLMAP", str(tmp_path / "sparse/0"))
    assert set(manifest.used_files) == {"images", "poses", "tie points", "telemetry"}
    expected = ["battery.csv", "images/blurred.jpg", "masks/blurred.png", "sparse/1/images.txt"]
    assert get_relative_paths(manifest.unused_files, tmp_path) == expected
    assert surveys.get_inferences(descent) == {"encoding": "srgb", "position_frame": "local", "position_unit": "m"}
    assert read_descent(tmp_path, DescentOptions(encoding="linear")).images.max() == 128 != descent.images.max()
    assert len(load_descent(open_descent(tmp_path).posed_images, 4).manifest.unused_files["over 4 frames"]) == 2


def test_file_that_is_reached_through_a_relative_path_is_not_listed_as_unused(tmp_path, monkeypatch):
    surveys.write_transforms(tmp_path, POSITIONS, surveys.ROTATIONS)
    monkeypatch.chdir(tmp_path / "images")
    assert read_descent(Path("..")).manifest.unused_files == {}


def test_named_colmap_file_is_the_one_that_is_read(tmp_path):
    surveys.write_colmap_project(tmp_path, NAMES[:4]).write_binary(tmp_path / "sparse/0")
    surveys.write_colmap_model(tmp_path / "sparse/0", NAMES[:3])
    assert len(read_descent(tmp_path, ALTITUDE_OPTIONS).names) == 4
    descent = read_descent(tmp_path / "sparse/0/images.txt", ALTITUDE_OPTIONS)
    assert len(descent.names) == 3
    assert "sparse/0/images.bin" in get_relative_paths(descent.manifest.unused_files, tmp_path)


@pytest.mark.parametrize("is_file_named", [False, True])
def test_reader_accepts_a_directory_or_its_file(tmp_path, is_file_named):
    surveys.write_transforms(tmp_path, POSITIONS, surveys.ROTATIONS)
    path = tmp_path / "transforms.json" if is_file_named else tmp_path
    (reader,) = (reader for reader in FORMATS if reader.is_recognized(path))
    manifest = reader.read_record(path, DescentOptions()).manifest
    assert (manifest.format, manifest.path) == (reader.NAME, str(tmp_path / "transforms.json"))


def test_images_are_listed_in_natural_order_without_their_masks(tmp_path):
    for name in ("f10.png", "f9.png", "f9-mask.png", "._f9.png"):
        surveys.write_image(tmp_path / name)
    assert [file.name for file in image_files.list_images(tmp_path)] == ["f9.png", "f10.png"]


PHANTOM_XMP = b'drone-dji:CalibratedFocalLength="3666.666504" drone-dji:CalibratedOpticalCenterX="2432.0"'
FOCAL_PLANE_TAGS = {"FocalLength": 8.8, "FocalPlaneXResolution": 4166.67, "FocalPlaneResolutionUnit": 3}


@pytest.mark.parametrize(
    ("model", "tags", "xmp", "shape", "expected"),
    [
        ("FC6310", {}, b"", (3648, 4864), 3665.6),
        ("FC6310", {}, b"", (3078, 5472), 3665.6),
        ("other", {}, PHANTOM_XMP, (3648, 4864), 3665.6),
        ("other", {}, PHANTOM_XMP, (1824, 2432), 3665.6 / 2),
        ("other", FOCAL_PLANE_TAGS, b"", (3648, 4864), 3665.6),
        ("other", FOCAL_PLANE_TAGS | {"ExifImageWidth": 4864}, b"", (1824, 2432), 3665.6 / 2),
        ("other", FOCAL_PLANE_TAGS, b"", (600, 900), 600),
    ],
)
def test_focal_length_from_tags(tmp_path, model, tags, xmp, shape, expected):
    metadata = Image.Exif()
    metadata[ExifTags.Base.Model] = model
    tags = tags | {"FocalLengthIn35mmFilm": 24}
    metadata[ExifTags.IFD.Exif] = {ExifTags.Base[name]: value for name, value in tags.items()}
    path = surveys.write_image(tmp_path / "a.jpg", exif=metadata, xmp=xmp)
    assert exif.read_focal_length(path, shape).pixels == pytest.approx(expected, rel=0.006)


def write_mastcam_product(path, site_index, rover_offset):
    """Write a label as Mastcam's are: SITE_FRAME has no index, and the Sun is in DERIVED_IMAGE_PARMS."""
    label = f"""PDS_VERSION_ID = PDS3
        RECORD_TYPE = FIXED_LENGTH
        RECORD_BYTES = 16
        ^IMAGE = ("{path.stem}.IMG")
        ROVER_MOTION_COUNTER = ({site_index}, 660, 8)
        TARGET_NAME = "MARS"
        GROUP = GEOMETRIC_CAMERA_MODEL_PARMS
          ^MODEL_DESC = "GEOMETRIC_CM.TXT"
          MODEL_COMPONENT_1 = (1.0, 0.0, -2.0)
          MODEL_COMPONENT_2 = (0.0, 0.0, 1.0)
          MODEL_COMPONENT_3 = (0.0, 10.0, 7.5)
          MODEL_COMPONENT_4 = (-10.0, 0.0, 5.5)
          REFERENCE_COORD_SYSTEM_NAME = ROVER_NAV_FRAME
        END_GROUP = GEOMETRIC_CAMERA_MODEL_PARMS
        GROUP = ROVER_COORDINATE_SYSTEM_PARMS
          COORDINATE_SYSTEM_NAME = ROVER_NAV_FRAME
          COORDINATE_SYSTEM_INDEX = ({site_index}, 660, 8)
          ORIGIN_OFFSET_VECTOR = {rover_offset}
          ORIGIN_ROTATION_QUATERNION = (1.0, 0.0, 0.0, 0.0)
          REFERENCE_COORD_SYSTEM_NAME = SITE_FRAME
        END_GROUP = ROVER_COORDINATE_SYSTEM_PARMS
        GROUP = SITE_COORDINATE_SYSTEM_PARMS
          COORDINATE_SYSTEM_NAME = SITE_FRAME
          COORDINATE_SYSTEM_INDEX = ({site_index} )
          ORIGIN_OFFSET_VECTOR = (100.0, 0.0, 0.0)
          ORIGIN_ROTATION_QUATERNION = (1.0, 0.0, 0.0, 0.0)
          REFERENCE_COORD_SYSTEM_NAME = SITE_FRAME
        END_GROUP = SITE_COORDINATE_SYSTEM_PARMS
        GROUP = DERIVED_IMAGE_PARMS
          SOLAR_AZIMUTH = 90.0
          SOLAR_ELEVATION = 30.0
        END_GROUP = DERIVED_IMAGE_PARMS
        OBJECT = IMAGE
          LINES = 12
          LINE_SAMPLES = 16
          SAMPLE_TYPE = UNSIGNED_INTEGER
          SAMPLE_BITS = 8
          BANDS = 3
          BAND_STORAGE_TYPE = BAND_SEQUENTIAL
        END_OBJECT = IMAGE
        END
    """
    path.write_text("\r\n".join(line.strip() for line in label.splitlines()))
    path.with_suffix(".IMG").write_bytes(np.repeat(np.uint8([30, 20, 10]), 12 * 16).tobytes())


def test_mastcam_labels_from_two_sites(tmp_path):
    write_mastcam_product(tmp_path / "a.LBL", 62, (3.0, 4.0, 0.0))
    write_mastcam_product(tmp_path / "b.LBL", 63, (0.0, 0.0, 0.0))
    descent = read_descent(tmp_path)
    np.testing.assert_allclose(descent.frames.positions, [[4, 4, 2], [0, 101, 2]])
    np.testing.assert_allclose(descent.frames.suns[0], [np.sqrt(0.75), 0, 0.5], atol=1e-9)
    assert descent.images[0, 5, 5].tolist() == [30, 20, 10]
    assert get_relative_paths(descent.manifest.used_files, tmp_path) == ["a.IMG", "a.LBL", "b.IMG", "b.LBL"]


@pytest.mark.parametrize(
    ("direction", "sign"),
    [("Forward", 1), ("Reference to Present", 1), ("Reverse", -1), ("Toward Base", -1), ("Present to Reference", -1)],
)
def test_pds4_rotation_direction(tmp_path, direction, sign):
    vectors = {"Center": (0, 0, 0), "Axis": (0, 0, 1), "Horizontal": (10, 0, 8), "Vertical": (0, 10, 6)}
    model = "".join(
        f"<Vector_{name}><x>{x}</x><y>{y}</y><z>{z}</z></Vector_{name}>" for name, (x, y, z) in vectors.items()
    )
    axes = "".join(
        f"<Axis_Array><axis_name>{name}</axis_name><elements>9</elements></Axis_Array>" for name in ("Line", "Sample")
    )
    (tmp_path / "a.xml").write_text(f"""<Product_Observational>{axes}
        <Camera_Model_Parameters><CAHV_Model>{model}</CAHV_Model></Camera_Model_Parameters>
        <Coordinate_Space_Definition><Vector_Origin_Offset><x>1</x><y>2</y><z>3</z></Vector_Origin_Offset>
        <Quaternion_Plus_Direction><qcos>{np.cos(0.25)}</qcos><qsin1>0</qsin1><qsin2>0</qsin2>
        <qsin3>{np.sin(0.25)}</qsin3><rotation_direction>{direction}</rotation_direction></Quaternion_Plus_Direction>
        </Coordinate_Space_Definition></Product_Observational>""")
    (definition,) = pds_labels.read_label(tmp_path / "a.xml").frame_definitions.values()
    assert Rotation.from_quat(definition.quaternion, scalar_first=True).as_rotvec() == pytest.approx([0, 0, 0.5 * sign])
