"""The saved file's envelope: safetensors, with a versioned, checksummed JSON manifest."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from gas_gym.errors import GASFileError, GASValueError
from gas_gym.utils.files import PathLike, atomic_write

FORMAT_VERSION = 3
MAX_FILE_BYTES = 4 * 2**30
MAX_HEADER_BYTES = 4 * 2**20
MAX_NESTING = 8

Arrays = dict[str, NDArray[Any]]
_KEY = "gas_gym"


def write_container(path: PathLike, manifest: Mapping[str, Any], arrays: Arrays) -> None:
    arrays = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    envelope = {"format": FORMAT_VERSION, "sha256": _digest(manifest, arrays), "agent": manifest}
    content = safetensors.numpy.save(arrays, {_KEY: json.dumps(envelope)})
    with atomic_write(path) as file:
        file.write(content)


def is_container(path: PathLike) -> bool:
    """Return whether `path` is a file that starts as an agent's does, whatever its name."""
    if not os.access(path, os.R_OK) or Path(path).is_dir():
        return False
    with Path(path).open("rb") as file:
        return file.read(10)[8:] == b'{"'


def read_container(path: PathLike) -> tuple[dict[str, Any], Arrays]:
    """Return the manifest and the arrays. Nothing larger than the file is allocated."""
    path = Path(path).expanduser()
    try:
        with path.open("rb") as file:
            start, size = file.read(9), path.stat().st_size
    except OSError as error:
        raise GASFileError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if start[8:] != b"{":
        raise _foreign(path)
    if size > MAX_FILE_BYTES or int.from_bytes(start[:8], "little") > MAX_HEADER_BYTES:
        raise damaged(path, "it is past the limits of 4 GiB in all and 4 MiB of header")
    try:
        with safetensors.safe_open(path, "np") as content:
            text = (content.metadata() or {}).get(_KEY)
            if text is None:
                raise _foreign(path)
            envelope = json.loads(text)
            _check_nesting(envelope, MAX_NESTING)
            if envelope["format"] > FORMAT_VERSION:
                raise GASValueError(
                    f"{path} has format version {envelope['format']}, newer than this gas_gym "
                    f"reads ({FORMAT_VERSION}). Upgrade gas_gym."
                )
            arrays = {name: content.get_tensor(name).copy() for name in list(content.keys())}
        if envelope["sha256"] != _digest(envelope["agent"], arrays):
            raise ValueError("its checksum does not match")
    except GASValueError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(path, error) from error
    return envelope["agent"], arrays


def damaged(path: PathLike, cause: object) -> GASValueError:
    return GASValueError(
        f"{path} is truncated or corrupted ({str(cause)[:200]}). Copy or save it again."
    )


def _foreign(path: Path) -> GASValueError:
    return GASValueError(
        f"{path} is not a gas_gym agent, or is cut off at its start. "
        "Give a file from GASAgent.save or `gas-gym train`."
    )


def _check_nesting(value: Any, levels: int) -> None:
    if isinstance(value, dict | list):
        if levels == 0:
            raise ValueError(f"its manifest nests deeper than the limit of {MAX_NESTING}")
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, levels - 1)


def _digest(manifest: Mapping[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256(json.dumps(manifest, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()
