"""Reads a run's config.yml as data. Nerfstudio's own loader runs any code that the file names."""

import dataclasses
import enum
import functools
import io
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, get_origin

import numpy as np
import torch
import yaml

from sciray.errors import UserError
from sciray.host.config_policy import TAG_PREFIX, ConfigPolicy, get_module_name, is_project_class
from sciray.migration import FORMAT_VERSION, UNVERSIONED_CONFIG_FORMAT, list_migrations

TRUST_VARIABLE = "SCIRAY_TRUST_CONFIG"
_MAX_CHARACTERS = 2**24
_PARSING_ERRORS = (yaml.YAMLError, pickle.UnpicklingError, AttributeError, LookupError, TypeError, ValueError)


class _UnsafeEntryError(Exception):
    """The config is valid YAML, but loading it could run code."""


class _UnknownKeyError(Exception):
    """One of sciray's own config classes is given a key that is not among its fields."""


def _load_tensor_storage(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _create_numpy_scalar(dtype: np.dtype, content: bytes) -> Any:
    return np.frombuffer(content, dtype)[0]


def _subscript_generic_class(generic: Any, argument: Any) -> Any:
    """As in VanillaDataManager[DepthDataset]."""
    return generic.__class_getitem__(argument)


_VALUE_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    **{f"pathlib{part}.{name}": Path for part in ("", "._local") for name in ("PosixPath", "WindowsPath", "Path")},
    **{f"builtins.{value_type.__name__}": value_type for value_type in (frozenset, range, slice)},
    **{f"numpy.{core}.multiarray.scalar": _create_numpy_scalar for core in ("core", "_core")},
    "_operator.getitem": _subscript_generic_class,
    "collections.OrderedDict": OrderedDict,
    "datetime.timedelta": timedelta,
    "torch.device": torch.device,
    "torch.Size": torch.Size,
    "torch.storage._load_from_bytes": _load_tensor_storage,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
}
"""What is called in place of each function that a `!!python/object/apply` tag may name."""


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: str) -> None:
        super().__init__(stream)
        self.policy = ConfigPolicy()

    def resolve_name(self, name: str) -> Any:
        if (value := self.policy.resolve_name(name)) is None:
            raise _UnsafeEntryError(f"it names {name}, which is not part of Nerfstudio or of a registered plugin")
        return value

    def construct_name(self, name: str, node: yaml.Node) -> Any:
        value = self.resolve_name(name)
        is_allowed = self.policy.is_component_class if isinstance(value, type) else self.policy.is_component_function
        if not is_allowed(value) and not self.policy.is_registered(name):
            raise _UnsafeEntryError(f"it names {name}, which is not a component of a registered method")
        return value

    def construct_instance(self, name: str, node: Any) -> Any:
        return self.restore_state(object.__new__(self.resolve_class(name)), self.construct_mapping(node, deep=True))

    def construct_new_instance(self, name: str, node: yaml.Node) -> Any:
        """Construct a named tuple, or an instance of a class with `__slots__`."""
        instance_type = self.resolve_class(name)
        if issubclass(instance_type, tuple):
            return tuple.__new__(instance_type, self.construct_part(node, "args"))
        state = self.construct_part(node, "state")
        if isinstance(state, list):  # A frozen dataclass saves its fields' values in order.
            state = (
                None,
                {member.name: value for member, value in zip(dataclasses.fields(instance_type), state, strict=True)},
            )
        attributes, slots = state
        return self.restore_state(object.__new__(instance_type), (attributes or {}) | slots)

    def construct_call(self, name: str, node: yaml.Node) -> Any:
        # NumPy's own `__setstate__` methods trust their input, and can be made to read arbitrary memory.
        if name in ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"):
            _, shape, dtype, is_fortran, content = self.construct_part(node, "state")
            if not isinstance(content, bytes):
                raise _UnsafeEntryError("it holds an array of Python objects")
            return np.frombuffer(content, dtype).reshape(shape, order="F" if is_fortran else "C").copy(order="K")
        if name == "numpy.dtype":
            byte_order = self.construct_part(node, "state")[1]
            return np.dtype(str(self.construct_part(node, "args")[0])).newbyteorder(byte_order)
        if name == "functools.partial":
            function, arguments, keywords, _ = self.construct_part(node, "state")
            self.check_registered(function)
            return functools.partial(function, *arguments, **keywords or {})
        constructor = _VALUE_CONSTRUCTORS.get(name) or self.policy.resolve_name(name)
        if name not in _VALUE_CONSTRUCTORS and not isinstance(constructor, enum.EnumType):
            raise _UnsafeEntryError(f"it calls {name}")
        return constructor(*self.construct_part(node, "args"))

    def construct_part(self, node: Any, key: str) -> Any:
        """Construct the "args" or the "state" of a call, whose node is a sequence if it has only arguments."""
        if isinstance(node, yaml.SequenceNode) and key == "args":
            return self.construct_sequence(node, deep=True)
        return self.construct_object({name.value: part for name, part in node.value}[key], deep=True)

    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))

    def resolve_class(self, name: str) -> Any:
        value = self.resolve_name(name)
        if not (isinstance(value, type) and (self.policy.is_config_class(value) or self.policy.is_registered(name))):
            raise _UnsafeEntryError(f"it creates a {name}, which is not a config of a registered method")
        return value

    def check_registered(self, function: Any) -> None:
        """A config may refer to any function of a plugin, but may choose the arguments only of a registered one."""
        name = f"{get_module_name(function)}.{getattr(function, '__name__', function)}"
        if not self.policy.is_registered(name):
            raise _UnsafeEntryError(f"it calls {name}")

    def restore_state(self, instance: Any, state: dict[Any, Any]) -> Any:
        fields = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
        # A field that was added after the config was saved takes its default.
        defaults = {member.name: member.default_factory() for member in fields if callable(member.default_factory)}
        field_names = {member.name for member in fields}
        # A key that was renamed or misspelt would leave its field at the default.
        if is_project_class(type(instance)) and (unknown_keys := sorted(map(str, state.keys() - field_names))):
            raise _UnknownKeyError(f"{type(instance).__name__} has no setting {unknown_keys[0]!r}")
        target = state.get("_target")
        if callable(target) and not isinstance(get_origin(target) or target, type | functools.partial):
            self.check_registered(target)
        for name, value in (defaults | state).items():
            # An entry with the name of a method or a property would replace or call it.
            attribute = getattr(type(instance), str(name), None)
            if name in field_names or not (callable(attribute) or isinstance(attribute, property) or name[:2] == "__"):
                object.__setattr__(instance, str(name), value)
        return instance


_Loader.add_multi_constructor(f"{TAG_PREFIX}name:", _Loader.construct_name)
_Loader.add_multi_constructor(f"{TAG_PREFIX}object:", _Loader.construct_instance)
_Loader.add_multi_constructor(f"{TAG_PREFIX}object/new:", _Loader.construct_new_instance)
_Loader.add_multi_constructor(f"{TAG_PREFIX}object/apply:", _Loader.construct_call)
_Loader.add_constructor(f"{TAG_PREFIX}tuple", _Loader.construct_tuple)


def _reject_tag(loader: _Loader, suffix: str, node: yaml.Node) -> None:
    raise _UnsafeEntryError(f"it has the tag !!python/{suffix}")


_Loader.add_multi_constructor(TAG_PREFIX, _reject_tag)


def _construct_document(loader: yaml.Loader | _Loader, source: object) -> Any:
    """Parse the loader's text, migrate it to the current format, and construct its objects."""
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        return None
    versions = [int(value.value) for key, value in root.value if key.value == "format_version"]
    for migration in list_migrations(versions[0] if versions else UNVERSIONED_CONFIG_FORMAT, source):
        migration.migrate_config(root)
    config = loader.construct_document(root)
    if is_project_class(type(config)):
        config.format_version = FORMAT_VERSION
    return config


def load_config(text: str, source: object = "the config") -> Any:
    """Return the trainer config in `text`. With SCIRAY_TRUST_CONFIG=1, use Nerfstudio's unrestricted loader."""
    try:
        if os.environ.get(TRUST_VARIABLE) == "1":
            config = _construct_document(yaml.Loader(text), source)
        elif len(text) > _MAX_CHARACTERS:
            raise _UnsafeEntryError(f"it is longer than {_MAX_CHARACTERS} characters")
        else:
            config = _construct_document(_Loader(text), source)
    except _UnsafeEntryError as error:
        raise UserError(
            f"sciray did not load {source}, because it holds more than settings and could run code: {error}. "
            f"If you trust the file's author, set the environment variable {TRUST_VARIABLE}=1."
        ) from None
    except _UnknownKeyError as error:
        raise UserError(f"{source} has an unknown key: {error}. Correct the key, or delete it.") from None
    except ImportError as error:
        raise UserError(f"{source} needs a module that does not load: {error}") from None
    except (*_PARSING_ERRORS, RuntimeError) as error:
        raise UserError(
            f"{source} is damaged, or sciray's restricted loader cannot read it: {error}. "
            f"If you trust the file's author, {TRUST_VARIABLE}=1 selects Nerfstudio's loader."
        ) from None
    if not (dataclasses.is_dataclass(config) and "pipeline" in vars(config)):
        raise UserError(f"{source} is not a run's config.yml.")
    return config


def read_config(path: Path) -> Any:
    return load_config(path.read_text("utf8", errors="replace"), path)
