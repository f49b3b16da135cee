"""A volume as a DICOM series, one file for each slice. The scan's frame is the patient coordinate system."""

import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats.header_text import truncate_utf8
from sciray.xray.grid import AnyVolume, Grid, Volume

SUFFIXES = (".dicom",)
_MAX_STORED_VALUE = 32767
_MAX_DESCRIPTION_BYTES = 64
_MAX_RELATIVE_GAP_RANGE = 0.1
"""The range of the distances between slices, as a fraction of their mean."""


def write_volume(path: Path, volume: AnyVolume, description: str) -> None:
    """Create the directory `path`, with the values quantised to 16 bits. Hounsfield units stay integers if they fit."""
    from pydicom import Dataset, uid
    from pydicom.dataset import FileMetaDataset

    grid = volume.grid
    if volume.unit != "mm":
        raise UserError(f"DICOM needs a grid in mm, but its unit is {volume.unit}. `mm_per_unit` sets a scan's scale.")
    if not np.allclose(grid.axes @ grid.axes.T, np.eye(3), atol=1e-5):
        raise UserError(f"DICOM needs a grid with orthogonal axes, not {grid.axes.round(5).tolist()}.")
    max_magnitude = max(float(np.abs(slab).max()) for slab in volume.iterate_slabs())
    rescale_slope, is_hounsfield = max(max_magnitude, 1e-30) / _MAX_STORED_VALUE, "Hounsfield" in description
    if is_hounsfield:
        rescale_slope = max(rescale_slope, 1)
    series_attributes = _create_series_attributes(grid, description) | {
        "RescaleSlope": _format_decimals(rescale_slope),
        "RescaleIntercept": 0,
        "RescaleType": "HU" if is_hounsfield else "US",
    }
    path.mkdir()
    slices = (values for slab in volume.iterate_slabs() for values in slab)
    for index, values in enumerate(slices):
        image = Dataset()
        image.update(series_attributes)
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = _format_decimals(*grid.positions(np.array([index, 0, 0])))
        image.set_pixel_data(np.rint(values / rescale_slope).astype(np.int16), "MONOCHROME2", 16)
        image.save_as(path / f"{index + 1:05d}.dcm", enforce_file_format=True)


def _format_decimals(*values: float) -> list[str]:
    """Return DICOM decimal strings, which have at most 16 characters."""
    from pydicom.valuerep import format_number_as_ds

    return [format_number_as_ds(float(value)) for value in values]


def _create_series_attributes(grid: Grid, description: str) -> dict[str, Any]:
    from pydicom import uid

    now = datetime.now()
    return {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": uid.CTImageStorage,
        **{f"{name}UID": uid.generate_uid() for name in ("StudyInstance", "SeriesInstance", "FrameOfReference")},
        **dict.fromkeys(("PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName"), ""),
        **dict.fromkeys(("Laterality", "AccessionNumber", "PatientPosition", "PositionReferenceIndicator"), ""),
        **dict.fromkeys(("KVP", "AcquisitionNumber"), None),
        # A DICOMDIR needs both. An archive merges all studies that share a PatientID.
        "PatientID": f"sciray-{uuid.uuid4().hex[:12]}",
        "StudyID": "1",
        "StudyDate": f"{now:%Y%m%d}",
        "StudyTime": f"{now:%H%M%S}",
        "Modality": "CT",
        "Manufacturer": "sciray",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "SeriesNumber": 1,
        "SeriesDescription": truncate_utf8(description.replace("\\", "/"), _MAX_DESCRIPTION_BYTES),
        "ImageOrientationPatient": _format_decimals(*grid.axes[2], *grid.axes[1]),
        "PixelSpacing": _format_decimals(*grid.spacing[1:]),
        "SliceThickness": _format_decimals(grid.spacing[0]),
    }


def read_grid(path: Path) -> Grid:
    _, grid = _read_series(path)
    return grid


def read_volume(path: Path) -> Volume:
    """Return the one series in the directory `path`, in its rescaled values."""
    import pydicom
    from pydicom.pixels import apply_modality_lut

    files, grid = _read_series(path)
    values = np.empty(grid.shape, np.float32)
    for index, file in enumerate(files):
        image = pydicom.dcmread(file)
        values[index] = apply_modality_lut(image.pixel_array, image)
    return Volume(values, grid)


def _read_series(directory: Path) -> tuple[list[Path], Grid]:
    """Return the files in the order of their slices, and their grid."""
    import pydicom
    from pydicom.misc import is_dicom

    files = sorted(file for file in directory.iterdir() if file.is_file() and is_dicom(file))
    headers = {file: pydicom.dcmread(file, stop_before_pixels=True) for file in files}
    files = [file for file in files if "ImagePositionPatient" in headers[file]]
    series_count = len({headers[file].get("SeriesInstanceUID") for file in files})
    if series_count != 1:
        raise UserError(f"{directory} must hold one DICOM series of single slices, but holds {series_count}.")
    first = headers[files[0]]
    along_row, along_column = np.array(first.ImageOrientationPatient, float).reshape(2, 3)
    normal = np.cross(along_row, along_column)
    files.sort(key=lambda file: np.array(headers[file].ImagePositionPatient, float) @ normal)
    # The instance numbers keep the handedness of the grid that was written.
    if (headers[files[0]].get("InstanceNumber") or 0) > (headers[files[-1]].get("InstanceNumber") or 0):
        files.reverse()
    positions = np.array([headers[file].ImagePositionPatient for file in files], float)
    slice_step = normal * float(first.get("SliceThickness") or 1)
    if len(files) > 1:
        gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)
        if not np.ptp(gaps) < _MAX_RELATIVE_GAP_RANGE * gaps.mean():
            raise UserError(
                f"the slices in {directory} are {gaps.min():g} to {gaps.max():g} mm apart. Is one missing or repeated?"
            )
        slice_step = (positions[-1] - positions[0]) / (len(files) - 1)
    row_spacing, column_spacing = np.array(first.PixelSpacing, float)
    steps = np.array([slice_step, row_spacing * along_column, column_spacing * along_row])
    return files, Grid((len(files), first.Rows, first.Columns), positions[0], steps)
