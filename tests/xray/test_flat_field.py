from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sciray.errors import UserError
from sciray.xray import diagnostics
from sciray.xray.fdk import reconstruct_fdk
from sciray.xray.preparation import prepare_scan
from sciray.xray.preparation_options import PreparationOptions
from sciray.xray.raw_scan import RawScan
from tests.support import scenes

SCAN = scenes.simulate_scan(scenes.create_orbit(24, shape=(40, 48), pitch=(4.2, 3.6)))
TRUNCATED = scenes.simulate_scan(scenes.create_orbit(24, shape=(20, 24), pitch=(3.6, 3.6)))
TRANSMISSION = np.exp(-SCAN.projections)


def simulate_counts(mean_counts):
    return np.random.default_rng(0).poisson(mean_counts).astype(np.uint16)


def get_inferred_type(scan):
    return next(inference.value for inference in scan.manifest.inferences if inference.parameter == "image_type")


@given(st.floats(0.05, 1.4) | st.floats(2, 6e4))
def test_air_may_be_at_any_level(air_level):
    scan = RawScan(np.float32(air_level) * TRANSMISSION, SCAN.geometry).load_scan()
    np.testing.assert_allclose(scan.projections, SCAN.projections, atol=2e-3)


@given(st.floats(0.02, 100))
def test_line_integrals_of_any_size_are_unchanged(factor):
    frames = np.float32(factor) * SCAN.projections
    np.testing.assert_array_equal(RawScan(frames, SCAN.geometry).load_scan().projections, frames)


def test_an_offset_of_line_integrals_is_subtracted():
    scan = RawScan(SCAN.projections + np.float32(0.3), SCAN.geometry).load_scan()
    np.testing.assert_allclose(scan.projections, SCAN.projections, atol=1e-3)


@pytest.mark.parametrize("image_type", ["transmission", "line-integral"])
def test_the_image_type_is_inferred_with_no_air_in_view(image_type):
    frames = np.exp(-TRUNCATED.projections) if image_type == "transmission" else TRUNCATED.projections
    scan = prepare_scan(RawScan(frames, TRUNCATED.geometry), PreparationOptions(calibrate=False))
    assert get_inferred_type(scan) == image_type
    np.testing.assert_allclose(scan.projections, TRUNCATED.projections, atol=0.02)


@pytest.mark.parametrize(("dtype", "air_count"), [(np.uint8, 250), (np.uint16, 40_000)])
def test_inverted_counts_give_the_true_attenuation(dtype, air_count):
    frames = (np.iinfo(dtype).max - np.rint(air_count * TRANSMISSION)).astype(dtype)
    scan = prepare_scan(RawScan(frames, SCAN.geometry), PreparationOptions(calibrate=False))
    assert get_inferred_type(scan) == "inverted-counts"
    np.testing.assert_allclose(scan.projections, SCAN.projections, atol=0.03)


def test_line_integrals_with_an_unknown_scale_need_the_option():
    raw_scan = RawScan(np.rint(SCAN.projections / SCAN.projections.max() * 65_000).astype(np.uint16), SCAN.geometry)
    with pytest.raises(UserError, match="image_type"):
        prepare_scan(raw_scan, PreparationOptions(calibrate=False))
    scan = prepare_scan(raw_scan, PreparationOptions(calibrate=False, image_type="line-integral"))
    np.testing.assert_array_equal(scan.projections, raw_scan.frames)


@pytest.mark.parametrize("factor", [0.9, 1.1])
def test_air_overrides_a_wrong_level_in_the_header(factor):
    raw_scan = RawScan(simulate_counts(40_000 * factor * TRANSMISSION), SCAN.geometry, air_level=40_000)
    assert abs(np.mean(raw_scan.load_scan().projections - SCAN.projections)) < 1e-3
    assert f"{factor:.2f} times as bright" in raw_scan.load_scan().notes[0]
    unnormalized = raw_scan.load_scan(normalizes_flux=False).projections
    assert np.mean(unnormalized - SCAN.projections) == pytest.approx(-np.log(factor), abs=1e-3)


def test_the_edge_of_a_truncated_object_is_not_taken_for_air():
    expected = 0.2 * TRUNCATED.projections
    scan = RawScan(simulate_counts(40_000 * np.exp(-expected)), TRUNCATED.geometry, air_level=40_000).load_scan()
    assert abs(np.mean(scan.projections - expected)) < 1e-3


def test_a_decaying_flux_is_normalized():
    flux = np.linspace(1, 0.7, 24)[:, None, None]
    flats = simulate_counts(np.full((8, 40, 48), 40_000))
    scan = RawScan(simulate_counts(40_000 * flux * TRANSMISSION), SCAN.geometry, flats=flats).load_scan()
    assert np.abs(np.mean(scan.projections - SCAN.projections, (1, 2))).max() < 2e-3
    assert not any("wider" in note for note in diagnostics.list_warnings(scan))


def test_a_few_photons_give_unbiased_line_integrals():
    scan = RawScan(simulate_counts(30 * TRANSMISSION), SCAN.geometry, air_level=30).load_scan()
    is_thick = SCAN.projections > 1.5
    assert np.isfinite(scan.projections).mean() > 0.999
    assert abs(np.nanmean((scan.projections - SCAN.projections)[is_thick])) < 0.03


def test_an_object_below_the_noise_of_one_pixel_is_not_rejected():
    noise = np.random.default_rng(0).normal(0, 0.01 * SCAN.peak, SCAN.projections.shape).astype(np.float32)
    diagnostics.check_line_integrals(replace(SCAN, projections=0.01 * SCAN.projections + noise))
    with pytest.raises(UserError, match="show no object: the peak line integral"):
        diagnostics.check_line_integrals(replace(SCAN, projections=noise))


def test_bad_pixels_are_masked_and_counted():
    scan, rng = scenes.simulate_scan(scenes.create_orbit(24)), np.random.default_rng(0)
    drift = rng.uniform(0.97, 1.03, (24, 1, 1))
    frames = rng.poisson(20_000 * drift * np.exp(-scan.projections)).astype(np.float32)
    frames[:, 10, 12], frames[:, 30, 30], frames[:, :, 40] = 0, 65535, 900
    frames[3, 33, 21], frames[5, 8, 9] = 40_000, np.nan
    loaded = RawScan(frames, scan.geometry).load_scan()
    is_masked = np.isnan(loaded.projections)
    assert is_masked[:, [10, 30], [12, 30]].all()
    assert is_masked[:, :, 40].all()
    assert is_masked[[3, 5], [33, 8], [21, 9]].all()
    assert f"{24 * 66 + 2} pixels are dead" in loaded.notes[-1]
    assert np.abs(np.nanmean(loaded.projections - scan.projections, (1, 2))).max() < 0.003
    assert np.isfinite(reconstruct_fdk(loaded, scenes.GRID, scenes.CPU).values).all()
