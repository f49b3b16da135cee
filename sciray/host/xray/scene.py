"""Conversions between a CT scan's geometry and Nerfstudio's scene coordinates, cameras and rays.

In scene coordinates the rotation axis is z, and the field of view lies within [-1, 1]. The scene frame is a `Grid`
whose voxel indices are those coordinates, so that every change of frame is a change of grid.
"""

import numpy as np
import torch
from nerfstudio.cameras.cameras import Cameras, CameraType
from nerfstudio.cameras.rays import RayBundle
from torch import Tensor

from sciray.xray import diagnostics
from sciray.xray.geometry import Geometry, dot, normalize_vectors
from sciray.xray.grid import Array, Grid
from sciray.xray.projector import Rays

_PARALLEL_CAMERA_DISTANCE = 4.0
"""From the scene's origin to an orthographic camera, in scene units."""


def compute_scene_frame(geometry: Geometry) -> Grid:
    """Return the grid whose voxel indices are the scene coordinates of a scan with `geometry`."""
    radius, min_height, max_height = diagnostics.compute_field_of_view(geometry)
    return Grid((1, 1, 1), geometry.orbit.center, geometry.orbit.axes * max(radius, -min_height, max_height))


def is_mirrored(geometry: Geometry) -> bool:
    """Return whether the columns run from right to left, seen from the source with the first row on top."""
    return bool(dot(np.cross(geometry.column_steps, geometry.row_steps), geometry.beams).mean() < 0)


def to_camera_orientation(images: Array, geometry: Geometry) -> Array:
    """Return (..., rows, columns) images as their cameras record them. A camera cannot mirror, so rows may flip."""
    return images[..., ::-1, :] if is_mirrored(geometry) else images


def to_cameras(geometry: Geometry, scene_frame: Grid) -> Cameras:
    """Return one camera per view, whose rays are those of the pixels of `to_camera_orientation`.

    The principal point and the pose account for any detector offset and tilt.
    """
    to_scene = np.linalg.inv(scene_frame.steps).T
    views = geometry.apply_transform(to_scene, -to_scene @ scene_frame.origin)
    down = -views.row_steps if is_mirrored(geometry) else views.row_steps
    right = views.column_steps
    if views.parallel:
        forward = views.beams
        right, down = (steps - dot(steps, forward)[:, None] * forward for steps in (right, down))
        positions = views.centres - (dot(views.centres, forward) + _PARALLEL_CAMERA_DISTANCE)[:, None] * forward
        focal_lengths: Array = np.ones(len(views))
    else:
        forward = views.normals
        positions = views.sources
        focal_lengths = dot(views.beams, forward)
    pixel_widths, pixel_heights = np.linalg.norm(right, axis=1), np.linalg.norm(down, axis=1)
    x_axes = normalize_vectors(right)
    row_count, column_count = geometry.shape
    return Cameras(
        _to_tensor(np.stack([x_axes, np.cross(x_axes, forward), -forward, positions], -1)),
        fx=_to_tensor(focal_lengths / pixel_widths),
        fy=_to_tensor(focal_lengths / pixel_heights),
        cx=_to_tensor(column_count / 2 + dot(positions - views.centres, right) / pixel_widths**2),
        cy=_to_tensor(row_count / 2 + dot(positions - views.centres, down) / pixel_heights**2),
        width=column_count,
        height=row_count,
        camera_type=CameraType.ORTHOPHOTO if views.parallel else CameraType.PERSPECTIVE,
    )


def to_geometry(camera: Cameras, scene_frame: Grid) -> Geometry | None:
    """Invert `to_cameras` for one camera. Return None if no flat detector has its rays, as with lens distortion."""
    camera_type, distortion = CameraType(int(camera.camera_type)), camera.distortion_params
    is_distorted = distortion is not None and distortion.any()
    if is_distorted or camera_type not in (CameraType.PERSPECTIVE, CameraType.ORTHOPHOTO):
        return None
    right, up, back, position = camera.camera_to_worlds.view(3, 4).T.double().cpu().numpy()[:, None]
    row_count, column_count = int(camera.height), int(camera.width)
    column_step, row_step = right / float(camera.fx), -up / float(camera.fy)
    column_offset, row_offset = column_count / 2 - float(camera.cx), row_count / 2 - float(camera.cy)
    detector_center = position - back + column_offset * column_step + row_offset * row_step
    is_parallel = camera_type == CameraType.ORTHOPHOTO
    source = back if is_parallel else position
    view = Geometry(source, detector_center, column_step, row_step, (row_count, column_count), is_parallel)
    return view.apply_transform(scene_frame.steps.T, scene_frame.origin)


def to_ray_bundle(rays: Rays, grid: Grid, scene_frame: Grid) -> RayBundle:
    """Convert rays in the voxel indices of `grid`, with t in mm, to scene coordinates with unit directions."""
    scene_rays = rays.convert_to_grid(grid, scene_frame)
    directions = scene_rays.directions * scene_frame.spacing[0]
    return RayBundle(scene_rays.origins, directions, pixel_area=directions.new_zeros(1, 1))


def to_grid_rays(bundle: RayBundle, scene_frame: Grid, grid: Grid) -> Rays:
    """Invert `to_ray_bundle`. The rays are flattened."""
    scene_rays = Rays(bundle.origins.reshape(-1, 3), bundle.directions.reshape(-1, 3) / scene_frame.spacing[0])
    return scene_rays.convert_to_grid(scene_frame, grid)


def _to_tensor(values: Array) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)
