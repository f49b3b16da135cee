"""The network's building blocks. 2-D features are channels-last: (B, rows, columns, channels)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

LEAKY_RELU_SLOPE = 0.2


def apply_activation(values: Tensor) -> Tensor:
    return functional.leaky_relu(values, LEAKY_RELU_SLOPE)


class ChannelsLastConv(nn.Conv2d):
    """A 2-D convolution with "same" padding, on channels-last features."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        padding = kernel_size // 2 * dilation
        super().__init__(in_channels, out_channels, kernel_size, stride, padding, dilation, groups)

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ResidualBlock(nn.Module):
    """Two convolutions and a skip connection. It is initialised near the identity."""

    def __init__(self, first_conv: nn.Module, second_conv: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        self.first_conv = first_conv
        self.second_conv = second_conv
        second_conv.weight.data *= 0.1

    def forward(self, features: Tensor) -> Tensor:
        return features + self.second_conv(apply_activation(self.first_conv(features)))


def make_residual_2d(width: int, dilation: int = 1) -> ResidualBlock:
    return ResidualBlock(ChannelsLastConv(width, width, dilation=dilation), ChannelsLastConv(width, width))


def make_residual_3d(width: int) -> ResidualBlock:
    """Return a block for (B, channels, slices, rows, columns) volumes."""
    return ResidualBlock(nn.Conv3d(width, width, 3, padding=1), nn.Conv3d(width, width, 3, padding=1))


def make_mlp(width: int, expansion: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, expansion * width), nn.GELU(), nn.Linear(expansion * width, width)
    )


class ResConvNeXt(nn.Module):
    """ConvNeXt blocks between two convolutions, with a skip connection around all of them."""

    def __init__(self, width: int, block_count: int, expansion: int, kernel_size: int) -> None:
        super().__init__()
        self.input_conv = ChannelsLastConv(width, width)
        self.output_conv = ChannelsLastConv(width, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(ChannelsLastConv(width, width, kernel_size, groups=width), make_mlp(width, expansion))
            for _ in range(block_count)
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden = apply_activation(self.input_conv(features))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return features + self.output_conv(hidden)


class RestormerBlock(nn.Module):
    """Attention across channels, whose cost is linear in the pixel count, then a gated feed-forward network."""

    def __init__(self, width: int, head_count: int, expansion: float) -> None:
        super().__init__()
        hidden_width = 8 * round(expansion * width / 8)
        self.head_count = head_count
        self.qkv_projection = _make_depthwise_projection(width, 3 * width)
        self.gate_projection = _make_depthwise_projection(width, 2 * hidden_width)
        self.temperature = nn.Parameter(torch.ones(head_count, 1, 1))
        self.attention_output = nn.Linear(width, width)
        self.feedforward_output = nn.Linear(hidden_width, width)

    def forward(self, features: Tensor) -> Tensor:
        projected = self.qkv_projection(features).flatten(1, 2).unflatten(2, (3, self.head_count, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4)  # (B, heads, pixels, channels)
        query_scales, key_scales = _compute_inverse_norms(queries), _compute_inverse_norms(keys)
        weights = (keys.mT @ queries * key_scales.mT * query_scales * self.temperature).softmax(2)
        attended = (values @ weights.to(values)).transpose(1, 2).reshape(features.shape)
        features = features + self.attention_output(attended)
        gate, values = self.gate_projection(features).chunk(2, -1)
        return features + self.feedforward_output(functional.gelu(gate) * values)


def _make_depthwise_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(in_channels),
        nn.Linear(in_channels, out_channels),
        ChannelsLastConv(out_channels, out_channels, groups=out_channels),
    )


def _compute_inverse_norms(features: Tensor) -> Tensor:
    """Return the reciprocal L2 norms of (B, heads, pixels, channels) features over the pixels."""
    return (features * features).sum(2, keepdim=True).add(1e-6).rsqrt()


class RestormerUNet(nn.Module):
    """A U-Net of Restormer blocks with one coarse level. `block_counts` are (encoder, bottleneck, decoder)."""

    def __init__(self, width: int, block_counts: tuple[int, int, int], head_count: int, expansion: float) -> None:
        super().__init__()

        def make_stage(block_count: int, factor: int) -> nn.Sequential:
            blocks = (RestormerBlock(factor * width, factor * head_count, expansion) for _ in range(block_count))
            return nn.Sequential(*blocks)

        encoder_count, bottleneck_count, decoder_count = block_counts
        self.encoder = make_stage(encoder_count, 1)
        self.bottleneck = make_stage(bottleneck_count, 2)
        self.decoder = make_stage(decoder_count, 1)
        self.downsample = ChannelsLastConv(width, 2 * width, stride=2)
        self.upsample = nn.Linear(2 * width, width)

    def forward(self, features: Tensor) -> Tensor:
        features = self.encoder(features)
        coarse = self.upsample(self.bottleneck(self.downsample(features))).permute(0, 3, 1, 2)
        upsampled = functional.interpolate(coarse, features.shape[1:3], mode="bilinear").permute(0, 2, 3, 1)
        return self.decoder(features + upsampled)


class SliceAttention(nn.Module):
    """Cross-attention from each line of one plane to the line of another with the same index on their shared axis.

    An `expansion` of 0 omits the MLP.
    """

    def __init__(self, width: int, head_count: int, expansion: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.key_value_projection = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.output_projection = nn.Linear(width, width)
        self.mlp = make_mlp(width, expansion) if expansion else None

    def forward(self, plane: Tensor, axes: str, context: Tensor, context_axes: str) -> Tensor:
        """Return the updated `plane`. The axes are named, as in "zx", since a square plane's shape is ambiguous."""
        (shared_axis,) = set(axes) & set(context_axes)
        shared_dim = 1 + axes.index(shared_axis)
        lines = plane.movedim(shared_dim, 1)
        context_lines = context.movedim(1 + context_axes.index(shared_axis), 1)
        queries = self._split_heads(self.query_projection(lines))
        keys, values = map(self._split_heads, self.key_value_projection(context_lines).chunk(2, -1))
        # On sequences this short, torch's fused attention is several times slower on a CPU.
        attended = (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1) @ values
        plane = plane + self.output_projection(attended.transpose(1, 2).reshape(lines.shape)).movedim(1, shared_dim)
        return plane if self.mlp is None else plane + self.mlp(plane)

    def _split_heads(self, lines: Tensor) -> Tensor:
        """Reshape (B, lines, length, channels) to (B * lines, heads, length, channels per head)."""
        return lines.flatten(0, 1).unflatten(2, (self.head_count, -1)).transpose(1, 2)
