"""What the search knows of events: `Successors`, as arrays and functions of arrays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gas_gym.utils.types import Floats, Indices, Mask

# In an object's usual moves: it is in place when this near.
IN_PLACE = 0.07
# In events: what one costs on top of itself, if its preconditions surely do not hold.
MOST_UNCERTAINTY = 10.0
# Of a column's range: how far outside it a state may lie.
_MARGIN = 0.25


def by_object(moves: Floats, owners: Indices) -> Floats:
    """Return how far each object goes in moves of ψ."""
    members = owners[:, None] == np.arange(owners.max() + 1)
    return np.sqrt(np.square(moves) @ members.astype(np.float32))


class Arrangements(NamedTuple):
    """Where a field has no note, it is as in `Successors`."""

    expand: Callable[[Floats, Floats], Floats]
    """From states and goals to what `Successors.forward` gives."""
    judge: Callable[[Floats, Floats], Floats]
    """From the same to the `eased` goals, the objects' `unmet` gaps and the events left."""
    owners: Indices
    axes: Indices
    """The object of each axis of ψ, or -1."""
    unit: float
    grain: Floats
    """Makes a difference of 1 in a column as small as `IN_PLACE`."""
    is_body: Mask
    moved: Mask
    by_column: Floats
    poses: Floats
    low: Floats
    high: Floats
    nearly: Floats
    pace: Floats
    patience: Floats
    demonstrations: Floats

    def covers(self, states: Floats) -> Mask:
        """Return whether each object is where it might be. Any arrangement of them will then do."""
        outside = np.maximum(self.low - states, states - self.high)
        return ~(outside > _MARGIN * (self.high - self.low))[:, self.owners >= 0].any(axis=1)

    def eased(self, state: Floats, goal: Floats) -> Floats:
        return self.judge(state[None], goal[None])[0, : len(state)]

    def unmet(self, state: Floats, goal: Floats) -> Floats:
        return self.judge(state[None], goal[None])[0, len(state) : -1]

    def events_left(self, states: Floats, goals: Floats) -> Floats:
        return self.judge(states, goals)[:, -1]
