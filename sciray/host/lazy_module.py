"""State that cannot exist until the data or a checkpoint has been read."""

import itertools
from typing import Any, ClassVar

from torch import nn

from sciray.checkpoint import pack_record, unpack_record


class NotInitializedError(RuntimeError):
    """State was read before the step of the start-up sequence that creates it."""


def require_initialized[Value](value: Value | None, name: str) -> Value:
    """Return `value`, or raise `NotInitializedError` with its `name` if it is None."""
    if value is None:
        raise NotInitializedError(f"{name} is not initialised: start training or load a checkpoint first.")
    return value


class LazilyInitialized[Spec](nn.Module):
    """A module whose parameters and buffers are sized by a spec: a dataclass that is derived from the data.

    The spec is part of the state dict, so loading a checkpoint restores the sizes that it was trained with.
    """

    spec_type: ClassVar[type]
    _spec: Spec | None = None

    @property
    def is_initialized(self) -> bool:
        return self._spec is not None

    @property
    def spec(self) -> Spec:
        return require_initialized(self._spec, f"{type(self).__name__}.spec")

    @spec.setter
    def spec(self, spec: Spec) -> None:
        """Replace the spec without reallocating. It must imply the same sizes."""
        self._spec = spec

    def allocate_state(self, spec: Spec) -> None:
        """Store `spec`. Subclasses extend this to size their parameters and buffers."""
        self._spec = spec

    def get_extra_state(self) -> dict[str, Any]:
        return {name: pack_record(value) for name, value in vars(self.spec).items()}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Do nothing: torch calls this after it has loaded the parameters, which is too late to size them."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        packed_spec = state_dict.get(f"{prefix}_extra_state")
        if packed_spec is not None:
            device = next(itertools.chain(self.parameters(), self.buffers())).device
            values = {name: unpack_record(value, device) for name, value in packed_spec.items()}
            self.allocate_state(self.spec_type(**values))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
