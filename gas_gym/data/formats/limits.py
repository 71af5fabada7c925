"""What a data file may declare, checked before anything is allocated for it."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data import mapped
from gas_gym.data.arrays import holds_images
from gas_gym.errors import GASError, GASFileError, GASValueError
from gas_gym.utils.types import Shape

MAX_EXPANSION = 2000  # Deflate reaches about 1030 on constant data.
MAX_IMAGE_EXPANSION = 200_000  # Parquet and LZMA go far past that on flat pictures.
MAX_NESTING = 8
MAX_ENTRIES = 1024
MAX_METADATA_BYTES = 16 * 2**20


class Budget:
    """The bytes that the arrays read from some files may take in all."""

    def __init__(self, stored_bytes: float, max_bytes: float) -> None:
        self._stored_bytes = stored_bytes
        self._max_bytes = max_bytes
        self._least_stored = 0.0
        self._vector_bytes = 0
        self._image_bytes = 0

    def spend(self, name: str, shape: Shape, dtype: Any = np.uint8, whole: bool = False) -> None:
        """Raise unless an array of this shape and dtype may be read too.

        Large images take no memory, unless the reader needs them `whole`.
        """
        if (dtype := np.dtype(dtype)).hasobject:
            raise GASValueError(
                f"'{name}' holds Python objects, which are never loaded since pickle can run "
                "code. Save it as plain arrays of numbers."
            )
        n_bytes = abs(math.prod(shape)) * dtype.itemsize
        if not holds_images(shape, dtype):
            self._least_stored += n_bytes / MAX_EXPANSION
            self._vector_bytes += n_bytes
        else:
            self._least_stored += n_bytes / MAX_IMAGE_EXPANSION
            is_mapped = mapped.is_large(shape) and not whole
            self._image_bytes += abs(math.prod(shape[1:])) if is_mapped else n_bytes
        if self._least_stored > self._stored_bytes:
            raise GASValueError(
                f"'{name}' declares shape {tuple(shape)}, too large for the "
                f"{self._stored_bytes:,} bytes on disk: the file is corrupted."
            )
        spent = self._vector_bytes + self._image_bytes
        if spent > self._max_bytes:
            raise GASValueError(
                f"With '{name}' the arrays take {spent:,} bytes, past the limit of "
                f"{self._max_bytes:,} that max_bytes sets. If that fits in memory, raise it."
            )

    def each(self, episodes: Iterable[Any]) -> Iterator[Any]:
        """Yield episodes whose images go to a spool, and so no longer count, before the next."""
        for episode in episodes:
            yield episode
            self._image_bytes = 0


def check_paths(name: str, paths: Iterable[str], depth: int = 0) -> None:
    """Raise if the entries under `name` are too many, or are nested too deeply."""
    for count, path in enumerate(paths, start=1):
        if count > MAX_ENTRIES or depth + path.count("/") >= MAX_NESTING:
            raise GASValueError(
                f"{name} is past the limit of {MAX_NESTING} levels of nesting "
                f"or {MAX_ENTRIES} entries. Join some of its entries into one array."
            )


def check_metadata(name: str, n_bytes: int) -> None:
    if n_bytes > MAX_METADATA_BYTES:
        raise GASValueError(f"{name} is past the limit of {MAX_METADATA_BYTES:,} bytes.")


def read_json(path: Path) -> dict[str, Any]:
    check_metadata(path.name, path.stat().st_size)
    return json.loads(path.read_bytes())


def bytes_in(path: Path) -> int:
    """Return the size of a file, or of all the files in a folder."""
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file())


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Report whatever a parser raises on bad bytes as a damaged file."""
    try:
        yield
    except (GASError, Warning):
        raise
    except PermissionError as error:
        raise GASFileError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise GASFileError(f"Cannot read {path}: it does not fit in memory.") from error
    except Exception as error:  # zipfile, zlib, h5py and pyarrow share no narrower base.
        raise GASFileError(
            f"Cannot read {path}: it is truncated, corrupted or not {kind} "
            f"({type(error).__name__}: {str(error)[:200]}). Copy or record it again."
        ) from error
