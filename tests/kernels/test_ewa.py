import pytest
import torch

from sciray.kernels import bridge, ewa


def test_a_ramp_is_reproduced_and_a_window_with_a_nan_or_outside_the_image_is_nan(device):
    rows, columns = torch.meshgrid(*[torch.arange(24.0, device=device) + 0.5] * 2, indexing="ij")
    images = torch.stack([0 * rows, 3 * columns - 2 * rows])
    images[1, 20, 20] = torch.nan
    jit = bridge.get_backend(device)
    x, y = jit.Float(8.3, 11.71, 19.2, 0.6), jit.Float(9.9, 7.25, 19.9, 9)
    covariance = [jit.Float(1.2), jit.Float(0.4), jit.Float(0.6)]
    mean, gradient = ewa.sample_images(images, jit.UInt(1), [x, y], covariance, x > 0)
    assert mean.torch()[:2].tolist() == pytest.approx([3 * 8.3 - 2 * 9.9, 3 * 11.71 - 2 * 7.25], abs=0.02)
    assert [float(component.torch()[0]) for component in gradient] == pytest.approx([3, -2], rel=0.03)
    assert mean.torch()[2:].isnan().all()
