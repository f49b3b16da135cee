"""The variables of MATLAB's MAT files, of version 5 or 7.3."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from sciray.errors import UserError
from sciray.formats import hdf5


def list_variables(path: Path) -> list[str]:
    """Return the names of the variables without reading their values, or none if the file is not a MAT file."""
    import h5py

    if h5py.is_hdf5(path):
        return [name for name in hdf5.open_file(path) if not name.startswith("#")]
    from scipy.io.matlab import MatReadError, whosmat

    try:
        return [name for name, _, _ in whosmat(path)]
    except (MatReadError, NotImplementedError, OSError, TypeError, ValueError, IndexError, zlib.error):
        return []


def read_variables(path: Path, names: list[str] | None = None) -> dict[str, Any]:
    """Return all variables, or those of `names`: structs as dicts, arrays squeezed and in MATLAB's order of axes."""
    import h5py
    from scipy.io.matlab import MatReadError, loadmat

    path.stat()
    if h5py.is_hdf5(path):
        file = hdf5.open_file(path)
        return {name: _convert_hdf5_item(file[name]) for name in names or list_variables(path)}
    try:
        variables = loadmat(path, simplify_cells=True, variable_names=names)
    except (MatReadError, NotImplementedError, OSError, zlib.error):
        raise UserError(f"{path} is damaged or truncated, or is not a MAT file.") from None
    return {name: value for name, value in variables.items() if not name.startswith("__")}


def _convert_hdf5_item(item: Any) -> Any:
    if hasattr(item, "keys"):
        return {name: _convert_hdf5_item(item[name]) for name in item}
    values = np.squeeze(hdf5.read_values(item)).T
    is_text = hdf5.read_string(item.attrs.get("MATLAB_class", "")) == "char"
    return values.astype("<u2").tobytes().decode("utf-16-le", errors="replace") if is_text else values
