"""`ns-process-data descent`: camera poses from descent or drone images."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sciray.cli.process import ProcessCommand
from sciray.errors import UserError, check_ranges
from sciray.formats import images
from sciray.formats.terrain import exif, image_files, pds, pds_labels, transforms
from sciray.formats.terrain.posed_images import MAX_FRAMES, record_images
from sciray.formats.vertices import write_vertices
from sciray.manifest import Manifest
from sciray.options import reject_options
from sciray.reading.descents import DescentOptions, list_unused_files, load_descent
from sciray.sampling import select_evenly
from sciray.sfm.georeferencing import georeference_poses
from sciray.sfm.pose_estimation import estimate_poses
from sciray.sfm.scale_source import select_telemetry

_POINTS_FILE_NAME = "points.ply"
_MAX_FOCAL_LENGTH_DEVIATION = 0.01
"""Relative, between the tags of two images."""


@dataclass(frozen=True)
class _InputImages:
    """The frames whose poses are estimated."""

    names: list[str]
    files: list[Path]
    masks: list[Path | None]
    is_pds: bool
    encoding: str | None
    all_files: list[Path]
    """With those that exceed `MAX_FRAMES`."""

    def read_image(self, index: int) -> np.ndarray:
        if self.is_pds:
            return pds_labels.read_image(self.files[index])
        return images.read_image(self.files[index], self.encoding, self.masks[index])

    def record_files(self, manifest: Manifest, posed_indices: list[int]) -> Manifest:
        """Return `manifest` with the files of the posed frames as used, and the others as unused."""
        files, masks = [self.files[index] for index in posed_indices], [self.masks[index] for index in posed_indices]
        manifest = record_images(manifest, files, masks, "linear" if self.is_pds else self.encoding)
        if self.is_pds:
            manifest = manifest.with_used_files("image data", pds.list_data_files(files))
        manifest = manifest.with_unused_files("no pose", self.files)
        return manifest.with_unused_files(f"over {MAX_FRAMES} frames", self.all_files)


@dataclass(kw_only=True)
class ProcessDescent(DescentOptions, ProcessCommand):
    """Estimate the poses of descent or drone images by structure from motion, and write a metric transforms.json."""

    focal_length: float | None = None
    """The focal length in pixels. The default is from the EXIF tags."""
    field_of_view: float | None = None
    """The degrees across the image's width, instead of --focal-length."""
    fisheye: bool = False
    """The lens is an equidistant fisheye."""
    distortion: tuple[float, ...] = ()
    """OpenCV's coefficients of a calibrated lens: k1 and k2, and for a fisheye k3 and k4."""
    refine_lens: bool = True
    """Fit the radial distortion in the bundle adjustment, unless --distortion is given."""
    mask_lander: bool = True
    """Mask the regions that are static in the frame, such as the lander's legs."""

    def execute_command(self) -> None:
        self.data.stat()
        self._check_options()
        inputs = self._list_images()
        names = inputs.names
        output_names = [f"frame-{index:03d}.png" for index in range(len(names))]
        mask_names = map(transforms.get_mask_name, output_names)
        self.check_output_paths(transforms.NAME, _POINTS_FILE_NAME, *output_names, *mask_names)
        manifest = Manifest("PDS images" if inputs.is_pds else "images", str(self.data))
        focal_length, manifest = self._determine_focal_length(inputs.files, inputs.read_image(0).shape, manifest)
        select_telemetry(self, self.data, names, inputs.files)  # Raises its errors before the slow step.

        print(
            f"Estimating the poses of {len(names)} frames, with a focal length of {focal_length:.1f} pixels...",
            flush=True,
        )
        posed = estimate_poses(
            names,
            inputs.read_image,
            focal_length,
            fisheye=self.fisheye,
            masks_lander=self.mask_lander,
            distortion=None if self.refine_lens and not self.distortion else self.distortion,
        )
        if self.altitude is not None and posed.names[0] != names[0]:
            raise UserError(
                f"`altitude={self.altitude:g}` is for {names[0]}, which has no pose. Remove that frame, or give "
                "`telemetry`."
            )
        posed_indices = [names.index(name) for name in posed.names]
        posed_files = [inputs.files[index] for index in posed_indices]
        posed = replace(posed, files=posed_files, manifest=inputs.record_files(manifest, posed_indices))
        posed = georeference_poses(posed, self, self.data)
        descent = load_descent(replace(posed, manifest=list_unused_files(posed, self.data)))
        self.report_inputs(descent.manifest, descent.list_warnings())

        descent = replace(
            descent,
            images=descent.images * (np.iinfo(np.uint16).max / np.nanmax(descent.images)),
            names=tuple(output_names[index] for index in posed_indices),
        )
        with self.stage_results() as directory:
            transforms.write_descent(directory, descent)
            write_vertices(directory / _POINTS_FILE_NAME, dict(zip("xyz", np.asarray(posed.tie_points).T, strict=True)))
        print(f"{self.output_dir / transforms.NAME}: {len(descent.names)} frames")

    def _check_options(self) -> None:
        if len(self.distortion) > (4 if self.fisheye else 2) or not all(abs(value) < 10 for value in self.distortion):
            raise UserError(
                "`distortion` takes k1 and k2, and with `fisheye` k3 and k4, each from -10 to 10, not "
                f"{' '.join(f'{value:g}' for value in self.distortion)}."
            )
        if self.focal_length is not None:
            reject_options(self, ["field_of_view"], "with `focal_length`")
        if self.metres_per_unit is not None:
            raise UserError(
                f"`metres_per_unit={self.metres_per_unit:g}` is for a model that is level already, but poses from "
                "images have arbitrary axes. Give `telemetry` or `altitude`."
            )

    def _list_images(self) -> _InputImages:
        labels = pds.list_labels(self.data)
        all_files = labels or image_files.list_images(self.data)
        if len(all_files) < 2:
            raise UserError(f"{self.data} holds {len(all_files)} images, and poses need at least two.")
        if labels:
            pds.reject_encoding(self)
        files = [all_files[index] for index in select_evenly(len(all_files), MAX_FRAMES)]
        root = os.path.commonpath([file.parent for file in files])
        names = [file.relative_to(root).as_posix() for file in files]
        masks: list[Path | None] = [None] * len(files) if labels else image_files.find_masks(names, files)
        return _InputImages(names, files, masks, bool(labels), self.encoding, all_files)

    def _determine_focal_length(
        self, files: list[Path], shape: tuple[int, ...], manifest: Manifest
    ) -> tuple[float, Manifest]:
        """Return the focal length in pixels, and `manifest` with the inference if it comes from the tags."""
        column_count = shape[1]
        if self.focal_length is not None:
            check_ranges(focal_length=(self.focal_length, column_count / 10, 100 * column_count))
            return self.focal_length, manifest
        if self.field_of_view is not None:
            check_ranges(field_of_view=(self.field_of_view, 1, 200 if self.fisheye else 150))
            half_angle = math.radians(self.field_of_view) / 2
            return column_count / 2 / (half_angle if self.fisheye else math.tan(half_angle)), manifest
        if (first := exif.read_focal_length(files[0], shape)) is None:
            raise UserError(
                f"{files[0]} has no tag for the focal length, which nadir views do not determine. Give "
                "`focal_length` in pixels, or `field_of_view`."
            )
        for file in files[1:]:
            other = exif.read_focal_length(file, shape)
            if other and abs(other.pixels / first.pixels - 1) > _MAX_FOCAL_LENGTH_DEVIATION:
                raise UserError(
                    f"the tags give a focal length of {first.pixels:.1f} pixels for {files[0]} and {other.pixels:.1f} "
                    f"for {file.name}. All frames must come from one lens; if they do, give `focal_length`."
                )
        return first.pixels, manifest.with_inference("focal_length", f"{first.pixels:.1f} pixels", first.evidence)
