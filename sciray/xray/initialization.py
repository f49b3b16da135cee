"""The initialisation that the trained X-ray methods share: support, beam hardening, regularisation weight, warm start.

It has two stages, because a method may derive its voxel count from the coarse reconstruction.
"""

import logging
from dataclasses import dataclass
from typing import Literal

import torch

from sciray.xray import tv
from sciray.xray.discrepancy import Discrepancy, DiscrepancyMode
from sciray.xray.discrepancy_calibration import select_discrepancy
from sciray.xray.grid import Grid
from sciray.xray.pwls import compute_reference_attenuation
from sciray.xray.scan import Scan
from sciray.xray.solver_config import CtSolverConfig

logger = logging.getLogger(__name__)

type Level = Literal["coarse", "warm_start", "finest"]
"""The levels of the TV reconstruction, from the lowest resolution to the highest."""


@dataclass(frozen=True)
class ScanAnalysis:
    """The object's support and the beam's discrepancy."""

    scan: Scan
    """The training scan, corrected for `discrepancy`."""
    coarse_estimate: tv.Estimate
    """Reconstructed from the uncorrected scan, and cropped to the support."""
    discrepancy: Discrepancy | None
    """None if beam hardening and scatter are not modelled."""
    config: CtSolverConfig


@dataclass(frozen=True)
class VolumeInitialization:
    """A TV reconstruction, and the training parameters that follow from it."""

    estimate: tv.Estimate
    grid: Grid
    """The box of `estimate`, at the resolution of the finest level."""
    reference_attenuation: float
    """Of `estimate`, in 1/mm."""
    binning: int
    """The binning factor that matches the finest level's voxels in the box of the coarse estimate."""
    binned_scan: Scan
    """The corrected training scan at that binning."""
    regularization_weight: float
    """`tv.compute_directional_tv_weight` of `binned_scan`."""


def analyze_scan(
    training_scan: Scan,
    full_scan: Scan,
    discrepancy_mode: DiscrepancyMode,
    device: torch.device,
    config: CtSolverConfig,
) -> ScanAnalysis:
    """Locate the object, and decide whether to model beam hardening and scatter.

    Args:
        training_scan: with NaN for the held-out pixels.
        full_scan: with those pixels, since the calibration filters complete views.
        discrepancy_mode: "auto" decides from the data.
        device: for the reconstructions.
        config: the solvers' constants.
    """
    logger.info("Finding the object and a starting point...")
    coarse_estimate = tv.reconstruct_coarse(training_scan, device, config.tv)
    discrepancy = select_discrepancy(full_scan, coarse_estimate, discrepancy_mode, config)
    corrected_scan = discrepancy.correct_scan(training_scan, device) if discrepancy else training_scan
    return ScanAnalysis(corrected_scan, coarse_estimate, discrepancy, config)


def initialize_volume(
    analysis: ScanAnalysis, max_voxels: float, smoothing: float, *, level: Level
) -> VolumeInitialization:
    """Choose the regularisation weight, and continue the TV reconstruction up to `level`.

    Args:
        analysis: from `analyze_scan`.
        max_voxels: limit for the finest level.
        smoothing: the user's factor on the regularisation weight.
        level: "coarse" keeps the coarse estimate.
    """
    scan, estimate, config = analysis.scan, analysis.coarse_estimate, analysis.config.tv
    binning = tv.select_binning(scan, tv.fit_grid(scan, estimate.grid, max_voxels, config), config)
    binned_scan = scan.bin_pixels(binning)
    coarse_reference = compute_reference_attenuation(estimate.attenuation)
    weight = tv.compute_directional_tv_weight(binned_scan, coarse_reference, smoothing, config)
    if level != "coarse":
        estimate = tv.compute_warm_start(scan, estimate, max_voxels, weight, config)
    if level == "finest":
        estimate = tv.refine_estimate(
            scan, estimate, max_voxels, config.level_step_count, weight, is_finest_level=True, config=config
        )
    return VolumeInitialization(
        estimate=estimate,
        grid=tv.fit_grid(scan, estimate.grid, max_voxels, config),
        reference_attenuation=compute_reference_attenuation(estimate.attenuation),
        binning=binning,
        binned_scan=binned_scan,
        regularization_weight=weight,
    )
