"""The triplane network: from the initial volume to an intensity image, a foreground mask and a depth map."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from sciray.nlos.capture import Capture, Slices
from trinlos_ns.blocks import (
    LEAKY_RELU_SLOPE,
    ChannelsLastConv,
    ResConvNeXt,
    RestormerUNet,
    SliceAttention,
    apply_activation,
    make_residual_2d,
    make_residual_3d,
)
from trinlos_ns.elct import CHANNEL_COUNT, PhysicsInitializer

_PROJECTION_AXES = {"yx": 1, "zx": 2, "zy": 3}
"""Each plane's axes, and the dimension of a (B, z, y, x, channels) volume along which it is projected."""
_CROSS_ATTENTION_PAIRS = (("zy", "yx"), ("zy", "zx"), ("zx", "yx"), ("zx", "zy"), ("yx", "zx"), ("yx", "zy"))
"""The plane that is updated and the plane that it attends to, in order."""
_POSITION_ENCODING_LENGTH = 16
_GEOMETRY_FEATURE_COUNT = 3
_SURFACE_FEATURE_COUNT = 4


@dataclass
class NetworkConfig:
    """The network's widths and optional components."""

    published: bool = False
    """Use four ELCT channels, dense 3-D convolutions, and the paper's block counts."""
    volume: int = 16
    """Channels of the 3-D features."""
    plane: int = 32
    """Channels of each plane's encoder."""
    head: int = 64
    """Channels of the intensity head. The depth head has half as many."""
    convnext: bool = True
    """Use the ResConvNeXt blocks."""
    restormer: bool = True
    """Use the Restormer blocks."""
    cross_attention: bool = True
    """Use slice cross-attention between the planes."""
    blocks_depth_gradient: bool = True
    """Stop the depth loss's gradient at the input of the depth head."""


class Prediction(NamedTuple):
    depth_log_probabilities: Tensor
    """(B, slices, rows, columns) log-probability that the surface lies in each slice."""
    foreground_logits: Tensor
    """(B, rows, columns) logit of the fraction of each pixel that the scene fills."""
    intensity: Tensor
    """(B, rows, columns) relative brightness, including that fraction."""
    depth: Tensor
    """(B, rows, columns) fractional slice index."""


def encode_geometry(capture: Capture, slices: Slices) -> np.ndarray:
    """Return the network's dimensionless conditioning: log relative distance, relative depth span, is non-confocal."""
    log_distance = math.log(1.5 * slices.center / capture.wall.size)
    relative_span = min((slices.last - slices.first) / slices.center, 1)
    return np.array([log_distance, relative_span, not capture.wall.is_confocal], np.float32)


class PlaneEncoder(nn.Module):
    """The layers of one plane. `TriplaneNetwork` calls them in turn, with the cross-attention in between."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        width = config.plane

        def make_convnext(*, is_published_only: bool) -> nn.Module:
            if config.convnext and config.published:
                return ResConvNeXt(width, block_count=2, expansion=4, kernel_size=7)
            if config.convnext and not is_published_only:
                return ResConvNeXt(width, block_count=1, expansion=2, kernel_size=5)
            return nn.Identity()

        self.local_encoder = nn.Sequential(nn.Linear(config.volume, width), make_convnext(is_published_only=False))
        # It is built even if unused, so that an ablation's other layers get the same random initial weights.
        if config.published:
            restormer = RestormerUNet(width, block_counts=(1, 2, 1), head_count=4, expansion=2.66)
        else:
            restormer = RestormerUNet(width, block_counts=(0, 1, 0), head_count=1, expansion=1)
        self.global_encoder = nn.Sequential(
            restormer if config.restormer else nn.Identity(), make_convnext(is_published_only=True)
        )
        self.output_projection = nn.Sequential(
            ChannelsLastConv(2 * width, width, 3 if config.published else 1), make_convnext(is_published_only=True)
        )
        # One confidence logit, followed by the volume's channels.
        self.lift_projection = nn.Linear(width, 1 + config.volume)


class TriplaneNetwork(nn.Module):
    """TriNLOS (Triplane Representations for Neural Non-Line-of-Sight Imaging, ECCV 2026).

    `physics` turns a capture into the initial volume, and `forward` turns a batch of those into a `Prediction`.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        width = config.volume
        dense_block_count = 2 if config.published else 0
        self.physics = PhysicsInitializer(is_published=config.published)
        self.input_conv = nn.Sequential(
            nn.Conv3d(2 * CHANNEL_COUNT, width, 3, padding=1),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            *(make_residual_3d(width) for _ in range(dense_block_count)),
        )
        self.position_encodings = nn.Parameter(0.01 * torch.randn(3, width, _POSITION_ENCODING_LENGTH))
        self.geometry_embedding = nn.Linear(_GEOMETRY_FEATURE_COUNT, width)
        self.encoders: Any = nn.ModuleDict({axes: PlaneEncoder(config) for axes in _PROJECTION_AXES})
        self.cross_attentions = nn.ModuleList()
        if config.cross_attention:
            head_count, expansion = (4, 4) if config.published else (1, 0)
            self.cross_attentions.extend(
                SliceAttention(config.plane, head_count, expansion) for _ in _CROSS_ATTENTION_PAIRS
            )
        self.fusion_blocks = nn.Sequential(*(make_residual_3d(width) for _ in range(dense_block_count)))
        self.surface_head = nn.Linear(width, 1)
        head_input_width = width + config.plane + 2 * CHANNEL_COUNT + _SURFACE_FEATURE_COUNT
        self.intensity_head = nn.Sequential(
            nn.Linear(head_input_width, config.head),
            make_residual_2d(config.head),
            make_residual_2d(config.head, dilation=2),
            make_residual_2d(config.head, dilation=4),
            make_residual_2d(config.head),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            ChannelsLastConv(config.head, 2),
        )
        depth_width = config.head // 2
        self.depth_head = nn.Sequential(
            ChannelsLastConv(head_input_width, depth_width),
            make_residual_2d(depth_width),
            nn.LeakyReLU(LEAKY_RELU_SLOPE),
            ChannelsLastConv(depth_width, 1),
        )

    def forward(self, initial_volume: Tensor, geometry: Tensor) -> Prediction:
        """Predict the surface, in bfloat16 where the device is fast at it.

        Args:
            initial_volume: (B, CHANNEL_COUNT, slices, rows, columns), from `physics`.
            geometry: (B, 3), from `encode_geometry`.
        """
        device = initial_volume.device
        with torch.autocast(device.type, torch.bfloat16, _has_fast_bfloat16(device)):
            # Surfaces that tilt away from the wall are faint, so each channel is also input with a compressed range.
            inputs = torch.cat([2 * initial_volume, 12 * initial_volume / (1 + 8 * initial_volume.abs())], 1)
            volume = self.input_conv(inputs.contiguous(memory_format=torch.channels_last_3d)).movedim(1, -1)
            planes = self.encode_planes(volume, geometry)
            volume = self.lift_planes(volume, planes)
            return self._predict_surface(inputs, volume, planes["yx"])

    def encode_planes(self, volume: Tensor, geometry: Tensor) -> dict[str, Tensor]:
        """Return the encoded maximum projections of a (B, z, y, x, channels) volume, by their axes."""
        z, y, x = (
            functional.interpolate(encoding[None], count, mode="linear", align_corners=True)[0].T
            for encoding, count in zip(self.position_encodings, volume.shape[1:4], strict=True)
        )
        volume = volume + (z[:, None, None] + y[:, None] + x).to(volume)
        conditioning = self.geometry_embedding(geometry)[:, None, None]
        local_features = {
            axes: self.encoders[axes].local_encoder(_project_maximum(volume, dim) + conditioning)
            for axes, dim in _PROJECTION_AXES.items()
        }
        planes = {axes: self.encoders[axes].global_encoder(features) for axes, features in local_features.items()}
        for attention, (axes, context_axes) in zip(self.cross_attentions, _CROSS_ATTENTION_PAIRS, strict=False):
            planes[axes] = attention(planes[axes], axes, planes[context_axes], context_axes)
        return {
            axes: self.encoders[axes].output_projection(torch.cat([plane, local_features[axes]], -1))
            for axes, plane in planes.items()
        }

    def lift_planes(self, volume: Tensor, planes: dict[str, Tensor]) -> Tensor:
        """Broadcast the planes and add them to `volume`, weighted in each voxel by a softmax of their confidences."""
        lifted_planes = [
            self.encoders[axes].lift_projection(planes[axes]).unsqueeze(dim) for axes, dim in _PROJECTION_AXES.items()
        ]
        confidences = [lifted[..., :1] for lifted in lifted_planes]
        weights = torch.stack(torch.broadcast_tensors(*confidences)).softmax(0).to(volume)
        for weight, lifted in zip(weights, lifted_planes, strict=True):
            volume = volume.addcmul(weight, lifted[..., 1:].contiguous())
        return self.fusion_blocks(apply_activation(volume).movedim(-1, 1)).movedim(1, -1)

    def _predict_surface(self, inputs: Tensor, volume: Tensor, front_plane: Tensor) -> Prediction:
        """Select each pixel's slice in the fused (B, z, y, x, channels) `volume`, and run the 2-D heads on it."""
        slice_count, width = volume.shape[1], volume.shape[-1]
        log_probabilities = (4 * self.surface_head(volume)[..., 0].float()).log_softmax(1)
        # A soft argmax over the most probable slice and its neighbours. One over all would fall between two surfaces.
        offsets = torch.arange(-1, 2, device=volume.device)[:, None, None]
        indices = (log_probabilities.argmax(1, keepdim=True) + offsets).clamp(0, slice_count - 1)
        probabilities = log_probabilities.gather(1, indices).exp()
        weights = probabilities / probabilities.sum(1, keepdim=True)
        voxel_features = volume.gather(1, indices[..., None].expand(-1, -1, -1, -1, width))
        volume_features = (voxel_features * weights[..., None]).sum(1)
        depth = (weights * indices).sum(1).detach()

        depth_gradients = [(gradient / 2).tanh() for gradient in torch.gradient(depth, dim=(1, 2))]
        surface_features = torch.stack([*depth_gradients, depth / slice_count, probabilities.sum(1).detach()], -1)
        parts = volume_features, front_plane, inputs.amax(2).movedim(1, -1), surface_features
        features = torch.cat([part.to(volume) for part in parts], -1)
        foreground, brightness = self.intensity_head(features).float().unbind(-1)
        depth_features = features.detach() if self.config.blocks_depth_gradient else features
        depth_correction = self.depth_head(depth_features)[..., 0].float()
        foreground_logits = 2 * foreground - 2
        intensity = foreground_logits.sigmoid() * (brightness + 0.7).abs()
        return Prediction(log_probabilities, foreground_logits, intensity, depth + depth_correction)


def _project_maximum(volume: Tensor, dim: int) -> Tensor:
    """Return `volume.amax(dim)` of a (B, z, y, x, channels) volume. Max pooling is faster."""
    kernel_size = [volume.shape[axis] if axis == dim else 1 for axis in (1, 2, 3)]
    return functional.max_pool3d(volume.movedim(-1, 1), kernel_size).movedim(1, -1).squeeze(dim)


def _has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
