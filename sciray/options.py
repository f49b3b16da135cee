"""Options, which are the fields of dataclasses: checks of their types and effect, and their names as flags."""

import ast
import numbers
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import MISSING, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeAliasType, Union, get_args, get_origin

import numpy as np

from sciray.errors import UserError

_ACCEPTED_TYPES: dict[type, Any] = {
    bool: bool | np.bool_,
    int: numbers.Integral,
    float: numbers.Real,
    str: str,
    Path: str | os.PathLike,
}
_TYPE_DESCRIPTIONS = {
    NoneType: "None",
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    Path: "a path",
}
_PARAMETER_PATTERN = re.compile(r"`(?P<name>\w+(?:\.\w+)*)(?:=(?P<value>[^`]*))?`")
_active_options: ContextVar[tuple[tuple[Any, str], ...]] = ContextVar("active_options", default=())
"""The options and the flag prefix of each enclosing `name_flags_in_errors` block, innermost first."""


def get_nondefault_options(options: Any, declaring_class: type | None = None) -> dict[str, Any]:
    """Return the fields of `options` that differ from their defaults, or only those of its base `declaring_class`."""
    values = {field: getattr(options, field.name) for field in fields(declaring_class or options)}
    return {
        field.name: value for field, value in values.items() if field.default is not MISSING and value != field.default
    }


def format_flag(name: str, flag_prefix: str = "--") -> str:
    """Return the command-line flag of the option `name`."""
    return flag_prefix + name.replace("_", "-")


def reject_options(options: Any, names: Iterable[str], condition: str) -> None:
    """Raise UserError if one of `names` differs from its default. `condition` is such as "with `parallel`"."""
    values = get_nondefault_options(options)
    reject_arguments(condition, **{name: values[name] for name in names if name in values})


def reject_arguments(condition: str, /, **arguments: Any) -> None:
    """Raise UserError, which says that they have no effect under `condition`, if any of `arguments` is not None."""
    rejected = [
        f"`{name}=False`" if value is False else f"`{name}`" for name, value in arguments.items() if value is not None
    ]
    if rejected:
        verb, pronoun = ("has", "it") if len(rejected) == 1 else ("have", "them")
        raise UserError(f"{', '.join(rejected)} {verb} no effect {condition}. Leave {pronoun} out.")


def name_flags(text: str, options: Any, flag_prefix: str = "--") -> str:
    """Return `text` with each parameter that is a field of the dataclass `options` replaced by its flag.

    A parameter is marked by backticks, and may have a value or a dotted path: `arc` becomes --arc,
    `depth_range=(1, 2)` becomes --depth-range 1 2, and `lattice.smoothing` becomes --lattice.smoothing.
    """
    field_names = {field.name for field in fields(options)}

    def replace_parameter(match: re.Match[str]) -> str:
        if match["name"].partition(".")[0] not in field_names:
            return match[0]
        return _format_argument(match["name"], match["value"], flag_prefix)

    return _PARAMETER_PATTERN.sub(replace_parameter, text)


def _format_argument(name: str, value: str | None, flag_prefix: str) -> str:
    """Return the command-line words that set `name` to `value`, which is a Python literal or plain text."""
    flag = format_flag(name, flag_prefix)
    if value is None:
        return flag
    # sciray's commands have pairs of switches. Those of ns-train, which have a longer prefix, take True or False.
    if flag_prefix == "--" and value in ("True", "False"):
        return flag if value == "True" else format_flag(name, "--no-")
    try:
        literal = ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return f"{flag} {value}"
    if isinstance(literal, str):
        return f"{flag} {shlex.quote(literal)}"
    if isinstance(literal, tuple | list):
        return " ".join([flag, *(shlex.quote(str(item)) for item in literal)])
    return f"{flag} {value}"


@contextmanager
def name_flags_in_errors(options: Any, flag_prefix: str = "--") -> Iterator[None]:
    """Apply `name_flags` to a UserError that leaves the block, and to the log records that a command prints in it."""
    token = _active_options.set(((options, flag_prefix), *_active_options.get()))
    try:
        yield
    except UserError as error:
        error.args = (name_flags(str(error), options, flag_prefix),)
        raise
    finally:
        _active_options.reset(token)


def name_active_flags(text: str) -> str:
    """Apply `name_flags` with the options of every enclosing `name_flags_in_errors` block."""
    for options, flag_prefix in _active_options.get():
        text = name_flags(text, options, flag_prefix)
    return text


def convert_option(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise UserError. A string is never parsed as a number."""
    try:
        return _convert_value(value, annotation)
    except TypeError:
        raise UserError(f"`{name}` must be {_describe_type(annotation)}, not {value!r}.") from None


def _convert_value(value: Any, annotation: Any) -> Any:
    """Raise TypeError for a mismatch."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _convert_value(value, annotation.__value__)
    if origin in (Union, UnionType):
        for member in arguments:
            try:
                return _convert_value(value, member)
            except TypeError:
                continue
    elif origin is Literal:
        if np.isscalar(value) and value in arguments:
            return value
    elif origin is tuple:
        if isinstance(value, tuple | list | range | np.ndarray):
            item_types = arguments[:1] * len(value) if arguments[-1] is ... else arguments
            if len(item_types) == len(value):
                return tuple(map(_convert_value, value, item_types))
    elif annotation in _ACCEPTED_TYPES:
        # bool is a subclass of int, but True is no count or length.
        if isinstance(value, _ACCEPTED_TYPES[annotation]) and (annotation is bool or not isinstance(value, bool)):
            return annotation(value)
    elif annotation is Any or isinstance(value, origin or annotation):
        return value
    raise TypeError(annotation)


def _describe_type(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        return _describe_type(annotation.__value__)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_type, arguments))
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if origin is tuple:
        count = "" if arguments[-1] is ... else f"{len(arguments)} "
        return f"a sequence of {count}values, each {_describe_type(arguments[0])}"
    return _TYPE_DESCRIPTIONS.get(annotation, str(annotation))
