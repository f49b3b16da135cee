"""Brings the config.yml and the checkpoints of a run from an earlier format to the current one, on loading."""

from sciray.errors import UserError
from sciray.migration.format_3 import FORMAT_3_TO_4
from sciray.migration.table import Migration

FORMAT_VERSION = 4
"""Of a run: its config.yml and its checkpoints."""
UNVERSIONED_CONFIG_FORMAT = 3
"""The last format whose config.yml does not state its version."""

_MIGRATIONS = {3: FORMAT_3_TO_4}
"""By the format that each one starts from."""


def list_migrations(version: int, source: object) -> list[Migration]:
    """Return the migrations that lead from format `version` to the current one. `source` names the file in errors."""
    if version != FORMAT_VERSION and version not in _MIGRATIONS:
        raise UserError(
            f"{source} has format {version}, and this release of sciray reads formats {min(_MIGRATIONS)} to "
            f"{FORMAT_VERSION}."
        )
    return [_MIGRATIONS[start] for start in range(version, FORMAT_VERSION)]
