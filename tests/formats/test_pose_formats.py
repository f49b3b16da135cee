"""Descents from photogrammetry programs and planetary archives."""

import json
import re

import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image
from scipy.spatial.transform import Rotation

from sciray.errors import UserError
from sciray.formats import images
from sciray.formats.terrain import pds_labels, telemetry
from sciray.reading.descents import DescentOptions, open_descent, read_descent
from sciray.terrain import georeference
from sciray.terrain.descent import Frames
from sciray.terrain.lens import Lens
from tests.support import surveys
from tests.support.captures import get_shared_path

LENS = Lens(60.0, 58.0, 33.0, 23.0, -0.05, 0.01, p1=0.002, p2=-0.001).with_max_radius()
POSITIONS = np.array([[0, 0, 900.0], [120, 10, 700], [200, 90, 500], [230, 200, 300]])
ROTATIONS = (
    Rotation.from_rotvec(np.random.default_rng(0).normal(0, 0.1, (4, 3))) * Rotation.from_rotvec([np.pi, 0, 0])
).as_matrix()
TRUE_FRAMES = Frames(POSITIONS, ROTATIONS, np.array([LENS] * 4), None)
TIE_POINTS = np.random.default_rng(1).uniform(-1, 1, (60, 3)) * (70, 70, 0) + (200, 170, 0)
NAMES = [f"vue {index}.png" for index in range(4)]
TO_MODEL = georeference.Similarity(Rotation.from_rotvec([1, -2, 0.5]).as_matrix(), np.array([5.0, -90, 40]), 0.013)


def write_images(directory):
    (directory / "images").mkdir()
    for name in NAMES:
        images.write_image(
            directory / "images" / name, np.random.default_rng(0).uniform(100, 4000, (48, 64, 1)), np.uint16
        )


def assert_true_projections(frames, points=TIE_POINTS, tolerance=0.02):
    """Check that `frames` project `points` to the pixels of the true tie points in the true cameras."""
    expected = np.array(TRUE_FRAMES.project_points(TIE_POINTS))
    is_inside = (expected > 0).all(0) & (expected[0] < 64) & (expected[1] < 48)
    assert is_inside.sum() > 150
    actual = np.array(frames.project_points(points))
    np.testing.assert_allclose(actual[:, is_inside], expected[:, is_inside], atol=tolerance)


def write_colmap(directory):
    write_images(directory)
    model, frames = pycolmap.Reconstruction(), TO_MODEL.transform_frames(TRUE_FRAMES)
    parameters = [*LENS[:6], LENS.p1, LENS.p2]
    model.add_camera_with_trivial_rig(
        pycolmap.Camera(camera_id=1, model="OPENCV", width=64, height=48, params=parameters)
    )
    for index, name in enumerate(NAMES):
        pose = pycolmap.Rigid3d(np.column_stack([frames.rotations[index], frames.positions[index]])).inverse()
        model.add_image_with_trivial_frame(pycolmap.Image(name=name, camera_id=1, image_id=index + 1), pose)
    for point in TO_MODEL.transform_points(TIE_POINTS):
        model.add_point3D(point, pycolmap.Track())
    (directory / "sparse/0").mkdir(parents=True)
    model.write_binary(directory / "sparse/0")


def write_telemetry(directory, header, rows):
    surveys.write_table(directory / "log.csv", header, rows, NAMES)


@pytest.mark.parametrize(("name", "count_offset"), [("frames", 72), ("images", 82), ("points3D", 51)])
def test_colmap_record_that_exceeds_its_file_is_rejected(tmp_path, name, count_offset):
    write_colmap(tmp_path)
    data = (path := tmp_path / f"sparse/0/{name}.bin").read_bytes()
    for damaged in (data[:-1], data[:count_offset] + (2**26).to_bytes(4, "little") + data[count_offset + 4 :]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match=rf"{name}\.bin is damaged"):
            read_descent(tmp_path)


def test_colmap_model_is_scaled_by_positions(tmp_path):
    write_colmap(tmp_path)
    with pytest.raises(UserError, match="no scale"):
        read_descent(tmp_path)
    write_telemetry(tmp_path, "file,x,y,z", POSITIONS + 0.0)
    assert_true_projections(read_descent(tmp_path).frames)
    text = re.sub(r"(\d)\.(\d)", r"\1,\2", (tmp_path / "log.csv").read_text().upper().replace(",", ";"))
    (tmp_path / "log.csv").write_bytes(("\ufeffFlight 3\r\n\r\n" + text.replace("\n", "\r\n\r\n")).encode())
    assert_true_projections(read_descent(tmp_path / "sparse/0", DescentOptions(telemetry=tmp_path / "log.csv")).frames)


@pytest.mark.parametrize("options", [{}, {"altitude": 900.0}])
def test_altitudes_give_the_scale_and_the_tie_points_give_the_vertical(tmp_path, options):
    write_colmap(tmp_path)
    write_telemetry(tmp_path, "Image,Altitude (km)", POSITIONS[:, 2:] / 1000)
    np.testing.assert_allclose(
        read_descent(tmp_path, DescentOptions(**options)).frames.positions[:, 2], POSITIONS[:, 2]
    )
    with pytest.raises(UserError, match="does not fix north"):
        read_descent(tmp_path, DescentOptions(**options, sun=(90, 30)))


@pytest.mark.parametrize(("latitude", "longitude"), [(20, 179.999), (-89.99, 40)])
def test_latitudes_need_a_body_and_cross_the_antimeridian_and_the_pole(tmp_path, latitude, longitude):
    write_colmap(tmp_path)
    origin = georeference.convert_to_body_fixed(*np.array([[longitude], [latitude], [0.0]]), "moon")
    body_fixed = POSITIONS @ georeference.create_site(origin, "moon")[1].rotation + origin
    radii = np.linalg.norm(body_fixed, axis=1)
    angles = np.degrees([np.arcsin(body_fixed[:, 2] / radii), np.arctan2(body_fixed[:, 1], body_fixed[:, 0])])
    write_telemetry(tmp_path, "file,lat,lon,height", np.column_stack([*angles, radii - 1737400]))
    with pytest.raises(UserError, match="`body`"):
        read_descent(tmp_path)
    descent = read_descent(tmp_path, DescentOptions(body="moon"))
    np.testing.assert_allclose(descent.site.compute_heights(descent.frames.positions), radii - 1737400, atol=0.01)


def test_gps_tags_give_signed_degrees_on_earth(tmp_path):
    tags = Image.Exif()
    tags[ExifTags.IFD.GPSInfo] = {1: "S", 2: (33.0, 30.0, 36.0), 3: "W", 4: (70.0, 15.0, 0.0), 6: 612.5}
    Image.new("L", (8, 8)).save(tmp_path / "a.jpg", exif=tags)
    tags_telemetry = telemetry.find_telemetry([], ["a.jpg"], [tmp_path / "a.jpg"], DescentOptions())
    assert (tags_telemetry.body, [*tags_telemetry.horizontal[0], tags_telemetry.heights[0]]) == (
        "earth",
        pytest.approx([-70.25, -33.51, 612.5]),
    )


def format_numbers(values):
    return " ".join(map(repr, np.ravel(values).tolist()))


@pytest.mark.parametrize("is_on_earth", [False, True])
def test_metashape_poses_are_metric_and_skipped_cameras_are_listed(tmp_path, is_on_earth):
    write_images(tmp_path)
    frames, basis, origin = TO_MODEL.transform_frames(TRUE_FRAMES), np.eye(3), np.zeros(3)
    if is_on_earth:
        origin = georeference.convert_to_body_fixed(*np.array([[-92], [46.8], [160.0]]), "earth")[0]
        basis = georeference.create_site(origin[None], "earth")[1].rotation.T
    poses = [
        np.block([[rotation, position[:, None]], [np.zeros(3), 1]])
        for rotation, position in zip(frames.rotations, frames.positions, strict=True)
    ]
    cameras = [
        f'<camera sensor_id="0" label="{name[:-4]}"><transform>{format_numbers(pose)}</transform></camera>'
        for name, pose in zip(NAMES, poses, strict=True)
    ]
    (tmp_path / "cameras.xml").write_text(f"""<document><chunk><sensors><sensor id="0" type="frame">
        <resolution width="64" height="48"/><calibration class="adjusted"><f>58</f><b1>2</b1><cx>1</cx><cy>-1</cy>
        <k1>-0.05</k1><k2>0.01</k2><p1>-0.001</p1><p2>0.002</p2></calibration></sensor></sensors>
        <cameras><group>{"".join(cameras)}</group><camera sensor_id="0" master_id="0" label="slave"/></cameras>
        <transform><rotation>{format_numbers(basis @ TO_MODEL.rotation.T)}</rotation>
        <translation>{format_numbers(origin + basis @ TO_MODEL.origin)}</translation><scale>{1 / TO_MODEL.scale}</scale>
        </transform></chunk></document>""")
    descent = read_descent(tmp_path)
    assert_true_projections(descent.frames, TIE_POINTS - POSITIONS[-1] * is_on_earth)
    assert "slave" in descent.notes[0]
    np.testing.assert_allclose(
        descent.site.compute_heights(descent.frames.positions), POSITIONS[:, 2] + 160 * is_on_earth, atol=0.02
    )


MARS_POSITION = np.array([701403.201675757, 3145680.62090063, 1075894.363558644])
"""Body-fixed metres, from a label of Perseverance's lander camera."""
STORED_IMAGE = np.arange(48 * 64, dtype=">i2").reshape(48, 64)


def compute_cahvore_vectors(position, rotation):
    right, down, axis = rotation.T
    return position, axis, 60 * right + 32.5 * axis, 58 * down + 22.5 * axis, axis, (0, -0.05, 0.01), (0, 0, 0)


def write_pds3(path, position, rotation):
    vectors = [
        f"MODEL_COMPONENT_{index} = ({','.join(f'{value:.6g}' for value in vector)})"
        for index, vector in enumerate(compute_cahvore_vectors(position, rotation), 1)
    ]
    label = [
        "PDS_VERSION_ID = PDS3", "RECORD_TYPE = FIXED_LENGTH", "RECORD_BYTES = 2048", "^IMAGE = 3",
        "TARGET_NAME = MARS",
        "GROUP = GEOMETRIC_CAMERA_MODEL", "MODEL_TYPE = CAHVORE", *vectors, "MODEL_COMPONENT_8 = 1.0",
        "MODEL_COMPONENT_9 = 0.0", 'REFERENCE_COORD_SYSTEM_NAME = "MCMF_FRAME"', "END_GROUP = GEOMETRIC_CAMERA_MODEL",
        "OBJECT = IMAGE", "LINES = 48", "LINE_SAMPLES = 64", "SAMPLE_TYPE = MSB_INTEGER", "SAMPLE_BITS = 16",
        "SCALING_FACTOR = 0.5", "OFFSET = 10", "MISSING_CONSTANT = 70", "END_OBJECT = IMAGE", "END", "",
    ]  # fmt: skip
    vicar = f"LBLSIZE=2048 ORIGIN_OFFSET_VECTOR=({format_numbers(position).replace(' ', ',')})"
    path.with_suffix(".IMG").write_bytes(
        "\r\n".join(label).encode().ljust(2048) + vicar.encode().ljust(2048) + STORED_IMAGE.tobytes()
    )


def write_pds4(path, position, rotation):
    def format_vector(name, values):
        return f"<geom:{name}>{''.join(f'<geom:c>{value}</geom:c>' for value in values)}</geom:{name}>"

    names = [f"Vector_{name}" for name in ("Center", "Axis", "Horizontal", "Vertical", "Optical")] + ["Radial_Terms"]
    axes = "".join(
        f"<Axis_Array><axis_name>{name}</axis_name><elements>{count}</elements><sequence_number>{index}</sequence_number></Axis_Array>"
        for name, count, index in (("Line", 48, 1), ("Sample", 64, 2))
    )
    vectors = "".join(map(format_vector, names, compute_cahvore_vectors(position, rotation)))
    path.with_suffix(".dat").write_bytes(STORED_IMAGE.tobytes())
    path.with_suffix(".xml").write_text(f"""<?xml version="1.0" encoding="UTF-8"?>
        <Product_Observational xmlns="http://pds.nasa.gov/pds4/pds/v1" xmlns:geom="http://pds.nasa.gov/pds4/geom/v1">
        <Observation_Area><geom:Camera_Model_Parameters><geom:CAHVOR_Model>
        {vectors}</geom:CAHVOR_Model><geom:Coordinate_Space_Reference>
        <geom:coordinate_space_frame_type>MCMF_FRAME</geom:coordinate_space_frame_type></geom:Coordinate_Space_Reference>
        </geom:Camera_Model_Parameters></Observation_Area><File_Area_Observational>
        <File><file_name>{path.name}.dat</file_name></File><Array_2D_Image><offset unit="byte">0</offset><axes>2</axes>
        <axis_index_order>Last Index Fastest</axis_index_order><Element_Array><data_type>SignedMSB2</data_type>
        <scaling_factor>0.5</scaling_factor><value_offset>10</value_offset></Element_Array>{axes}
        <Special_Constants><missing_constant>70</missing_constant></Special_Constants>
        </Array_2D_Image></File_Area_Observational></Product_Observational>""")


@pytest.mark.parametrize("write_product", [write_pds3, write_pds4])
def test_pds_products_in_a_body_fixed_frame(tmp_path, write_product):
    basis = georeference.create_site(MARS_POSITION[None], "mars")[1].rotation.T
    for index, (position, rotation) in enumerate(zip(POSITIONS - POSITIONS[-1], ROTATIONS, strict=True)):
        write_product(tmp_path / f"frame{index}", MARS_POSITION + basis @ position, basis @ rotation)
    descent = read_descent(tmp_path)
    assert (descent.site.body, np.degrees(descent.site.latitude)) == ("mars", pytest.approx(18.46, abs=0.01))
    np.testing.assert_allclose(descent.frames.positions, POSITIONS - POSITIONS[-1], atol=1e-3)
    assert_true_projections(descent.frames, TIE_POINTS - POSITIONS[-1], 0.15)
    np.testing.assert_array_equal(
        descent.images[0, 1:, 1:, 0], np.where(STORED_IMAGE == 70, np.nan, 0.5 * STORED_IMAGE + 10)[1:, 1:]
    )
    data_path = next(path for path in tmp_path.glob("frame2.*") if path.suffix != ".xml")
    data_path.write_bytes(data_path.read_bytes()[:-999])
    with pytest.raises(UserError, match=r"frame2.*truncated"):
        read_descent(tmp_path)


def test_real_navcam_label_gives_the_sun_and_the_pointing_in_the_site_frame():
    directory = get_shared_path("real/terrain/msl_navcam_pds3")
    frames = open_descent(directory).posed_images.frames
    east, north, up = frames.rotations[0, :, 2]
    # The label's own INSTRUMENT_AZIMUTH and ELEVATION are those of the mast, within a degree of the camera's axis.
    assert np.degrees([np.arctan2(east, north), np.arcsin(up)]) == pytest.approx((87.84, -42.73), abs=1)
    east, north, up = frames.suns[0]
    assert np.degrees([np.arctan2(east, north), np.arcsin(up)]) == pytest.approx((253.99 - 360, 34.3386))
    assert pds_labels.read_image(next(directory.glob("*.IMG"))).shape == (1024, 1024, 1)


def test_json_dialect_gives_the_same_descent(descent_dir, tmp_path):
    document = json.loads((descent_dir / "transforms.json").read_text())
    document["frames"] = [
        frame | {name: str(descent_dir / frame[name]) for name in ("file_path", "mask_path")}
        for frame in document["frames"]
    ]
    text = json.dumps(document | {"fl_x": str(document["fl_x"]).replace(".", ",")}, indent=1)
    text = re.sub(r'"\w+":', lambda key: key[0].upper(), text).replace("\n", "\r\n\r\n")
    (tmp_path / "Transforms.JSON").write_bytes(f"\ufeffMy descent\r\n{text}".encode())
    np.testing.assert_array_equal(read_descent(tmp_path).frames.lenses, read_descent(descent_dir).frames.lenses)
