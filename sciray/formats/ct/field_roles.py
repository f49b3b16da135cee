"""The roles of the reference images, flat fields and dark fields, and the words that state them in a name."""

import re

from sciray.xray.frame_content import FieldRole

ROLE_NAMES: dict[FieldRole, str] = {"flats": "flat fields", "darks": "dark fields"}
"""The role in messages and in the manifest, by the name of its option."""
NAME_PATTERNS: dict[FieldRole, str] = {
    "darks": r"(^|[^a-z])(dark|darkfield|df|di|offset)s?([^a-z]|$)",
    "flats": r"(^|[^a-z])((flat|white|bright)(field)?|openbeam|gain|air|ob|ff|ref|io|i0)s?([^a-z]|$)",
}


def classify_name(name: str) -> FieldRole | None:
    """Return the role that a word in `name` states. If it has words of both roles, it names dark fields."""
    return next((role for role, pattern in NAME_PATTERNS.items() if re.search(pattern, name.lower())), None)
