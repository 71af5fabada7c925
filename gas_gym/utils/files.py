"""Writing files so that a crash or a full disk never damages the previous version."""

import errno
import io
import os
import stat
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from gas_gym.errors import GASFileError, GASValueError

PathLike = str | os.PathLike[str]
File = PathLike | BinaryIO
"""A path, or an open stream."""


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise GASValueError(f"{path!r:.100} is not a path. Give a string or a pathlib.Path.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises if there is no home)


def as_stream(file: File, method: str) -> BinaryIO | None:
    """Return `file` if it is not a path but a binary stream, which has `method`."""
    if isinstance(file, str | os.PathLike) or not hasattr(file, method):
        return None
    if isinstance(file, io.TextIOBase) or getattr(file, "closed", False):
        raise GASValueError("The stream must be open and binary, such as an io.BytesIO.")
    return file


def _mode_to_keep(path: Path) -> int | None:
    """Return the permissions of a file that may be replaced, or None if there is no file."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, a socket or a device"
        raise GASFileError(f"Cannot write {path}: it is {kind}. Give a file name.")
    if not (mode & 0o222 and os.access(path, os.W_OK)):
        raise GASFileError(
            f"Cannot write {path}: it is read-only. Make it writable, or give another file name."
        )
    return stat.S_IMODE(mode)


@contextmanager
def _writing(path: object) -> Iterator[None]:
    try:
        yield
    except GASFileError:
        raise
    except OSError as error:
        fix = "Choose a folder that you can write to and that has free space."
        if error.errno == errno.ENAMETOOLONG:
            fix = "Give a shorter name."
        raise GASFileError(f"Cannot write {path}: {error.strerror or error}. {fix}") from error


def check_writable(path: PathLike) -> None:
    """Raise now if `path` could not be written later. Creates its folder."""
    path = as_path(path)
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _mode_to_keep(path)
        with tempfile.TemporaryFile(dir=path.parent):
            pass


@contextmanager
def atomic_write(path: File) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is whole and on disk.

    The file keeps its permissions. A stream is simply written to, and left open.
    """
    if (stream := as_stream(path, "write")) is not None:
        with _writing("the stream"):
            yield stream
        return
    check_writable(path := as_path(path))
    path = path.resolve()
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with _writing(path):
        mode = _mode_to_keep(path)
        try:
            # Never, even for a moment, may more users read it than could read the old one.
            partial.touch(0o666 if mode is None else 0o600, exist_ok=False)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if mode is not None:
                partial.chmod(mode)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_together(contents: Mapping[Path, bytes], stale: Iterable[Path]) -> None:
    """Replace some files that only make sense as a set, and delete the `stale` ones of the set.

    None is touched until all are on disk. The first is absent while the others change, so even a
    kill leaves nothing that passes for a whole set.
    """
    first, *others = contents
    with _writing(first.parent), tempfile.TemporaryDirectory(".partial", ".", first.parent) as new:
        staged = {path: Path(new, str(number)) for number, path in enumerate(contents)}
        for path, content in contents.items():
            with atomic_write(staged[path]) as file:
                file.write(content)
            if (mode := _mode_to_keep(path)) is not None:
                staged[path].chmod(mode)
        for path in (first, *stale):
            path.unlink(missing_ok=True)
        for path in (*others, first):
            path.parent.mkdir(parents=True, exist_ok=True)
            staged[path].replace(path)
