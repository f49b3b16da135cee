"""Scores the CT consistency check on seeded random scans: clean ones, and ones with one injected error each.

python examples/benchmarks/consistency.py [--clean 200] [--faulty 100] [--first-seed 5000]
"""

import time
from collections import Counter

import numpy as np
import tyro
from common import print_header, print_row
from random_scans import INJECTED_ERRORS, RandomScan, create_clean_scan, create_faulty_scan, sample_primitives

from sciray.errors import UserError
from sciray.image_metrics import compute_psnr
from sciray.kernels.bridge import get_default_device
from sciray.xray import diagnostics
from sciray.xray.fdk import reconstruct_fdk
from sciray.xray.preparation import prepare_scan
from sciray.xray.preparation_options import PreparationOptions
from sciray.xray.scan import Scan

MAX_CLEAN_LOSS = 0.2
MAX_CORRECTED_LOSS = 0.5
"""dB of FDK's PSNR, against the same views in their true geometry."""


def measure_loss(truth: RandomScan, scan: Scan, *, penalize_exclusions: bool) -> float:
    """Return the PSNR in dB that FDK loses on `scan`, against the measured line integrals in their true geometry."""
    reference = Scan(truth.line_integrals, truth.acquisition.build_geometry())
    excluded = [item.value.split() for item in scan.manifest.inferences if item.parameter == "exclude_views"]
    if excluded and not penalize_exclusions:
        reference = reference[np.setdiff1d(np.arange(len(reference.geometry)), np.array(excluded[0], int))]
    grid = diagnostics.create_default_grid(reference.geometry)
    expected = sample_primitives(truth.primitives, grid)
    offsets = grid.positions(np.moveaxis(np.indices(grid.shape), 0, -1))[..., :2]
    is_in_view = np.linalg.norm(offsets, axis=-1) < diagnostics.compute_field_of_view(reference.geometry)[0]
    psnr, reference_psnr = (
        compute_psnr(reconstruct_fdk(views, grid, get_default_device()).values[is_in_view], expected[is_in_view], 1.0)
        for views in (scan, reference)
    )
    return reference_psnr - psnr


def score_clean_scans(seeds: range) -> None:
    losses, rejection_count, seconds = [], 0, []
    for seed in seeds:
        truth, start_time = create_clean_scan(seed), time.perf_counter()
        try:
            scan = prepare_scan(truth.to_raw_scan(), PreparationOptions())
        except UserError as error:
            rejection_count += 1
            print(f"seed {seed} ({truth.description}) was rejected: {error}", flush=True)
            continue
        seconds.append(time.perf_counter() - start_time)
        losses.append(measure_loss(truth, scan, penalize_exclusions=True))
        if losses[-1] > MAX_CLEAN_LOSS:
            print(f"seed {seed} ({truth.description}) lost {losses[-1]:.2f} dB: {' '.join(scan.notes)}", flush=True)
    print_header("Clean scans", "Rejected", f"Over {MAX_CLEAN_LOSS} dB worse", "Largest loss, dB", "Median seconds")
    worse_count = sum(loss > MAX_CLEAN_LOSS for loss in losses)
    print_row(len(seeds), rejection_count, worse_count, f"{max(losses):.2f}", f"{np.median(seconds):.1f}")


def classify_outcome(name: str, truth: RandomScan) -> tuple[str, str]:
    """Return the outcome, and the messages that the user sees."""
    try:
        scan = prepare_scan(truth.to_raw_scan(), PreparationOptions())
    except UserError as error:
        return "Named" if INJECTED_ERRORS[name].keyword in str(error) else "Misnamed", str(error)
    loss = measure_loss(truth, scan, penalize_exclusions=False)
    return "Right" if loss <= MAX_CORRECTED_LOSS else "Wrong", f"{loss:.2f} dB lost. {' '.join(scan.notes)}"


def score_faulty_scans(seeds: range) -> None:
    outcomes, counts = ("Right", "Named", "Misnamed", "Wrong"), Counter[tuple[str, str]]()
    for seed in seeds:
        name, truth = create_faulty_scan(seed)
        outcome, details = classify_outcome(name, truth)
        counts.update([(name, outcome), ("All", outcome)])
        if outcome in ("Misnamed", "Wrong"):
            print(f"seed {seed} ({name}; {truth.description}): {outcome}. {details}", flush=True)
    print_header("Error", *outcomes)
    for name in (*INJECTED_ERRORS, "All"):
        print_row(name, *(counts[name, outcome] for outcome in outcomes))


def main(clean: int = 200, faulty: int = 100, first_seed: int = 5000) -> None:
    """Args:
    clean: The number of clean scans.
    faulty: The number of scans with an injected error.
    first_seed: The check's thresholds were chosen on seeds below 5000.
    """
    if clean:
        score_clean_scans(range(first_seed, first_seed + clean))
    if faulty:
        score_faulty_scans(range(first_seed, first_seed + faulty))


if __name__ == "__main__":
    tyro.cli(main)
