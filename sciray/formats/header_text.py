"""Text for the fixed-size fields of volume headers."""


def truncate_utf8(text: str, max_bytes: int) -> str:
    """Return the longest prefix of `text` whose UTF-8 encoding has at most `max_bytes`."""
    return text.encode()[:max_bytes].decode(errors="ignore")
