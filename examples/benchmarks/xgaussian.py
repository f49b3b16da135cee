"""Reproduces the figures of docs/xgaussian.md and its part of docs/benchmarks.md, as Markdown tables.

python examples/benchmarks/xgaussian.py [--parts quality ablation paper] [--cases DIR]
"""

import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from common import export_run, format_cost, print_header, print_machine, print_row, train_method
from ct_cases import Case, open_cases
from nerfstudio.utils.eval_utils import eval_setup

from sciray.formats.volumes import read_volume
from sciray.host.xray.scene import to_cameras
from sciray.image_metrics import compute_psnr
from sciray.reading.scans import read_scan

ABLATIONS = {
    "initialisation alone": "--max-num-iterations 1",
    "no regulariser": "--pipeline.model.smoothing 0",
    "no directional TV": "--pipeline.model.steering False",
    "no D-SSIM": "--pipeline.model.ssim-share 0",
    "one feature": "--pipeline.model.features 1 --optimizers.features.optimizer.lr 0.016",
    "no densification": "--pipeline.model.density.rounds 0 --pipeline.model.start.growth-rounds 0",
}
COLUMNS = "Case", "New views, dB", "Volume: PSNR / SSIM", "s", "GB", "Gaussians", "Frames per second"


def measure_frame_rate(model: Any) -> float:
    """Return the frames per second of an orbit, through the call that the viewer and ns-render make."""
    geometry = model.metadata.geometry.rotate_to_angles(np.linspace(0, 6, 101))
    cameras = to_cameras(geometry, model.metadata.scene_frame).to(model.device)
    warmup_camera, *timed_cameras = (cameras[index : index + 1] for index in range(len(cameras)))
    model.get_outputs_for_camera(warmup_camera)
    start_time = time.perf_counter()
    for camera in timed_cameras:
        model.get_outputs_for_camera(camera)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return len(timed_cameras) / (time.perf_counter() - start_time)


def benchmark_variant(name: str, case: Case, method: str, options: str) -> None:
    with train_method(method, case.scan_path, options) as (config_path, stats):
        view_psnr = volume_metrics = "none"
        if case.test_scan_path.exists():
            rendered = read_scan(export_run("projections", config_path, "--like", case.test_scan_path))
            view_psnr = f"{compute_psnr(rendered.projections, read_scan(case.test_scan_path).projections):.2f}"
        if method == "xgaussian":
            directory = export_run("volume", config_path, "--like", case.truth_path, "--format", "mha")
            volume_metrics = case.format_scores(read_volume(directory / "volume.mha").values)
        model = eval_setup(config_path)[1].model
        frame_rate = measure_frame_rate(model)
    print_row(name, case.name, view_psnr, volume_metrics, *format_cost(stats), len(model.field), f"{frame_rate:.0f}")


def main(
    parts: tuple[Literal["quality", "ablation", "paper"], ...] = ("quality", "ablation", "paper"),
    cases: Path | None = None,
    only: tuple[str, ...] = (),
    paper_steps: int = 1000,
) -> None:
    """Args:
    parts: The tables to make.
    cases: A directory of cases, each with train/, test/ and truth.mha. The default is simulated scans of the phantom.
    only: Names of the cases to run.
    paper_steps: Steps of xgaussian-paper that take as long as xgaussian on this machine.
    """
    variants = {
        "quality": {"xgaussian": ""},
        "ablation": ABLATIONS,
        "paper": {
            kind: f"--max-num-iterations {paper_steps} --pipeline.model.start.kind {kind}"
            for kind in ("cuboid", "random", "spherical", "fdk")
        },
    }
    with open_cases(cases, only) as selected_cases:
        print_machine()
        for part in parts:
            print_header("Variant", *COLUMNS)
            method = "xgaussian-paper" if part == "paper" else "xgaussian"
            for case in selected_cases:
                for name, options in variants[part].items():
                    benchmark_variant(name, case, method, options)


if __name__ == "__main__":
    tyro.cli(main)
