"""The table of reconstruction methods. Each solver is imported when it runs, so the table needs no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from sciray.errors import UserError
from sciray.instruments import CT, NLOS, TERRAIN, Instrument
from sciray.nlos.capture import Capture, Hidden
from sciray.xray import diagnostics
from sciray.xray.grid import Grid, Volume
from sciray.xray.scan import Scan

_MAX_VOXEL_COUNT = 2**30


class Solution[ReconstructionT](NamedTuple):
    reconstruction: ReconstructionT
    notes: tuple[str, ...] = ()
    """The solver's own corrections and warnings."""


@dataclass(frozen=True)
class SolverOptions:
    grid: Grid | None = None
    """For CT. The default covers the field of view."""
    smoothing: float | None = None
    """A factor on the regulariser's weight."""

    def __post_init__(self) -> None:
        if self.smoothing is not None and not 0 < self.smoothing < math.inf:
            raise UserError(f"`smoothing` must be a positive number, not {self.smoothing}.")


@dataclass(frozen=True)
class Method:
    """A method either solves directly, with `solve`, or trains, as `training_name`."""

    name: str
    """As `sciray.reconstruct` and `sciray reconstruct --method` take it."""
    instrument: Instrument[Any, Any]
    solve: Callable[[Any, SolverOptions], Solution[Any]] | None = None
    training_name: str | None = None
    """As `ns-train` and `sciray demo` take it."""
    is_default: bool = False
    """For its instrument."""
    accepts_smoothing: bool = False
    is_analytic: bool = False
    """It filters and back-projects view by view. So it needs only the detector rows that see the grid, and its
    memory does not limit the size of a scan."""
    has_demo: bool = False


def check_grid_size(grid: Grid) -> None:
    """Raise UserError if a volume on `grid` is too large for a solver that holds it in memory."""
    if grid.size > _MAX_VOXEL_COUNT:
        raise UserError(f"a grid of {grid.shape} voxels exceeds 1024^3. Choose a larger `voxel_size`, or a `region`.")


def _select_grid(scan: Scan, options: SolverOptions) -> Grid:
    grid = options.grid or diagnostics.create_default_grid(scan.geometry)
    check_grid_size(grid)
    return grid


def _solve_fdk(scan: Scan, options: SolverOptions) -> Solution[Volume]:
    from sciray.kernels.bridge import get_default_device
    from sciray.xray.fdk import reconstruct_fdk

    return Solution(reconstruct_fdk(scan, _select_grid(scan, options), get_default_device()))


def _solve_tv(scan: Scan, options: SolverOptions) -> Solution[Volume]:
    from sciray.kernels.bridge import get_default_device
    from sciray.xray.tv import reconstruct_tv

    grid = _select_grid(scan, options)
    return Solution(reconstruct_tv(scan, grid, get_default_device(), smoothing=options.smoothing or 1.0))


def _solve_lct(capture: Capture, _: SolverOptions) -> Solution[Hidden]:
    from sciray.nlos.solvers import reconstruct_lct

    return _run_nlos_solver(reconstruct_lct, capture)


def _solve_fk(capture: Capture, _: SolverOptions) -> Solution[Hidden]:
    from sciray.nlos.solvers import reconstruct_fk

    return _run_nlos_solver(reconstruct_fk, capture)


def _solve_rsd(capture: Capture, _: SolverOptions) -> Solution[Hidden]:
    from sciray.nlos.solvers import reconstruct_rsd

    return _run_nlos_solver(reconstruct_rsd, capture)


def _solve_trinlos(capture: Capture, _: SolverOptions) -> Solution[Hidden]:
    """Apply the shipped weights. sciray imports no method's package, so an entry point supplies the function."""
    return _run_nlos_solver(entry_points(group="sciray.solvers")["trinlos"].load(), capture)


def _run_nlos_solver(solver: Callable[..., tuple[Hidden, tuple[str, ...]]], capture: Capture) -> Solution[Hidden]:
    from sciray.kernels.bridge import get_default_device

    return Solution(*solver(capture, get_default_device()))


METHODS = (
    Method("fdk", CT, solve=_solve_fdk, is_default=True, is_analytic=True),
    Method("tv", CT, solve=_solve_tv, accepts_smoothing=True),
    Method("ghnaf", CT, training_name="ghnaf", has_demo=True),
    Method("ghnaf-paper", CT, training_name="ghnaf-paper", has_demo=True),
    Method("xgaussian", CT, training_name="xgaussian", has_demo=True),
    Method("trinlos", NLOS, solve=_solve_trinlos, is_default=True),
    Method("lct", NLOS, solve=_solve_lct),
    Method("fk", NLOS, solve=_solve_fk),
    Method("rsd", NLOS, solve=_solve_rsd),
    Method("trinlos-adapted", NLOS, training_name="trinlos", has_demo=True),
    Method("planetary", TERRAIN, training_name="planetary", is_default=True, has_demo=True),
    Method("planetary-paper", TERRAIN, training_name="planetary-paper"),
)


def get_method(instrument: Instrument[Any, Any], name: str | None = None) -> Method:
    """Return the method `name` of `instrument`, or its default. Raise UserError if it has no such method."""
    methods = [method for method in METHODS if method.instrument is instrument]
    for method in methods:
        if method.name == name or (not name and method.is_default):
            return method
    names = ", ".join(method.name for method in methods)
    raise UserError(f"for a {instrument.measurement_type.__name__} the methods are {names}, not {name}.")


def describe_smoothing_condition(method: Method) -> str:
    """Return why `smoothing` has no effect with `method`, as the end of that message."""
    names = " and ".join(candidate.name for candidate in METHODS if candidate.accepts_smoothing)
    return f"with {method.name}, since it is for {names}"
