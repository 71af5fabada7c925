"""Showing names that come from the user or from a file."""

from collections.abc import Iterable
from typing import Any

_MAX_LISTED = 60


def listing(names: Iterable[Any]) -> str:
    """Return names for a message: quoted, so that control codes in them stay text."""
    quoted = [repr(str(name)[:80]) for name in names]
    more = f" and {len(quoted) - _MAX_LISTED} more" if len(quoted) > _MAX_LISTED else ""
    return ", ".join(quoted[:_MAX_LISTED]) + more


def plain(message: object) -> str:
    """Spell out control codes, so that a name in a message cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(message))
