"""The simulated exposure, and the checks of line integrals on simulated scans."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sciray.errors import UserError
from sciray.xray import diagnostics
from sciray.xray.raw_scan import RawScan
from sciray.xray.simulate import Exposure
from tests.support import scenes

IDEAL = scenes.simulate_scan(scenes.create_orbit(30, shape=(80, 80)))


def test_hardening_preserves_small_line_integrals_and_lowers_large_ones():
    measured = Exposure(photons=0, hardening=0.3).simulate_measurement(torch.tensor([[[1e-3, 4.0]]]))
    small, large = measured.flatten().tolist()
    assert small == pytest.approx(1e-3, rel=1e-3)
    assert large < 3.6


@pytest.mark.parametrize("photon_count", [1e3, 1e4])
def test_the_noise_is_poisson_and_its_estimate_is_accurate(photon_count):
    measured = Exposure(photons=photon_count).simulate_measurement(torch.tensor(IDEAL.projections)).numpy()
    z_scores = (measured - IDEAL.projections) * np.sqrt(photon_count * np.exp(-IDEAL.projections))
    assert z_scores.std() == pytest.approx(1, rel=0.02)
    noise = diagnostics.estimate_air_noise(replace(IDEAL, projections=measured))
    assert noise == pytest.approx(photon_count**-0.5, rel=0.2)


@pytest.mark.parametrize(("name", "value"), [("photons", -1), ("hardening", 2), ("scatter", np.nan)])
def test_an_exposure_error_shows_the_parameter_and_its_value(name, value):
    with pytest.raises(UserError, match=f"`{name}` must be from 0 to .*, not {value}"):
        Exposure(**{name: value})


@pytest.mark.parametrize(
    "projections",
    [
        pytest.param(np.zeros_like(IDEAL.projections), id="zero"),
        pytest.param(np.full_like(IDEAL.projections, np.nan), id="NaN"),
        pytest.param(np.random.default_rng(0).normal(0, 0.01, IDEAL.projections.shape), id="noise"),
    ],
)
def test_projections_without_an_object_are_rejected(projections):
    with pytest.raises(UserError, match="no object"):
        diagnostics.check_line_integrals(replace(IDEAL, projections=projections))


@pytest.mark.parametrize("air_level", [1, 4e4])
def test_intensities_are_converted_to_line_integrals(air_level):
    scan = RawScan(air_level * np.exp(-IDEAL.projections), IDEAL.geometry).load_scan()
    np.testing.assert_allclose(scan.projections, IDEAL.projections, atol=0.01)


def test_only_incomplete_or_truncated_scans_have_warnings():
    def list_warnings(geometry):
        return diagnostics.list_warnings(scenes.simulate_scan(geometry))

    for geometry in scenes.create_geometries(20).values():
        assert list_warnings(geometry) == []
    assert "span 180 degrees" in list_warnings(scenes.create_orbit(20, 180))[0]
    assert "wider" in list_warnings(scenes.create_orbit(20, shape=(64, 36)))[0]
