"""Reproduces the CT figures in docs/benchmarks.md and docs/ghnaf.md, as Markdown tables.

    python examples/benchmarks/ct.py [--parts quality fdk ablation] [--cases DIR] [--rtk-python PYTHON]

The quality and ablation tables use the commands that users type, each in a process of its own.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import tyro
from common import (
    SCIRAY,
    ProcessStats,
    export_run,
    format_cost,
    print_header,
    print_machine,
    print_row,
    run_command,
    time_calls,
    train_method,
)
from ct_cases import Case, crop_margin, open_cases
from peers import compare_with_rtk

from sciray.formats.volumes import read_volume
from sciray.kernels.bridge import get_default_device
from sciray.reading.scans import read_scan
from sciray.xray.fdk import reconstruct_fdk

ABLATIONS = {
    "warm start alone": "--max-num-iterations 1 --optimizers.lattice.optimizer.lr 0 --optimizers.field.optimizer.lr 0",
    "no warm start": "--pipeline.model.lattice.warm-start False",
    "no attention": "--pipeline.model.network.attention False",
    "no likelihood": "--pipeline.model.likelihood False",
    "network frozen": "--optimizers.field.optimizer.lr 0",
    "no directional TV": "--pipeline.model.lattice.steering False",
    "no discrepancy": "--pipeline.model.discrepancy off",
}


class RunScores(NamedTuple):
    image_metrics: str
    stats: ProcessStats
    calibration: str
    """The RMS error over the RMS uncertainty, and the correlation of the two."""


def score_method(case: Case, method: str, options: str = "") -> RunScores:
    with train_method(method, case.scan_path, options) as (config_path, stats):
        directory = export_run("volume", config_path, "--like", case.truth_path, "--format", "mha")
        values = read_volume(directory / "volume.mha").values
        uncertainty = crop_margin(read_volume(directory / "uncertainty.mha").values).ravel().astype(float)
    error = crop_margin(np.abs(values - read_volume(case.truth_path).values)).ravel().astype(float)
    ratio, correlation = np.linalg.norm(error) / np.linalg.norm(uncertainty), np.corrcoef(error, uncertainty)[0, 1]
    return RunScores(case.format_scores(values), stats, f"{ratio:.2f}, {correlation:.2f}")


def benchmark_quality(cases: list[Case]) -> None:
    print_header("Case", "tv: PSNR / SSIM", "s", "ghnaf: PSNR / SSIM", "s", "GB", "error over uncertainty, correlation")
    for case in cases:
        with tempfile.TemporaryDirectory() as directory:
            options = "--method", "tv", "--output-dir", directory, "--like", case.truth_path, "--format", "mha"
            tv_seconds = run_command(*SCIRAY, "reconstruct", case.scan_path, *options).seconds
            tv_metrics = case.format_scores(read_volume(Path(directory, "volume.mha")).values)
        scores = score_method(case, "ghnaf")
        ghnaf_cells = scores.image_metrics, *format_cost(scores.stats), scores.calibration
        print_row(case.name, tv_metrics, f"{tv_seconds:.0f}", *ghnaf_cells)


def benchmark_ablations(cases: list[Case], paper_step_count: int) -> None:
    print_header("Variant", "Case", "PSNR / SSIM", "s")
    for case in cases:
        # The model discrepancy dominates the error of a scan with beam hardening, and is not modelled on the others.
        variants = {
            name: ("ghnaf", options)
            for name, options in ABLATIONS.items()
            if ("discrepancy" in name) == ("hardened" in case.name)
        }
        variants["ghnaf-paper"] = ("ghnaf-paper", f"--max-num-iterations {paper_step_count}")
        for name, (method, options) in variants.items():
            scores = score_method(case, method, options)
            print_row(name, case.name, scores.image_metrics, f"{scores.stats.seconds:.0f}")


def benchmark_fdk(cases: list[Case], rtk_python: Path | None) -> None:
    print_header("Case", "FDK, s", "PSNR / SSIM")
    for case in cases:
        scan, grid = read_scan(case.scan_path), read_volume(case.truth_path).grid
        run_fdk = partial(reconstruct_fdk, scan, grid, get_default_device())
        seconds = time_calls(run_fdk, 3).best
        comparison = compare_with_rtk(rtk_python, case.scan_path, case.truth_path, seconds, case.format_scores)
        print_row(case.name, f"{seconds:.2f}", case.format_scores(run_fdk().values) + comparison)


def main(
    parts: tuple[Literal["quality", "fdk", "ablation"], ...] = ("quality", "fdk", "ablation"),
    cases: Path | None = None,
    only: tuple[str, ...] = (),
    rtk_python: Path | None = None,
    paper_steps: int = 1200,
) -> None:
    """Args:
    parts: The tables to make.
    cases: A directory of cases, each with train/ and truth.mha. The default is simulated scans of the phantom.
    only: Names of the cases to run.
    rtk_python: A Python that has itk-rtk, for the comparison of FDK.
    paper_steps: Steps of ghnaf-paper that take as long as ghnaf on this machine.
    """
    with open_cases(cases, only) as selected_cases:
        print_machine()
        benchmarks = {
            "quality": benchmark_quality,
            "fdk": partial(benchmark_fdk, rtk_python=rtk_python),
            "ablation": partial(benchmark_ablations, paper_step_count=paper_steps),
        }
        for part in parts:
            benchmarks[part](selected_cases)


if __name__ == "__main__":
    tyro.cli(main)
