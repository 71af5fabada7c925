"""A dataset's images, which stay uint8 where they are and are read a batch at a time."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.dataset import Dataset
from gas_gym.data.sampling import uniform
from gas_gym.utils.frames import Frames, as_frames
from gas_gym.utils.types import Floats, Indices

if TYPE_CHECKING:
    from gas_gym.encoders.images.base import ImageEncoder

_PADDING = 3
_PIXELS_AT_ONCE = 2**20


class FrameBuffer:
    def __init__(self, encoder: "ImageEncoder", dataset: Dataset, device: torch.device) -> None:
        self.encoder, self.device = encoder, device
        entries = encoder.entries(dataset.observations)
        self._images = [entries[key] for key in encoder.images]
        self._starts = np.append(0, dataset.episode_ends)
        self.formats = list(encoder.formats.values())
        self.vectors: Floats = (
            encoder.vectors.flatten(entries)[0]
            if encoder.vectors.shapes
            else np.zeros((dataset.n_rows, 0), np.float32)
        )

    def _stacks(self, image: int, rows: Indices) -> Frames:
        first = self._starts[np.searchsorted(self._starts, rows, side="right") - 1]
        frames = [
            as_frames(self._images[image][np.maximum(rows - age, first)])
            for age in reversed(range(self.formats[image].stack))
        ]
        return np.ascontiguousarray(frames[0]) if len(frames) == 1 else np.concatenate(frames, -1)

    def frames(self, image: int, rows: Tensor) -> Tensor:
        """Return one image of some rows, still uint8, on the device."""
        return torch.from_numpy(self._stacks(image, rows.cpu().numpy())).to(self.device)

    def rows_at_once(self, image: int) -> int:
        height, width, _ = self.formats[image].single
        return max(1, _PIXELS_AT_ONCE // (height * width))

    def raw_rows(self, rows: Tensor, shifts: Tensor | None = None) -> Tensor:
        """Return pixels as floats, then vectors. `shifts` move the images and repeat edges."""
        shifts = rows.new_zeros(len(rows), 2) if shifts is None else shifts
        parts, batch = [], torch.arange(len(rows), device=self.device)[:, None, None]
        for image, form in enumerate(self.formats):
            down, across = (
                (torch.arange(side, device=self.device) + shift[:, None]).clamp(0, side - 1)
                for side, shift in zip(form.single, shifts.T, strict=False)
            )
            moved = self.frames(image, rows)[batch, down[:, :, None], across[:, None, :]]
            parts.append(moved.flatten(1).float())
        vectors = torch.from_numpy(self.vectors[rows.cpu().numpy()]).to(self.device)
        return torch.cat([*parts, vectors], dim=1)

    def states(self, advance: Callable[[int], None]) -> Floats:
        """Return the flattened state of every row. Each image is embedded once."""
        extractor, count = self.encoder.extractor, len(self.vectors)
        states = np.empty((count, self.encoder.size), np.float32)
        states[:, extractor.size :] = self.vectors
        for image, (cnn, read) in enumerate(zip(extractor.cnns, extractor.readers, strict=True)):
            start, step = extractor.places[image][0], self.rows_at_once(image)
            for first in range(0, count, step):
                rows = np.arange(first, min(first + step, count))
                states[rows, start : start + cnn.size] = read(self._stacks(image, rows))
                advance(len(rows))
        return states


def draw_shifts(chance: float, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    """Draw the paper's random crops, for a share of the batches. Shape (updates, batch, 2)."""
    shifts = (uniform((*shape, 2), generator) * (2 * _PADDING + 1)).long() - _PADDING
    return shifts * (uniform((shape[0], 1, 1), generator) < chance)
