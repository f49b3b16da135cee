"""Iterative reconstruction from a few measured views, alone and together with views that xgaussian synthesises.

python examples/synthesised_views.py SCAN TRUTH OUTPUT_DIR
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import tyro

from sciray.cli import main as cli
from sciray.formats.ct import rtk
from sciray.formats.volumes import read_volume
from sciray.image_metrics import compute_psnr
from sciray.reading.scans import read_scan
from sciray.sampling import select_evenly
from sciray.xray.scan import Scan


def main(scan: Path, truth: Path, output_dir: Path, /, measured: int = 10, total: int = 100, steps: int = 150) -> None:
    """Keep `measured` of the scan's views, synthesise the rest of `total`, and score against the volume `truth`."""
    full_scan = read_scan(scan)
    sparse_scan = full_scan[select_evenly(len(full_scan.geometry), measured, mode="periodic")]
    write_scan(output_dir / "few", sparse_scan)
    options = "--data", output_dir / "few", "--output-dir", output_dir, "--max-num-iterations", str(steps)
    subprocess.run([sys.executable, "-m", "nerfstudio.scripts.train", "xgaussian", *options], check=True)
    config_path = next(output_dir.glob("few/xgaussian/*/config.yml"))
    options = "--load-config", config_path, "--output-dir", output_dir / "new", "--views", total - measured
    run_command("export", "projections", *options)
    write_scan(output_dir / "both", concatenate_scans(sparse_scan, read_scan(output_dir / "new")))

    for name, caption in (("few", f"{measured} measured views"), ("both", f"with {total - measured} synthesised")):
        for method in ("fdk", "tv"):
            directory = output_dir / f"{name}-{method}"
            options = "--method", method, "--like", truth, "--output-dir", directory
            run_command("reconstruct", output_dir / name, *options)
            psnr = compute_psnr(read_volume(directory / "volume.nii.gz").values, read_volume(truth).values)
            print(f"{method}, {caption}: {psnr:.2f} dB")


def concatenate_scans(first: Scan, second: Scan) -> Scan:
    vectors = {
        name: np.concatenate([getattr(first.geometry, name), getattr(second.geometry, name)])
        for name in ("sources", "centres", "column_steps", "row_steps")
    }
    return Scan(np.concatenate([first.projections, second.projections]), replace(first.geometry, **vectors))


def write_scan(directory: Path, scan: Scan) -> None:
    directory.mkdir(parents=True)
    rtk.write_scan(directory, scan)


def run_command(*arguments: object) -> None:
    cli.main([str(argument) for argument in arguments])


if __name__ == "__main__":
    tyro.cli(main)
