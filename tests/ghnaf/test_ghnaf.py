from unittest import mock

import numpy as np
import pytest
import torch
from nerfstudio.field_components.field_heads import FieldHeadNames
from nerfstudio.utils.eval_utils import eval_setup

import sciray
from ghnaf_ns import voxel_renderer
from sciray.cli.main import main
from sciray.formats.volumes import read_volume
from sciray.xray import phantom
from sciray.xray.grid import Grid
from tests.support import scenes
from tests.support.commands import SMALL_GHNAF_OPTIONS, compute_volume_psnr, export_run, train_method
from tests.support.fields import compute_voxel_centers, query_field

MAX_VOXELS_OPTION = SMALL_GHNAF_OPTIONS[2:]


@pytest.fixture(scope="module")
def pipeline(run):
    return eval_setup(run)[1]


@pytest.fixture(scope="module")
def paper_run(scan_dir, tmp_path_factory):
    options = [
        *("--pipeline.model.rays.samples", 32, "--pipeline.model.rays.warm-up-steps", 50),
        *("--pipeline.model.network.finest", 48, "--max-num-iterations", 250),
    ]
    return train_method("ghnaf-paper", scan_dir, tmp_path_factory.mktemp("runs"), *MAX_VOXELS_OPTION, *options)


def test_exported_volume_is_calibrated_and_not_mirrored(run, scan_dir, tmp_path):
    assert compute_volume_psnr(run, scan_dir, tmp_path) > 30
    volume, truth = read_volume(tmp_path / "volume.mha"), read_volume(scan_dir / "truth.mha")
    assert volume.values.sum() == pytest.approx(truth.values.sum(), rel=0.01)
    np.testing.assert_allclose(scenes.locate_marker(volume.values, volume.grid), phantom.MARKER.center, atol=1.5)


def test_uncertainty_correlates_with_error(run, scan_dir, tmp_path):
    export_run("volume", run, tmp_path, "--like", scan_dir / "truth.mha", "--format", "mha")
    errors = np.abs(read_volume(tmp_path / "volume.mha").values - read_volume(scan_dir / "truth.mha").values).ravel()
    uncertainty = read_volume(tmp_path / "uncertainty.mha").values.ravel()
    assert np.corrcoef(errors, uncertainty)[0, 1] > 0.4
    assert 0.25 < np.linalg.norm(errors) / np.linalg.norm(uncertainty) < 4


def test_uncertainty_is_positive_in_air_and_outside_grid(run, tmp_path):
    export_run("volume", run, tmp_path, "--region", 0, 0, 0, 200, "--voxel-size", 10, "--format", "mha")
    attenuation, uncertainty = (read_volume(tmp_path / f"{name}.mha").values for name in ("volume", "uncertainty"))
    assert (attenuation == 0).mean() > 0.5
    assert uncertainty.min() > 1e-6


def test_field_density_equals_exported_volume(run, pipeline, tmp_path):
    field = pipeline.model.field
    # The export averages over each voxel, but takes only the centre of one that is this small.
    voxel_size = field.spec.grid.spacing[0] / 4
    region = *phantom.MARKER.center, 30
    export_run("volume", run, tmp_path, "--region", *region, "--voxel-size", voxel_size, "--format", "mha")
    attenuation, uncertainty = (read_volume(tmp_path / f"{name}.mha") for name in ("volume", "uncertainty"))
    outputs = query_field(field, compute_voxel_centers(attenuation.grid))
    assert attenuation.values.max() > field.spec.reference_attenuation
    np.testing.assert_allclose(outputs[FieldHeadNames.DENSITY], attenuation.values, atol=1e-6)
    np.testing.assert_allclose(outputs[FieldHeadNames.UNCERTAINTY], uncertainty.values, rtol=0.01, atol=1e-5)


def test_paper_field_density_equals_exported_volume(paper_run):
    field = eval_setup(paper_run)[1].model.field
    # The export interpolates the network's values at these voxel centres. Small voxels sample it at single points.
    grid = field.spec.grid
    first_index = np.round(grid.to_indices(np.array(phantom.MARKER.center))) - 4
    volume = sciray.load(paper_run, like=Grid((33, 33, 33), grid.positions(first_index), grid.steps / 4))
    density = query_field(field, compute_voxel_centers(volume.grid))[FieldHeadNames.DENSITY]
    assert volume.values.max() > field.spec.reference_attenuation
    np.testing.assert_allclose(density[::4, ::4, ::4], volume.values[::4, ::4, ::4], atol=1e-6)


@pytest.mark.parametrize("run_name", ["run", "paper_run"])
def test_field_is_air_outside_its_grid(request, run_name):
    field = eval_setup(request.getfixturevalue(run_name))[1].model.field
    outputs = query_field(field, [(0, 300, 0), (-1e4, 0, 0)])
    np.testing.assert_array_equal(outputs[FieldHeadNames.DENSITY], 0)
    np.testing.assert_allclose(outputs[FieldHeadNames.UNCERTAINTY], field.spec.noise_floor, rtol=1e-4)


def test_field_holds_all_state(pipeline):
    assert {key.partition(".")[0] for key in pipeline.model.state_dict()} == {"field", "device_indicator_param"}


def test_resumed_run_uses_new_smoothing(run, scan_dir, tmp_path):
    options = *SMALL_GHNAF_OPTIONS, "--load-dir", run.parent / "nerfstudio_models", "--max-num-iterations", 62
    with mock.patch.object(voxel_renderer, "DirectionalTv", wraps=voxel_renderer.DirectionalTv) as regularizer_type:
        eval_setup(run)[1].start_training()
        train_method("ghnaf", scan_dir, tmp_path, *options, "--pipeline.model.lattice.smoothing", 3)
    original_weight, resumed_weight = (call.args[0] for call in regularizer_type.call_args_list)
    assert resumed_weight == pytest.approx(3 * original_weight)


def test_attention_selects_finer_levels_in_object_than_in_air(pipeline):
    field = pipeline.model.field
    attention = field.evaluate_network().log_attention.exp()
    mean_levels = torch.arange(len(attention), device=attention.device).float() @ attention
    relative_attenuation = field.coarse_grid.pool_voxels(field.voxels).flatten()
    assert mean_levels[relative_attenuation > 1.1].mean() > mean_levels[relative_attenuation < 0.01].mean() + 2


def test_beam_hardening_is_corrected_by_default(tmp_path):
    scan_directory = tmp_path / "scan"
    options = "--views 24 --rows 56 --columns 64 --pixel-size 3.2 --hardening 0.35 --scatter 0.03"
    main(["simulate", "ct", "--output-dir", str(scan_directory), *options.split()])
    config_path = train_method("ghnaf", scan_directory, tmp_path, *MAX_VOXELS_OPTION, "--max-num-iterations", 30)
    truth = read_volume(scan_directory / "truth.mha")
    assert sciray.load(config_path, like=truth.grid).values.sum() == pytest.approx(truth.values.sum(), rel=0.04)


def test_paper_method_converges_from_scratch(paper_run, scan_dir, tmp_path):
    assert compute_volume_psnr(paper_run, scan_dir, tmp_path) > 23


@pytest.mark.parametrize(("option", "value"), [("max-voxels", "0"), ("lattice.smoothing", "-1")])
def test_invalid_option_error_shows_flag_and_value(scan_dir, tmp_path, option, value):
    with pytest.raises(SystemExit, match=f"--pipeline.model.{option} must .* not {value}"):
        train_method("ghnaf", scan_dir, tmp_path, f"--pipeline.model.{option}", value)
