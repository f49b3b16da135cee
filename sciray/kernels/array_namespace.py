"""A common function namespace for NumPy, torch and Dr.Jit, so that a formula is written once for all three."""

import functools
import importlib
from types import SimpleNamespace
from typing import Any

type AnyArray = Any
"""A NumPy array, a torch tensor or a Dr.Jit array."""

_SHARED_NAMES = ("sqrt", "exp", "log", "sin", "cos", "sinh", "cosh", "acos", "asinh", "atan", "atan2")
_LIBRARY_NAMES = {
    "numpy": {"where": "where", "clamp_min": "maximum", "clamp_max": "minimum"},
    "torch": {"where": "where", "clamp_min": "clamp_min", "clamp_max": "clamp_max"},
    "drjit": {"where": "select", "clamp_min": "fmax", "clamp_max": "fmin"},
}


def get_namespace(array: AnyArray) -> SimpleNamespace:
    """Return the functions of the library that `array` belongs to. A Python scalar selects NumPy."""
    library = type(array).__module__.partition(".")[0]
    return _build_namespace(library if library in _LIBRARY_NAMES else "numpy")


@functools.cache
def _build_namespace(library: str) -> SimpleNamespace:
    module = importlib.import_module(library)
    names = {name: name for name in _SHARED_NAMES} | _LIBRARY_NAMES[library]
    return SimpleNamespace(**{name: getattr(module, library_name) for name, library_name in names.items()})


def clamp(array: AnyArray, low: float, high: float) -> AnyArray:
    namespace = get_namespace(array)
    return namespace.clamp_max(namespace.clamp_min(array, low), high)


def dot(first: AnyArray, second: AnyArray) -> AnyArray:
    """Return the dot product of two vectors, each a sequence of its components."""
    products = [a * b for a, b in zip(first, second, strict=True)]
    return sum(products[1:], products[0])
