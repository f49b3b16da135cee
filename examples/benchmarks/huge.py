"""A scan of 8 GB, and exports that would not fit in memory."""

from pathlib import Path

import numpy as np
import tifffile
import torch
from common import SCIRAY, run_command, train_method
from table import Table

import sciray
from sciray.formats.ct.turntable import build_turntable_geometry
from sciray.image_metrics import compute_psnr
from sciray.xray import phantom
from sciray.xray.grid import Grid

CPU = torch.device("cpu")


def write_large_scan(directory: Path, view_count: int, side: int) -> None:
    """Write 16-bit TIFFs of the phantom, upsampled by 4, with a centre of rotation that is off by 9 pixels."""
    pitch, rng = 170 / side, np.random.default_rng(0)
    degrees = 360 / view_count * np.arange(view_count)
    geometry = build_turntable_geometry(degrees, (side // 4,) * 2, (4 * pitch,) * 2, (300, 450), (0, 9 * pitch))
    # Each view takes another window of one noise image, which is quicker than drawing new noise.
    noise = torch.tensor(rng.normal(1, 0.005, (side + 64, side + 64)), dtype=torch.float32)
    for view, (row, column) in enumerate(rng.integers(64, size=(view_count, 2))):
        counts = 50_000 * torch.exp(-phantom.compute_line_integrals(geometry[[view]], CPU))
        image = torch.nn.functional.interpolate(counts[None], scale_factor=4, mode="bilinear")[0, 0]
        image *= noise[row : row + side, column : column + side]
        tifffile.imwrite(directory / f"view_{view:04d}.tif", image.numpy().astype(np.uint16))
    (directory / "scan.toml").write_text(
        f"source_to_axis = 300\nsource_to_detector = 450\npixel_size = {pitch}\narc = 360\n"
    )


def benchmark_large_data(directory: Path) -> None:
    scan_directory = directory / "large"
    scan_directory.mkdir()
    write_large_scan(scan_directory, 1000, 2000)
    grid = Grid.from_points(np.outer([-0.5, 0.5], [phantom.DIAMETER] * 3), phantom.DIAMETER / 128)
    truth = phantom.voxelize_phantom(grid, CPU).values

    def score_run(config_path: Path) -> str:
        return f"{compute_psnr(sciray.load(config_path, like=grid).values, truth):.1f} dB"

    table = Table("1000 views of 2000x2000", directory)
    table.time_command("`inspect`", *SCIRAY, "inspect", scan_directory)
    reconstruct = *SCIRAY, "reconstruct", scan_directory
    table.time_command("FDK of the whole, binned", *reconstruct, "--output-dir", directory / "whole")
    options = "--output-dir", directory / "part", "--region", 20, 15, 9, 14.5
    table.time_command("FDK of a 256^3 region at full resolution", *reconstruct, *options)
    config_path = table.time_training("ghnaf", scan_directory, score_run)
    options = "--load-config", config_path, "--output-dir", directory, "--resolution", 1024
    table.time_command("Export of a 1024^3 volume", *SCIRAY, "export", "volume", *options)

    run_command(*SCIRAY, "simulate", "descent", "--output-dir", directory / "descent", "--frames", 12, "--pixels", 320)
    with train_method("planetary", directory / "descent") as (config_path, _):
        options = "--load-config", config_path, "--output-dir", directory, "--radius", 8192, "--resolution", 2
        table.time_command("Export of an 8192x8192 DEM", *SCIRAY, "export", "dem", *options)
