"""The most used kernels against the machine's memory throughput, and the hash grid against Nerfstudio's."""

from functools import partial

import drjit as dr
import numpy as np
import torch
from common import print_header, print_row, time_calls

from sciray.kernels import bridge
from sciray.kernels.bridge import JitArray
from sciray.kernels.hashgrid import HashGrid
from sciray.kernels.splat import CUTOFF_RADIUS
from sciray.xray.gaussians import Ellipsoids, Gaussians
from sciray.xray.geometry import Geometry
from sciray.xray.grid import Grid
from sciray.xray.projector import backproject_rays, compute_detector_rays, project_rays

_THREAD_COUNT = 2**19
_ITERATION_COUNT = 200
_TABLE_SIZE = 2**13
"""Small enough to stay in the cache."""


def benchmark_kernels() -> None:
    benchmark_throughput()
    benchmark_hash_grid()


def _measure_peak_rate(scatter_width: int | None = None) -> float:
    """Return the gathers per second, or the scatter-adds of `scatter_width` numbers, of a kernel with no other work."""
    jit = bridge.get_backend(bridge.get_default_device())
    slot_count = _TABLE_SIZE // (scatter_width or 1)

    def run_kernel() -> torch.Tensor:
        table = dr.opaque(jit.Float, 1, _TABLE_SIZE)
        mode = bridge.select_scatter_mode(table)

        def run_iteration(iteration: JitArray, total: JitArray) -> tuple[JitArray, JitArray]:
            index = (dr.arange(jit.UInt, _THREAD_COUNT) + 37 * iteration) % slot_count
            if scatter_width is None:
                return iteration + 1, total + dr.gather(jit.Float, table, index)
            dr.scatter_add(table, jit.ArrayXf(*[total + 1] * scatter_width), index, mode=mode)
            return iteration + 1, total

        state = dr.zeros(jit.UInt, _THREAD_COUNT), dr.zeros(jit.Float, _THREAD_COUNT)
        _, total = dr.while_loop(state, lambda iteration, _: iteration < _ITERATION_COUNT, run_iteration)
        return (total if scatter_width is None else table).torch()

    return _THREAD_COUNT * _ITERATION_COUNT / time_calls(run_kernel, 5).best


def benchmark_throughput() -> None:
    device, side = bridge.get_default_device(), 180
    grid = Grid((side,) * 3, np.full(3, -side / 2), np.eye(3)[[0, 2, 1]])
    cone_beam = Geometry.circular(
        np.arange(10) * 0.6, shape=(256, 256), pitch=(1.2, 1.2), source_distance=700, detector_distance=350
    )
    rays, volume = compute_detector_rays(cone_beam, grid, device), torch.rand(grid.shape, device=device)
    near, far = rays.intersect_box(grid.shape)
    plane_count = float(((far - near) * rays.directions.abs().amax(1)).sum())

    sigma, gaussian_count = 1.5, 150_000
    parallel_beam = Geometry.circular([0], shape=(256, 256), pitch=(1, 1), source_distance=None)
    means = 230 * torch.rand(gaussian_count, 3, device=device) - 115
    log_scales, quaternions = torch.full_like(means, np.log(sigma)), means.new_ones(gaussian_count, 4)
    ellipsoids = Ellipsoids(Grid((1, 1, 1), np.zeros(3), np.eye(3)), means, log_scales, quaternions)
    gaussians = Gaussians(ellipsoids, means.new_ones(gaussian_count))
    footprint_side = 2 * CUTOFF_RADIUS * sigma
    packet_count = gaussian_count * footprint_side * (footprint_side + 7) / 8

    print_header("Kernel", "Its accesses", "Millions a second", "The limit", "Fraction")
    for name, run_kernel, access_count, scatter_width in (
        ("Projector", partial(project_rays, volume, rays), 4 * plane_count, None),
        ("Its adjoint", partial(backproject_rays, near, rays, grid.shape), 2 * plane_count, 2),
        ("Splatting", partial(gaussians.render_views, parallel_beam, blur=0), packet_count, 8),
    ):
        peak_rate = _measure_peak_rate(scatter_width)
        rate = access_count / time_calls(run_kernel, 8).best
        access = "Reads" if scatter_width is None else f"Additions of {scatter_width}"
        print_row(name, access, f"{rate / 1e6:.0f}", f"{peak_rate / 1e6:.0f}", f"{rate / peak_rate:.0%}")


def benchmark_hash_grid() -> None:
    from nerfstudio.field_components.encodings import HashEncoding

    device = bridge.get_default_device()
    hash_grid = HashGrid(levels=16, coarsest=16, finest=1024, log2_table_size=19).to(device)
    reference = HashEncoding(16, 16, 1024, 19, implementation="torch").to(device)

    def run_forward_backward(encoding: torch.nn.Module, positions: torch.Tensor, gradient: torch.Tensor) -> None:
        torch.autograd.grad(encoding(positions), list(encoding.parameters()), gradient)

    print_header("Random points", "Hash grid: first call, ms", "ms", "Nerfstudio's torch encoding, ms", "Speed-up")
    for count in (2**14, 2**18):
        points, gradient = torch.rand(count, 3, device=device), torch.rand(16, 2, count, device=device)
        times = time_calls(partial(run_forward_backward, hash_grid, points.T.contiguous(), gradient), 10)
        reference_times = time_calls(partial(run_forward_backward, reference, points, gradient.view(count, 32)), 2)
        milliseconds = f"{1e3 * times.first:.0f}", f"{1e3 * times.best:.1f}", f"{1e3 * reference_times.best:.0f}"
        print_row(count, *milliseconds, f"{reference_times.best / times.best:.1f}x")
