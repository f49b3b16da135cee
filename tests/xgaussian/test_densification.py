import numpy as np
import pytest
import torch
from gsplat.strategy import ops
from hypothesis import given
from hypothesis import strategies as st

from sciray.xray.grid import Grid
from tests.reference.gaussians import compute_covariances
from tests.support.scenes import GRID, create_orbit
from xgaussian_ns.densification import DensificationConfig, Densifier
from xgaussian_ns.field import GaussianField, GaussianSpec

COUNT = 60
SPEC = GaussianSpec(
    grid=GRID,
    reference_attenuation=0.02,
    discrepancy=None,
    frame=Grid((1, 1, 1), np.zeros(3), 4 * np.eye(3)),
    intensity_scale=30.0,
    pixel_size=0.5,
    binning=1,
    max_gaussian_count=100,
)


def create_densifier(device, blending="additive", **settings):
    """Return a field of random Gaussians after one of 100 Adam steps, and its densifier."""
    field = GaussianField(blending, 16).to(device)
    field.allocate_state(SPEC)
    field.resize_parameters(COUNT)
    for name, deviation in {"means": 2, "scales": 0.4, "quats": 1, "features": 0.2}.items():
        field.gaussians[name].data.normal_(0, deviation)
    optimizers = {name: torch.optim.Adam(parameters) for name, parameters in field.get_param_groups().items()}
    field.to_gaussians().render_views(create_orbit(2)).square().sum().backward()
    for optimizer in optimizers.values():
        optimizer.step()
    return field, Densifier(DensificationConfig(**settings), field, optimizers, 100)


def compute_moments(field):
    """Return the total mass and its first and second moments, as one vector with entries of order 1."""
    gaussians = field.to_additive_gaussians()
    masses, means = gaussians.masses.double(), gaussians.ellipsoids.means.double()
    second_moments = compute_covariances(gaussians.ellipsoids) + means[:, :, None] * means[:, None]
    return torch.cat([masses.sum()[None], masses @ means, masses @ second_moments.flatten(1)]) / 1000


@given(st.integers(0, 2**31), st.sampled_from([Densifier.clone_gaussians, Densifier.split_gaussians]))
def test_cloning_and_splitting_preserve_moments_and_projections(device, seed, operation):
    torch.manual_seed(seed)
    field, densifier = create_densifier(device)
    geometry = create_orbit(3)
    expected_moments, expected_views = compute_moments(field), field.to_gaussians().render_views(geometry)
    mask = torch.rand(COUNT, device=device) < 0.5
    operation(densifier, mask)
    assert len(field) == COUNT + mask.sum()
    torch.testing.assert_close(compute_moments(field), expected_moments, rtol=1e-4, atol=1e-5)
    assert (field.to_gaussians().render_views(geometry) - expected_views).norm() < 0.01 * expected_views.norm()


@pytest.mark.parametrize("operation", [ops.duplicate, ops.split])
def test_unmodified_gsplat_operations_double_mass(device, operation):
    field, densifier = create_densifier(device)
    initial_mass = compute_moments(field)[0].item()
    operation(field.gaussians, densifier.optimizers, {}, torch.ones(COUNT, dtype=torch.bool, device=device))
    assert compute_moments(field)[0].item() == pytest.approx(2 * initial_mass)


def test_densification_keeps_optimizer_state_aligned(device):
    field, densifier = create_densifier(device, rounds=1, first=0.1, last=0.1)
    field.gaussians["features"].data[:5] = -3
    for name, parameter in field.gaussians.items():
        densifier.optimizers[name].state[parameter]["exp_avg"] = parameter.detach().clone()
    densifier.update_gaussians(10, max_count=80)
    assert len(field) == len(field.gradient_norm_sums) == 80
    assert field.compute_intensities().min() > 1e-3
    quaternions = field.gaussians["quats"]
    first_moments = densifier.optimizers["quats"].state[quaternions]["exp_avg"]
    is_retained, is_new = (first_moments == quaternions).all(1), (first_moments == 0).all(1)
    assert (is_retained | is_new).all()
    assert is_retained.sum() >= 30


def test_paper_rules_prune_densify_and_reset_opacities(device):
    field, densifier = create_densifier(device, "depth", rounds=1, first=0.1, last=0.1, threshold=1.0, reset_at=0.1)
    field.gaussians["opacities"].data[:7] = -6
    field.gaussians["means"].grad.zero_()
    field.gradient_norm_sums[20:29] = 12
    densifier.update_gaussians(10, max_count=1000)
    assert len(field) == COUNT - 7 + 9
    assert field.to_gaussians().opacities.max().item() == pytest.approx(0.01)
