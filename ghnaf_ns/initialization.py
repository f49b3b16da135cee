"""The initial state of a new run's Field."""

from ghnaf_ns.datamanager import RayDataManager
from ghnaf_ns.field import GhnafSpec, HybridField, NeuralField
from ghnaf_ns.options import GhnafOptions
from sciray.xray import tv
from sciray.xray.discrepancy import SCATTER_WIDTHS, Discrepancy
from sciray.xray.initialization import analyze_scan, initialize_volume
from sciray.xray.pwls import compute_reference_attenuation
from sciray.xray.resample import interpolate_volume
from sciray.xray.uncertainty import compute_noise_floor


def initialize_hybrid_field(field: HybridField, datamanager: RayDataManager, options: GhnafOptions) -> None:
    """Fit the grid to the object's support, calibrate the discrepancy, and fill the voxels from a TV reconstruction."""
    analysis = analyze_scan(
        datamanager.training_scan, datamanager.full_scan, options.discrepancy, field.device, options.solver
    )
    max_voxels = options.max_voxels or tv.get_default_max_voxels(field.device)
    initial = initialize_volume(analysis, max_voxels, options.lattice.smoothing, level="warm_start")
    reference_attenuation = initial.reference_attenuation
    noise_floor = compute_noise_floor(initial.binned_scan, reference_attenuation)
    field.allocate_state(GhnafSpec(initial.grid, reference_attenuation, analysis.discrepancy, noise_floor))
    if options.lattice.warm_start:
        attenuation = interpolate_volume(initial.estimate.attenuation, initial.estimate.grid, initial.grid)
        field.voxels.data = attenuation / reference_attenuation


def initialize_neural_field(field: NeuralField, datamanager: RayDataManager, options: GhnafOptions) -> None:
    """Take only the bounding box and the reference attenuation from a coarse reconstruction.

    The discrepancy is not calibrated: the network learns the beam hardening, and scatter is not modelled.
    """
    scan = datamanager.training_scan
    estimate = analyze_scan(scan, datamanager.full_scan, "off", field.device, options.solver).coarse_estimate
    max_voxels = options.max_voxels or tv.get_default_max_voxels(field.device)
    grid = tv.fit_grid(scan, estimate.grid, max_voxels, options.solver.tv)
    reference_attenuation = compute_reference_attenuation(estimate.attenuation)
    discrepancy = None
    if options.discrepancy != "off":
        discrepancy = Discrepancy(options.hyperparameters.initial_sigma, (0.0,) * len(SCATTER_WIDTHS))
    noise_floor = compute_noise_floor(scan, reference_attenuation)
    field.allocate_state(GhnafSpec(grid, reference_attenuation, discrepancy, noise_floor))
