"""The XML file that Metashape's Export Cameras writes, with its images."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from sciray.errors import UserError, wrap_read_errors
from sciray.formats import text
from sciray.formats.terrain import image_files, posed_images, projections
from sciray.formats.terrain.options import DescentOptions
from sciray.formats.terrain.posed_images import PosedImages
from sciray.terrain import georeference
from sciray.terrain.descent import Frames
from sciray.terrain.lens import Lens
from sciray.terrain.site import Array

NAME = "Metashape"


class _Calibration(NamedTuple):
    lens: Lens
    size: tuple[float, float]
    """The width and height in pixels that the lens is for."""


def is_recognized(path: Path) -> bool:
    return bool(list_candidates(path)) if path.is_dir() else _is_camera_file(path)


def read_record(path: Path, options: DescentOptions) -> PosedImages:
    file = list_candidates(path)[0] if path.is_dir() else path
    with wrap_read_errors(file, NAME):
        return _read_camera_file(file, options.encoding).with_source(NAME, file)


def list_candidates(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob("[!.]*")) if _is_camera_file(path)]


def _is_camera_file(path: Path) -> bool:
    return path.suffix.lower() == ".xml" and all(tag in text.read_signature(path) for tag in ("chunk", "sensors"))


def _read_camera_file(path: Path, encoding: str | None) -> PosedImages:
    """Read the aligned cameras of the largest component of the first chunk."""
    chunks = text.read_xml(path).findall("chunk")
    if not chunks:
        raise KeyError("chunk")
    chunk = chunks[0]
    enabled_cameras = [
        camera for camera in chunk.findall("cameras//camera") if camera.get("enabled", "true") not in ("false", "0")
    ]
    aligned_cameras = [camera for camera in enabled_cameras if camera.find("transform") is not None]
    component_ids = [camera.get("component_id") for camera in aligned_cameras]
    component_id = max(component_ids, key=component_ids.count, default=None)
    cameras = [camera for camera in aligned_cameras if camera.get("component_id") == component_id]
    if len(cameras) < 2:
        raise UserError(f"{len(cameras)} of its cameras are aligned. Heights need at least two.")

    sensors = {sensor.get("id"): sensor for sensor in chunk.findall("sensors/sensor")}
    sensor_ids = [camera.get("sensor_id") for camera in cameras]
    calibrations = {sensor_id: _parse_calibration(sensors[sensor_id]) for sensor_id in dict.fromkeys(sensor_ids)}
    lenses = np.array([calibrations[sensor_id].lens for sensor_id in sensor_ids])
    sizes = [calibrations[sensor_id].size for sensor_id in sensor_ids]
    poses = np.array([_parse_numbers(camera, "transform").reshape(4, 4) for camera in cameras])
    names = [camera.attrib["label"] for camera in cameras]
    files = image_files.locate_images(names, path.parent, max_levels=1)
    frames = Frames(poses[:, :3, 3], poses[:, :3, :3], lenses, None)
    posed = posed_images.open_images(names, frames, files, sizes, encoding)
    if skipped_names := [camera.get("label", "?") for camera in enabled_cameras if camera not in cameras]:
        posed = posed.with_notes(
            f"{len(skipped_names)} cameras are unaligned, in another component or slaves of a rig, and are left out: "
            f"{posed_images.format_names(skipped_names)}."
        )
    if len(chunks) > 1:
        posed = posed.with_notes(f"only the first of the {len(chunks)} chunks is read.")

    components = [element for element in chunk.findall("components/component") if element.get("id") == component_id]
    transforms = [transform for parent in (chunk, *components) for transform in parent.findall("transform[scale]")]
    return _transform_to_world(posed, transforms[0], chunk.findtext("reference", "").strip()) if transforms else posed


def _transform_to_world(posed: PosedImages, transform: Element, reference: str) -> PosedImages:
    """Apply the chunk's `transform`. It leads to body-fixed metres unless the WKT `reference` is a local system."""
    rotation, scale = _parse_numbers(transform, "rotation").reshape(3, 3), _parse_numbers(transform, "scale").item()
    origin = -rotation.T @ _parse_numbers(transform, "translation") / scale
    posed = posed.apply_transform(georeference.Similarity(rotation, origin, scale))
    positions = posed.frames.positions
    if reference and not reference.upper().startswith(("LOCAL_CS", "ENGCRS")):
        crs = projections.parse_crs(reference)
        radius = crs.ellipsoid.semi_major_metre
        # A chunk may name a CRS and still not be referenced.
        if np.linalg.norm(positions, axis=1).min() < radius / 2:
            return posed
        site, to_site = georeference.create_site(positions, projections.find_body(crs), radius)
        return replace(posed.apply_transform(to_site), site=site, is_metric=True)
    # Metashape writes locked="false" on a transform that it has not fitted to any reference.
    is_arbitrary = all(element.get("locked") == "false" for element in transform) and scale == 1
    return replace(posed, is_metric=not is_arbitrary or bool(georeference.find_body_at(positions)))


def _parse_numbers(parent: Element, tag: str) -> Array:
    return np.asarray_chkfinite([text.parse_number(word) for word in parent.findtext(tag, "missing").split()])


def _parse_calibration(sensor: Element) -> _Calibration:
    sensor_type, label = sensor.get("type", "frame"), sensor.get("label")
    if sensor_type not in ("frame", "fisheye", "equidistant_fisheye"):
        raise UserError(f"the sensor {label} must be a frame or fisheye camera, and is {sensor_type}.")
    calibrations = sorted(sensor.findall("calibration"), key=lambda element: element.get("class") != "adjusted")
    calibration = calibrations[0] if calibrations else Element("calibration")

    def get_value(tag: str, default: float = 0.0) -> float:
        return float(np.asarray_chkfinite(text.parse_number(calibration.findtext(tag, str(default)))))

    resolution = [*calibration.findall("resolution"), *sensor.findall("resolution")][0]
    width, height = float(resolution.attrib["width"]), float(resolution.attrib["height"])
    if calibration.find("fx") is not None:  # Before version 1.2, the principal point is measured from the corner.
        fx, fy, cx, cy = (get_value(tag) for tag in ("fx", "fy", "cx", "cy"))
    else:
        f = get_value("f")
        fx, fy = (f + get_value("b1"), f) if f else _get_nominal_focal_lengths(sensor)
        cx, cy = width / 2 + get_value("cx"), height / 2 + get_value("cy")
    if not (fx > 0 and fy > 0):
        raise UserError(f"the sensor {label} has no calibrated f, and no focal_length with a pixel_width.")
    skew = get_value("b2", get_value("skew"))
    if abs(skew) * height / 2 / fy > max(height / 1000, 1):
        raise UserError(f"the sensor {label} has too large a skew, b2 = {skew:g}. Optimise the cameras without b2.")
    k1, k2, k3, k4 = (get_value(tag) for tag in ("k1", "k2", "k3", "k4"))
    # Metashape's p1 is OpenCV's p2.
    p1, p2 = get_value("p2"), get_value("p1")
    lens = Lens(fx, fy, cx, cy, k1, k2, k3, k4, p1, p2, fisheye=float(sensor_type != "frame"))
    return _Calibration(lens.with_max_radius(), (width, height))


def _get_nominal_focal_lengths(sensor: Element) -> tuple[float, float]:
    """Return fx and fy in pixels, or zeros, for a sensor that is fixed by its focal length and pixel size in mm."""
    properties = {
        element.get("name"): text.parse_number(element.get("value", "")) for element in sensor.findall("property")
    }
    focal_length, width = properties.get("focal_length", 0), properties.get("pixel_width", 0)
    height = properties.get("pixel_height", width)
    return (focal_length / width, focal_length / height) if width > 0 and height > 0 else (0.0, 0.0)
