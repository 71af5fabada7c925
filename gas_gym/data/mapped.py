"""Images too large for memory: mapped from disk, and handled a block of rows at a time."""

import math
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from gas_gym.errors import GASFileError
from gas_gym.utils.progress import progress

LARGE_BYTES = 64 * 2**20
BLOCK_BYTES = 8 * 2**20


class NoRoomError(GASFileError):
    """The fault is with the folder that images are unpacked into, not with their source."""


def is_large(shape: Sequence[int]) -> bool:
    """Tell whether uint8 images of this shape belong on disk."""
    return math.prod(shape) > LARGE_BYTES


def rows_per_block(shape: Sequence[int], block_bytes: int | None = None) -> int:
    return max((block_bytes or BLOCK_BYTES) // max(math.prod(shape[1:]), 1), 1)


def blocks(array: Any, n_rows: int | None = None) -> Iterator[np.ndarray]:
    """Yield the rows of anything that slices like an array, some at a time."""
    n_rows = n_rows or rows_per_block(array.shape)
    for start in range(0, array.shape[0], n_rows):
        yield np.asarray(array[start : start + n_rows])


def differences(first: np.ndarray, second: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, block by block, whether each row differs between two arrays of one shape."""
    for left, right in zip(blocks(first), blocks(second), strict=True):
        yield (left != right).reshape(len(left), -1).any(axis=1)


class Spool:
    """Joins uint8 rows in memory while they are few, and after that in a file.

    The file has no name, so the system frees it with the array, however the process ends.
    """

    def __init__(self) -> None:
        self._pieces: list[np.ndarray] = []
        self._shape: tuple[int, ...] = (0,)
        self._file: IO[bytes] | None = None

    def add(self, rows: np.ndarray) -> None:
        self._pieces.append(rows)
        self._shape = (self._shape[0] + len(rows), *rows.shape[1:])
        if not is_large(self._shape):
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
            # Written, not mapped: a full disk is then an error and not a bus fault.
            for piece in self._pieces:
                for block in blocks(piece):
                    self._file.write(np.ascontiguousarray(block).data)
            self._file.flush()
        except OSError as error:
            raise _cannot_keep(error.strerror) from error
        self._pieces.clear()

    def array(self) -> np.ndarray:
        if self._file is None:
            return np.ascontiguousarray(np.concatenate(self._pieces))
        return np.memmap(self._file, np.uint8, "r", shape=self._shape)

    def close(self) -> None:
        """Let go of the file. An array that maps it stays valid."""
        if self._file is not None:
            with suppress(OSError):  # Closing repeats a write that failed.
                self._file.close()


def gather(pieces: Iterable[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Return uint8 images of `shape` from their rows in order, mapped from disk when large."""
    if is_large(shape):
        _check_room(math.prod(shape))
    show = math.prod(shape) > 2**30 and sys.stderr.isatty()
    with (
        closing(Spool()) as spool,
        progress(f"Unpacking images into {_folder()}", shape[0], show=show) as advance,
    ):
        for piece in pieces:
            spool.add(piece)
            advance(len(piece))
        return spool.array()


def keep(images: np.ndarray, kept: slice | np.ndarray) -> np.ndarray:
    """Return the rows that a mask keeps. Anything but images is simply indexed."""
    if isinstance(kept, slice) or images.dtype != np.uint8:
        return images[kept]
    runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
    if len(runs) == 1:
        return images[runs[0, 0] : runs[0, 1]]
    return gather((images[a:b] for a, b in runs), (int(kept.sum()), *images.shape[1:]))


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]`, on disk if they are large images."""
    if array.dtype != np.uint8 or not is_large(array.shape):
        return array[rows]
    some = blocks(rows, rows_per_block(array.shape))
    return gather((array[each] for each in some), (len(rows), *array.shape[1:]))


def _folder() -> str:
    # /tmp is often held in memory; /var/tmp is the place for large files.
    on_disk = "/var/tmp" if Path("/var/tmp").is_dir() else tempfile.gettempdir()
    return os.environ.get("TMPDIR") or on_disk


def _check_room(n_bytes: int) -> None:
    try:
        free = shutil.disk_usage(_folder()).free
    except OSError as error:
        raise _cannot_keep(error.strerror) from error
    if n_bytes > free:
        raise _cannot_keep(f"they take {n_bytes:,} bytes, and {free:,} are free")


def _cannot_keep(reason: str | None) -> NoRoomError:
    return NoRoomError(
        f"Cannot keep the unpacked images in {_folder()}: {reason}. "
        "Set TMPDIR to a folder on a disk that you can write to and that has free space."
    )
