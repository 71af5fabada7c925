"""The saved file's envelope: safetensors, with a versioned, checksummed JSON manifest."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from gas_gym.errors import GASFileError, GASValueError
from gas_gym.utils.files import File, PathLike, as_path, as_stream, atomic_write

FORMAT_VERSION = 8
MAX_FILE_BYTES = 4 * 2**30
MAX_HEADER_BYTES = 4 * 2**20
MAX_NESTING = 8
# What reading raises where a file's content is not as it should be.
MALFORMED = ValueError, TypeError, LookupError, AssertionError, RuntimeError, ArithmeticError

Arrays = dict[str, NDArray[Any]]
_KEY = "gas_gym"
# The array that holds a manifest too long for the header.
_MANIFEST = "manifest"
_LIMITS = "the limits of 4 GiB in all and 4 MiB of header"


def write_container(path: File, manifest: Mapping[str, Any], arrays: Arrays) -> None:
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    envelope = {"format": FORMAT_VERSION, "sha256": _digest(manifest, arrays), "agent": manifest}
    if len(json.dumps(text := json.dumps(manifest))) > MAX_HEADER_BYTES / 2:
        envelope["agent"], arrays[_MANIFEST] = None, np.frombuffer(text.encode(), np.uint8)
    content = safetensors.numpy.save(arrays, {_KEY: json.dumps(envelope)})
    if len(content) > MAX_FILE_BYTES or int.from_bytes(content[:8], "little") > MAX_HEADER_BYTES:
        raise GASValueError(
            f"The agent needs {len(content):,} bytes in {len(arrays):,} arrays, past {_LIMITS}, so "
            "its file could not be loaded. Merge its edits, or build a graph with fewer nodes."
        )
    with atomic_write(path) as file:
        file.write(content)


def is_container(path: PathLike) -> bool:
    """Return whether `path` is a file that starts as an agent's does, whatever its name."""
    if not os.access(path, os.R_OK) or Path(path).is_dir():
        return False
    with Path(path).open("rb") as file:
        return file.read(10)[8:] == b'{"'


def read_container(path: File) -> tuple[dict[str, Any], Arrays]:
    """Return the manifest and the arrays. No size that the file declares is allocated."""
    try:
        with _opened(path) as file:
            start = file.read(9)
            if start[8:] != b"{":
                raise _foreign(path)
            header_size = int.from_bytes(start[:8], "little")
            is_large = file.seekable() and len(start) + _bytes_left(file) > MAX_FILE_BYTES
            if is_large or header_size > MAX_HEADER_BYTES:
                raise damaged(path, f"it is past {_LIMITS}")
            content = start + file.read()
    except OSError as error:
        cause = error.strerror or error
        raise GASFileError(f"Cannot read {_name(path)}: {cause}. Check the path.") from error
    try:
        text = (json.loads(content[8 : 8 + header_size]).get("__metadata__") or {}).get(_KEY)
        if text is None:
            raise _foreign(path)
        envelope = json.loads(text)
        check_nesting(envelope, MAX_NESTING)
        if envelope["format"] > FORMAT_VERSION:
            raise GASValueError(
                f"{_name(path)} has format version {envelope['format']}, newer than this gas_gym "
                f"reads ({FORMAT_VERSION}). Upgrade gas_gym."
            )
        arrays = {name: np.array(each) for name, each in safetensors.numpy.load(content).items()}
        if _MANIFEST in arrays:
            envelope["agent"] = json.loads(arrays.pop(_MANIFEST).tobytes())
            check_nesting(envelope, MAX_NESTING)
        if envelope["sha256"] != _digest(envelope["agent"], arrays):
            raise ValueError("its checksum does not match")
    except GASValueError:
        raise
    except (safetensors.SafetensorError, AttributeError, *MALFORMED) as error:
        raise damaged(path, error) from error
    return envelope["agent"], arrays


def _opened(path: File) -> AbstractContextManager[BinaryIO]:
    stream = as_stream(path, "read")
    if stream is None:
        return as_path(path).open("rb")
    # One that has just been saved to stands at its end.
    if stream.seekable() and not _bytes_left(stream):
        stream.seek(0)
    return nullcontext(stream)


def _bytes_left(file: BinaryIO) -> int:
    here = file.tell()
    return file.seek(0, os.SEEK_END) - file.seek(here)


def _name(path: File) -> object:
    return path if isinstance(path, str | os.PathLike) else "The stream"


def damaged(path: File, cause: object) -> GASValueError:
    return GASValueError(
        f"{_name(path)} is truncated or corrupted ({str(cause)[:200]}). Copy or save it again."
    )


def _foreign(path: File) -> GASValueError:
    return GASValueError(
        f"{_name(path)} is not a gas_gym agent, or is cut off at its start. "
        "Give a file from GASAgent.save or `gas-gym train`."
    )


def check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise ValueError(f"its manifest nests deeper than the limit of {MAX_NESTING}")
        for item in value.values() if isinstance(value, dict) else value:
            check_nesting(item, levels - 1)


def _digest(manifest: Mapping[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
