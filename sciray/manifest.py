"""The input manifest: which files were read, how they were interpreted, and which were left unused."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Inference:
    """A property of the input that its files do not state."""

    parameter: str
    """The name of the read option that overrides it, such as "image_type"."""
    value: str
    evidence: str
    """What it was inferred from, such as "16-bit integers that are brightest at the detector's edges"."""


@dataclass(frozen=True)
class Manifest:
    """Readers build one with the `with_` methods. Paths are strings, so that it converts to JSON without loss."""

    format: str = ""
    path: str = ""
    """The file or directory that describes the data set. Empty for data that were built from arrays."""
    used_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Paths by their role, such as "projections", "flat fields" or "telemetry"."""
    unused_files: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Paths that look like data, by the reason for which they were not read."""
    inferences: tuple[Inference, ...] = ()
    residuals: Mapping[str, float] = field(default_factory=dict)
    """Results of the checks against the measurements, by a name that includes the unit."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The read options that differed from their defaults."""
    source: "Manifest | None" = None
    """For a converted file or a checkpoint: the manifest of the data that it was made from."""

    def with_used_files(self, role: str, paths: Iterable[Path | str]) -> Self:
        return replace(self, used_files=_append_paths(self.used_files, role, paths))

    def with_unused_files(self, reason: str, paths: Iterable[Path | str]) -> Self:
        """Paths that the manifest already lists are skipped, so a caller may pass every candidate."""
        groups = (*self.used_files.values(), *self.unused_files.values(), [self.path])
        listed = {Path(path).absolute() for group in groups for path in group}
        remaining = [path for path in paths if Path(path).absolute() not in listed]
        return replace(self, unused_files=_append_paths(self.unused_files, reason, remaining))

    def with_inference(self, parameter: str, value: str, evidence: str) -> Self:
        """It replaces an earlier inference of the same parameter."""
        others = (inference for inference in self.inferences if inference.parameter != parameter)
        return replace(self, inferences=(*others, Inference(parameter, value, evidence)))

    def with_residuals(self, **residuals: float) -> Self:
        return replace(self, residuals={**self.residuals, **{name: float(value) for name, value in residuals.items()}})

    def derive_for_file(self, format: str = "", path: Path | str = "") -> Self:
        """Return the manifest of a file that was made from these data. It keeps their residuals."""
        return type(self)(format, str(path), residuals=self.residuals, source=None if self == Manifest() else self)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        return cls(
            entries["format"],
            entries["path"],
            {role: tuple(paths) for role, paths in entries["used_files"].items()},
            {reason: tuple(paths) for reason, paths in entries["unused_files"].items()},
            tuple(Inference(**inference) for inference in entries["inferences"]),
            dict(entries["residuals"]),
            dict(entries.get("options", {})),
            cls.from_dict(entries["source"]) if entries.get("source") else None,
        )


def _append_paths(
    groups: Mapping[str, tuple[str, ...]], key: str, paths: Iterable[Path | str]
) -> Mapping[str, tuple[str, ...]]:
    merged = tuple(dict.fromkeys((*groups.get(key, ()), *map(str, paths))))
    return {**groups, key: merged} if merged else groups
