"""Both methods, through Nerfstudio's commands."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from nerfstudio.model_components.losses import lossfun_distortion
from nerfstudio.utils.eval_utils import eval_setup

from planetary_ns.losses import compute_distortion_loss
from planetary_ns.solver.config import SolverConfig
from sciray.checkpoint import read_result
from sciray.terrain.maps import get_observed_points
from sciray.terrain.site import Site
from tests.support import descents
from tests.support.commands import (
    SMALL_PLANETARY_PAPER_OPTIONS,
    export_run,
    interrupt_at_step,
    resume_run,
    run_nerfstudio_script,
    train_method,
)

CPU = torch.device("cpu")
CONVERGING_PAPER_OPTIONS = (
    *("--pipeline.model.layers", "4", "--pipeline.model.width", "48", "--pipeline.model.samples", "32", "16"),
    *("--pipeline.model.max-cells", "128", "--pipeline.datamanager.train-num-rays-per-batch", "256"),
    *("--optimizers.networks.optimizer.lr", "3e-3"),
)


@pytest.fixture(scope="module")
def truth(flight):
    return flight[1]


def compute_run_errors(config_path, truth):
    return descents.compute_errors(read_result(config_path, CPU), truth)


def write_ground_points(terrain, path, vertical_offset):
    points = get_observed_points(terrain)[::53] + np.array([0, 0, vertical_offset])
    np.savetxt(path, points, delimiter=",", header="x,y,z")
    return path


def compute_held_out_psnr(config_path, output_directory):
    output_path = output_directory / "metrics.json"
    run_nerfstudio_script("eval", "--load-config", config_path, "--output-path", output_path)
    return json.loads(output_path.read_text())["results"]["psnr"]


def test_training_recovers_the_heights(terrain_run, truth):
    assert compute_run_errors(terrain_run, truth)["relative"] < 0.2
    checkpoint_path = next(terrain_run.parent.rglob("*.ckpt"))
    assert torch.serialization.get_unsafe_globals_in_checkpoint(checkpoint_path) == []


def test_resumed_run_matches_an_uninterrupted_one(terrain_run, descent_dir, truth, tmp_path):
    with interrupt_at_step(7), pytest.raises(SystemExit):
        train_method("planetary", descent_dir, tmp_path, "--max-num-iterations", "16")
    config_path = next(tmp_path.rglob("config.yml"))
    assert compute_run_errors(config_path, truth)["relative"] < 0.5
    resume_run("planetary", config_path)
    expected = compute_run_errors(terrain_run, truth)["mean_error"]
    assert compute_run_errors(config_path, truth)["mean_error"] == pytest.approx(expected, rel=0.02)


def test_solver_config_is_saved_with_the_run(terrain_run, tmp_path):
    config_path = shutil.copytree(terrain_run.parent, tmp_path / "run") / "config.yml"
    config_path.write_text(config_path.read_text().replace("uncertainty_scale: 1.7", "uncertainty_scale: 3.0"))
    assert eval_setup(config_path)[1].model.config.solver == SolverConfig(uncertainty_scale=3.0)


def test_color_frames_train_without_a_sun_or_an_origin(flight, tmp_path, capsys):
    descent, channel_gains = flight[0], np.float32([1, 0.5, 0.25])
    descent = replace(
        descent, images=descent.images * channel_gains, frames=replace(descent.frames, suns=None), site=Site()
    )
    data_directory = descents.write_descent(descent, tmp_path / "data")
    config_path = train_method("planetary", data_directory, tmp_path, "--max-num-iterations", "6")
    output = capsys.readouterr().out
    assert "parallax alone" in output
    assert "no CRS" in output
    channel_means = descents.sample_layers(read_result(config_path, CPU))["ortho"].mean((1, 2))
    assert channel_means / channel_means[0] == pytest.approx(channel_gains, rel=0.02)


def test_prior_can_replace_the_plane_sweep(descent_dir, truth, tmp_path):
    prior_path = write_ground_points(truth, tmp_path / "prior.csv", vertical_offset=5)
    options = "--pipeline.model.sweep", "False", "--pipeline.datamanager.prior", prior_path
    config_path = train_method("planetary", descent_dir, tmp_path, *options, "--max-num-iterations", "8")
    assert abs(compute_run_errors(config_path, truth)["bias"]) < 2


def test_altimetry_on_another_datum_is_rejected(descent_dir, truth, tmp_path):
    altimetry_path = write_ground_points(truth, tmp_path / "altimetry.csv", vertical_offset=-400)
    with pytest.raises(SystemExit, match=r"same sphere.* --pipeline\.datamanager\.altimetry-datum-height"):
        train_method("planetary", descent_dir, tmp_path, "--pipeline.datamanager.altimetry", altimetry_path)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (
            "planetary",
            "--pipeline.model.sweep False",
            "--pipeline.model.sweep False needs a --pipeline.datamanager.prior",
        ),
        ("planetary", "--pipeline.model.max-cells 3", "--pipeline.model.max-cells .* not 3"),
        ("planetary", "--pipeline.model.shape-from-shading -1", "--pipeline.model.shape-from-shading .* not -1"),
        ("planetary", "--pipeline.datamanager.eval-num-rays-per-batch 0", "eval-num-rays-per-batch .* not 0"),
        ("planetary", "--pipeline.datamanager.prior missing.csv", "missing.csv"),
        ("planetary-paper", "--pipeline.model.samples 8 2", "--pipeline.model.samples .* not 2"),
    ],
)
def test_invalid_option_exits_with_a_message(descent_dir, tmp_path, method, options, message):
    with pytest.raises(SystemExit, match=message):
        train_method(method, descent_dir, tmp_path, *options.split())


def test_ns_eval_scores_the_held_out_pixels(terrain_run, tmp_path):
    assert compute_held_out_psnr(terrain_run, tmp_path) > 30


def test_arbitrary_camera_renders_like_a_training_frame(terrain_run):
    model = eval_setup(terrain_run)[1].model
    camera = model.metadata.create_cameras()[3:4].to(model.device)
    frame_outputs = model.get_outputs_for_camera(camera)
    assert next(iter(frame_outputs)) == "rgb"
    camera.metadata = None
    outputs = model.get_outputs_for_camera(camera)
    assert torch.allclose(frame_outputs["depth"][32:96, 32:96], outputs["depth"][32:96, 32:96], rtol=0.02)

    # The principal point is now exactly the centre of a pixel.
    camera.cx, camera.cy = camera.cx + 0.5, camera.cy + 0.5
    assert model.get_outputs_for_camera(camera)["accumulation"][64, 64] == 1


def test_result_rendering_and_viewer_read_the_field(terrain_run):
    pipeline = eval_setup(terrain_run)[1]
    model, stored = pipeline.model, read_result(terrain_run, pipeline.device)
    assert torch.equal(model.field.heights, stored.height_map.heights)
    camera = model.metadata.create_cameras()[3:4].to(model.device)
    initial_depth = model.get_outputs_for_camera(camera)["depth"][64, 64]

    state = model.state_dict()
    model.load_state_dict(state | {"field.heights": state["field.heights"] + 50})
    for terrain in (model.get_result(), model.create_visualizer(pipeline.datamanager).result):
        assert torch.equal(terrain.height_map.heights, stored.height_map.heights + 50)
    depth_change = model.get_outputs_for_camera(camera)["depth"][64, 64] - initial_depth
    assert float(depth_change) * model.metadata.scene_unit == pytest.approx(-50, abs=3)


def test_ns_render_interpolates_but_has_no_orbit(terrain_run, tmp_path):
    pytest.importorskip("mediapy")
    options = "--load-config", terrain_run, "--output-format", "images"
    outputs = "--rendered-output-names", "rgb", "height", "--output-path", tmp_path / "frames"
    run_nerfstudio_script("render", "interpolate", *options, *outputs, "--interpolation-steps", "2")
    assert len(list(tmp_path.rglob("*.jpg"))) > 9
    with pytest.raises(SystemExit, match="CT scanner"):
        run_nerfstudio_script("render", "orbit", *options)


def test_exported_mesh_lies_on_the_true_surface(terrain_run, truth, tmp_path):
    trimesh = pytest.importorskip("trimesh")
    run_directory = shutil.copytree(terrain_run.parent, tmp_path / "run")
    mesh = trimesh.load(export_run("surface", run_directory / "config.yml", tmp_path / "mesh") / "surface.obj")
    central_vertices = mesh.vertices[np.abs(mesh.vertices[:, :2]).max(1) < 1000]
    x, y, z = truth.height_map.heights.new_tensor(central_vertices).T
    assert (truth.height_map.sample_heights(x, y) - z).abs().mean() < 3
    assert (mesh.face_normals[:, 2] > 0).all()
    assert np.ptp(mesh.visual.to_color().vertex_colors[:, 0]) > 30


def test_distortion_loss_matches_nerfstudio():
    edges, weights = torch.rand(20, 17).sort(1).values, torch.rand(20, 16).softmax(1)
    assert torch.allclose(compute_distortion_loss(edges, weights), lossfun_distortion(edges, weights), atol=1e-6)


def test_paper_method_trains_resumes_and_exports_its_height_field(descent_dir, truth, tmp_path):
    with interrupt_at_step(20), pytest.raises(SystemExit):
        train_method("planetary-paper", descent_dir, tmp_path, *CONVERGING_PAPER_OPTIONS, "--max-num-iterations", "200")
    config_path = next(tmp_path.rglob("config.yml"))
    early_error = compute_run_errors(config_path, truth)["relative"]
    resume_run("planetary-paper", config_path)
    assert compute_run_errors(config_path, truth)["relative"] < 0.8 * early_error
    assert compute_held_out_psnr(config_path, tmp_path) > 20

    height_field = eval_setup(config_path)[1].model.scene.height_field
    exported = read_result(config_path, CPU).height_map
    assert torch.allclose(height_field.create_height_map(exported.grid).heights.cpu(), exported.heights, atol=1e-2)


@pytest.mark.parametrize("option", ["lighting learned", "teacher False", "angle-aware False", "mvs-weight 0"])
def test_paper_ablation_trains(descent_dir, truth, tmp_path, option):
    options = *SMALL_PLANETARY_PAPER_OPTIONS, *f"--pipeline.model.{option} --max-num-iterations 3".split()
    config_path = train_method("planetary-paper", descent_dir, tmp_path, *options)
    assert math.isfinite(compute_run_errors(config_path, truth)["mean_error"])
