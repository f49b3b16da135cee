"""Images with scale bars, curves and colour bars, as PNG files. Matplotlib is slow to import, so it loads on use."""

import base64
import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

_TILE_INCHES = 3.3
_RANGE_QUANTILES = (0.002, 0.998)
_MAX_QUANTILE_SAMPLE_COUNT = 100_000
_MAX_MARKER_COUNT = 60
"""A curve with fewer points marks them."""


@dataclass(frozen=True)
class ColorScale:
    """A linear mapping from values between `low` and `high` to colours."""

    label: str
    """The quantity and its unit."""
    low: float
    high: float
    colormap: str = "gray"
    """The name of a Matplotlib colormap."""

    @classmethod
    def from_values(cls, label: str, values: Any, colormap: str = "gray", low: float | None = 0.0) -> Self:
        """Return the scale from `low` to the 99.8th percentile of the finite `values`. None selects the 0.2th."""
        # An odd stride does not sample the same columns in every row of an image with an even width.
        stride = (math.prod(values.shape) // _MAX_QUANTILE_SAMPLE_COUNT + 1) | 1
        sample = np.asarray(torch.as_tensor(values).flatten()[::stride].cpu())
        sample = sample[np.isfinite(sample)]
        lower_quantile, upper_quantile = np.quantile(sample, _RANGE_QUANTILES) if sample.size else (0, 1)
        if low is None:
            low = float(lower_quantile)
        return cls(label, low, float(upper_quantile) if upper_quantile > low else low + 1, colormap)

    @classmethod
    def from_signed_values(cls, label: str, values: Any) -> Self:
        """Return a diverging scale that is symmetric about 0."""
        limit = cls.from_values(label, abs(values)).high
        return cls(label, -limit, limit, "RdBu_r")

    def apply_colormap(self, values: Tensor) -> Tensor:
        """Return the (..., 3) RGB colours of `values`, from 0 to 1. NaN has the colour of `low`."""
        indices = ((values - self.low) * (255 / (self.high - self.low))).nan_to_num(0).clamp(0, 255).int()
        return _load_palette(self.colormap, values.device).index_select(0, indices.flatten()).view(*values.shape, 3)


@dataclass(frozen=True)
class Tile:
    """One image in a row of `plot_tiles`."""

    caption: str
    values: NDArray[Any]
    """(rows, columns), with row 0 at the top. NaN is left blank."""
    scale: ColorScale


def plot_tiles(
    tiles: Sequence[Tile], pixel_size: Sequence[float] | NDArray[Any], unit: str, *, inches: float = _TILE_INCHES
) -> bytes:
    """Plot images side by side, with a scale bar each. Tiles with the same colour scale share a colour bar.

    Args:
        tiles: the images, from left to right.
        pixel_size: the height and the width of a pixel, in `unit`.
        unit: the label of the scale bars.
        inches: the width of one tile.
    """
    width, height = _compute_extent(tiles[0], pixel_size)
    aspect_ratio = min(max(height / width, 0.15), 1.4)
    figure = _create_figure(inches * len(tiles), inches * aspect_ratio + 1)
    axes_by_scale: dict[ColorScale, list[Any]] = {}
    for axes, tile in zip(figure.subplots(1, len(tiles), squeeze=False)[0], tiles, strict=True):
        _draw_tile(axes, tile, pixel_size, unit)
        axes_by_scale.setdefault(tile.scale, []).append(axes)
    for scale, shared_axes in axes_by_scale.items():
        figure.colorbar(
            _to_mappable(scale),
            ax=shared_axes,
            location="bottom",
            label=scale.label,
            aspect=25 * len(shared_axes),
            shrink=0.9,
        )
    return _to_png(figure)


def plot_curves(
    curves: Mapping[str, Sequence[Any]],
    x_label: str,
    y_label: str,
    *,
    inches: float = 7.0,
    marker_x: float | None = None,
) -> bytes:
    """Plot (x, y) `curves` by their labels, `inches` wide, with a vertical line at `marker_x`."""
    figure = _create_figure(inches, 1.6 + inches / 5)
    axes = figure.subplots()
    for label, (x, y) in curves.items():
        axes.plot(x, y, ".-" if np.size(x) < _MAX_MARKER_COUNT else "-", label=label, linewidth=1.2)
    if marker_x is not None:
        axes.axvline(marker_x, color="gray", linewidth=1)
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    if len(curves) > 1:
        axes.legend()
    return _to_png(figure)


def plot_color_bar(scale: ColorScale) -> bytes:
    figure = _create_figure(3.6, 0.75)
    figure.colorbar(_to_mappable(scale), figure.subplots(), orientation="horizontal", label=scale.label)
    return _to_png(figure)


def add_caption(image: NDArray[np.uint8], caption: str) -> NDArray[np.uint8]:
    """Return a copy of the (rows, columns, 3) `image` with `caption` at the top, in white."""
    canvas = Image.fromarray(image)
    font_size = max(canvas.height // 22, 10)
    ImageDraw.Draw(canvas).text((canvas.width // 2, 8), caption, "white", anchor="mt", font_size=font_size)
    return np.asarray(canvas)


def to_data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _compute_extent(tile: Tile, pixel_size: Sequence[float] | NDArray[Any]) -> tuple[float, float]:
    """Return the width and the height of `tile`, in the unit of `pixel_size`."""
    row_count, column_count = tile.values.shape
    return column_count * pixel_size[1], row_count * pixel_size[0]


def _draw_tile(axes: Any, tile: Tile, pixel_size: Sequence[float] | NDArray[Any], unit: str) -> None:
    from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

    width, height = _compute_extent(tile, pixel_size)
    scale = tile.scale
    axes.imshow(tile.values, scale.colormap, vmin=scale.low, vmax=scale.high, extent=(0, width, 0, height))
    axes.set(xticks=[], yticks=[], facecolor="#d8d8d8")
    axes.set_title(tile.caption, fontsize=11)
    length = _round_down_length(width / 3)
    scale_bar = AnchoredSizeBar(
        axes.transData, length, f"{length:g} {unit}", "lower left", pad=0.25, sep=3, size_vertical=length / 25
    )
    scale_bar.patch.set(alpha=0.75, linewidth=0)
    axes.add_artist(scale_bar)


def _round_down_length(length: float) -> float:
    """Round `length` down to 1, 2 or 5 times a power of ten."""
    decade = 10.0 ** math.floor(math.log10(length))
    return max(factor * decade for factor in (1, 2, 5) if factor * decade <= length)


@cache
def _load_palette(colormap: str, device: torch.device) -> Tensor:
    import matplotlib

    return torch.tensor(matplotlib.colormaps[colormap](np.arange(256))[:, :3], dtype=torch.float32, device=device)


def _create_figure(width_inches: float, height_inches: float) -> Any:
    from matplotlib.figure import Figure

    return Figure((width_inches, height_inches), layout="constrained")


def _to_mappable(scale: ColorScale) -> Any:
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize

    return ScalarMappable(Normalize(scale.low, scale.high), scale.colormap)


def _to_png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()
