"""Writing files so that a crash or a full disk never damages the previous version."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gas_gym.errors import GASFileError

PathLike = str | os.PathLike[str]


def _cannot_write(path: Path, error: OSError) -> GASFileError:
    return GASFileError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Choose a folder that you can write to and that has free space."
    )


def check_writable(path: PathLike) -> None:
    """Raise now if `path` could not be written later. Creates its folder."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise GASFileError(f"Cannot write {path}: it is a folder. Give a file name.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is whole and on disk."""
    check_writable(path)
    path = Path(path).expanduser().resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise _cannot_write(path, error) from error
    finally:
        partial.unlink(missing_ok=True)
