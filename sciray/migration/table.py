"""The table of what changed between two formats of a stored run, and how it is applied."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

type State = dict[str, Any]
"""A model's state dict, or a packed record."""

_CLASS_TAG = re.compile(r"(tag:yaml\.org,2002:python/(?:name|object|object/new):)(.+)")


@dataclass(frozen=True)
class Migration:
    """Every mapping is keyed by the old name."""

    class_paths: Mapping[str, str]
    """The classes that config.yml names."""
    config_keys: Mapping[str, Mapping[str, str]]
    """The renamed fields of each config class."""
    config_defaults: Mapping[str, Mapping[str, Any]]
    """For each config class, new fields whose default would not reproduce an old run, with the value that does."""
    record_names: Mapping[str, str]
    record_fields: Mapping[str, Mapping[str, str]]
    """The renamed fields of each record in a checkpoint."""
    model_states: Mapping[str, Callable[[State], State]]
    """By the record of a run's result: what converts its model's state dict, once the records in that are migrated."""

    def migrate_config(self, root: yaml.Node) -> None:
        """Change the parsed config.yml in place, before any object is constructed from it."""
        for node in list(walk_nodes(root)):
            if (match := _CLASS_TAG.fullmatch(node.tag)) is None:
                continue
            tag_prefix, class_path = match.groups()
            node.tag = tag_prefix + self.class_paths.get(class_path, class_path)
            if isinstance(node, yaml.MappingNode):
                self._migrate_config_fields(node, class_path)

    def _migrate_config_fields(self, node: yaml.MappingNode, class_path: str) -> None:
        for key_node, _ in node.value:
            key_node.value = self.config_keys.get(class_path, {}).get(key_node.value, key_node.value)
        stored_keys = [key_node.value for key_node, _ in node.value]
        defaults = self.config_defaults.get(class_path, {})
        missing = {key: value for key, value in defaults.items() if key not in stored_keys}
        node.value += yaml.representer.Representer().represent_data(missing).value

    def migrate_checkpoint(self, checkpoint: State) -> None:
        """Change a loaded checkpoint in place."""
        entries, pipeline = checkpoint["sciray"], checkpoint["pipeline"]
        migrate_model_state = self.model_states[entries["result"]["record"]]
        entries["result"] = self._migrate_records(entries["result"])
        pipeline["model"] = migrate_model_state(self._migrate_records(pipeline["model"]))

    def _migrate_records(self, packed: Any) -> Any:
        if not isinstance(packed, dict):
            return packed
        migrated = {key: self._migrate_records(value) for key, value in packed.items()}
        if (name := packed.get("record")) is None:
            return migrated
        return rename_keys(migrated, self.record_fields.get(name, {})) | {"record": self.record_names.get(name, name)}


def rename_keys(state: State, new_names: Mapping[str, str]) -> State:
    return {new_names.get(key, key): value for key, value in state.items()}


def rename_key_segments(state: State, new_names: Mapping[str, str], prefix: str = "") -> State:
    """Rename the dot-separated parts of the keys that start with `prefix`, which name modules and parameters."""

    def rename_key(key: str) -> str:
        return ".".join(new_names.get(segment, segment) for segment in key.split("."))

    return {rename_key(key) if key.startswith(prefix) else key: value for key, value in state.items()}


def walk_nodes(root: yaml.Node) -> Iterator[yaml.Node]:
    """Yield every node of a YAML document once, although aliases may refer to it many times."""
    visited_ids, pending = set(), [root]
    while pending:
        node = pending.pop()
        if id(node) in visited_ids:
            continue
        visited_ids.add(id(node))
        yield node
        if isinstance(node, yaml.MappingNode):
            pending += [child for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
