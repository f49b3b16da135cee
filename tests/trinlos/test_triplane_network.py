"""The network's attention and gradients, and the data-consistency loss."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
import torch

from sciray.nlos.preparation import prepare_capture
from tests.support.captures import WALL, simulate_letter
from trinlos_ns import weights
from trinlos_ns.blocks import SliceAttention
from trinlos_ns.data_consistency import DataConsistency
from trinlos_ns.inference import predict_surface
from trinlos_ns.network import NetworkConfig, TriplaneNetwork
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG

CPU = torch.device("cpu")


def prepare_main_slices(capture, device):
    prepared = prepare_capture(capture, DEFAULT_SOLVER_CONFIG.preparation, device)
    return prepared.main_capture, prepared.slices


@pytest.mark.parametrize(("axes", "context_axes"), list(permutations(("yx", "zx", "zy"), 2)))
def test_attention_connects_only_lines_with_the_same_index_on_the_shared_axis(axes, context_axes):
    attention = SliceAttention(width=8, head_count=2, expansion=2)
    plane, context = torch.randn(2, 1, 6, 6, 8)
    (shared_axis,) = set(axes) & set(context_axes)
    perturbed_context = context.clone()
    perturbed_context.select(1 + context_axes.index(shared_axis), 2).normal_()
    difference = attention(plane, axes, perturbed_context, context_axes) - attention(plane, axes, context, context_axes)
    is_line_changed = difference[0].abs().amax(-1).amax(1 - axes.index(shared_axis)) > 1e-6
    assert is_line_changed.tolist() == [index == 2 for index in range(6)]


@pytest.mark.parametrize("is_blocked", [True, False])
def test_depth_gradient_stops_at_its_head_and_intensity_gradient_flows_to_the_physics(device, is_blocked):
    network = TriplaneNetwork(NetworkConfig(blocks_depth_gradient=is_blocked)).to(device)
    capture, slices = prepare_main_slices(simulate_letter()[0], device)
    prediction = predict_surface(network, capture, slices)
    prediction.depth.sum().backward(retain_graph=True)
    modules = {name.split(".")[0] for name, parameter in network.named_parameters() if parameter.grad is not None}
    assert (modules == {"depth_head"}) == is_blocked
    prediction.intensity.sum().backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in network.physics.parameters())


@pytest.mark.parametrize(("max_delay", "is_accurate"), [(0, True), (8, False)])
def test_forward_model_is_accurate_only_without_time_zero_errors(max_delay, is_accurate):
    capture, _ = simulate_letter()
    delays = np.random.default_rng(0).integers(-max_delay, max_delay + 1, capture.wall.shape)
    bins = (np.arange(capture.bin_count) + delays[..., None]).clip(0, capture.bin_count - 1)
    capture, slices = prepare_main_slices(replace(capture, counts=np.take_along_axis(capture.counts, bins, 2)), CPU)
    prediction = predict_surface(weights.load_network(), capture, slices)
    assert DataConsistency(capture, slices, CPU).calibrate_forward_model(prediction).is_model_accurate == is_accurate


@pytest.mark.parametrize(("spot", "has_foreground_gradient"), [(None, True), ((0.0, 0.0), False)])
def test_data_consistency_updates_only_the_depth_with_a_fixed_spot(spot, has_foreground_gradient):
    capture, slices = prepare_main_slices(simulate_letter(replace(WALL, spot=spot))[0], CPU)
    with torch.no_grad():
        prediction = predict_surface(weights.load_network(), capture, slices)
    prediction.foreground_logits.requires_grad_()
    prediction.depth.requires_grad_()
    forward_model = DataConsistency(capture, slices, CPU, is_model_accurate=True)
    forward_model.compute_correlation(forward_model.render_transients(prediction)).backward()
    assert prediction.depth.grad.any()
    assert (prediction.foreground_logits.grad is not None) == has_foreground_gradient
