"""The HDF5 file of a scan that `ns-process-data ct` writes."""

from pathlib import Path
from typing import Any

from sciray.formats import hdf5
from sciray.formats.ct.options import ScanOptions
from sciray.xray.geometry import Geometry
from sciray.xray.raw_scan import RawScan
from sciray.xray.scan import Scan

NAME = "sciray HDF5"
OPTIONS = ()
_VECTOR_NAMES = ("sources", "centres", "column_steps", "row_steps")
"""The HDF5 keys, which are the fields of a Geometry."""


def is_recognized(path: Path) -> bool:
    return hdf5.is_sciray_file(path, "scan")


def write_scan(path: Path, scan: Scan) -> None:
    with hdf5.create_sciray_file(path, "scan", scan.notes, scan.manifest) as file:
        file.attrs.update(unit=scan.unit, parallel=scan.geometry.parallel)
        for prefix, views in (("", scan), ("held_out/", scan.held_out)):
            if views is not None:
                file[f"{prefix}projections"] = views.projections
                file.update({prefix + name: getattr(views.geometry, name) for name in _VECTOR_NAMES})
                if views.geometry.view_angles is not None:
                    file[f"{prefix}view_angles"] = views.geometry.view_angles


def read_record(path: Path, options: ScanOptions | None = None) -> RawScan:
    file = hdf5.open_sciray_file(path)
    unit, parallel = hdf5.read_string(file.attrs["unit"]), bool(file.attrs["parallel"])

    def read_geometry(group: Any) -> Geometry:
        sources, centers, column_steps, row_steps = (hdf5.read_values(group[name]) for name in _VECTOR_NAMES)
        view_angles = hdf5.read_values(group["view_angles"]) if "view_angles" in group else None
        shape = group["projections"].shape[1:]
        return Geometry(sources, centers, column_steps, row_steps, shape, parallel, view_angles)

    held_out = None
    if held_out_group := file.get("held_out"):
        held_out = Scan(hdf5.read_values(held_out_group["projections"]), read_geometry(held_out_group), unit)
    manifest, notes = hdf5.read_origin(file)
    return RawScan(
        file["projections"],
        read_geometry(file),
        unit,
        image_type="line-integral",
        held_out=held_out,
        notes=notes,
        manifest=manifest,
    )
