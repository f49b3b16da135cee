import pytest
import torch

from sciray.xray import regularization
from sciray.xray.solver_config import TvConfig
from tests.reference import kernels as reference


def compute_metric(volume):
    return regularization.compute_directional_metric(regularization.compute_structure_tensor(volume), 0.1)


@pytest.mark.parametrize("is_directional", [False, True])
def test_total_variation_matches_the_reference_in_value_and_gradient(device, is_directional):
    volume, config = torch.rand(6, 9, 7, device=device, requires_grad=True), TvConfig(mixed_difference_weight=0.05)
    metric = compute_metric(volume.detach()) if is_directional else None
    actual = regularization.compute_total_variation(volume, 0.05, metric, config)
    expected = reference.compute_total_variation(volume, 0.05, metric, config.mixed_difference_weight)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    gradients = [torch.autograd.grad(3 * loss, volume)[0] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_the_metric_of_a_ramp_is_small_along_its_gradient(device):
    gradient = torch.tensor([0.3, -0.1, 0.2], device=device)
    ramp = torch.stack(torch.meshgrid(*[torch.arange(9.0, device=device)] * 3, indexing="ij"), -1) @ gradient
    expected = torch.linalg.inv(torch.eye(3, device=device) + torch.outer(gradient, gradient) / 0.1**2)
    torch.testing.assert_close(reference.to_matrices(compute_metric(ramp))[4, 4, 4], expected, atol=1e-4, rtol=0)


def test_the_losses_of_adjacent_slabs_sum_to_that_of_the_volume(device):
    volume = torch.rand(6, 9, 7, device=device)
    regularizer = regularization.DirectionalTv(2.0, 0.05, TvConfig(), is_directional=True)
    regularizer.update_metric(volume)
    slab_losses = regularizer.compute_loss(volume[:3]) + regularizer.compute_loss(volume[2:], first_layer=2)
    torch.testing.assert_close(slab_losses, regularizer.compute_loss(volume))


def test_without_direction_the_loss_is_isotropic_tv_with_local_weights(device):
    volume = torch.rand(6, 9, 7, device=device)
    regularizer = regularization.DirectionalTv(2.0, 0.05, TvConfig(), is_directional=False)
    regularizer.update_metric(volume, local_weights=torch.full_like(volume, 4))
    # M = 4 I weights the gradient like a volume with twice the contrast, but not the mixed differences.
    expected = reference.compute_total_variation(2 * volume, 0.05, None, TvConfig().mixed_difference_weight / 4)
    torch.testing.assert_close(regularizer.compute_loss(volume), 2 * expected, rtol=1e-4, atol=0)
