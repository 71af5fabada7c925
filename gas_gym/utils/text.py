"""Showing names that come from the user or from a file."""


def plain(message: object) -> str:
    """Spell out control codes, so that a name in a message cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in str(message))
