"""The things' columns, and remembering each thing until it is seen to be elsewhere.

A row of readings has the things' values, how far each must be off to count as a move, and the body.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gas_gym.utils.types import Floats, Indices, Mask

LOOSE, TURNING, SLIDER, SWITCH = KINDS = "loose", "turning", "slider", "switch"
# An angle is read as its cosine and sine.
_VALUES = {LOOSE: 2, TURNING: 4, SLIDER: 1, SWITCH: 1}
_COLUMNS = {LOOSE: [" x", " y"], TURNING: [" x", " y", " angle"], SLIDER: [""], SWITCH: [""]}
_KEENER = 0.7


def _later_rows(episode_ends: Indices) -> Iterator[Indices]:
    """Yield every episode's second row, then its third, and so on."""
    rows = np.append(0, episode_ends[:-1]) + 1
    while (going := rows < episode_ends).any():
        rows, episode_ends = rows[going], episode_ends[going]
        yield rows
        rows = rows + 1


class Reckoning(NamedTuple):
    """An action that the frames show nothing of, as of small fingers, is summed between 0 and 1."""

    zero: Floats
    gain: Floats
    """0 for the other actions."""
    start: Floats

    def after(self, sums: Floats, actions: Any) -> Floats:
        if not self.gain.any():
            return sums
        steps = (np.reshape(actions, sums.shape) - self.zero) * self.gain
        return np.clip(sums + steps, 0, 1).astype(np.float32)

    def followed(self, actions: np.ndarray, episode_ends: Indices) -> Floats:
        sums = np.tile(self.start, (len(actions), 1))
        for rows in _later_rows(episode_ends):
            sums[rows] = self.after(sums[rows - 1], actions[rows - 1])
        return sums


@dataclass(frozen=True)
class Layout:
    kinds: tuple[str, ...]
    """Of each thing. Those that can lie anywhere come first."""

    @cached_property
    def owners(self) -> Indices:
        """The thing that each value is of."""
        return np.repeat(np.arange(len(self.kinds)), [_VALUES[kind] for kind in self.kinds])

    def firsts(self, *kinds: str) -> Indices:
        """Return the first value of each thing of these kinds."""
        return np.searchsorted(self.owners, np.flatnonzero(np.isin(self.kinds, kinds)))

    @cached_property
    def switches(self) -> Mask:
        return np.array(self.kinds)[self.owners] == SWITCH

    @cached_property
    def things(self) -> list[str]:
        words = [kind if kind in (SLIDER, SWITCH) else "thing" for kind in self.kinds]
        return [f"{word} {words[:at].count(word)}" for at, word in enumerate(words)]

    @cached_property
    def names(self) -> list[str]:
        pairs = zip(self.things, self.kinds, strict=True)
        return [thing + part for thing, kind in pairs for part in _COLUMNS[kind]]

    def remembered(self, held: Floats | None, readings: Floats) -> Floats:
        """Return the values to go on with, then which have just moved.

        A hidden thing's margin is too wide to be crossed. A moving one is followed more closely.
        """
        count = len(self.owners)
        values, margins = readings[:, :count], readings[:, count : 2 * count]
        fresh = np.where(self.switches, values.round(), values)
        if held is None:
            return np.hstack([fresh, np.zeros_like(fresh)])
        margins = margins * (1 - _KEENER * held[:, count:] * ~self.switches)
        moved = (np.abs(values - held[:, :count]) > margins) @ (self.owners[:, None] == self.owners)
        return np.hstack([np.where(moved, fresh, held[:, :count]), moved])

    def followed(self, readings: Floats, episode_ends: Indices) -> Floats:
        """Return what is remembered at each row of some episodes."""
        held = self.remembered(None, readings)
        for rows in _later_rows(episode_ends):
            held[rows] = self.remembered(held[rows - 1], readings[rows])
        return held

    def columns(self, held: Floats, readings: Floats, sums: Floats) -> Floats:
        """Return the things' columns, then the body's."""
        count = len(self.owners)
        columns = np.hstack([held[:, :count], readings[:, 2 * count :] + sums])
        cosines = self.firsts(TURNING) + 2
        columns[:, cosines] = np.arctan2(columns[:, cosines + 1], columns[:, cosines])
        return np.delete(columns, cosines + 1, axis=1)
