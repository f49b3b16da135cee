"""The Field owns the scene: the result, the exports and the rendered images are read from its state."""

import numpy as np
import pytest
import tifffile
import torch
from nerfstudio.cameras.rays import Frustums, RaySamples

from sciray.nlos.preparation import prepare_capture
from tests.support.captures import LETTER_DEPTH, WALL, simulate_letter
from tests.support.commands import export_run
from trinlos_ns import weights
from trinlos_ns.field import TriplaneField
from trinlos_ns.network import NetworkConfig
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG


@pytest.fixture
def letter_field(device):
    field = TriplaneField(NetworkConfig())
    field.network.load_state_dict(weights.load_network().state_dict())
    prepared = prepare_capture(simulate_letter()[0], DEFAULT_SOLVER_CONFIG.preparation, device)
    field.to(device).update_scene(prepared, DEFAULT_SOLVER_CONFIG.inference)
    return field


def assert_scenes_equal(actual, expected):
    assert (actual.wall, actual.slices) == (expected.wall, expected.slices)
    for name in ("intensity", "depth", "volume"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-4)


def test_density_is_brightness_per_meter_at_the_true_depth(letter_field, device):
    step = 0.002
    depths = np.arange(0.1, 1.0, step)
    # Nerfstudio's scene has the axes (x, depth, y), and the wall spans -1 to 1.
    positions = np.stack(np.broadcast_arrays(WALL.x, depths[:, None, None], WALL.y[:, None]), -1) / (WALL.size / 2)
    origins = torch.tensor(positions, dtype=torch.float32, device=device)
    zeros = torch.zeros_like(origins[..., :1])
    density, _ = letter_field.get_density(RaySamples(Frustums(origins, torch.zeros_like(origins), zeros, zeros, zeros)))
    density = density[..., 0].cpu().numpy()
    assert density.sum(0) * step == pytest.approx(letter_field.to_hidden().intensity, abs=0.01)
    assert np.average(depths, weights=density.sum((1, 2))) == pytest.approx(LETTER_DEPTH, abs=0.01)


def test_state_dict_holds_the_scene(letter_field, device):
    restored = TriplaneField(NetworkConfig()).to(device)
    assert not restored.is_initialized
    restored.load_state_dict(letter_field.state_dict())
    assert all(buffer.isfinite().all() for buffer in restored.buffers())
    assert_scenes_equal(restored.to_hidden(), weights.reconstruct(simulate_letter()[0], device)[0])


def test_result_export_and_rendering_follow_the_field(hidden_run, tmp_path):
    from nerfstudio.utils.eval_utils import eval_setup

    pipeline = eval_setup(hidden_run)[1]
    model, camera = pipeline.model, pipeline.datamanager.eval_dataset.cameras[:1]
    exported_depth = tifffile.imread(export_run("depth", hidden_run, tmp_path) / "depth.tif")
    np.testing.assert_array_equal(exported_depth, model.field.to_hidden().depth)
    intensity, volume = model.field.intensity.cpu().numpy(), model.field.volume.cpu().numpy().copy()
    assert model.get_outputs_for_camera(camera)["rgb"][..., 0].cpu().numpy() == pytest.approx(intensity, abs=0.01)

    model.field.volume *= 0.5
    assert model.get_outputs_for_camera(camera)["rgb"][..., 0].cpu().numpy() == pytest.approx(intensity / 2, abs=0.01)
    np.testing.assert_array_equal(model.get_result().volume, volume / 2)
    np.testing.assert_array_equal(model.create_visualizer(pipeline.datamanager).result.volume, volume / 2)
