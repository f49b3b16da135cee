"""How accurately `ns-process-data descent` recovers known poses, as a Markdown table.

python examples/benchmarks/poses.py [--cases DIR]
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import tyro
from common import SCIRAY, print_header, print_machine, print_row, run_command
from skimage.transform import SimilarityTransform

import sciray
from sciray.cli.simulate_descent import SimulateDescent
from sciray.formats.terrain import transforms
from sciray.terrain.descent import Descent, Frames

SIMULATION_OPTIONS = {"fall": {"seed": 23}, "glide": {"seed": 29, "drift": 1500, "wobble": 3, "lens": "pinhole"}}
K1, K2 = -0.03, 0.004


def add_distortion(descent: Descent) -> Descent:
    """Return the descent as seen through a lens with the radial distortion K1, K2."""
    ideal_lens = descent.frames.get_lens(0)
    lens = ideal_lens._replace(k1=K1, k2=K2).with_max_radius()
    rows, columns = np.indices(descent.images.shape[1:3]) + 0.5
    source_pixels = ideal_lens.project_points(*lens.compute_rays(columns, rows))
    x, y = np.nan_to_num(source_pixels, nan=-9).astype(np.float32) - 0.5
    images = [cv2.remap(image, x, y, cv2.INTER_CUBIC, borderValue=(np.nan,) * 3) for image in descent.images]
    frames = replace(descent.frames, lenses=np.array([lens] * len(images)))
    return replace(descent, images=np.reshape(images, descent.images.shape), frames=frames)


def compute_warp(truth: Descent, estimate: Frames) -> float:
    """Return the mean absolute height in metres of a plane triangulated with `estimate`, after a similarity fit."""
    points = truth.compute_footprint(truth.site.height) * (1, 1, 0)
    is_visible = np.isfinite(truth.compute_ground_sample_distances(points))
    is_used = (is_visible.sum(0) >= 4) & (np.hypot(*points.T[:2]) < 2 * truth.frames.positions[:, 2].max())
    points = points[is_used]
    frame_indices, point_indices = np.nonzero(is_visible[:, is_used])
    pixels = (coordinate[frame_indices, point_indices] for coordinate in truth.frames.project_points(points))
    rays = estimate.compute_rays(frame_indices, *pixels)

    # The least-squares intersection of each point's rays, from the projectors onto their normal planes.
    projectors = np.zeros((len(estimate), len(points), 3, 3))
    projectors[frame_indices, point_indices] = np.nan_to_num(np.eye(3) - rays[:, :, None] * rays[:, None])
    right_side = (projectors @ estimate.positions[:, None, :, None]).sum(0)
    triangulated = np.linalg.solve(projectors.sum(0), right_side)[..., 0]
    aligned = SimilarityTransform.from_estimate(triangulated, points)(triangulated)
    return float(np.abs(aligned[:, 2]).mean())


def benchmark_case(name: str, distortion_label: str, truth: Descent, *options: object) -> None:
    lens, frame_count = truth.frames.get_lens(0), len(truth.frames)
    options += "--focal-length", lens.fx, "--altitude", truth.frames.positions[0, 2]
    if lens.fisheye:
        options += ("--fisheye",)
    with tempfile.TemporaryDirectory() as directory:
        image_directory, posed_directory = Path(directory), Path(directory, "posed")
        names = tuple(f"{index:03d}.png" for index in range(frame_count))
        transforms.write_descent(image_directory, replace(truth, names=names))
        for path in (image_directory / transforms.NAME, *image_directory.glob("*-mask.png")):
            path.unlink()
        paths = "--data", image_directory, "--output-dir", posed_directory
        stats = run_command(*SCIRAY, "process", "descent", *paths, *options)
        estimate = sciray.read(posed_directory).frames
    warp = f"{compute_warp(truth, estimate):.2f}" if len(estimate) == frame_count else "none"
    print_row(name, distortion_label, f"{len(estimate)} of {frame_count}", warp, f"{stats.seconds:.0f}")


def main(cases: Path | None = None) -> None:
    """Args:
    cases: A directory of cases, each with a transforms.json without distortion. They join two simulated ones.
    """
    descents = {}
    for name, options in SIMULATION_OPTIONS.items():
        descents[name], _ = SimulateDescent(output_dir=Path(), **options).simulate_descent()
    if cases is not None:
        descents |= {path.parent.name: sciray.read(path) for path in sorted(cases.glob("*/transforms.json"))}
    print_machine()
    print_header("Case", "Distortion", "Frames posed", "Warp, m", "s")
    for name, descent in descents.items():
        distorted = add_distortion(descent)
        benchmark_case(name, "None", descent)
        benchmark_case(name, "Fitted", distorted)
        benchmark_case(name, "Given", distorted, "--distortion", K1, K2)


if __name__ == "__main__":
    tyro.cli(main)
