"""Addresses the fields of a nested trainer config by the names of their ns-train options."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints

import tyro


@dataclass(frozen=True)
class Setting:
    """One field of a config."""

    owner: Any
    attribute: str
    annotation: Any
    is_hidden: bool
    """Whether the command line omits it, because it has no effect on the method or is internal."""

    @property
    def value(self) -> Any:
        return getattr(self.owner, self.attribute)

    def set_value(self, value: Any) -> None:
        setattr(self.owner, self.attribute, value)


class InactiveSettings(NamedTuple):
    """Settings that have no effect in a run, given its other settings or its data."""

    condition: str
    """It completes "has no effect ...", as in "without --load-dir"."""
    patterns: tuple[str, ...]


def list_settings(config: Any) -> dict[str, Setting]:
    """Return the leaf fields of `config` by names such as "pipeline.model.max-voxels"."""
    return {name.replace("_", "-"): setting for name, setting in _iterate_fields(config, "", is_hidden=False)}


def get_visible_values(config: Any) -> dict[str, Any]:
    """Return the values of the settings that the command line offers."""
    return {name: setting.value for name, setting in list_settings(config).items() if not setting.is_hidden}


def find_changed_settings(config: Any, reference: Any) -> dict[str, Any]:
    """Return the value in `reference` of each visible setting that has another value in `config`."""
    reference_settings = list_settings(reference)
    return {
        name: reference_settings[name].value
        for name, value in get_visible_values(config).items()
        if name in reference_settings and reference_settings[name].value != value
    }


def select_names(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Return the `names` that match one of the glob `patterns`."""
    patterns = tuple(patterns)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


@cache
def _get_annotations(config_type: type) -> dict[str, Any]:
    return get_type_hints(config_type, include_extras=True)


def _is_mutable_dataclass(value: Any) -> bool:
    """A frozen dataclass, such as a solver's config, is one setting, because it can only be replaced as a whole."""
    parameters = getattr(type(value), "__dataclass_params__", None)
    return parameters is not None and not parameters.frozen


def _iterate_fields(config: Any, prefix: str, *, is_hidden: bool) -> Iterator[tuple[str, Setting]]:
    config_type: type = type(config)
    for name in (member.name for member in fields(config) if not member.name.startswith("_")):
        value, annotation = getattr(config, name), _get_annotations(config_type)[name]
        is_field_hidden = is_hidden or tyro.conf.Suppress in get_args(annotation)
        if name == "optimizers":
            for group, parts in value.items():
                for role, part in parts.items():
                    if part is not None:
                        yield from _iterate_fields(part, f"{prefix}{name}.{group}.{role}.", is_hidden=is_field_hidden)
        elif _is_mutable_dataclass(value):
            yield from _iterate_fields(value, f"{prefix}{name}.", is_hidden=is_field_hidden)
        else:
            yield f"{prefix}{name}", Setting(config, name, annotation, is_field_hidden)
