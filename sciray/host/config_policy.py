"""Decides which classes and functions a config.yml may name."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from importlib.metadata import distribution, entry_points
from typing import Any

import yaml
from torch.optim import Optimizer

from sciray.migration.table import walk_nodes

TAG_PREFIX = "tag:yaml.org,2002:python/"
_HOST_PACKAGES = ("nerfstudio", "sciray")
_COMMAND_MODULES = {"scripts", "__main__", "process_data", "viewer", "viewer_legacy", "external_methods", "pretrain"}
"""Submodules that hold commands and servers, not components of a pipeline."""


def get_module_name(value: Any) -> str:
    return getattr(value, "__module__", None) or ""


@cache
def _list_project_packages() -> set[str]:
    return {entry_point.module.partition(".")[0] for entry_point in distribution("sciray").entry_points}


def is_project_class(value: type) -> bool:
    """Return whether `value` is defined by sciray, its data parsers or its methods."""
    return get_module_name(value).partition(".")[0] in _list_project_packages()


class ConfigPolicy:
    """Allows the components of Nerfstudio and of registered plugins, and all that their default configs name."""

    @cached_property
    def _plugin_packages(self) -> set[str]:
        modules = []
        for kind in ("method", "dataparser"):
            modules += [entry_point.module for entry_point in entry_points(group=f"nerfstudio.{kind}_configs")]
            registrations = os.environ.get(f"NERFSTUDIO_{kind.upper()}_CONFIGS", "").split(",")
            modules += [registration.partition("=")[2].partition(":")[0] for registration in registrations]
        return {module.partition(".")[0] for module in modules if module}

    @cached_property
    def _registered_names(self) -> set[str]:
        """Qualified names in the default configs of the registered methods and data parsers."""
        registries = (("method_configs", "all_methods"), ("dataparser_configs", "all_dataparsers"))
        names: set[str] = set()
        for module_name, attribute in registries:
            # A command that can load another method's run has imported both.
            for config in getattr(sys.modules.get(f"nerfstudio.configs.{module_name}"), attribute, {}).values():
                with suppress(TypeError, ValueError, yaml.YAMLError):  # Such a config cannot have been saved either.
                    names.update(_list_names(yaml.representer.Representer().represent_data(config)))
        # The placeholder of a method that is not installed runs pip when it is constructed.
        return {name for name in names if not name.startswith("nerfstudio.configs.external_methods.")}

    def is_component_module(self, module_name: str) -> bool:
        package, *submodules = module_name.split(".")
        if _COMMAND_MODULES & set(submodules):
            return False
        if package == "sciray":
            return submodules[:1] == ["host"] or module_name.endswith("_config")
        return package == "nerfstudio" or package in self._plugin_packages

    def resolve_name(self, name: str) -> Any:
        """Return the object with the qualified `name`, or None. Only a component module is imported for it."""
        module_name, _, attribute = name.rpartition(".")
        if self.is_component_module(module_name):
            return getattr(importlib.import_module(module_name), attribute, None)
        return getattr(sys.modules.get(module_name), attribute, None)

    def is_registered(self, name: str) -> bool:
        return name in self._registered_names

    def is_component_class(self, value: Any) -> bool:
        """Return whether `value` is a class that a pipeline may be built from."""
        if not isinstance(value, type):
            return False
        module_name = get_module_name(value)
        is_torch_component = module_name.startswith("torch.nn.modules.") or issubclass(value, Optimizer)
        return is_torch_component or self.is_component_module(module_name)

    def is_component_function(self, value: Any) -> bool:
        """Return whether `value` is defined by a plugin, or is a collate function: Nerfstudio's others run commands."""
        module_name = get_module_name(value)
        is_plugin = module_name.partition(".")[0] not in _HOST_PACKAGES
        return self.is_component_module(module_name) and (
            is_plugin or getattr(value, "__name__", "").endswith("collate")
        )

    def is_config_class(self, value: type) -> bool:
        """Return whether an instance of `value` may be created, without calling its constructor."""
        module_name = get_module_name(value)
        if not is_dataclass(value):
            return self.is_component_class(value) and module_name.partition(".")[0] not in _HOST_PACKAGES
        if any(self.is_component_module(get_module_name(base)) for base in value.__mro__):
            return True
        # A subcommand can select another config class from a package that a default config uses.
        package = module_name.partition(".")[0]
        is_library = package in ("torch", "numpy", *_HOST_PACKAGES, *sys.stdlib_module_names)
        return not is_library and any(name.startswith(f"{package}.") for name in self._registered_names)


def _list_names(root: yaml.Node) -> Iterator[str]:
    """Yield the names that the nodes refer to or instantiate, but not the functions that they call."""
    for node in walk_nodes(root):
        kind, _, name = node.tag.removeprefix(TAG_PREFIX).partition(":")
        if kind in ("name", "object", "object/new"):
            yield name
