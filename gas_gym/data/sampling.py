"""A dataset on the training device, and the index arithmetic that draws batches from it."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gas_gym.torch_utils import on_device
from gas_gym.utils.types import Floats, Indices

_LONGEST_HELD_OUT_PIECE = 1000


@dataclass(frozen=True)
class Trajectories:
    """Flattened states and normalised actions, with some rows held out for checks."""

    states: Tensor
    actions: Tensor
    episode_ends: Indices
    last_rows: Tensor
    """For each row, the last row of its episode."""
    rows: Tensor
    """The rows to train on. Each has a successor."""
    held_out_rows: Tensor
    """The rows to check on: the training rows themselves when none can be spared."""
    shares: int = 1
    """How many processes each hold this much of the data."""

    @classmethod
    def split(
        cls,
        states: Floats,
        actions: NDArray[np.generic],
        episode_ends: Indices,
        held_out: float,
        device: torch.device,
    ) -> "Trajectories":
        """Put the arrays on `device`, and hold some rows out."""
        last_rows = np.repeat(episode_ends - 1, np.diff(episode_ends, prepend=0))
        rows, spared = _split_rows(episode_ends, held_out)
        return cls(
            on_device(states, device),
            on_device(actions, device),
            episode_ends,
            on_device(last_rows, device),
            on_device(rows, device),
            on_device(spared, device),
        )

    def holding_out(self, share: float) -> "Trajectories":
        device = self.states.device
        rows, spared = (on_device(rows, device) for rows in _split_rows(self.episode_ends, share))
        return replace(self, rows=rows, held_out_rows=spared)

    def rows_with_a_past(self, steps: int) -> Tensor:
        """Return the rows to train on that lie at least `steps` into their episodes."""
        rows = self.rows[self.rows >= steps]
        return rows[self.last_rows[rows - steps] == self.last_rows[rows]]

    def later(self, rows: Tensor, steps: Tensor | int) -> Tensor:
        """Return the rows `steps` later, cut at their episodes' ends."""
        return torch.minimum(rows + steps, self.last_rows[rows])


def _split_rows(episode_ends: Indices, held_out: float) -> tuple[Indices, Indices]:
    """Hold out an evenly spaced share of the episodes, or of the pieces of long ones."""
    counts = -((1 - np.diff(episode_ends, prepend=0)) // _LONGEST_HELD_OUT_PIECE)
    pieces = np.arange(counts.sum())
    moves = np.ones(episode_ends[-1], bool)
    moves[episode_ends - 1] = False
    # With few episodes, any one of them may be the only way to somewhere.
    if (len(pieces) - 1) * held_out < 4:
        rows = np.flatnonzero(moves)
        return rows, rows
    left = np.repeat(counts.cumsum() - 1, counts) - pieces
    stops = np.repeat(episode_ends - 1, counts) - left * _LONGEST_HELD_OUT_PIECE
    sizes = np.diff(stops[:-1], prepend=0, append=len(moves))
    held = np.repeat(pieces % round(1 / held_out) == 1, sizes)
    return np.flatnonzero(moves & ~held), np.flatnonzero(moves & held)


def uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device)


def choose(pool: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw from `pool` with replacement."""
    return pool[torch.randint(len(pool), shape, generator=generator, device=generator.device)]


def weighted(cumulative: Tensor, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw indices in proportion to weights, given the weights' running total."""
    draws = torch.rand(shape, generator=generator, device=generator.device, dtype=cumulative.dtype)
    return torch.searchsorted(cumulative, draws * cumulative[-1])


def geometric(discount: float, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Draw offsets of 1 or more, each further step having probability `discount`."""
    return (torch.log1p(-uniform(shape, generator)) / math.log(discount)).long() + 1


def evenly(pool: Tensor, count: int) -> Tensor:
    """Return at most `count` of `pool`, spread over all of it without falling into step with it."""
    if len(pool) <= count:
        return pool
    golden = np.arange(count) * (math.sqrt(5) - 1) / 2 % 1
    return pool[torch.from_numpy((golden * len(pool)).astype(np.int64)).unique()]
