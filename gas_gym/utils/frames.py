"""The ways in which users lay out an image, and the one way in which the networks take it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gas_gym.errors import GASValueError
from gas_gym.utils.types import Shape, detached

Frames = NDArray[np.uint8]
"""Shape (batch, height, width, channels). A stack's frames are its channels, oldest first."""


def channels_first(shape: Shape) -> bool:
    """Tell where an image's channels are, as SB3 does: on its shortest axis."""
    return len(shape) > 2 and shape[-3] < shape[-1] and shape[-3] <= shape[-2]


def as_frames(images: NDArray[np.uint8]) -> Frames:
    """Lay out a batch of images: each grey, channels first or last, or a stack of those."""
    if images.ndim == 3:
        return images[..., None]
    if channels_first(images.shape[1:]):
        images = np.moveaxis(images, -3, -1)
    return images if images.ndim == 4 else np.concatenate(list(images.swapaxes(0, 1)), axis=-1)


@dataclass(frozen=True)
class FrameFormat:
    """One image entry: its shape in the data, and how many frames the agent stacks."""

    shape: Shape
    stack: int

    @property
    def single(self) -> tuple[int, int, int]:
        """The height, width and channels of one frame."""
        sides = self.shape[-2:] if channels_first(self.shape) else self.shape[-3:][:2]
        return sides[0], sides[1], math.prod(self.shape) // math.prod(sides)

    @property
    def stacked(self) -> tuple[int, int, int]:
        height, width, channels = self.single
        return height, width, channels * self.stack

    def _forms(self) -> Iterator[Shape]:
        yield self.shape
        for height, width, channels in (self.single, self.stacked):
            yield from [(height, width, channels), (channels, height, width)]
        if self.single[2] == 1:
            yield self.single[:2]

    def fits(self, shape: Shape) -> bool:
        return shape in self._forms()

    def read(self, value: Any, what: str) -> tuple[Frames, bool]:
        """Return one image or a batch as (stacks, whether a batch). A lone frame is repeated."""
        array = np.asarray(detached(value))
        for form in self._forms():
            if form not in (array.shape, array.shape[1:]):
                continue
            images = _as_bytes(array, what).reshape(-1, *form)
            if form in (self.single, self.stacked):
                frames = images
            elif form == self.shape or len(form) == 2:
                frames = as_frames(images)
            else:
                frames = np.moveaxis(images, 1, -1)
            if frames.shape[1:] != self.stacked:
                frames = np.tile(frames, self.stack)
            return frames, array.shape != form
        raise GASValueError(
            f"The {what} has shape {array.shape}, but the agent learned from images of shape "
            f"{self.shape}. Use an env like the one that its data came from."
        )


def _as_bytes(array: NDArray[Any], what: str) -> NDArray[np.uint8]:
    if array.dtype == np.uint8:
        return array
    whole = array.dtype.kind in "iuf" and ((array >= 0) & (array <= 255) & (array % 1 == 0)).all()
    if not whole:
        raise GASValueError(
            f"The {what} must hold whole numbers from 0 to 255, as the data's uint8 images do. "
            "Pass the frame as the env draws it, with no scaling."
        )
    return array.astype(np.uint8)


MAX_PIXELS = 1024 * 1024


def check_pixels(formats: Mapping[str, FrameFormat]) -> None:
    for key, form in formats.items():
        height, width, _ = form.single
        if height * width > MAX_PIXELS:
            raise GASValueError(
                f"The images of {key!r} are {height} x {width}, past the limit of "
                f"{MAX_PIXELS:,} pixels. Scale them down: 64 x 64 is often enough."
            )


def is_image_shaped(row: Sequence[int]) -> bool:
    # With no axis of colours, only a large array is plainly no table of sensors.
    least = 16 if len(row) > 2 and min(row) <= 4 else 32
    return sum(length >= least for length in row) >= 2
