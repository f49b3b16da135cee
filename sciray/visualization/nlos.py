"""Figures of a hidden scene, of the classical solutions for the same capture, and of the residuals."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from sciray.metadata import describe_capture
from sciray.nlos import solvers
from sciray.nlos.capture import METERS_PER_PICOSECOND, Array, Capture, Hidden
from sciray.visualization import figures
from sciray.visualization.figures import ColorScale, Tile
from sciray.visualization.report import Section

NETWORK_LABEL = "Network"
BRIGHTNESS_SCALE = ColorScale("Relative brightness", 0, 1)

type _Solver = Callable[[Capture, torch.device], tuple[Hidden, tuple[str, ...]]]

_CONFOCAL_BASELINES: dict[str, _Solver] = {"LCT": solvers.reconstruct_lct, "f-k": solvers.reconstruct_fk}
_NONCONFOCAL_BASELINES: dict[str, _Solver] = {"RSD": solvers.reconstruct_rsd}


@dataclass(frozen=True)
class NlosVisualizer:
    result: Hidden
    capture: Capture
    """The capture as it was read."""
    preprocessed_capture: Capture
    """The network's input."""
    predict_counts: Callable[[], Array]
    """Returns the forward model's counts for the result, with the shape of the preprocessed ones."""
    device: torch.device
    _classical_scenes: dict[str, Hidden] = field(default_factory=dict)

    def with_cache_from(self, previous: "NlosVisualizer") -> "NlosVisualizer":
        """Return this visualiser with the classical solutions of `previous`, which has the same capture."""
        return replace(self, _classical_scenes=previous._classical_scenes)

    @property
    def solver_labels(self) -> list[str]:
        return [*self._baselines, NETWORK_LABEL]

    @property
    def bin_times_ns(self) -> Array:
        """The time from the wall at each bin of the preprocessed capture."""
        return self.preprocessed_capture.path_lengths / METERS_PER_PICOSECOND / 1000

    @cached_property
    def depth_scale(self) -> ColorScale:
        scale = ColorScale.from_values("Depth, m", self.result.depth, "turbo_r", None)
        margin = max(0.1 * (scale.high - scale.low), 2 * self.result.slices.step)
        return replace(scale, low=scale.low - margin, high=scale.high + margin)

    def get_scene(self, label: str) -> Hidden:
        """Return the scene of one of `solver_labels`. A classical solver runs on first use."""
        if label == NETWORK_LABEL:
            return self.result
        if label not in self._classical_scenes:
            self._classical_scenes[label], _ = self._baselines[label](self.capture, self.device)
        return self._classical_scenes[label]

    def plot_comparison(self, *, of_depth: bool = False, inches: float = 3.3) -> bytes:
        """Return a PNG of each solver's intensity image or depth map."""
        tiles = []
        for label in self.solver_labels:
            scene = self.get_scene(label)
            values, scale = (scene.depth, self.depth_scale) if of_depth else (scene.intensity, BRIGHTNESS_SCALE)
            # The classical solvers may have kept a finer grid.
            stride = max(round(self.result.wall.mean_pitch / scene.wall.mean_pitch), 1)
            tiles.append(Tile(label, values[::stride, ::stride], scale))
        return figures.plot_tiles(tiles, self.result.wall.pitch, "m", inches=inches)

    def create_sections(self) -> list[Section]:
        return [
            Section(
                "What was read and corrected",
                "Lengths are in metres.",
                metadata=describe_capture(self.capture),
                notes=self.preprocessed_capture.notes,
            ),
            Section(
                "The result, beside the classical ones",
                "The network completes surfaces that tilt too far to return light to the wall. "
                "A detail is reliable where another solver shows it too.",
                [self.plot_comparison(), self.plot_comparison(of_depth=True)],
            ),
            self._create_residual_section(),
        ]

    @property
    def _baselines(self) -> dict[str, _Solver]:
        return _CONFOCAL_BASELINES if self.capture.wall.is_confocal else _NONCONFOCAL_BASELINES

    def _create_residual_section(self) -> Section:
        capture = self.preprocessed_capture
        measured, predicted = capture.counts, self.predict_counts()
        row, _ = np.unravel_index(predicted.sum(2).argmax(), capture.wall.shape)
        count_scale = ColorScale.from_values("Counts", predicted, "magma")
        tiles = [
            Tile("Measured", measured[row], count_scale),
            Tile("Predicted", predicted[row], count_scale),
            Tile("Residual", measured[row] - predicted[row], ColorScale.from_signed_values("Counts", measured[row])),
        ]
        mean_histograms = {
            "Measured": (self.bin_times_ns, measured.mean((0, 1))),
            "Predicted": (self.bin_times_ns, predicted.mean((0, 1))),
        }
        return Section(
            "Residuals",
            "The transients that the result predicts, against the measured ones. None are held out, since all are "
            "needed to form an image. The images show one row of wall points, with path length increasing to the "
            "right.",
            [
                figures.plot_tiles(tiles, (capture.wall.pitch[1], capture.bin), "m"),
                figures.plot_curves(mean_histograms, "Time from the wall, ns", "Mean count"),
            ],
            {"correlation": np.corrcoef(measured.ravel(), predicted.ravel())[0, 1]},
        )
