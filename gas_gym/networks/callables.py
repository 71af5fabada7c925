"""ψ and the actor as the acting code calls them, around any function of arrays."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gas_gym.utils.types import Floats

ROWS_AT_ONCE = 1024
# Any larger, and a squared distance would overflow.
LARGEST = 1e18


class Embedded(NamedTuple):
    """ψ of some states, and what it takes to pull a direction back through it."""

    points: Floats
    inputs: Floats
    """The states, encoded."""
    kept: Floats
    """Each hidden layer's values and slopes."""
    finite: bool


class EagerTDR:
    """Stands in for `CompiledTDR` in an export, and where ψ is linear or the user's own."""

    def __init__(self, network: Callable[[Floats], Floats], size: int) -> None:
        self.network, self.size = network, size

    def embed(self, states: Floats) -> Floats:
        points = np.empty((len(states), self.size), np.float32)
        for start in range(0, len(states), ROWS_AT_ONCE):
            points[start : start + ROWS_AT_ONCE] = self.network(
                states[start : start + ROWS_AT_ONCE]
            )
        return points

    def run(self, states: Floats) -> Embedded:
        points = self.embed(states)
        return Embedded(points, states, states, bool((np.abs(points) < LARGEST).all()))


class EagerActor:
    """Stands in for `CompiledActor` in the same way, and where the actor is more than one MLP."""

    def __init__(self, network: Callable[[Floats, Floats], Floats]) -> None:
        self.network = network

    def run(self, states: Floats, directions: Floats, embedded: Embedded | None = None) -> Floats:
        return self.network(states, directions)
