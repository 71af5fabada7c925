"""Frames that are stored as JPEG or PNG files, or as floats, turned into uint8 images."""

import io
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gas_gym.data import mapped
from gas_gym.errors import GASValueError
from gas_gym.utils.frames import is_image_shaped

# Raises unless an array of this name, shape and dtype may be read.
Spend = Callable[[str, tuple[int, ...], np.dtype], None]

_SIGNATURES = b"\xff\xd8\xff", b"\x89PNG\r\n"
_LEAST_LEVELS = 32  # Rounding would ruin colour channels that span less, such as metres.


def decoded(stored: Any, name: str, spend: Spend | None = None, *, is_bgr: bool = False) -> Any:
    """Return frames if each row holds an image file's bytes, padded or not, or else `stored`."""
    is_bytes = stored.dtype == np.uint8 if stored.ndim == 2 else stored.dtype.kind in "OSV"
    first = stored[0] if is_bytes and stored.ndim in (1, 2) and stored.shape[0] else None
    if not np.asarray(first).tobytes().startswith(_SIGNATURES):
        return stored
    blocks = mapped.blocks(stored, min(mapped.rows_per_block(stored.shape), 256))
    frames = (read_frame(bytes(file), name) for block in blocks for file in block)
    frames = (frame[..., ::-1] if is_bgr and frame.ndim == 3 else frame for frame in frames)
    return joined(frames, stored.shape[0], name, spend)


def read_frame(file: bytes, name: str, *, rgb: bool = False) -> np.ndarray:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(file), formats=["JPEG", "PNG", "TIFF"]) as image:
            is_plain = not rgb and image.mode in ("L", "I", "I;16", "F")
            return np.asarray(image if is_plain else image.convert("RGB"))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise GASValueError(f"A frame of {name!r} cannot be decoded. Copy it again.") from error


def joined(frames: Iterable[np.ndarray], count: int, name: str, spend: Spend | None) -> np.ndarray:
    """Return `count` frames as one array, on disk if it is large."""
    first = next(frames := iter(frames))
    if spend:
        spend(name, (count, *first.shape), first.dtype)

    def checked(frame: np.ndarray) -> np.ndarray:
        if (frame.shape, frame.dtype) != (first.shape, first.dtype):
            raise GASValueError(f"The frames of {name!r} differ: {first.shape} and {frame.shape}.")
        return frame[None]

    return mapped.gather(map(checked, itertools.chain([first], frames)), (count, *first.shape))


def float_scale(stored: Any, name: str, spend: Spend) -> int | None:
    """Return what turns floats into bytes, if they are images from 0 to 1 or to 255."""
    row, high, misses = stored.shape[1:], 0.0, np.zeros(2)
    if stored.dtype.kind != "f" or len(row) > 4 or not is_image_shaped(row):
        return None
    spend(name, stored.shape, np.dtype("uint8"))
    for block in mapped.blocks(stored):
        if not 0 <= block.min() <= block.max() <= 255:
            return None
        high = max(high, block.max())
        misses = np.maximum(misses, [np.abs(x - x.round()).max() for x in (block, 255 * block)])
    scale = 255 if high <= 1 else 1
    # With no colours, it may be depth or a table, unless rounding shows that it once was bytes.
    has_colours = len(row) > 2 and 3 in (row[-1], row[-3]) and scale * high >= _LEAST_LEVELS
    return scale if high > 0 and (has_colours or misses[int(high <= 1)] < 1e-3) else None


def from_floats(stored: Any, scale: int) -> np.ndarray:
    blocks = ((scale * block).round().astype(np.uint8) for block in mapped.blocks(stored))
    return mapped.gather(blocks, stored.shape)
