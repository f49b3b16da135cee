"""Units of length in CT files, by name."""

from sciray.errors import UserError

_MILLIMETERS_PER_UNIT = {
    **dict.fromkeys(("m", "metre", "meter"), 1e3),
    "cm": 10.0,
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1.0),
    **dict.fromkeys(("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m"), 1e-3),
    **dict.fromkeys(("micron", "micrometer", "micrometre"), 1e-3),
    "nm": 1e-6,
}


def get_millimeters_per_unit(unit: str) -> float:
    """Return the length of `unit` in mm. Its letter case and a plural ending are ignored."""
    if (name := unit.strip().lower().removesuffix("s")) not in _MILLIMETERS_PER_UNIT:
        raise UserError(f"'{unit}' is not a known unit of length. Use m, cm, mm, um or nm.")
    return _MILLIMETERS_PER_UNIT[name]
