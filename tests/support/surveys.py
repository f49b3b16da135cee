"""A drone survey with known poses, and writers of the files that other programs make of it."""

import json

import numpy as np
import pycolmap
import pyproj
from PIL import Image
from scipy.spatial.transform import Rotation

_RANDOM = np.random.default_rng(3)
POSITIONS = np.array(
    [(30 * (step - 2) * (-1) ** line, 35 * (line - 1.5), 80) for line in range(4) for step in range(5)]
)
POSITIONS = POSITIONS + _RANDOM.normal(0, 0.5, POSITIONS.shape)
"""Metres east, north and up of a point on level ground."""
ROTATIONS = (Rotation.from_rotvec(_RANDOM.normal(0, 0.03, (20, 3))) * Rotation.from_rotvec([np.pi, 0, 0])).as_matrix()
TIE_POINTS = _RANDOM.uniform(-90, 90, (40, 3)) * (1, 1, 0)
NAMES = [f"shot{index:02d}.jpg" for index in range(20)]
_MODEL_ROTATION, _MODEL_SCALE = Rotation.from_rotvec([0.7, -1.9, 0.4]).as_matrix(), 0.021


def convert_to_model(points):
    return _MODEL_SCALE * (points - (5, -7, 60)) @ _MODEL_ROTATION.T


def convert_to_body_fixed(points, latitude, longitude, height, figure="+ellps=WGS84"):
    """Convert with PROJ's topocentric operation, which the product does not use."""
    pipeline = f"+proj=topocentric {figure} +lat_0={latitude} +lon_0={longitude} +h_0={height}"
    return np.column_stack(pyproj.Transformer.from_pipeline(pipeline).transform(*points.T, direction="INVERSE"))


def convert_to_geodetic(points, latitude, longitude, height, figure="+ellps=WGS84"):
    """Return longitudes, latitudes and heights."""
    body_fixed = convert_to_body_fixed(points, latitude, longitude, height, figure)
    transformer = pyproj.Transformer.from_pipeline(f"+proj=cart {figure}")
    return np.column_stack(transformer.transform(*body_fixed.T, direction="INVERSE"))


def write_image(path, value=128, **save_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (16, 12), value).save(path, **save_options)
    return path


def write_colmap_model(directory, names=NAMES, positions=POSITIONS):
    model = pycolmap.Reconstruction()
    camera = pycolmap.Camera(camera_id=1, model="SIMPLE_PINHOLE", width=16, height=12, params=[10, 8, 6])
    model.add_camera_with_trivial_rig(camera)
    for index, (name, position) in enumerate(zip(names, convert_to_model(positions), strict=False)):
        pose = pycolmap.Rigid3d(np.column_stack([_MODEL_ROTATION @ ROTATIONS[index], position])).inverse()
        model.add_image_with_trivial_frame(pycolmap.Image(name=name, camera_id=1, image_id=index + 1), pose)
    for point in convert_to_model(TIE_POINTS):
        model.add_point3D(point, pycolmap.Track())
    directory.mkdir(parents=True, exist_ok=True)
    model.write_text(directory)
    return model


def write_colmap_project(directory, names=NAMES, positions=POSITIONS):
    for name in names:
        write_image(directory / "images" / name)
    return write_colmap_model(directory / "sparse/0", names, positions)


def write_table(path, header, values, names=NAMES, separator=","):
    rows = (separator.join([name, *map(str, row)]) for name, row in zip(names, values, strict=False))
    path.write_text("\n".join([header, *rows]) + "\n", "utf8")
    return path


def write_transforms(directory, positions, rotations, **entries):
    frames = [
        {
            "file_path": write_image(directory / "images" / name).relative_to(directory).as_posix(),
            "transform_matrix": np.column_stack([rotation * (1, -1, -1), position]).tolist(),
        }
        for name, position, rotation in zip(NAMES, positions, rotations, strict=True)
    ]
    lens = {"w": 16, "h": 12, "fl_x": 10, "cx": 8, "cy": 6}
    (directory / "transforms.json").write_text(json.dumps(lens | entries | {"frames": frames}))


def write_model_transforms(directory, **entries):
    """Write the poses with an arbitrary unit and arbitrary axes."""
    write_transforms(directory, convert_to_model(POSITIONS), _MODEL_ROTATION @ ROTATIONS, **entries)


def assert_true_poses(descent, ground_height=0.0, tolerance=0.03):
    """Check the scale, the orientation and the cameras' heights. The horizontal origin is free."""
    frames = descent.frames
    np.testing.assert_allclose(frames.positions - frames.positions[0], POSITIONS - POSITIONS[0], atol=tolerance)
    np.testing.assert_allclose(frames.rotations, ROTATIONS, atol=tolerance / 30)
    np.testing.assert_allclose(
        descent.site.compute_heights(frames.positions), POSITIONS[:, 2] + ground_height, atol=tolerance
    )


def get_inferences(descent):
    return {inference.parameter: inference.value for inference in descent.manifest.inferences}
