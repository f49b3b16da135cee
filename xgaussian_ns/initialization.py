"""The spec and the initial Gaussians of a new run."""

import copy
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sciray.sampling import select_evenly
from sciray.xray import diagnostics, tv
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.initialization import Level, ScanAnalysis, analyze_scan, initialize_volume
from sciray.xray.pwls import compute_cooldown_factor
from sciray.xray.resample import compute_cell_means, interpolate_volume
from xgaussian_ns import initial_positions
from xgaussian_ns.datamanager import ViewDataManager
from xgaussian_ns.densification import DensificationConfig, Densifier
from xgaussian_ns.field import GaussianField, GaussianSpec
from xgaussian_ns.hyperparameters import XGaussianHyperparameters
from xgaussian_ns.occupancy import Occupancy
from xgaussian_ns.options import MIN_GAUSSIAN_COUNT, InitializationConfig, XGaussianOptions


def initialize_field(field: GaussianField, datamanager: ViewDataManager, options: XGaussianOptions) -> None:
    """Derive the spec of `field` from a reconstruction of the scan, and create its Gaussians."""
    hyperparameters, tv_config, kind = options.hyperparameters, options.solver.tv, options.start.kind
    analysis = analyze_scan(
        datamanager.training_scan, datamanager.full_scan, options.discrepancy, field.device, options.solver
    )
    scan, occupancy = analysis.scan, Occupancy.from_analysis(analysis, hyperparameters)
    max_count = options.max_gaussians or _compute_default_max_count(field, analysis, occupancy)
    count = min(options.start.count or int(hyperparameters.initial_count_fraction * max_count), max_count)
    max_voxels = min(
        hyperparameters.tv_voxels_per_gaussian * max_count,
        tv_config.max_voxel_fraction * tv.get_default_max_voxels(field.device),
    )
    # The TV reconstruction is regularised even if training is not.
    level: Level = "finest" if kind == "tv" else "coarse"
    initial = initialize_volume(analysis, max_voxels, options.smoothing or 1, level=level)
    estimate, box = initial.estimate, initial.estimate.grid

    if kind == "tv":
        frame = box.with_voxel_size((occupancy.compute_object_volume(estimate) / count) ** (1 / 3))
    elif field.is_additive:
        frame = initial_positions.subdivide_box(box, count)
    else:
        frame = Grid((1, 1, 1), box.centre, box.axes * _compute_camera_extent(scan.geometry, hyperparameters))
    frame_unit = float(frame.spacing[0])
    total_mass = float(estimate.attenuation.sum()) * float(np.prod(box.spacing)) / frame_unit**2
    spec = GaussianSpec(
        grid=tv.fit_grid(scan, box, hyperparameters.grid_voxels_per_gaussian * max_count, tv_config),
        reference_attenuation=initial.reference_attenuation,
        discrepancy=analysis.discrepancy,
        frame=frame,
        intensity_scale=total_mass if field.is_additive else hyperparameters.intensity_headroom * scan.peak,
        pixel_size=initial.binning * scan.geometry.resolution / frame_unit,
        binning=initial.binning,
        max_gaussian_count=max_count,
        air_threshold=occupancy.min_threshold,
    )
    field.allocate_state(spec)

    if kind == "tv":
        _fill_object(field, estimate, occupancy)
        _fit_to_volume(field, interpolate_volume(estimate.attenuation, box, spec.grid), options.start)
    else:
        means = frame.to_indices(initial_positions.sample_positions(kind, count, analysis, occupancy))
        # A regular grid rounds the count up, possibly past the maximum.
        means = means[select_evenly(len(means), max_count, mode="floor")]
        spacings = initial_positions.compute_neighbor_distances(means)
        _create_gaussians(field, estimate.attenuation.new_tensor(means), estimate.attenuation.new_tensor(spacings))


def _compute_default_max_count(field: GaussianField, analysis: ScanAnalysis, occupancy: Occupancy) -> int:
    """Return as many Gaussians as the detector resolves in the object, within the device's limit."""
    hyperparameters = field.hyperparameters
    pixel_volumes = occupancy.compute_object_volume(analysis.coarse_estimate) / analysis.scan.geometry.resolution**3
    resolved_count = int(pixel_volumes / hyperparameters.pixel_volumes_per_gaussian)
    is_gpu = field.device.type == "cuda"
    device_limit = hyperparameters.max_gpu_gaussian_count if is_gpu else hyperparameters.max_cpu_gaussian_count
    return max(min(device_limit, resolved_count), MIN_GAUSSIAN_COUNT)


def _compute_camera_extent(geometry: Geometry, hyperparameters: XGaussianHyperparameters) -> float:
    """Return the length, in mm, that the paper's learning rates and sizes are relative to."""
    if geometry.parallel:
        radius, _, _ = diagnostics.compute_field_of_view(geometry)
        return hyperparameters.parallel_camera_extent * radius
    max_source_distance = float(np.linalg.norm(geometry.sources - geometry.orbit.center, axis=1).max())
    return hyperparameters.camera_extent_factor * max_source_distance


def _create_gaussians(field: GaussianField, means: Tensor, spacings: Tensor) -> None:
    """Fill `field` with nearly isotropic Gaussians of equal intensity, sized by their (N,) `spacings`."""
    hyperparameters = field.hyperparameters
    field.resize_parameters(len(means))
    values = {name: parameter.data for name, parameter in field.gaussians.items()}
    values["means"][:] = means
    values["scales"][:] = spacings.log()[:, None]
    if field.is_additive:
        # An exactly isotropic Gaussian has no rotational gradient, and no longest axis to split along.
        noise = hyperparameters.initial_log_scale_noise * torch.randn_like(means)
        values["scales"] += math.log(hyperparameters.initial_scale) + noise
        values["quats"][:] = functional.normalize(torch.randn_like(values["quats"]))
        field.set_intensities(slice(None), torch.full_like(spacings, 1 / len(means)))
    else:
        values["quats"][:, 0] = 1
        values["opacities"][:] = math.log(hyperparameters.initial_opacity / (1 - hyperparameters.initial_opacity))


def _fill_object(field: GaussianField, estimate: tv.Estimate, occupancy: Occupancy) -> None:
    """Create one Gaussian in each voxel of the frame that is not air, with that voxel's mass."""
    spec = field.spec
    attenuation = compute_cell_means(estimate.attenuation, estimate.grid, spec.frame)
    reference_attenuation = min(spec.reference_attenuation, float(attenuation.max()))
    is_object = attenuation > occupancy.compute_thresholds(spec.frame) * reference_attenuation
    masses = attenuation[is_object] * spec.frame.spacing[0]
    _create_gaussians(field, is_object.nonzero().float(), torch.ones_like(masses))
    field.set_intensities(slice(None), masses / spec.intensity_scale)


@torch.enable_grad()
def _fit_to_volume(field: GaussianField, target: Tensor, config: InitializationConfig) -> None:
    """Minimise the squared difference between the voxelised Gaussians and `target`, an attenuation on `spec.grid`.

    This is far better conditioned than fitting the projections.
    """
    spec, hyperparameters, step_count = field.spec, field.hyperparameters, config.fit_steps
    # Densification replaces parameters, and the trainer's optimisers hold those of `field`.
    fitted_field = copy.deepcopy(field)
    learning_rates = {
        "means": hyperparameters.fit_position_learning_rate,
        "scales": hyperparameters.fit_shape_learning_rate,
        "quats": hyperparameters.fit_shape_learning_rate,
        "features": hyperparameters.fit_intensity_learning_rate / float(field.feature_weights.sum()),
    }
    optimizers: dict[str, torch.optim.Optimizer] = {
        name: torch.optim.Adam([parameter], betas=hyperparameters.fit_betas, eps=1e-15, fused=True)
        for name, parameter in fitted_field.gaussians.items()
    }
    first, last = hyperparameters.fit_densification_range
    densifier = Densifier(DensificationConfig(config.growth_rounds, first, last), fitted_field, optimizers, step_count)
    max_count = int(hyperparameters.fit_count_fraction * spec.max_gaussian_count)
    for step in range(step_count):
        fitted_field.zero_grad()
        attenuation = fitted_field.to_additive_gaussians().to_voxels(spec.grid, blur=hyperparameters.voxel_blur)
        ((attenuation - target) / spec.reference_attenuation).square().sum().backward()
        cooldown = compute_cooldown_factor(step, step_count)
        warm_up = min((step + 1) / hyperparameters.fit_warm_up_steps, 1)
        for name, optimizer in optimizers.items():
            optimizer.param_groups[0]["lr"] = learning_rates[name] * cooldown * warm_up
            optimizer.step()
        densifier.update_gaussians(step, max_count)
    densifier.sort_gaussians()
    field.load_state_dict(fitted_field.state_dict())
