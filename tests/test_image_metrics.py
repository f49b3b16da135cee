import numpy as np
import pytest

from sciray.image_metrics import compute_psnr, compute_ssim


def test_psnr_peak_defaults_to_maximum_of_truth():
    truth = np.array([0, 2], np.float32)
    assert compute_psnr(truth + 0.2, truth) == pytest.approx(20)
    assert compute_psnr(truth + 0.2, truth, peak=20) == pytest.approx(40)


@pytest.mark.parametrize("slice_count", [1, 3])
def test_ssim_accepts_axis_shorter_than_window(slice_count):
    rng = np.random.default_rng(0)
    truth = rng.random((1, 20, 20))
    estimate = truth + rng.normal(0, 0.1, truth.shape)
    expected = compute_ssim(estimate.repeat(9, 0), truth.repeat(9, 0))
    assert 0.5 < expected < 0.99
    assert compute_ssim(estimate.repeat(slice_count, 0), truth.repeat(slice_count, 0)) == pytest.approx(expected)
