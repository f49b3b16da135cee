"""Reproduces the figures of docs/planetary.md and its part of docs/benchmarks.md, as Markdown tables.

python examples/benchmarks/planetary.py [--parts quality ablation paper nerfacto] [--cases DIR]
"""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from common import ProcessStats, format_cost, print_header, print_machine, print_row, train_method
from nerfstudio.cameras.rays import RayBundle
from peers import DISABLE_LPIPS_CODE, train_nerfacto

from sciray.checkpoint import read_result
from sciray.cli.simulate_descent import SimulateDescent
from sciray.formats.terrain import geotiff, projections, transforms
from sciray.kernels.bridge import get_default_device
from sciray.reading.descents import read_descent
from sciray.terrain.maps import MapSampler
from sciray.terrain.metrics import compute_dem_errors
from sciray.terrain.site import Array
from sciray.terrain.terrain import Terrain

SIMULATION_OPTIONS = {
    "craters": {},
    "craters-noisy": {"body": "mars", "drift": 1000, "wobble": 4, "pose_error": 0.2, "seed": 1},
}
ABLATIONS = {
    "no shape from shading": "--pipeline.model.shape-from-shading 0",
    "no reflectance model": "--pipeline.model.soil none",
    "preset Hapke parameters": "--pipeline.model.learn-soil False",
    "no pose refinement": "--pipeline.model.refine-poses False",
}
PAPER_ABLATIONS = {
    "planetary-paper": "",
    "learned lighting": "--pipeline.model.lighting learned",
    "plain distortion loss": "--pipeline.model.angle-aware False",
    "no MVS loss": "--pipeline.model.mvs-weight 0",
    "no radiance-field branch": "--pipeline.model.teacher False",
}
SMALL_PAPER_OPTIONS = (
    "--pipeline.model.layers 4 --pipeline.model.width 64 --pipeline.model.samples 32 32 "
    "--pipeline.datamanager.train-num-rays-per-batch 512 --optimizers.networks.optimizer.lr 3e-3"
)
"""A size of planetary-paper that a CPU can train."""
COLUMNS = {
    "mean_error": "Mean error, m",
    "mean_error_without_bias": "Without bias",
    "site_error": "At the site",
    "coverage": "Coverage",
    "filled": "Filled",
    "rank_correlation": "Rank correlation",
    "error_over_uncertainty": "Error over uncertainty",
}


@dataclass(frozen=True)
class Case:
    name: str
    data_path: Path
    true_heights: Array
    x: Array
    y: Array
    """The truth's pixel centres on the site's map, with a margin of one pixel."""

    def sample_layers(self, terrain: Terrain) -> dict[str, Array]:
        return MapSampler(terrain, float(self.x[0, 1] - self.x[0, 0])).sample_layers(self.x, self.y)

    def print_scores(self, variant: str, layers: dict[str, Array], stats: ProcessStats) -> None:
        """Coverage counts the cells whose error is under a quarter of the top frame's ground sample distance."""
        frames = read_descent(self.data_path).frames
        tolerance = frames.positions[:, 2].max() / frames.get_lens(0).fx / 4
        uncertainty = layers["uncertainty"][0] if "uncertainty" in layers else None
        scores = compute_dem_errors(layers["dem"][0], self.true_heights, tolerance, uncertainty)
        cells = (f"{scores[key]:.2f}" if key in scores else "none" for key in COLUMNS)
        print_row(variant, self.name, *cells, *format_cost(stats))


def compute_padded_coordinates(grid: geotiff.MapGrid) -> tuple[Array, Array]:
    """Return x and y of the grid's pixel centres, with a margin of one pixel."""
    return grid.coordinates(np.arange(-1, grid.shape[0] + 1)[:, None], np.arange(-1, grid.shape[1] + 1))


def read_cases(root: Path) -> Iterator[Case]:
    for truth_path in sorted(root.glob("*/truth.tif")):
        directory = truth_path.parent
        if not (directory / "transforms.json").exists():
            continue
        grid, site = geotiff.read_grid(truth_path), read_descent(directory).site
        to_site_map, _ = projections.create_conversions(grid.crs, site, truth_path)
        x, y = to_site_map(*compute_padded_coordinates(grid))
        for path in sorted(directory.glob("transforms*.json")):
            name = f"{directory.name}-noisy" if "noisy" in path.name else directory.name
            yield Case(name, path, geotiff.read_band(truth_path), x, y)


def simulate_cases(root: Path) -> Iterator[Case]:
    for name, options in SIMULATION_OPTIONS.items():
        simulator = SimulateDescent(output_dir=root / name, **options)
        descent, terrain = simulator.simulate_descent()
        simulator.output_dir.mkdir()
        transforms.write_descent(simulator.output_dir, descent)
        grid = simulator.build_truth_grid(terrain)
        x, y = compute_padded_coordinates(grid)
        true_heights = MapSampler(terrain, grid.transform[0]).sample_layers(x, y)["dem"][0]
        yield Case(name, simulator.output_dir, true_heights, x, y)


def benchmark_variant(name: str, case: Case, method: str, options: str) -> None:
    with train_method(method, case.data_path, options) as (config_path, stats):
        case.print_scores(name, case.sample_layers(read_result(config_path, get_default_device())), stats)


def benchmark_nerfacto(case: Case, step_count: int) -> None:
    """Its DEM is the median depth of a vertical ray in every third cell."""
    exec(DISABLE_LPIPS_CODE)
    from nerfstudio.utils.eval_utils import eval_setup

    descent = read_descent(case.data_path)
    with tempfile.TemporaryDirectory() as directory:
        stats = train_nerfacto(Path(directory), descent, step_count)
        config_path = next(Path(directory).rglob("config.yml"))
        with torch.serialization.safe_globals([np._core.multiarray.scalar, np.dtype, np.dtypes.Float64DType]):
            model = eval_setup(config_path, test_mode="inference")[1].model
        normalization = json.loads((config_path.parent / "dataparser_transforms.json").read_text())
    translation, scale = np.array(normalization["transform"])[:, 3], normalization["scale"]

    site, x, y = descent.site, case.x[2::3, 2::3], case.y[2::3, 2::3]
    start_points = site.compute_points(x, y, np.full_like(x, site.compute_heights(descent.frames.positions).max()))
    origins = torch.tensor((start_points + translation) * scale, dtype=torch.float32)
    directions, pixel_areas = (
        -origins.new_tensor(site.compute_vertical(start_points)),
        torch.ones_like(origins[..., :1]),
    )
    rays = RayBundle(origins, directions, pixel_areas, torch.zeros_like(pixel_areas, dtype=torch.long))
    with torch.no_grad():
        depths = model.get_outputs_for_camera_ray_bundle(rays)["depth"][..., 0].cpu().numpy() / scale
    heights = (site.compute_heights(start_points) - depths).repeat(3, 0).repeat(3, 1)
    row_count, column_count = case.true_heights.shape
    case.print_scores("nerfacto", {"dem": heights[None, :row_count, :column_count]}, stats)


def main(
    parts: tuple[Literal["quality", "ablation", "paper", "nerfacto"], ...] = ("quality", "ablation"),
    cases: Path | None = None,
    only: tuple[str, ...] = (),
    paper_steps: int = 1000,
    small: bool = False,
    nerfacto_steps: int = 1000,
) -> None:
    """Args:
    parts: The tables to make.
    cases: A directory of cases, each with transforms*.json and truth.tif. The default is simulated cratered terrain.
    only: Names of the cases to run.
    paper_steps: Steps of planetary-paper.
    small: Shrink planetary-paper's network and batches.
    nerfacto_steps: Steps of nerfacto.
    """
    paper_options = f"--max-num-iterations {paper_steps} {SMALL_PAPER_OPTIONS if small else ''}"
    variants = {
        "quality": {"planetary": ""},
        "ablation": ABLATIONS,
        "paper": {name: f"{options} {paper_options}" for name, options in PAPER_ABLATIONS.items()},
    }
    with tempfile.TemporaryDirectory() as directory:
        all_cases = simulate_cases(Path(directory)) if cases is None else read_cases(cases)
        selected_cases = [case for case in all_cases if not only or case.name in only]
        print_machine()
        for part in parts:
            print_header("Variant", "Case", *COLUMNS.values(), "s", "GB")
            method = "planetary-paper" if part == "paper" else "planetary"
            for case in selected_cases:
                if part == "nerfacto":
                    benchmark_nerfacto(case, nerfacto_steps)
                    continue
                for name, options in variants[part].items():
                    benchmark_variant(name, case, method, options)


if __name__ == "__main__":
    tyro.cli(main)
