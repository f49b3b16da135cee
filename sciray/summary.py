"""Formats an input manifest for the terminal. The length does not depend on the number of files."""

import os
from collections.abc import Iterable, Sequence

from sciray.manifest import Manifest
from sciray.options import format_flag

TRAINING_FLAG_PREFIX = "--pipeline.datamanager.dataparser."
_MAX_LISTED_PATHS = 4


def format_inputs(manifest: Manifest, notes: Iterable[str] = (), flag_prefix: str = "--") -> list[str]:
    """Return the lines that state what was read, inferred, left unused, checked and corrected.

    `flag_prefix` precedes the name of the option that overrides an inference.
    """
    directory = manifest.path if os.path.isdir(manifest.path) else os.path.dirname(manifest.path)
    lines = [f"Read: {_format_origin(manifest)}"] if manifest.path else []
    for role, paths in manifest.used_files.items():
        if paths != (manifest.path,):
            lines.append(f"Read {role}: {format_paths(paths, directory)}")
    for inference in manifest.inferences:
        line = f"Inferred {inference.parameter.replace('_', ' ')}: {inference.value} ({inference.evidence})."
        lines.append(f"{line} Override: {format_flag(inference.parameter, flag_prefix)}")
    lines += [f"Unused: {format_paths(paths, directory)} ({reason})" for reason, paths in manifest.unused_files.items()]
    lines += _format_sources(manifest)
    if manifest.residuals:
        residuals = (f"{name.replace('_', ' ')} {float(value):.3g}" for name, value in manifest.residuals.items())
        lines.append(f"Residuals: {', '.join(residuals)}")
    return lines + format_notes(notes)


def format_notes(notes: Iterable[str]) -> list[str]:
    return [f"Note: {note}" for note in dict.fromkeys(notes)]


def format_paths(paths: Sequence[str], directory: str = "") -> str:
    """List a few paths, or give the count with the first and the last. Those in `directory` are relative to it."""
    prefix = os.path.join(directory, "")
    if len(paths) <= _MAX_LISTED_PATHS:
        return ", ".join(path.removeprefix(prefix) for path in paths)
    return f"{len(paths)} files, {paths[0].removeprefix(prefix)} to {paths[-1].removeprefix(prefix)}"


def _format_sources(manifest: Manifest) -> list[str]:
    """Return one line per source. Its inferences are fixed in the derived data, so they have no override flag."""
    lines = []
    while (source := manifest.source) is not None:
        if source.path:
            inferences = [
                f"{inference.parameter.replace('_', ' ')} {inference.value}" for inference in source.inferences
            ]
            unused_count = sum(map(len, source.unused_files.values()))
            parts = [f"Derived from: {_format_origin(source)}"]
            if inferences:
                parts.append(f"inferred: {', '.join(inferences)}")
            if unused_count:
                parts.append(f"unused files: {unused_count}")
            lines.append("; ".join(parts))
        manifest = source
    return lines


def _format_origin(manifest: Manifest) -> str:
    return f"{manifest.path} ({manifest.format})" if manifest.format else manifest.path
