"""The camera geometry in a PDS3 or PDS4 label, and the image that it describes."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from sciray.errors import UserError
from sciray.formats import text
from sciray.terrain.cahvor import Cahvor
from sciray.terrain.site import Array

SITE_FRAME = "SITE_FRAME"
"""The prefix of a rover's site frames, whose axes are north, east and down."""
_NO_MODEL_MESSAGE = "it has no CAHVOR camera model. `ns-process-data descent` estimates poses for such frames."
_IS_REVERSED = {
    **dict.fromkeys(("forward", "frombase", "referencetopresent"), False),
    **dict.fromkeys(("reverse", "towardbase", "presenttoreference"), True),
}
"""By the value of PDS4's rotation_direction."""
_MISSING_VALUE_KEYS = ("missing_constant", "invalid_constant")
_LINEARITY_BY_CAHVORE_TYPE = {1: 1.0, 2: 0.0}
"""Perspective and fisheye. Type 3 states its linearity."""
_PDS4_VECTOR_TAGS = (
    "vector_center",
    "vector_axis",
    "vector_horizontal",
    "vector_vertical",
    "vector_optical",
    "radial_terms",
)
_VICAR_OFFSET = re.compile(rb"ORIGIN_OFFSET_VECTOR\s*=\s*\(([-+\d.eE]+,[-+\d.eE ]+,[-+\d.eE ]+)\)")
_MAX_VICAR_HEADER_BYTES = 2**17


@dataclass(frozen=True)
class FrameDefinition:
    """The rigid transform from a coordinate frame to its parent."""

    parent: str
    offset: Array
    """(3,) metres."""
    quaternion: Array
    """w, x, y and z."""


@dataclass(frozen=True)
class Label:
    camera: Cahvor
    frame: str
    """The coordinate frame of the camera model. A site frame's name has its index, as in SITE_FRAME_61."""
    frame_definitions: dict[str, FrameDefinition]
    suns: dict[str, tuple[float, float]]
    """The Sun's azimuth and elevation in degrees, by the frame that they refer to."""
    target: str
    shape: tuple[int, int]
    """The image's rows and columns."""


def read_label(path: Path) -> Label:
    is_pds4 = path.suffix.lower() in (".xml", ".lblx")
    return _parse_pds4_label(text.read_xml(path)) if is_pds4 else _read_pds3_label(path)


def read_image(path: Path) -> Array:
    """Return (rows, columns, 1 or 3) float32, scaled as the label at `path` states, and NaN where it is missing."""
    product = _open_product(path)
    names = [name for name in product.keys() if "label" not in name.lower() and "header" not in name.lower()]  # noqa: SIM118
    names.sort(key=lambda name: name != "IMAGE")  # A label may point to its documentation first.
    try:
        stored = product[names[0]] if names else None
    except ValueError:
        stored = None
    if not isinstance(stored, np.ndarray):
        raise UserError(f"the image of {path} is missing, damaged or truncated. Copy it again.")
    if product.standard == "PDS3":
        entries = {name.lower(): value for name, value in product.metablock_(names[0]).items()}
        offset = entries.get("offset", 0)
    else:
        elements = text.read_xml(path).iterfind(".//file_area_observational//*")
        entries = {element.tag: text.parse_number(element.text or "") for element in elements}
        offset = entries.get("value_offset", 0)
    missing_values = [entries[key] for key in _MISSING_VALUE_KEYS if isinstance(entries.get(key), int | float)]
    values = stored * _strip_unit(entries.get("scaling_factor", 1)) + _strip_unit(offset)
    values = np.where(np.isin(stored, missing_values), np.nan, values).astype(np.float32)
    channel_count = 3 if values.ndim == 3 and len(values) >= 3 else 1
    return np.moveaxis(values.reshape(-1, *values.shape[-2:])[:channel_count], 0, 2)


def _open_product(path: Path) -> Any:
    import pdr

    warnings.filterwarnings("ignore", module="pdr")
    return pdr.read(str(path), skip_existence_check=True)


def _strip_unit(value: Any) -> Any:
    """Return a float or an array. pdr represents a value with a unit as a mapping."""
    if isinstance(value, tuple | list):
        return np.array([_strip_unit(item) for item in value])
    return float(value["value"] if isinstance(value, Mapping) else value)


def _create_camera(vectors: list[Array], cahvore_parameters: list[float]) -> Cahvor:
    """`vectors` holds C, A, H and V, and may hold O and R. `cahvore_parameters` is empty, or the type and linearity."""
    center, axis, horizontal, vertical = vectors[:4]
    optical = vectors[4] if len(vectors) > 4 else axis
    radial = vectors[5] if len(vectors) > 5 else np.zeros(3)
    linearity = 1.0
    if cahvore_parameters:
        linearity = _LINEARITY_BY_CAHVORE_TYPE.get(round(cahvore_parameters[0]), cahvore_parameters[-1])
    return Cahvor(center, axis / np.linalg.norm(axis), horizontal, vertical, optical, radial, linearity)


def _is_rounded_copy(rounded: Array, exact: Array) -> bool:
    """A label's camera centre has six digits, which resolve only metres at the radius of a planet."""
    return np.allclose(exact, rounded, rtol=1e-5, atol=0)


def _read_pds3_label(path: Path) -> Label:
    label = _open_product(path).metadata
    groups = {name: value for name, value in label.items() if isinstance(value, Mapping)}
    model = next((group for group in groups.values() if "MODEL_COMPONENT_4" in group), None)
    if model is None:
        raise UserError(_NO_MODEL_MESSAGE)
    # The components are C, A, H, V, O, R, E, the CAHVORE type and its parameter.
    components = [_strip_unit(model[key]) for number in range(1, 10) if (key := f"MODEL_COMPONENT_{number}") in model]
    components[0] = _read_exact_center(components[0], path)

    frame_definitions, suns = {}, {}
    for name, group in groups.items():
        if "COORDINATE_SYSTEM_NAME" in group:
            frame_definitions[_get_pds3_frame(label, group, "COORDINATE_SYSTEM")] = FrameDefinition(
                _get_pds3_frame(label, group),
                _strip_unit(group["ORIGIN_OFFSET_VECTOR"]),
                _strip_unit(group["ORIGIN_ROTATION_QUATERNION"]),
            )
        has_sun = "SOLAR_AZIMUTH" in group and not isinstance(group["SOLAR_AZIMUTH"], str)  # A string is "N/A".
        has_frame = "REFERENCE_COORD_SYSTEM_NAME" in group
        if has_sun and (has_frame or name.startswith(("SITE", "DERIVED_IMAGE"))):
            frame_name = _get_pds3_frame(label, group) if has_frame else SITE_FRAME
            suns[frame_name] = _strip_unit(group["SOLAR_AZIMUTH"]), _strip_unit(group["SOLAR_ELEVATION"])
    return Label(
        camera=_create_camera(components[:6], components[7:]),
        frame=_get_pds3_frame(label, model),
        frame_definitions=frame_definitions,
        suns=suns,
        target=str(label.get("TARGET_NAME", "")),
        shape=(groups["IMAGE"]["LINES"], groups["IMAGE"]["LINE_SAMPLES"]),
    )


def _get_pds3_frame(label: Any, group: Any, key_prefix: str = "REFERENCE_COORD_SYSTEM") -> str:
    """Return the name of the frame that `group` refers to or, with the prefix COORDINATE_SYSTEM, defines."""
    name = group[f"{key_prefix}_NAME"].upper()
    if name != SITE_FRAME:
        return name
    if f"{key_prefix}_INDEX" in group:
        return f"{name}_{np.ravel(group[f'{key_prefix}_INDEX'])[0]}"
    # Malin Space Science Systems omits the index. A site refers to the previous site, and all else to the current one.
    site_index = int(np.ravel(group.get("COORDINATE_SYSTEM_INDEX", label.get("ROVER_MOTION_COUNTER", 0)))[0])
    is_previous = key_prefix != "COORDINATE_SYSTEM" and str(group.get("COORDINATE_SYSTEM_NAME")).upper() == name
    return f"{name}_{site_index - 1 if is_previous else site_index}"


def _read_exact_center(center: Array, path: Path) -> Array:
    """Return the camera's `center` with the full precision of the VICAR header in the file, if that has it."""
    with path.open("rb") as file:
        matches = _VICAR_OFFSET.findall(file.read(_MAX_VICAR_HEADER_BYTES))
    offsets = (np.array(match.split(b","), float) for match in reversed(matches))
    return next((offset for offset in offsets if _is_rounded_copy(center, offset)), center)


def _parse_pds4_label(root: Element) -> Label:
    parameters = root.find(".//camera_model_parameters")
    models = [] if parameters is None else [element for element in parameters if element.tag.startswith("cahv")]
    if parameters is None or not models:
        raise UserError(_NO_MODEL_MESSAGE)
    model = models[0]
    vectors = [_parse_vector(model, tag) for tag in _PDS4_VECTOR_TAGS if model.find(tag) is not None]
    cahvore_elements = [*model.findall("cahvore_model_type"), *model.findall("cahvore_model_parameter")]
    frame_definitions = {
        _get_pds4_frame(element, "coordinate_space_present"): FrameDefinition(
            _get_pds4_frame(element), _parse_vector(element, "vector_origin_offset"), _parse_quaternion(element)
        )
        for element in root.iter("coordinate_space_definition")
    }
    offsets = [definition.offset for definition in frame_definitions.values()]
    vectors[0] = next((offset for offset in offsets if _is_rounded_copy(vectors[0], offset)), vectors[0])
    suns = {
        _get_pds4_frame(element): (
            float(element.findtext("solar_azimuth", "")),
            float(element.findtext("solar_elevation", "")),
        )
        for element in root.iterfind(".//derived_geometry[solar_azimuth]")
    }
    axis_sizes = {
        axis.findtext("axis_name", "").lower(): int(axis.findtext("elements", "")) for axis in root.iter("axis_array")
    }
    return Label(
        camera=_create_camera(vectors, [float(element.text or "") for element in cahvore_elements]),
        frame=_get_pds4_frame(parameters),
        frame_definitions=frame_definitions,
        suns=suns,
        target=root.findtext(".//target_identification/name", ""),
        shape=(axis_sizes["line"], axis_sizes["sample"]),
    )


def _get_pds4_frame(parent: Element, tag: str = "coordinate_space_reference") -> str:
    """Return the name of the frame under `tag`. Only a site frame keeps its index."""
    name = parent.findtext(f"{tag}//local_identifier_reference")
    if not name:
        frame_type = parent.findtext(f"{tag}//coordinate_space_frame_type")
        index = parent.findtext(f"{tag}//index_value_number")
        name = f"{frame_type}" if index is None else f"{frame_type}_{index}"
    match = re.match(r"SITE_FRAME_\d+|\D*[A-Z]", name.upper())
    return match[0] if match else ""


def _parse_vector(parent: Element, tag: str) -> Array:
    return np.array([float(element.text or "") for element in parent.findall(f"{tag}/*")[:3]])


def _parse_quaternion(definition: Element) -> Array:
    """Return w, x, y and z of the rotation that takes coordinates in the defined frame to its reference frame."""
    tags = ("qcos", "qsin1", "qsin2", "qsin3")
    quaternion = np.array([float(definition.findtext(f"quaternion_plus_direction/{tag}", "")) for tag in tags])
    direction = definition.findtext("quaternion_plus_direction/rotation_direction", "Forward")
    if (is_reversed := _IS_REVERSED.get(text.normalize_name(direction))) is None:
        raise UserError(
            f'the rotation_direction "{direction}" is not one that PDS4 defines, such as Forward or Reverse.'
        )
    return quaternion * (1, -1, -1, -1) if is_reversed else quaternion
