"""Short clips from all over the data, which show what lies still while the body moves."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.data.sampling import evenly

Read = Callable[[Tensor], Tensor]
"""From rows of the data to their frames: uint8, of shape (rows, height, width, 3)."""

STEPS = 8
_FEWEST_CLIPS, _CLIPS = 200, 2000
_LEAST_SIDE, _MOST_SIDE = 12, 96
# Out of 255. Lasting colours of one pixel differ by more, and a clean camera's noise by less.
_LEAST_CONTRAST = 24
# Of a fixed camera's pixels, more than this share has its usual colour.
_BACKDROP = 0.5
# Of the clips: a thing moves in this many.
_MOVES = 0.005
# Of all that changes in the picture, this share does so while a thing rests.
# Nothing does while the body rests.
_MEANWHILE = 0.07


def shrunk(frames: Tensor) -> Tensor:
    """Return frames in three colours, and by a whole factor no larger than `_MOST_SIDE`."""
    channels, factor = frames.shape[-1], -(-max(frames.shape[1:3]) // _MOST_SIDE)
    # Of a stack, the newest frame.
    frames = (
        frames[..., -3:]
        if channels % 3 == 0
        else frames[..., [0, 1, 2] if channels == 4 else [-1] * 3]
    )
    if factor == 1:
        return frames
    pooled = functional.avg_pool2d(frames.permute(0, 3, 1, 2).float(), factor, ceil_mode=True)
    return pooled.permute(0, 2, 3, 1).round().to(frames.dtype)


def contrast(first: Tensor, second: Tensor) -> Tensor:
    """Return each pixel's largest difference in any channel."""
    return (first.short() - second.short()).abs_().amax(dim=-1)


def evenly_lit(read: Read, usual: Tensor, rows: Tensor) -> Tensor:
    """Read frames, and give each the `usual` frame's brightness in most of its pixels."""
    frames = read(rows)
    seen, wanted = (each[..., ::3, ::3, :].sum(dim=-1).flatten(-2) + 8 for each in (frames, usual))
    gains = (wanted / seen).median(dim=1).values
    if (gains == 1).all():
        return frames
    return (frames * gains[:, None, None, None]).clamp_(max=255).round_().byte()


def widened(masks: Tensor, pixels: int) -> Tensor:
    for axis in (-1, -2) * pixels:
        size, before, masks = masks.shape[axis] - 1, masks, masks.clone()
        masks.narrow(axis, 0, size).logical_or_(before.narrow(axis, 1, size))
        masks.narrow(axis, 1, size).logical_or_(before.narrow(axis, 0, size))
    return masks


class Clips:
    """The first and last frames of each, and which pixels keep their colour throughout."""

    @classmethod
    def of(cls, read: Read, last_rows: Tensor) -> "Clips | None":
        """Return None if the episodes are too short or few, frames too small, or the camera moves.

        A camera that moves keeps no backdrop, and the walls that pass it would pass for switches.
        """
        starts = (torch.arange(len(last_rows)) + STEPS <= last_rows).nonzero()[:, 0]
        is_enough = len(starts) >= _FEWEST_CLIPS and min(read(starts[:1]).shape[1:3]) >= _LEAST_SIDE
        if not is_enough:
            return None
        clips = cls(read, last_rows, starts)
        as_usual = (contrast(clips.first, clips.usual) <= clips.least).float().mean()
        return clips if as_usual > _BACKDROP else None

    def __init__(self, read: Read, last_rows: Tensor, starts: Tensor) -> None:
        self.usual = read(evenly(starts, 500)).median(dim=0).values
        """The median frame."""
        self.read = read = partial(evenly_lit, read, self.usual)
        self.last_rows, self.starts = last_rows, starts
        self.rows = evenly(starts, _CLIPS)
        self.first, middle, self.last = (read(self.rows + n) for n in (0, STEPS // 2, STEPS))
        self.changes = contrast(self.first, self.last)
        noise = int(self.changes[::10].median())
        self.least = max(_LEAST_CONTRAST, 4 * noise)
        """The least contrast that is no noise."""
        self.steady = torch.maximum(self.changes, contrast(self.first, middle)) <= 4 + 3 * noise

    @cached_property
    def _activity(self) -> Tensor:
        return (self.changes > self.least).flatten(1).float().mean(dim=1)

    def is_object(self, moves: Tensor, least: float) -> bool:
        """Judge something by how far it moves in each clip: NaN where that cannot be seen."""
        seen = ~moves.isnan()
        rests = moves < min(least / 3, 0.1 * float(moves[seen].square().mean().sqrt()) + least / 10)
        meanwhile = self._activity[rests].sum() > _MEANWHILE * self._activity[seen].sum()
        return bool(meanwhile and (moves > least).sum() > _MOVES * seen.sum())
