"""Hapke's reflectance model, for NumPy, torch and Dr.Jit arrays.

    I/F = w / 4 * mu0 / (mu0 + mu) * (p(g) * (1 + B0 * B(g)) + H(mu0) * H(mu) - 1) * S

p is the double Henyey-Greenstein phase function, B the shadow-hiding opposition effect, and H the approximation of
Chandrasekhar's function from Hapke (2002). The effective cosines mu0 and mu and the shadowing function S are the
correction for macroscopic roughness from Hapke (1984). There is no coherent backscatter and no porosity factor.
"""

import math
from typing import NamedTuple

from sciray.kernels.array_namespace import AnyArray, clamp, dot, get_namespace


class HapkeParameters(NamedTuple):
    """Each field is a number, or an array that broadcasts against the angles."""

    w: AnyArray
    """Single-scattering albedo."""
    b: AnyArray
    """Narrowness of the phase function's lobes."""
    c: AnyArray
    """Balance of the lobes, from -1 (forward) to 1 (backward). The backscatter fraction of ISIS is (1 + c) / 2."""
    b0: AnyArray
    """Amplitude of the opposition effect."""
    h: AnyArray
    """Angular width of the opposition effect."""
    roughness: AnyArray
    """Mean slope angle theta-bar, radians."""
    sky_light: AnyArray = 0.0
    """Diffuse illumination, which is not part of Hapke's model. It adds sky_light * w / 4 to I/F, also in shadow."""

    @property
    def sky_radiance_factor(self) -> AnyArray:
        return self.sky_light * self.w / 4


PRESETS = {
    "moon": HapkeParameters(w=0.3955, b=0.2279, c=0.4242, b0=1.6595, h=0.0505, roughness=math.radians(23.657)),
    "mars": HapkeParameters(w=0.68, b=0.17, c=0.24, b0=0.52, h=0.52, roughness=0.0),
}
"""The Moon's median at 643 nm (Sato et al. 2014), and the Ames Stereo Pipeline's default for Martian soil."""
LOWER_BOUNDS = HapkeParameters(w=0.02, b=0.0, c=-1.0, b0=0.0, h=0.005, roughness=0.0, sky_light=0.0)
UPPER_BOUNDS = HapkeParameters(w=0.98, b=0.8, c=1.0, b0=4.0, h=1.0, roughness=math.radians(45), sky_light=2.0)
PRIOR_SIGMAS = HapkeParameters(w=0.1, b=0.05, c=0.2, b0=0.4, h=0.03, roughness=math.radians(8), sky_light=0.1)
"""Standard deviations of a site's parameters about its preset. They are also the unit of the fitted parameters."""

_MIN_COSINE = 1e-4
_MAX_COSINE = 1 - 1e-6


class _RoughnessCorrection(NamedTuple):
    mu0: AnyArray
    """Effective cosine of incidence."""
    mu: AnyArray
    """Effective cosine of emission."""
    shadowing: AnyArray


class _AngleTerms(NamedTuple):
    """The functions of one angle, incidence or emission, in Hapke (1984)."""

    cos: AnyArray
    sin: AnyArray
    e1: AnyArray
    e2: AnyArray
    eta: AnyArray


def get_preset(body: str | None) -> HapkeParameters:
    """Return the Mars preset for a body with an atmosphere, and the Moon preset for any other."""
    return PRESETS["mars" if body in ("mars", "earth") else "moon"]


def compute_radiance_factor(parameters: HapkeParameters, cos_i: AnyArray, cos_e: AnyArray, cos_g: AnyArray) -> AnyArray:
    """Return I/F in direct sunlight, from the cosines of the incidence, emission and phase angles.

    It is 0 where the surface faces away from the Sun or the camera.
    """
    xp = get_namespace(cos_i)
    w, b, c = parameters.w, parameters.b, parameters.c
    is_lit_and_visible = (cos_i > 0) & (cos_e > 0)
    cos_i, cos_e = xp.clamp_min(cos_i, _MIN_COSINE), xp.clamp_min(cos_e, _MIN_COSINE)
    mu0, mu, shadowing = _compute_roughness_correction(parameters.roughness, cos_i, cos_e, cos_g)

    def compute_lobe(sign: int) -> AnyArray:
        base = 1 - 2 * sign * b * cos_g + b * b
        return (1 + sign * c) / 2 * (1 - b * b) / (base * xp.sqrt(base))

    gamma = xp.sqrt(1 - w)
    r0 = (1 - gamma) / (1 + gamma)

    def compute_h_function(x: AnyArray) -> AnyArray:
        return 1 / (1 - w * x * (r0 + (0.5 - r0 * x) * xp.log(1 + 1 / x)))

    phase_function = compute_lobe(1) + compute_lobe(-1)
    opposition_effect = parameters.b0 / (1 + _compute_half_angle_tangent(cos_g) / parameters.h)
    scattering = phase_function * (1 + opposition_effect) + compute_h_function(mu0) * compute_h_function(mu) - 1
    return xp.where(is_lit_and_visible, w / 4 * mu0 / (mu0 + mu) * scattering * shadowing, 0)


def compute_shading(
    parameters: HapkeParameters, normal: AnyArray, sun: AnyArray, view: AnyArray, sun_visibility: AnyArray = 1.0
) -> AnyArray:
    """Return I/F including sky light.

    `normal`, `sun` and `view` are unit vectors that point away from the surface, each a sequence of three components.
    `sun_visibility` is 0 in cast shadow and 1 elsewhere.
    """
    direct = compute_radiance_factor(parameters, dot(normal, sun), dot(normal, view), dot(sun, view))
    return sun_visibility * direct + parameters.sky_radiance_factor


def _compute_half_angle_tangent(cosine: AnyArray) -> AnyArray:
    xp = get_namespace(cosine)
    return xp.sqrt(xp.clamp_min(1 - cosine, 1e-14) / xp.clamp_min(1 + cosine, 1e-6))


def _compute_roughness_correction(
    roughness: AnyArray, cos_i: AnyArray, cos_e: AnyArray, cos_g: AnyArray
) -> _RoughnessCorrection:
    """Evaluate Hapke (1984). The clamps keep values and gradients finite at i = 0, e = 0 and psi = 0 or pi."""
    xp = get_namespace(cos_i)
    tan_theta = xp.clamp_min(xp.sin(roughness) / xp.cos(roughness), 1e-4)
    chi = 1 / xp.sqrt(1 + math.pi * tan_theta * tan_theta)

    def compute_terms(cosine: AnyArray) -> _AngleTerms:
        sine = xp.sqrt(xp.clamp_min(1 - cosine * cosine, 1e-10))
        cotangent_product = xp.clamp_max(cosine / (sine * tan_theta), 30)
        e1 = xp.exp(-2 / math.pi * cotangent_product)
        e2 = xp.exp(-xp.clamp_max(cotangent_product * cotangent_product / math.pi, 30))
        return _AngleTerms(cosine, sine, e1, e2, eta=chi * (cosine + sine * tan_theta * e2 / (2 - e1)))

    # The cases i <= e and i > e are one formula in terms of the smaller and the larger angle.
    is_incidence_smaller = cos_i >= cos_e
    small = compute_terms(xp.where(is_incidence_smaller, cos_i, cos_e))
    large = compute_terms(xp.where(is_incidence_smaller, cos_e, cos_i))
    cos_psi = clamp((cos_g - cos_i * cos_e) / (small.sin * large.sin), -_MAX_COSINE, _MAX_COSINE)
    sin_squared_half_psi = (1 - cos_psi) / 2
    scale = tan_theta / (2 - large.e1 - xp.acos(cos_psi) / math.pi * small.e1)
    mu_small = chi * (small.cos + small.sin * scale * (cos_psi * large.e2 + sin_squared_half_psi * small.e2))
    mu_large = chi * (large.cos + large.sin * scale * (large.e2 - sin_squared_half_psi * small.e2))
    mu0 = xp.where(is_incidence_smaller, mu_small, mu_large)
    mu = xp.where(is_incidence_smaller, mu_large, mu_small)
    f = xp.exp(-2 * xp.clamp_max(_compute_half_angle_tangent(cos_psi), 15))
    shadowing = mu * cos_i * chi / (small.eta * large.eta * (1 - f + f * chi * small.cos / small.eta))
    return _RoughnessCorrection(mu0, mu, shadowing)
