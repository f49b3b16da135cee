import drjit.hashgrid
import pytest
import torch
from drjit.llvm import Float
from drjit.llvm.ad import ArrayXf
from drjit.llvm.ad import Float as DiffFloat

from sciray.kernels.hashgrid import HashGrid
from tests.reference import kernels as reference


def create_random_grid(level_count=5, finest=64):
    grid = HashGrid(levels=level_count, coarsest=4, finest=finest, log2_table_size=10)
    torch.nn.init.normal_(grid.table)
    return grid


@pytest.mark.parametrize("point_count", [1, 1001])
def test_the_encoding_matches_the_reference_in_value_and_gradient(device, point_count):
    grid, positions = create_random_grid(6, 50).to(device), torch.rand(3, point_count, device=device)
    positions[:, 0], positions[:, -1] = 0, 1
    assert {level.is_hashed for level in grid.levels} == {True, False}
    actual, expected = grid(positions), reference.encode_positions(grid.table, positions, grid.levels)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    upstream = torch.randn_like(actual)
    gradients = [torch.autograd.grad(output, grid.table, upstream)[0] for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_parameter_order_matches_the_tiny_cuda_nn_encoding_of_drjit():
    if not drjit.has_backend(drjit.JitBackend.LLVM):
        pytest.skip("needs LLVM")
    grid, positions = create_random_grid(), torch.rand(3, 500)
    oracle = drjit.hashgrid.HashGridEncoding(
        ArrayXf, 3, n_levels=5, hashmap_size=2**10, base_resolution=4, per_level_scale=2, torchngp_compat=True
    )
    oracle.set_params(DiffFloat(Float(grid.table.detach().flatten())))
    expected = torch.stack([feature.torch() for feature in oracle([DiffFloat(axis) for axis in positions])])
    torch.testing.assert_close(grid(positions).flatten(0, 1), expected, atol=1e-4, rtol=0)
