import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sciray.kernels import bridge
from sciray.terrain.hapke import PRESETS, HapkeParameters, compute_radiance_factor

# Incidence, emission and azimuth in degrees, and I/F of each preset there from an independent implementation.
ANGLES = np.array([[30, 0, 0], [60, 0, 0], [60, 30, 0], [60, 30, 180], [30, 60, 90], [45, 45, 0], [80, 70, 120]])
REFERENCE_VALUES = {
    "moon": [0.098407, 0.047075, 0.072201, 0.039620, 0.085147, 0.227717, 0.012274],
    "mars": [0.203443, 0.120686, 0.150236, 0.118228, 0.222000, 0.236943, 0.084133],
}


def compute_cosines(incidence, emission, azimuth):
    """Return the cosines of the incidence, emission and phase angles, from angles in degrees."""
    i, e, psi = np.radians([incidence, emission, azimuth])
    return np.cos(i), np.cos(e), np.cos(i) * np.cos(e) + np.sin(i) * np.sin(e) * np.cos(psi)


@pytest.mark.parametrize("body", REFERENCE_VALUES)
def test_radiance_factor_matches_the_reference_in_numpy_torch_and_drjit(device, body):
    cosines, expected = compute_cosines(*ANGLES.T), pytest.approx(np.array(REFERENCE_VALUES[body]), rel=1e-3)
    assert compute_radiance_factor(PRESETS[body], *cosines) == expected

    tensors = [torch.tensor(cosine, dtype=torch.float32, device=device) for cosine in cosines]
    torch_parameters = HapkeParameters(*tensors[0].new_tensor(PRESETS[body]))
    assert compute_radiance_factor(torch_parameters, *tensors).cpu().numpy() == expected

    jit_parameters = HapkeParameters(*bridge.create_opaque_scalars(bridge.get_backend(device).Float, PRESETS[body]))
    assert compute_radiance_factor(jit_parameters, *map(bridge.to_jit_array, tensors)).numpy() == expected


@given(st.floats(1, 85), st.floats(1, 85), st.floats(0, 180))
def test_brdf_is_reciprocal(incidence, emission, azimuth):
    cos_i, cos_e, cos_g = compute_cosines(incidence, emission, azimuth)
    forward = compute_radiance_factor(PRESETS["moon"], cos_i, cos_e, cos_g) / cos_i
    reverse = compute_radiance_factor(PRESETS["moon"], cos_e, cos_i, cos_g) / cos_e
    assert forward == pytest.approx(reverse, rel=1e-5)


@pytest.mark.parametrize("angles", [(0, 0, 0), (0, 40, 0), (40, 0, 0), (40, 40, 0), (40, 50, 180), (95, 10, 0)])
@pytest.mark.parametrize("body", PRESETS)
def test_gradients_are_finite_at_the_singular_angles(body, angles):
    parameters = torch.tensor(PRESETS[body], dtype=torch.float32, requires_grad=True)
    cosines = torch.tensor(compute_cosines(*angles), dtype=torch.float32, requires_grad=True)
    compute_radiance_factor(HapkeParameters(*parameters), *cosines).backward()
    assert parameters.grad.isfinite().all()
    assert cosines.grad.isfinite().all()
