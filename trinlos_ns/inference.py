"""From a prepared capture to a hidden scene, with a trained network."""

import torch
from torch.nn import functional

from sciray.kernels.bridge import upload_async
from sciray.nlos.capture import Array, Capture, Hidden, Slices, Wall
from sciray.nlos.layers import add_missing_layers
from sciray.nlos.preparation import PreparedCapture, crop_to_slices
from trinlos_ns.network import Prediction, TriplaneNetwork, encode_geometry
from trinlos_ns.solver_config import DEFAULT_SOLVER_CONFIG, InferenceConfig


@torch.no_grad()
def predict_scene(
    network: TriplaneNetwork, prepared: PreparedCapture, config: InferenceConfig = DEFAULT_SOLVER_CONFIG.inference
) -> Hidden:
    """Run the network on the main slices, and again on each detected object that it misses there."""

    def predict_layer(slices: Slices, window: Array | None = None) -> Hidden:
        capture = crop_to_slices(prepared.capture, slices)
        return _convert_to_scene(
            predict_surface(network, capture, slices, config, window), capture.wall, slices, config
        )

    return add_missing_layers(predict_layer(prepared.slices), prepared, predict_layer, config.min_coverage)


def predict_surface(
    network: TriplaneNetwork,
    capture: Capture,
    slices: Slices,
    config: InferenceConfig = DEFAULT_SOLVER_CONFIG.inference,
    window: Array | None = None,
) -> Prediction:
    """Return a batch of one prediction, with test-time augmentation by a rotation of 180 degrees.

    `window` is a (slices, rows, columns) factor on the initial volume.
    """
    volume = network.physics(capture, slices, window)[None]
    geometry = upload_async(encode_geometry(capture, slices), volume)[None]
    prediction = network(volume, geometry)
    if max(capture.wall.shape) > config.max_augmented_cpu_point_count and not volume.is_cuda:
        return prediction
    rotated = network(volume.flip(-2, -1), geometry)
    return _average_predictions(prediction, Prediction._make(output.flip(-2, -1) for output in rotated), config)


def _average_predictions(first: Prediction, second: Prediction, config: InferenceConfig) -> Prediction:
    mean = Prediction._make((a + b) / 2 for a, b in zip(first, second, strict=True))
    # Where the two found different surfaces, the more confident one is kept.
    is_first_preferred = first.depth_log_probabilities.amax(1) > second.depth_log_probabilities.amax(1)
    is_same_surface = (first.depth - second.depth).abs() < config.max_averaged_depth_difference
    depth = mean.depth.where(is_same_surface, first.depth.where(is_first_preferred, second.depth))
    # The foreground is averaged as logits, which attenuates what only one of the two predicts.
    foreground_sum = first.foreground_logits.sigmoid() + second.foreground_logits.sigmoid()
    brightness = 2 * mean.intensity / foreground_sum.clamp(min=1e-6)
    return mean._replace(depth=depth, intensity=brightness * mean.foreground_logits.sigmoid())


def _convert_to_scene(prediction: Prediction, wall: Wall, slices: Slices, config: InferenceConfig) -> Hidden:
    """Return the first prediction of the batch, masked to its foreground, with depths in metres."""
    log_probabilities, logits, intensity, slice_indices = (output[0].float() for output in prediction)
    # A partly filled pixel lies on a silhouette. Away from any filled pixel it only expresses uncertainty.
    is_foreground = functional.max_pool2d(logits[None], 3, 1, 1)[0] > config.interior_logit
    is_foreground &= functional.max_pool2d(logits[None], 5, 1, 2)[0] > config.confident_logit
    intensity = intensity / intensity.max().clamp(min=1e-30) * is_foreground
    has_depth = is_foreground & (logits > config.min_depth_logit)
    depth = (slices.first + slices.step * slice_indices).where(has_depth, torch.nan)
    volume = log_probabilities.softmax(0) * intensity
    return Hidden(wall, slices, intensity.cpu().numpy(), depth.cpu().numpy(), volume.cpu().numpy())
