"""PSNR and SSIM of an estimate against the ground truth, from scikit-image, in double precision."""

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.floating]

_SSIM_WINDOW_SIZE = 7


def compute_psnr(estimate: Array, truth: Array, peak: float | None = None) -> float:
    """Return the peak signal-to-noise ratio in dB. `peak` defaults to the maximum of `truth`."""
    from skimage.metrics import peak_signal_noise_ratio

    data_range = float(truth.max()) if peak is None else peak
    return float(peak_signal_noise_ratio(_to_double(truth), _to_double(estimate), data_range=data_range))


def compute_ssim(estimate: Array, truth: Array) -> float:
    """Return the mean structural similarity (Wang et al. 2004), in any number of dimensions.

    The window is uniform and 7 samples wide, and the data range is the maximum of `truth`.
    """
    from skimage.metrics import structural_similarity

    # scikit-image rejects an axis that is shorter than the window. It crops this mirrored margin again.
    padding = [(_SSIM_WINDOW_SIZE // 2,) * 2 if size < _SSIM_WINDOW_SIZE else (0, 0) for size in truth.shape]
    padded = (np.pad(_to_double(image), padding, "symmetric") for image in (estimate, truth))
    return float(structural_similarity(*padded, win_size=_SSIM_WINDOW_SIZE, data_range=float(truth.max())))


def _to_double(image: Array) -> Array:
    return np.asarray(image, np.float64)
