"""`ns-render orbit`. Import this module only after Nerfstudio's render script has loaded."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from nerfstudio.scripts import render
from nerfstudio.utils import install_checks

from sciray.errors import UserError, exit_on_user_error
from sciray.host.xray import scene
from sciray.host.xray.model import XrayModel

_MAX_FRAME_COUNT = 100_000


@dataclass
class RenderOrbit(render.BaseRender):
    """Render one revolution of an X-ray run about its rotation axis, on the scan's detector."""

    seconds: float = 6.0
    """Duration of the video."""
    frame_rate: int = 30
    """Frames per second."""
    output_format: Literal["images", "video"] = "video"
    """Write one image per frame, or a video."""

    @exit_on_user_error()
    def main(self) -> None:
        self._check_values()
        if self.output_format == "video":
            install_checks.check_ffmpeg_installed()
        config, pipeline, _, _ = render.eval_setup(self.load_config, test_mode="inference")
        if not isinstance(pipeline.model, XrayModel):
            raise UserError(
                f"`ns-render orbit` follows a CT scanner, but this is a {config.method_name} run. "
                "Use `interpolate` or `camera-path`."
            )
        metadata, frame_count = pipeline.model.metadata, round(self.seconds * self.frame_rate)
        geometry = metadata.geometry.rotate_to_angles(2 * np.pi * np.arange(frame_count) / frame_count)
        render._render_trajectory_video(
            pipeline,
            scene.to_cameras(geometry, metadata.scene_frame),
            output_filename=self.output_path,
            rendered_output_names=self.rendered_output_names,
            rendered_resolution_scaling_factor=1 / self.downscale_factor,
            seconds=self.seconds,
            output_format=self.output_format,
            image_format=self.image_format,
            jpeg_quality=self.jpeg_quality,
            depth_near_plane=self.depth_near_plane,
            depth_far_plane=self.depth_far_plane,
            colormap_options=self.colormap_options,
        )

    def _check_values(self) -> None:
        if self.seconds <= 0 or not 1 <= self.seconds * self.frame_rate <= _MAX_FRAME_COUNT:
            raise UserError(
                f"--seconds times --frame-rate must be from 1 to {_MAX_FRAME_COUNT}, and both positive, "
                f"not {self.seconds:g} times {self.frame_rate}."
            )
        if self.downscale_factor <= 0:
            raise UserError(f"--downscale-factor must be positive, not {self.downscale_factor:g}.")
