"""Adds the objects that a solver misses beside a much brighter one.

Each such object is solved on its own slices, within its own region, and with its own brightness normalisation.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from sciray.nlos.capture import Array, Hidden, Slices
from sciray.nlos.preparation import Layer, PreparedCapture, merge_slices

type LayerSolver = Callable[[Slices, Array], Hidden]
"""Solves on the given slices, with a (slices, rows, columns) window from 0 to 1 over its volume."""


def add_missing_layers(
    scene: Hidden, prepared: PreparedCapture, solve_layer: LayerSolver, min_coverage: float
) -> Hidden:
    """Return `scene`, the solution on the main slices, with the detected objects that it lacks.

    It lacks an object if less than the fraction `min_coverage` of the object's core has a depth.
    """
    if not prepared.layers:
        return replace(scene, depth=np.full_like(scene.depth, np.nan))
    near, far = prepared.capture.depth_range or (0, np.inf)
    # The solvers need a minimum number of slices, which can extend beyond a narrow range.
    scene = replace(scene, depth=np.where((scene.depth >= near) & (scene.depth <= far), scene.depth, np.nan))
    reference_albedo = prepared.layers[0].detection.albedo
    for layer in prepared.layers:
        if _measure_coverage(scene, layer, prepared) < min_coverage:
            window = prepared.detection_field.resample_values(layer.detection.region, scene.wall, layer.slices)
            gain = layer.detection.albedo / reference_albedo
            scene = _composite_scenes(scene, solve_layer(layer.slices, window), gain)
    peak = max(float(scene.intensity.max()), 1.0)
    return replace(scene, intensity=scene.intensity / peak, volume=scene.volume / peak)


def _measure_coverage(scene: Hidden, layer: Layer, prepared: PreparedCapture) -> float:
    """Return the fraction of the layer's core, weighted by its thickness, at whose pixels `scene` has a depth."""
    thicknesses = prepared.detection_field.resample_values(layer.detection.core, scene.wall, layer.slices).sum(0)
    return float(thicknesses[np.isfinite(scene.depth)].sum() / max(thicknesses.sum(), 1e-30))


def _composite_scenes(scene: Hidden, addition: Hidden, gain: float) -> Hidden:
    """Fill the pixels of `scene` that have no depth from `addition`, whose brightness is multiplied by `gain`.

    Where both show the same surface, their ratio there replaces `gain`, so that no seam appears.
    """
    is_shared = np.abs(scene.depth - addition.depth) < 2 * scene.slices.step
    if is_shared.any():
        gain = float(np.median(scene.intensity[is_shared] / addition.intensity[is_shared].clip(1e-30)))
    slices = merge_slices(scene.slices, [addition.slices])
    is_added = np.isnan(scene.depth) & np.isfinite(addition.depth)
    volume = np.zeros((slices.count, *scene.wall.shape), np.float32)
    for part, values in ((scene, scene.volume), (addition, gain * addition.volume * is_added)):
        first_index = round((part.slices.first - slices.first) / slices.step)
        target = volume[first_index : first_index + part.slices.count]
        np.maximum(target, values, out=target)
    intensity = np.maximum(scene.intensity, gain * addition.intensity * is_added)
    return Hidden(scene.wall, slices, intensity, np.where(is_added, addition.depth, scene.depth), volume)
