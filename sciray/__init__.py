"""Nerfstudio methods for scientific imaging. docs/python.md describes the names below.

They are imported when they are first used, since every start of Python imports this module.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sciray.api import (
        Capture,
        Dem,
        Descent,
        Geometry,
        Grid,
        Hidden,
        MapGrid,
        Scan,
        UserError,
        Volume,
        Wall,
        load,
        read,
        reconstruct,
        save,
    )

__all__ = [
    "Capture",
    "Dem",
    "Descent",
    "Geometry",
    "Grid",
    "Hidden",
    "MapGrid",
    "Scan",
    "UserError",
    "Volume",
    "Wall",
    "load",
    "read",
    "reconstruct",
    "save",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'sciray' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("sciray.api"), name)
