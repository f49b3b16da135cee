"""Reproduces the figures of docs/trinlos.md and its part of docs/benchmarks.md, as Markdown tables.

python examples/benchmarks/nlos.py [--parts quality adapted ablation] [--cases DIR]
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from common import SCIRAY, format_cost, print_header, print_machine, print_row, run_command, train_method

from sciray.checkpoint import read_result
from sciray.evaluation import score_hidden_scene
from sciray.kernels.bridge import get_default_device
from sciray.nlos import solvers
from sciray.reading.captures import read_capture
from trinlos_ns import weights

COLUMNS = {
    "PSNR": ("image_psnr", 1),
    "SSIM": ("image_ssim", 1),
    "Depth RMSE, mm": ("depth_rmse", 1e3),
    "Mean error, mm": ("depth_mean_error", 1e3),
    "Within 2 cm": ("within_2cm", 1),
    "Foreground IoU": ("outline_iou", 1),
}
"""Each column's metric, and the factor to its unit."""
SOLVERS = {
    "lct": solvers.reconstruct_lct,
    "fk": solvers.reconstruct_fk,
    "rsd": solvers.reconstruct_rsd,
    "trinlos": weights.reconstruct,
}
CONFOCAL_SOLVERS = "lct", "fk"
ABLATIONS = {
    "complete": "",
    "no Restormer": "--sizes.no-restormer",
    "no cross-attention": "--sizes.no-cross-attention",
    "no ResConvNeXt": "--sizes.no-convnext",
    "depth gradient not blocked": "--sizes.no-blocks-depth-gradient",
}


def format_scores(scores: list[dict[str, float]]) -> list[str]:
    """Return the cells of COLUMNS for the mean of `scores`."""
    psnr, *means = (factor * np.mean([score[key] for score in scores]) for key, factor in COLUMNS.values())
    return [f"{psnr:.1f}", *(f"{mean:.0f}" if mean > 1 else f"{mean:.2f}" for mean in means)]


def score_solver(solve: Callable, case: Path) -> dict[str, float]:
    scene, _ = solve(read_capture(case), get_default_device())
    return score_hidden_scene(scene, case)


def benchmark_solver(name: str, solve: Callable, cases: list[Path]) -> None:
    """Print one row for the mean of the confocal cases, and one for each other case."""
    groups = {"confocal": [case for case in cases if read_capture(case).wall.spot is None]}
    if name not in CONFOCAL_SOLVERS:
        groups |= {case.name: [case] for case in cases if case not in groups["confocal"]}
    for label, group in groups.items():
        print_row(name, label, *format_scores([score_solver(solve, case) for case in group]))


def benchmark_adaptation(cases: list[Path]) -> None:
    print_header("Case", "Shipped PSNR", *COLUMNS, "s", "GB")
    for case in cases:
        shipped_psnr = score_solver(weights.reconstruct, case)["image_psnr"]
        with train_method("trinlos", case) as (config_path, stats):
            scores = score_hidden_scene(read_result(config_path, get_default_device()), case)
        print_row(case.name, f"{shipped_psnr:.1f}", *format_scores([scores]), *format_cost(stats))


def benchmark_ablations(cases: list[Path], step_count: int, directory: Path) -> None:
    print_header("Variant", "Cases", *COLUMNS)
    for name, options in ABLATIONS.items():
        weights_path = directory / f"{name}.pt"
        arguments = "--output", weights_path, "--steps", step_count, "--points", 32, *options.split()
        run_command(sys.executable, "-m", "trinlos_ns.pretrain", *arguments)
        benchmark_solver(name, partial(weights.reconstruct, network=weights.load_network(weights_path)), cases)


def main(
    parts: tuple[Literal["quality", "adapted", "ablation"], ...] = ("quality",),
    cases: Path | None = None,
    only: tuple[str, ...] = (),
    steps: int = 800,
) -> None:
    """Args:
    parts: The tables to make.
    cases: A directory of captures with truth, as `sciray simulate nlos` writes. The default is six simulated ones.
    only: Names of the cases to run.
    steps: Training steps for each variant of the ablation.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        if cases is None:
            cases = Path(temporary_directory, "cases")
            run_command(*SCIRAY, "simulate", "nlos", "--count", 6, "--seed", 99, "--output-dir", cases)
        selected_cases = [path for path in sorted(cases.iterdir()) if path.is_dir() and (not only or path.name in only)]
        print_machine()
        if "quality" in parts:
            print_header("Solver", "Cases", *COLUMNS)
            for name, solve in SOLVERS.items():
                benchmark_solver(name, solve, selected_cases)
        if "adapted" in parts:
            benchmark_adaptation(selected_cases)
        if "ablation" in parts:
            benchmark_ablations(selected_cases, steps, Path(temporary_directory))


if __name__ == "__main__":
    tyro.cli(main)
