"""Every method on a GPU. Without one, a fake device checks tensor placement and counts synchronisations."""

import json
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from examples.benchmarks.headless import create_headless_panel, iterate_display_modes
from sciray.host.runs import open_run
from sciray.host.trainer import ScirayTrainer
from sciray.kernels import bridge
from sciray.visualization.camera import Camera
from tests.support.commands import (
    SMALL_GHNAF_OPTIONS,
    SMALL_PLANETARY_PAPER_OPTIONS,
    SMALL_XGAUSSIAN_OPTIONS,
    run_nerfstudio_script,
    train_method,
)
from tests.support.fake_cuda import GPU_KIND, use_gpu

pytestmark = pytest.mark.parametrize("gpu_kind", [GPU_KIND])


class MethodCase(NamedTuple):
    data_fixture: str
    options: tuple[str, ...]
    max_synchronizations_per_step: int


NO_DENSIFICATION = ("--pipeline.model.density.rounds", "0")
NO_LOGGING = ("--logging.steps-per-log", "100", "--steps-per-eval-batch", "100")
CASES = {
    "ghnaf": MethodCase("scan_dir", SMALL_GHNAF_OPTIONS, 0),
    "ghnaf-paper": MethodCase("scan_dir", (*SMALL_GHNAF_OPTIONS, "--pipeline.model.network.log2-table-size", "12"), 0),
    "xgaussian": MethodCase(
        "scan_dir", (*SMALL_XGAUSSIAN_OPTIONS, *NO_DENSIFICATION, "--pipeline.model.start.fit-steps", "4"), 0
    ),
    "xgaussian-paper": MethodCase("scan_dir", NO_DENSIFICATION, 1),
    "planetary": MethodCase("descent_dir", ("--pipeline.model.max-cells", "64"), 70),
    "planetary-paper": MethodCase("descent_dir", SMALL_PLANETARY_PAPER_OPTIONS, 4),
    "trinlos": MethodCase("capture_dir", (), 40),
}


@pytest.mark.parametrize("method", CASES)
def test_a_run_trains_on_a_gpu_and_resumes_on_either_device(request, tmp_path, gpu_kind, method):
    case = CASES[method]
    data_path = request.getfixturevalue(case.data_fixture)
    train_iteration = ScirayTrainer.train_iteration
    synchronization_counts, trace_counts = [], []

    def train_with_counters(trainer, step):
        assert trainer.pipeline.device.type == "cuda"
        synchronization_counts.append(len(synchronizations or ()))
        trace_counts.append(create_opaque_scalars.call_count)
        return train_iteration(trainer, step)

    def resume_in_new_run(name, config_path, step_count, *options):
        load_options = "--load-dir", config_path.parent / "nerfstudio_models", "--max-num-iterations", step_count
        return train_method(method, data_path, tmp_path / name, *case.options, *load_options, *options)

    with (
        use_gpu(gpu_kind) as synchronizations,
        # Kernels call it when they are traced, and not when a frozen kernel is replayed.
        mock.patch.object(bridge, "create_opaque_scalars", wraps=bridge.create_opaque_scalars) as create_opaque_scalars,
    ):
        with mock.patch.object(ScirayTrainer, "train_iteration", train_with_counters):
            gpu_run = train_method(method, data_path, tmp_path, *case.options, *NO_LOGGING, "--max-num-iterations", 5)
        start, end = synchronization_counts[-2:]
        assert end - start <= case.max_synchronizations_per_step, synchronizations[start:end]
        if case.max_synchronizations_per_step == 0:
            assert trace_counts[-1] == trace_counts[-2]
        _, pipeline, _ = open_run(gpu_run)
        with torch.no_grad():
            sections = pipeline.model.create_visualizer(pipeline.datamanager).create_sections()
        assert all(section.title for section in sections)

    cpu_run = resume_in_new_run("cpu", gpu_run, 6, "--machine.device-type", "cpu")
    with use_gpu(gpu_kind):
        final_run = resume_in_new_run("gpu", cpu_run, 7)
        run_nerfstudio_script("eval", "--load-config", final_run, "--output-path", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())["results"]
    assert np.isfinite(scores.get("psnr", scores.get("correlation")))


@pytest.mark.parametrize("run_fixture", ["run", "gaussian_run", "terrain_run"])
def test_the_viewer_renders_the_same_images_as_on_a_cpu(request, gpu_kind, run_fixture):
    config_path = request.getfixturevalue(run_fixture)

    def render_images(device):
        with mock.patch("sciray.host.runs.get_default_device", return_value=torch.device(device)), torch.no_grad():
            panel = create_headless_panel(open_run(config_path)[1])
            camera = Camera.from_look_at(*panel.get_initial_view(), (48, 64), 1.0)
            return np.array([panel.render_image(camera) for _ in iterate_display_modes(panel)], float)

    expected = render_images("cpu")
    with use_gpu(gpu_kind):
        actual = render_images("cuda")
    assert np.abs(actual - expected).mean() < 0.5 < expected.std()
