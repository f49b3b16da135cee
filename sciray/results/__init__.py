"""One interface, `Result`, to the record that a run of any method stores in its checkpoint."""

from collections.abc import Callable
from typing import Any

from sciray.nlos.capture import Hidden
from sciray.results.ct import CtResult
from sciray.results.nlos import NlosResult
from sciray.results.protocol import Result
from sciray.results.terrain import TerrainResult
from sciray.terrain.terrain import Terrain
from sciray.xray.result import XrayResult

_RESULT_TYPES: dict[type, Callable[[Any], Result[Any]]] = {
    XrayResult: CtResult,
    Hidden: NlosResult,
    Terrain: TerrainResult,
}
"""By the type of the record that a model's `get_result` returns."""


def wrap_result[RecordT](record: RecordT) -> Result[RecordT]:
    return _RESULT_TYPES[type(record)](record)
