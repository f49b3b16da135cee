"""tinycudann and gsplat against sciray's kernels. Without a GPU, fakes with the same conventions replace them."""

import importlib.util
import math
import os
import sys
from types import SimpleNamespace
from unittest import mock

import gsplat
import nerfstudio.configs.method_configs  # noqa: F401  # Its import fails once the fake CUDA has patched torch.
import numpy as np
import pytest
import torch
from gsplat.cuda import _torch_impl

from ghnaf_ns.network import GhnafNetwork, GhnafNetworkConfig
from planetary_ns.field import RadianceField
from sciray.errors import UserError
from sciray.kernels import tcnn
from sciray.kernels.hashgrid import HashGrid, HashLevel
from sciray.xray.compositing import CompositedGaussians
from tests.reference import kernels as reference
from tests.support.commands import SMALL_GHNAF_OPTIONS, SMALL_PLANETARY_PAPER_OPTIONS, train_method
from tests.support.fake_cuda import GPU_KIND, use_gpu
from tests.xray.test_gaussians import GEOMETRIES, assert_values_and_gradients_match, create_random_cloud
from xgaussian_ns import rasterize


class FakeEncoding(torch.nn.Module):
    """`tinycudann.Encoding`, which computes the sizes of its levels in float32."""

    def __init__(self, input_count, options, dtype):
        super().__init__()
        self.levels, total_row_count = [], 0
        for index in range(options["n_levels"]):
            growth = np.exp2(np.float32(index) * np.log2(np.float32(options["per_level_scale"])))
            scale = float(growth * np.float32(options["base_resolution"]) - np.float32(1))
            row_count = min(round_up((math.ceil(scale) + 1) ** 3, 8), 2 ** options["log2_hashmap_size"])
            self.levels.append(HashLevel(scale, total_row_count, row_count))
            total_row_count += row_count
        self.params = torch.nn.Parameter(torch.zeros(2 * total_row_count))

    def forward(self, points):
        return reference.encode_positions(self.params.view(-1, 2), points.T, self.levels).flatten(0, 1).T


class FakeNetwork(torch.nn.Module):
    """`tinycudann.Network`: row-major float16 matrices, no biases, and inputs padded with ones to a multiple of 16."""

    def __init__(self, input_count, output_count, options):
        super().__init__()
        assert options["n_neurons"] in (16, 32, 64, 128)
        hidden_sizes = [options["n_neurons"]] * options["n_hidden_layers"]
        sizes = [round_up(input_count, 16), *hidden_sizes, round_up(output_count, 16)]
        self.shapes, self.output_count = list(zip(sizes[1:], sizes, strict=False)), output_count
        self.params = torch.nn.Parameter(torch.zeros(sum(map(math.prod, self.shapes))))

    def forward(self, inputs):
        values = torch.nn.functional.pad(inputs, (0, self.shapes[0][1] - inputs.shape[1]), value=1).half()
        matrices = self.params.half().split(list(map(math.prod, self.shapes)))
        for index, (matrix, shape) in enumerate(zip(matrices, self.shapes, strict=True)):
            values = (values.relu() if index else values) @ matrix.view(shape).T
        return values[:, : self.output_count]


def round_up(value, multiple):
    return math.ceil(value / multiple) * multiple


def rasterize_to_pixels(means, conics, colors, opacities, width, height, tile_size, offsets, gaussian_indices):
    """A plain-torch version of `gsplat.rasterize_to_pixels`."""
    image, list_ends = means.new_zeros(height, width), [*offsets.flatten().tolist()[1:], len(gaussian_indices)]
    for (_, row, column), list_end in zip(np.ndindex(offsets.shape), list_ends, strict=True):
        top, left = row * tile_size, column * tile_size
        tile = np.s_[top : min(top + tile_size, height), left : min(left + tile_size, width)]
        pixel_y, pixel_x = torch.tensor(np.mgrid[tile] + 0.5).float()
        transmittance = 1
        for index in gaussian_indices[offsets[0, row, column] : list_end]:
            x, y = pixel_x - means[0, index, 0], pixel_y - means[0, index, 1]
            xx, xy, yy = conics[0, index]
            alpha = (opacities[0, index] * torch.exp(-(xx * x * x + yy * y * y) / 2 - xy * x * y)).clamp(max=0.999)
            alpha = alpha * (alpha >= 1 / 255)
            image[tile] = image[tile] + colors[0, index, 0] * alpha * transmittance
            transmittance = transmittance * (1 - alpha)
    return image[None, ..., None], None


@pytest.fixture(params=[GPU_KIND])
def tcnn_device(request, monkeypatch):
    """The device on which tinycudann, or its fake, runs."""
    if request.param == "cuda":
        if importlib.util.find_spec("tinycudann") is None:
            pytest.skip("tinycudann is not installed")
        yield torch.device("cuda")
        return
    # mock.patch.dict would also unload the modules that the test imports, and cv2 cannot be imported twice.
    monkeypatch.setitem(sys.modules, "tinycudann", SimpleNamespace(Encoding=FakeEncoding, Network=FakeNetwork))
    yield torch.device("cpu")
    tcnn._create_encoding.cache_clear()
    tcnn._create_network.cache_clear()


@pytest.mark.parametrize(
    ("level_count", "coarsest", "finest", "log2_table_size"), [(8, 6, 48, 17), (12, 16, 192, 19), (16, 16, 2048, 19)]
)
def test_the_tinycudann_encoding_matches_the_hash_grid(tcnn_device, level_count, coarsest, finest, log2_table_size):
    grid = HashGrid(levels=level_count, coarsest=coarsest, finest=finest, log2_table_size=log2_table_size)
    torch.nn.init.normal_(grid.to(tcnn_device).table)
    positions = torch.rand(3, 300).to(tcnn_device)
    assert (tcnn.encode_positions(grid, positions) - grid(positions)).abs().mean() < 5e-3


@pytest.mark.parametrize("scale", [1e-7, 1e7])
def test_the_tinycudann_mlp_matches_torch_at_any_loss_scale(tcnn_device, scale):
    networks = GhnafNetwork(GhnafNetworkConfig(), (1, 1, 1)).attention[::2], RadianceField(3, "tcnn").albedo_mlp.layers
    for network in networks:
        layers = list(network.to(tcnn_device))
        inputs = expected = torch.randn(700, layers[0].in_features).to(tcnn_device).requires_grad_()
        for index, layer in enumerate(layers):
            expected = torch.nn.functional.linear(expected.relu() if index else expected, layer.weight, layer.bias)
        actual, upstream = tcnn.run_mlp(layers, inputs), scale * torch.randn(expected.shape).to(tcnn_device)
        assert (actual - expected).abs().max() < 5e-3
        leaves = [inputs, layers[0].weight, layers[0].bias, layers[-1].bias]
        actual_gradients = torch.autograd.grad(actual, leaves, upstream)
        expected_gradients = torch.autograd.grad(expected, leaves, upstream)
        for actual_gradient, expected_gradient in zip(actual_gradients, expected_gradients, strict=True):
            assert ((actual_gradient - expected_gradient) / scale).norm() < 0.05 * (expected_gradient / scale).norm()


@pytest.mark.parametrize(
    ("method", "fixture_name", "options"),
    [("ghnaf", "scan_dir", SMALL_GHNAF_OPTIONS), ("planetary-paper", "descent_dir", SMALL_PLANETARY_PAPER_OPTIONS)],
)
def test_the_option_trains_through_tinycudann(request, tcnn_device, tmp_path, method, fixture_name, options):
    arguments = request.getfixturevalue(fixture_name), tmp_path, *options, "--max-num-iterations", 2
    with use_gpu(GPU_KIND), mock.patch.object(tcnn, "run_mlp", wraps=tcnn.run_mlp) as run_mlp:
        train_method(method, *arguments, "--pipeline.model.implementation", "tcnn")
    assert run_mlp.called


def test_a_missing_tinycudann_is_an_error_that_names_the_alternative(monkeypatch):
    monkeypatch.setitem(sys.modules, "tinycudann", None)
    with pytest.raises(UserError, match="implementation='torch'"):
        tcnn.run_mlp([torch.nn.Linear(3, 8), torch.nn.Linear(8, 1)], torch.ones(5, 3))


@pytest.fixture(params=[GPU_KIND])
def gsplat_device(request):
    if request.param == "cuda":
        if importlib.util.find_spec("gsplat.csrc") is None and not os.environ.get("BUILD_GSPLAT"):
            pytest.skip("gsplat is not built. BUILD_GSPLAT=1 builds it, in some minutes")
        yield torch.device("cuda")
        return
    torch_versions = {"isect_tiles": _torch_impl._isect_tiles, "isect_offset_encode": _torch_impl._isect_offset_encode}
    with mock.patch.multiple(gsplat, rasterize_to_pixels=rasterize_to_pixels, **torch_versions):
        yield torch.device("cpu")


@pytest.mark.parametrize("name", ["tilted", "non-square"])
def test_gsplat_matches_the_compositing_kernel(gsplat_device, name):
    ellipsoids, opacities, intensities = create_random_cloud(gsplat_device, half_width=12, scale=2)
    gaussians, geometry = CompositedGaussians(ellipsoids, opacities, intensities), GEOMETRIES[name][[1]]
    actual, expected = (
        gaussians.render_views(geometry),
        gaussians.render_views(geometry, rasterize.composite_with_gsplat),
    )
    assert_values_and_gradients_match(actual, expected, [*ellipsoids.tensors, opacities, intensities])


def test_the_gsplat_option_requires_alpha_compositing_and_a_cuda_toolkit(scan_dir, tmp_path, monkeypatch):
    with use_gpu(GPU_KIND), pytest.raises(SystemExit, match="only xgaussian-paper"):
        train_method("xgaussian", scan_dir, tmp_path, "--pipeline.model.implementation", "gsplat")
    monkeypatch.setitem(sys.modules, "gsplat.cuda._backend", SimpleNamespace(_C=None))
    with use_gpu(GPU_KIND), pytest.raises(SystemExit, match="CUDA toolkit"):
        train_method("xgaussian-paper", scan_dir, tmp_path, "--pipeline.model.implementation", "gsplat")
