"""RTK's geometry.xml, with a stack of projections beside it."""

import math
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from sciray.errors import UserError
from sciray.formats import metaimage, text, volumes
from sciray.formats.ct import series
from sciray.formats.ct.vendor_options import VendorOptions
from sciray.manifest import Manifest
from sciray.xray.geometry import Geometry, dot, normalize_vectors
from sciray.xray.grid import Array, Grid, Volume
from sciray.xray.raw_scan import Frames, LazyFrames, RawScan
from sciray.xray.scan import Scan

NAME = "RTK"
OPTIONS = ("images",)
FILE_NAMES = ("geometry.xml", "projections.mha")
_ROOT_TAG = "RTKThreeDCircularGeometry"
_ANGLE_TAGS = ("InPlaneAngle", "OutOfPlaneAngle", "GantryAngle")
_LENGTH_TAGS = (
    "SourceOffsetX",
    "SourceOffsetY",
    "SourceToIsocenterDistance",
    "ProjectionOffsetX",
    "ProjectionOffsetY",
    "SourceToDetectorDistance",
)
_JAW_TAGS = ("CollimationUInf", "CollimationUSup", "CollimationVInf", "CollimationVSup")
_OPEN_JAW = 1e100
"""RTK writes the largest double for a jaw that is absent."""


class _Lengths(NamedTuple):
    """The `_LENGTH_TAGS`, in mm in the frame of the gantry: one view's values, or (views,) arrays."""

    source_x: Any
    source_y: Any
    source_to_isocenter: Any
    detector_x: Any
    detector_y: Any
    source_to_detector: Any
    """0 for a parallel beam."""


def is_recognized(path: Path) -> bool:
    if path.suffix.lower() != ".xml":
        return False
    with path.open("rb") as file:
        return path.name.lower() == FILE_NAMES[0] or _ROOT_TAG.encode() in file.read(4096)


def read_record(path: Path, options: VendorOptions | None = None) -> RawScan:
    from scipy.spatial.transform import Rotation

    angles, lengths, jaws = _read_parameters(path)
    stack_path, manifest = _select_stack(path, options.images if options else None)
    stack = volumes.read_volume(stack_path)
    if len(angles) != len(stack.values):
        raise UserError(f"{path} lists {len(angles)} views, but {stack_path} holds {len(stack.values)}.")
    is_view_parallel = lengths.source_to_detector == 0
    is_parallel = bool(is_view_parallel.all())
    if is_view_parallel.any() and not is_parallel:
        raise UserError(f"{path} gives SourceToDetectorDistance for some views only.")

    # RTK's lengths are in a frame that rotates with the gantry, with the source on its z axis.
    in_plane, view_count = np.array([1.0, 1.0, 0.0]), len(angles)
    if is_parallel:
        sources, depths = np.tile([0.0, 0.0, 1.0], (view_count, 1)), -lengths.source_to_isocenter
    else:
        sources = np.column_stack([lengths.source_x, lengths.source_y, lengths.source_to_isocenter])
        depths = lengths.source_to_isocenter - lengths.source_to_detector
    centers = np.column_stack([lengths.detector_x, lengths.detector_y, depths]) + stack.grid.centre * in_plane
    row_steps, column_steps = (np.tile(step * in_plane, (view_count, 1)) for step in stack.grid.steps[1:])
    gantry_geometry = Geometry(sources, centers, column_steps, row_steps, stack.values.shape[1:], is_parallel)
    rotations = Rotation.from_euler("zxy", angles, degrees=True).as_matrix()
    gantry_angles = angles[:, _ANGLE_TAGS.index("GantryAngle")]
    return RawScan(
        _mask_collimation(stack.values, gantry_geometry, jaws) if (jaws < _OPEN_JAW).any() else stack.values,
        gantry_geometry.apply_transform(rotations).with_view_angles(gantry_angles),
        manifest=manifest,
    )


def _mask_collimation(frames: Frames, gantry_geometry: Geometry, jaws: Array) -> Frames:
    """Return the frames with NaN behind the (views, 4) `jaws`, as rtk::MaskCollimationImageFilter selects them.

    A jaw's position is a distance from the isocentre, in the plane through it that faces the source.
    """
    rows, columns = np.indices(gantry_geometry.shape).reshape(2, -1)

    def read_masked_frame(view: int) -> Array:
        pixels, directions = (vectors[0] for vectors in gantry_geometry[[view]].lines(rows, columns))
        normal = normalize_vectors(gantry_geometry.sources[view])
        u_axis = normalize_vectors(np.cross([0, 1, 0], normal))
        points = pixels - (pixels @ normal / (directions @ normal))[:, None] * directions
        u, v = points @ u_axis, points @ np.cross(normal, u_axis)
        is_open = (np.stack([-u, u, -v, v], -1) < jaws[view]).all(-1)
        return np.where(is_open.reshape(gantry_geometry.shape), frames[view], np.float32(np.nan))

    return LazyFrames(read_masked_frame, len(frames))


def write_scan(directory: Path, scan: Scan) -> None:
    """Write `FILE_NAMES`. RTK's detector is perpendicular to a parallel beam, and has one pixel size for all views."""
    from scipy.spatial.transform import Rotation

    geometry = scan.geometry
    u_axis, normals = normalize_vectors(geometry.column_steps), -geometry.normals
    rotations = np.stack([u_axis, np.cross(normals, u_axis), normals], -1)
    local = geometry.apply_transform(rotations.transpose(0, 2, 1))
    steps = np.stack([[0, 0, 1], local.row_steps[0], local.column_steps[0]])
    is_perpendicular = not geometry.parallel or np.allclose(dot(geometry.sources, normals), 1)
    has_constant_pixels = np.allclose(local.row_steps, steps[1]) and np.allclose(local.column_steps, steps[2])
    if not (is_perpendicular and has_constant_pixels):
        raise UserError("RTK's format cannot hold a pixel size that changes, or a detector oblique to a parallel beam.")

    root = ElementTree.Element(_ROOT_TAG, version="3")
    angles = Rotation.from_matrix(rotations).as_euler("zxy", degrees=True) % 360
    # RTK's projectors start a parallel ray at SourceToIsocenterDistance, which must lie outside the object.
    parallel_source_distance = 10 * float(
        np.linalg.norm(np.abs(local.centres).max(0) + np.abs(steps[1:]).T @ geometry.shape)
    )
    for rotation, view_angles, source, center in zip(rotations, angles, local.sources, local.centres, strict=True):
        if geometry.parallel:
            lengths = _Lengths(0, 0, parallel_source_distance, center[0], center[1], 0)
        else:
            lengths = _Lengths(source[0], source[1], source[2], center[0], center[1], source[2] - center[2])
        view = ElementTree.SubElement(root, "Projection")
        for name, value in zip(_ANGLE_TAGS + _LENGTH_TAGS, (*view_angles, *lengths), strict=True):
            ElementTree.SubElement(view, name).text = repr(float(value))
        matrix = _compute_projection_matrix(rotation, lengths)
        ElementTree.SubElement(view, "Matrix").text = " ".join(map(repr, matrix.ravel().tolist()))
    ElementTree.indent(root)
    body = ElementTree.tostring(root, encoding="unicode")
    (directory / FILE_NAMES[0]).write_text(f'<?xml version="1.0"?>\n<!DOCTYPE RTKGEOMETRY>\n{body}\n')

    shape = scan.projections.shape
    grid = Grid(shape, -(np.array(shape) - 1) / 2 @ steps, steps)
    metaimage.write_volume(directory / FILE_NAMES[1], Volume(scan.projections, grid), "line integrals")


def _compute_projection_matrix(rotation: Array, lengths: _Lengths) -> Array:
    """Return the (3, 4) matrix from homogeneous mm to the detector's mm. RTK checks it against the parameters."""
    source_x, source_y, source_to_isocenter, detector_x, detector_y, source_to_detector = lengths
    shift = np.array([[1, 0, source_x - detector_x], [0, 1, source_y - detector_y], [0, 0, 1]])
    magnification = np.diag([-source_to_detector, -source_to_detector, 1] if source_to_detector else [1, 1, 0])
    from_source = magnification @ np.column_stack([rotation.T, [-source_x, -source_y, -source_to_isocenter]])
    from_source[2, 3] = -source_to_isocenter if source_to_detector else 1
    return shift @ from_source


def _read_parameters(path: Path) -> tuple[Array, _Lengths, Array]:
    """Return (views, 3) degrees, the lengths, and (views, 4) jaw positions. A value holds until the next, as in RTK."""
    root = text.read_xml(path)
    if root.tag != _ROOT_TAG.lower() or root.get("version", "3") not in ("2", "3"):
        raise UserError(f"{path} is not an {_ROOT_TAG} of version 2 or 3.")
    current = dict.fromkeys((name.lower() for name in _ANGLE_TAGS + _LENGTH_TAGS), 0.0)
    jaws = dict.fromkeys((name.lower() for name in _JAW_TAGS), math.inf)
    views = []
    for child in root:
        is_view = child.tag == "projection"
        for element in child if is_view else [child]:
            name = "gantryangle" if element.tag == "angle" else element.tag
            if name in jaws:
                is_open = text.parse_number(element.text or "") > _OPEN_JAW
                jaws[name] = math.inf if is_open else _parse_number(path, element)
            elif name in current:
                current[name] = _parse_number(path, element)
            elif name == "radiuscylindricaldetector" and _parse_number(path, element):
                raise UserError(f"{path} describes a curved detector; only flat ones are supported.")
        if is_view:
            views.append([*current.values(), *jaws.values()])
    if not views:
        raise UserError(f"{path} lists no Projection.")
    angles, lengths, jaw_positions = np.split(np.array(views), [len(_ANGLE_TAGS), len(current)], axis=1)
    return angles, _Lengths(*lengths.T), jaw_positions


def _parse_number(path: Path, element: ElementTree.Element) -> float:
    try:
        return float(np.asarray_chkfinite(text.parse_number(element.text or "")))
    except ValueError:
        raise UserError(f"{path}: {element.tag} is '{element.text}', which is not a number such as 12.5.") from None


def _select_stack(path: Path, pattern: str | None) -> tuple[Path, Manifest]:
    """Return the stack of projections beside `path` whose name is or matches `pattern`, or else the likeliest."""
    stacks = [
        file for file in series.list_directory(path.parent) if volumes.find_format(file) in ("mha", "nrrd", "nifti")
    ]
    if pattern is not None:
        matches = [file for file in stacks if file.name == pattern] or [file for file in stacks if file.match(pattern)]
    else:
        inputs = [file for file in stacks if not file.name.lower().startswith(("volume.", "uncertainty."))] or stacks
        matches = [file for file in inputs if file.name.lower().startswith("proj")] or inputs
    if len(matches) != 1:
        names = ", ".join(file.name for file in matches or stacks) or "none"
        hint = " Choose one with `images`." if stacks else ""
        raise UserError(
            f"one stack of projections, such as {pattern or FILE_NAMES[1]}, must lie beside {path}. "
            f"Found: {names}.{hint}"
        )
    manifest = Manifest().with_used_files("projections", matches)
    if pattern is None and len(stacks) > 1:
        manifest = manifest.with_inference("images", matches[0].name, f"by its name, among {len(stacks)} 3-D images")
    return matches[0], manifest.with_unused_files("not the stack of projections", stacks)
