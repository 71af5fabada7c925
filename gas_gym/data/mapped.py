"""Images too large for memory: mapped from disk, and handled a block of rows at a time.

Images that lie uncompressed in a file are mapped in place, and watched for changes to that file.
All others are unpacked into a scratch file, which has no name, so the system frees it with the
array however the process ends.
"""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from gas_gym.errors import GASFileError
from gas_gym.utils.progress import is_watched, progress

LARGE_BYTES = 64 * 2**20
BLOCK_BYTES = 8 * 2**20


class NoRoomError(GASFileError):
    """The fault is with the folder that images are unpacked into, not with their source."""


class _Watched(np.memmap):
    """A map that checks its file before each read: past a file's new end, one kills the process."""

    _check: Callable[[], None] | None = None

    def __array_finalize__(self, source: Any) -> None:  # NumPy calls it before it fills a copy.
        check_unchanged(source)
        super().__array_finalize__(source)
        self._check = getattr(source, "_check", None) if self.filename else None

    def __getattribute__(self, name: str) -> Any:
        if callable(getattr(np.ndarray, name, None)) or name in ("data", "flat"):
            check_unchanged(self)
        return super().__getattribute__(name)

    def __getitem__(self, index: Any) -> Any:
        check_unchanged(self)
        rows = super().__getitem__(index)
        return np.asarray(rows) if isinstance(rows, _Watched) and not rows._check else rows

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        check_unchanged(*inputs)
        plain = [np.asarray(each) if isinstance(each, _Watched) else each for each in inputs]
        return getattr(ufunc, method)(*plain, **options)

    def __array_function__(self, *arguments: Any) -> Any:
        check_unchanged(self)
        return super().__array_function__(*arguments)


def check_unchanged(*images: Any) -> None:
    """Raise if any of these arrays is mapped from a file that has since been written to."""
    for array in images:
        if isinstance(array, _Watched) and array._check:
            array._check()


def watched(images: np.memmap) -> np.ndarray:
    """Return a read-only map as one that notices when its file is written to."""
    path = Path(images.filename or "")
    if isinstance(images, _Watched) or images.mode != "r" or not path.is_file():
        return images
    # The open file and not its name, since replacing a file leaves the mapped one as it was.
    file = os.open(path, os.O_RDONLY)
    loaded = os.fstat(file)

    def check() -> None:
        now = os.fstat(file)
        if (now.st_size, now.st_mtime_ns) != (loaded.st_size, loaded.st_mtime_ns):
            raise GASFileError(
                f"{path} was changed after it was loaded, and the dataset reads its "
                "images from there. Load it again, and write new data to another file."
            )

    weakref.finalize(check, os.close, file)
    view = images.view(_Watched)
    view._check = check
    return view


def is_large(shape: Sequence[int]) -> bool:
    """Tell whether uint8 images of this shape belong on disk."""
    return math.prod(shape) > LARGE_BYTES


def rows_per_block(shape: Sequence[int], block_bytes: int | None = None) -> int:
    return max((block_bytes or BLOCK_BYTES) // max(math.prod(shape[1:]), 1), 1)


def blocks(array: Any, n_rows: int | None = None) -> Iterator[np.ndarray]:
    """Yield the rows of anything that slices like an array, some at a time."""
    n_rows = n_rows or rows_per_block((*array.shape, array.dtype.itemsize))
    for start in range(0, array.shape[0], n_rows):
        yield np.asarray(array[start : start + n_rows])


def differences(first: np.ndarray, second: np.ndarray) -> Iterator[np.ndarray]:
    """Yield, block by block, whether each row differs between two arrays of one shape."""
    for left, right in zip(blocks(first), blocks(second), strict=True):
        yield (left != right).reshape(len(left), -1).any(axis=1)


class Spool:
    """Joins rows in memory, or in a scratch file once they make large images."""

    def __init__(self) -> None:
        self._pieces: list[np.ndarray] = []
        self._shape: tuple[int, ...] = (0,)
        self._file: IO[bytes] | None = None

    def add(self, rows: np.ndarray) -> None:
        self._pieces.append(rows)
        self._shape = (self._shape[0] + len(rows), *rows.shape[1:])
        if rows.dtype != np.uint8 or not is_large(self._shape):
            return
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=_folder())  # noqa: SIM115
                weakref.finalize(self, self._file.close)  # An array that maps it stays valid.
            # Written, not mapped: a full disk is then an error and not a bus fault.
            for piece in self._pieces:
                for block in blocks(piece):
                    np.ascontiguousarray(block).tofile(self._file)
        except OSError as error:
            raise _cannot_keep(error.strerror or "the disk is full") from error
        self._pieces.clear()

    def array(self) -> np.ndarray:
        if self._file is None:
            return np.ascontiguousarray(np.concatenate(self._pieces))
        return np.memmap(self._file, np.uint8, "r", shape=self._shape)


def gather(pieces: Iterable[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Return images of `shape` from their rows in order, mapped from disk when large."""
    spool, n_bytes = Spool(), math.prod(shape)
    # A folder that cannot be used is reported at the first write.
    if is_large(shape) and Path(_folder()).is_dir():
        free = shutil.disk_usage(_folder()).free
        if n_bytes > free:
            raise _cannot_keep(f"they take {n_bytes:,} bytes, and {free:,} are free")
    show = n_bytes > 2**30 and is_watched()
    with progress(f"Unpacking images into {_folder()}", shape[0], show=show) as advance:
        for piece in pieces:
            spool.add(piece)
            advance(len(piece))
    return spool.array()


def keep(array: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return the rows that a mask keeps. One run of images is not copied."""
    if kept.all():
        return array
    runs = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
    if len(runs) == 1 and array.dtype == np.uint8:
        return array[slice(*runs[0])]
    return take(array, np.flatnonzero(kept))


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `array[rows]`, on disk if they are large images."""
    if array.dtype != np.uint8 or not is_large(array.shape) or not len(rows):
        return array[rows]
    some = blocks(rows, rows_per_block(array.shape))
    return gather((array[each] for each in some), (len(rows), *array.shape[1:]))


def _folder() -> str:
    # /tmp is often held in memory; /var/tmp is the place for large files.
    on_disk = "/var/tmp" if Path("/var/tmp").is_dir() else tempfile.gettempdir()
    return os.environ.get("TMPDIR") or on_disk


def _cannot_keep(reason: str) -> NoRoomError:
    return NoRoomError(
        f"Cannot keep the unpacked images in {_folder()}: {reason}. "
        "Set TMPDIR to a folder on a disk that you can write to and that has free space."
    )
