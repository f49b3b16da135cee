import torch

from ghnaf_ns import losses
from ghnaf_ns.hyperparameters import DEFAULT_HYPERPARAMETERS
from ghnaf_ns.network import GhnafNetwork, GhnafNetworkConfig


def test_outputs_do_not_depend_on_chunking(device):
    network = GhnafNetwork(GhnafNetworkConfig()).to(device)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    points = torch.rand(3, 12_000, device=device)
    for batched, alone in zip(network.evaluate_points(points), network.evaluate_points(points[:, -4:]), strict=True):
        torch.testing.assert_close(alone, batched[..., -4:])


def test_gaussian_nll_matches_torch():
    residuals, variances = torch.randn(50), torch.rand(50) + 0.1
    expected = torch.nn.functional.gaussian_nll_loss(residuals, torch.zeros(50), variances)
    torch.testing.assert_close(losses.compute_gaussian_nll(residuals, variances), expected)


def test_attention_loss_has_gradients_only_for_attention():
    logits = torch.zeros(9, 3, requires_grad=True)
    edge_magnitudes = torch.tensor([0, 0.5, 1.0], requires_grad=True)
    beta2 = torch.ones(3, requires_grad=True)
    losses.compute_attention_loss(logits.log_softmax(0), edge_magnitudes, beta2, DEFAULT_HYPERPARAMETERS).backward()
    assert logits.grad.argmin(0).tolist() == [0, 4, 8]
    assert edge_magnitudes.grad is None
    assert beta2.grad is None
