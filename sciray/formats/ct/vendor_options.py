"""Read options that override what the readers of scanner and beamline formats infer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sciray.errors import UserError
from sciray.formats.ct.acquisition_options import AcquisitionOptions
from sciray.manifest import Manifest

RotationDirection = Literal["anticlockwise", "clockwise"]


@dataclass(kw_only=True)
class VendorOptions(AcquisitionOptions):
    """Each reader lists the names that it accepts in its `OPTIONS`."""

    rotation_direction: RotationDirection | None = None
    """SkyScan, Waygate, Zeiss and HDF5 scans: the sample's rotation as the angle increases, seen from above."""
    angle_source: Literal["measured", "nominal"] | None = None
    """Nikon and Waygate scans: the angles of the .ang, _ctdata.txt or .pcp file, or those of the header's step."""
    view_shifts: Literal["apply", "ignore"] | None = None
    """Zeiss and NXtomo scans: whether to use the shift that the file stores for each view. The default is to apply."""
    entry: str | None = None
    """The path of the scan inside a NeXus or MAT file that holds several."""
    sweep_views: int | None = None
    """HDF5 scans that repeat their angles: the number of views in one sweep."""
    sweep: int | None = None
    """HDF5 scans that repeat their angles: the sweep to read, counted from 0."""

    def select_angle_file(self, file: Path | None, expected_name: str) -> tuple[Path | None, Manifest]:
        """Return the `file` of measured angles unless there is none or `angle_source` rejects it, and its manifest."""
        if file is None:
            if self.angle_source is not None:
                raise UserError(f"`angle_source` has no effect, since there is no {expected_name} beside it.")
            return None, Manifest()
        if self.angle_source == "nominal":
            return None, Manifest().with_unused_files("`angle_source='nominal'` is set", [file])
        return file, Manifest().with_used_files("angles", [file])

    def resolve_rotation_sign(
        self, default: RotationDirection, evidence: str, manifest: Manifest
    ) -> tuple[int, Manifest]:
        """Return 1 for anticlockwise or -1 for clockwise, and the manifest, which records `default` if it is used."""
        if self.rotation_direction is None:
            manifest = manifest.with_inference("rotation_direction", default, evidence)
        direction = self.rotation_direction or default
        return (1 if direction == "anticlockwise" else -1), manifest
