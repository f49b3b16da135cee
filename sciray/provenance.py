"""provenance.json: the inputs, corrections, settings, versions and residuals of the results in a directory."""

import json
import math
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np

from sciray.files import stage_files
from sciray.manifest import Manifest

FILE_NAME = "provenance.json"
_FORMAT = "sciray provenance"
_VERSION = 1
_LIBRARIES = ("sciray", "nerfstudio", "torch", "drjit", "numpy", "scipy")


def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed libraries that affect a result."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


@dataclass(frozen=True)
class Provenance:
    """How one result was computed."""

    command: str
    """Such as "sciray reconstruct" or "ns-train ghnaf"."""
    manifest: Manifest = field(default_factory=Manifest)
    notes: Iterable[str] = ()
    """Corrections and warnings."""
    settings: Any = field(default_factory=dict)
    """A mapping or a dataclass, which may be nested."""
    versions: Mapping[str, str] = field(default_factory=get_versions)
    training: Mapping[str, Any] | None = None
    """For a result that was read from a checkpoint: the command, the settings and the versions of its run."""

    def derive_for_command(self, command: str, settings: Any) -> Self:
        """Return the provenance of a result that `command` computes from this run's checkpoint."""
        training = {"command": self.command, "settings": self.settings, "versions": self.versions}
        return replace(self, command=command, settings=settings, versions=get_versions(), training=training)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON types only, with absolute paths."""
        inputs = make_paths_absolute(self.manifest).to_dict()
        residuals = inputs.pop("residuals")
        entries = {
            "command": self.command,
            "inputs": inputs,
            "corrections": list(dict.fromkeys(self.notes)),
            "settings": self.settings,
            "versions": self.versions,
            "residuals": residuals,
        }
        return convert_to_json_types(entries | ({"training": self.training} if self.training else {}))

    @classmethod
    def from_dict(cls, entries: Mapping[str, Any]) -> Self:
        return cls(
            entries["command"],
            Manifest.from_dict({**entries["inputs"], "residuals": entries["residuals"]}),
            tuple(entries["corrections"]),
            entries["settings"],
            entries["versions"],
            entries.get("training"),
        )


def make_paths_absolute(manifest: Manifest) -> Manifest:
    """Return a manifest that stays valid in another working directory."""

    def convert_groups(groups: Mapping[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        return {key: tuple(map(os.path.abspath, paths)) for key, paths in groups.items()}

    return replace(
        manifest,
        path=manifest.path and os.path.abspath(manifest.path),
        used_files=convert_groups(manifest.used_files),
        unused_files=convert_groups(manifest.unused_files),
        source=manifest.source and make_paths_absolute(manifest.source),
    )


def add_reference_file(manifest: Manifest, like: object) -> Manifest:
    """If the option `like` is a path, list it as used. A reader may have listed it as unused, beside the input."""
    if not isinstance(like, str | Path):
        return manifest
    unused_files = {
        reason: remaining
        for reason, paths in manifest.unused_files.items()
        if (remaining := tuple(path for path in paths if os.path.abspath(path) != os.path.abspath(like)))
    }
    return replace(manifest, unused_files=unused_files).with_used_files("reference", [like])


def encode_origin(manifest: Manifest, notes: Iterable[str]) -> dict[str, Any]:
    """Return the entries "notes" and "manifest" of a converted file, as JSON types."""
    entries = {"notes": list(dict.fromkeys(notes)), "manifest": make_paths_absolute(manifest).to_dict()}
    return convert_to_json_types(entries)


def decode_origin(entries: Mapping[str, Any]) -> tuple[Manifest, tuple[str, ...]]:
    """Return the initial manifest and the notes of a converted file. Either of its `entries` may be absent."""
    notes = tuple(entries.get("notes", ()))
    if not entries.get("manifest"):
        return Manifest(), notes
    return Manifest.from_dict(entries["manifest"]).derive_for_file(), notes


def convert_to_json_types(value: Any) -> Any:
    """Convert nested dataclasses, containers and arrays. Non-finite numbers, which JSON lacks, become strings."""
    if isinstance(value, np.ndarray | np.generic):
        return convert_to_json_types(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, Path):
        return os.path.abspath(value)
    if isinstance(value, Mapping):
        return {str(key): convert_to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json_types(item) for item in value]
    if is_dataclass(value) and not isinstance(value, type):
        names = (member.name for member in fields(value) if not member.name.startswith("_"))
        return {name: convert_to_json_types(getattr(value, name)) for name in names}
    return getattr(value, "__qualname__", None) or str(value)


@contextmanager
def stage_with_provenance(output_directory: Path, provenance: Provenance) -> Iterator[Path]:
    """Like `files.stage_files`, and record `provenance` for every file that the block writes."""
    with stage_files(output_directory) as staging_directory:
        yield staging_directory
        file_names = sorted(path.name for path in staging_directory.iterdir())
    record_provenance(output_directory, file_names, provenance)


def record_provenance(directory: Path, file_names: Iterable[str], provenance: Provenance) -> Path:
    """Record `provenance` for `file_names`, which are relative to `directory`, and return the record's path.

    The new record is the document's top level. Earlier records move to its `earlier_results`, where they stay for as
    long as one of their files exists and has not been replaced.
    """
    file_names = list(file_names)
    record = {"files": file_names, "created": datetime.now(UTC).isoformat(timespec="seconds"), **provenance.to_dict()}
    with _lock_directory(directory):
        path, earlier_records = _find_document(directory)
        replaced_names = set(file_names)
        for earlier in earlier_records:
            earlier["files"] = [
                name for name in earlier["files"] if name not in replaced_names and (directory / name).exists()
            ]
        document = {"format": _FORMAT, "version": _VERSION, **record}
        document["earlier_results"] = [earlier for earlier in earlier_records if earlier["files"]]
        with stage_files(directory) as staging_directory:
            (staging_directory / path.name).write_text(json.dumps(document, indent=1) + "\n", "utf8")
    return path


def read_records(directory: Path) -> list[dict[str, Any]]:
    """Return the records of the results in `directory`, newest first."""
    return _find_document(directory)[1]


def _find_document(directory: Path) -> tuple[Path, list[dict[str, Any]]]:
    """Return the first of provenance.json, provenance-2.json, ... that is absent or ours, and its records."""
    for number in count(1):
        path = directory / (FILE_NAME if number == 1 else f"provenance-{number}.json")
        if not os.path.lexists(path):
            break
        if (records := _parse_document(path)) is not None:
            return path, records
    return path, []


def _parse_document(path: Path) -> list[dict[str, Any]] | None:
    """Return the records, newest first, or None for a file of another format or version."""
    try:
        document = json.loads(path.read_bytes())
        if (document.pop("format"), document.pop("version")) != (_FORMAT, _VERSION):
            return None
        earlier_records = document.pop("earlier_results")
        return [{**record, "files": list(map(str, record["files"]))} for record in (document, *earlier_records)]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Serialise the updates of concurrent commands, where the file system supports advisory locks."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
