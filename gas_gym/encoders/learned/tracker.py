"""Following the robot over the map: a Bayes filter on its cells."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym._kernels.jit import njit
from gas_gym.data.dataset import Dataset
from gas_gym.encoders.learned.cells import AXES, eigenmap, find_cells, links, means, step_length
from gas_gym.encoders.learned.machine import Machine
from gas_gym.encoders.learned.network import FEATURES
from gas_gym.utils.types import Floats, Indices

SIZE = AXES + FEATURES
_NEIGHBOURS = 48
# The chance in each step of having been picked up and put anywhere.
_MOVED = 1e-4
# A less likely cell is forgotten.
_LEAST_CHANCE = 1e-5
# An episode of the data begins where this many of its first rows say that it does.
_LOOK_AHEAD = 60


class Tracker(nn.Module):
    """Gives a state: the point on the map, then the features.

    A belief has a probability for each cell. All zeros knows nothing.
    """

    projection: Tensor
    """From the network's outputs to features, in units of their noise within a cell."""
    centres: Tensor
    """Each cell's state, in a column."""
    shares: Tensor
    """Of the data, in each cell."""
    neighbours: Tensor
    chances: Tensor
    """Of being in each of a cell's neighbours a step later."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        near = cells, min(cells, _NEIGHBOURS)
        self.register_buffer("projection", torch.zeros(FEATURES, FEATURES))
        self.register_buffer("centres", torch.zeros(SIZE, cells))
        self.register_buffer("shares", torch.zeros(cells))
        self.register_buffer("neighbours", torch.zeros(near, dtype=torch.int64))
        self.register_buffer("chances", torch.zeros(near))

    @classmethod
    def fit(
        cls,
        outputs: Tensor,
        projection: Tensor,
        last_rows: Tensor,
        exact: Tensor | None,
        poses: Tensor | None,
    ) -> "Tracker":
        """Map the network's `outputs` for all the data. `exact` has each row's cell, if known."""
        features, step = outputs @ projection, partial(step_length, last_rows=last_rows)
        if exact is None:
            cells, counts, places = find_cells(features, last_rows, poses)
        else:
            cells, counts = exact, links(exact, last_rows, (1,))
            places = eigenmap(counts.sqrt(), AXES)
        moves, looks = functional.normalize(counts, 1, dim=1), means(features, cells)
        # Few rows pass each cell, so the moves that they happen to make are not all that can be.
        # Exact cells are moved by their `Machine` instead.
        moves = 2 * moves + moves.to_sparse() @ moves if exact is None else 0 * moves
        noise = (features - looks[cells]).norm(dim=1).mean().clamp_min(0.01 * step(features))
        tracker = cls(len(places))
        chances, tracker.neighbours = (moves + torch.eye(len(moves))).topk(tracker.chances.shape[1])
        tracker.chances = functional.normalize(chances, 1, dim=1)
        # Parts that no episode joins would be drawn so far apart that float32 lost the steps.
        unit = step(places[cells]).clamp_min(places.abs().max() / len(places))
        tracker.centres = torch.cat([places / unit, looks / noise], 1).T.contiguous()
        tracker.projection, tracker.shares = projection / noise, torch.bincount(cells) / len(cells)
        return tracker

    def arrays(self) -> tuple[Any, ...]:
        """Return what `track` and `follow` take after their own arguments."""
        return tuple(each.cpu().numpy() for each in self.buffers())

    def forward(self, outputs: Tensor, beliefs: Tensor) -> tuple[Tensor, Tensor]:
        """`track` in torch, for an export. Returns the states and the new beliefs."""
        features, looks = outputs @ self.projection, self.centres[AXES:]
        moved = (beliefs[..., None] * self.chances).flatten(1)
        prior = (_MOVED * self.shares).expand(features.shape[0], -1)
        prior = prior.scatter_add(1, self.neighbours.flatten().expand_as(moved), moved)
        squares = (features[..., None] - looks).square().sum(dim=1)
        beliefs = prior * (1 + (squares / 1.5).clamp_max(1e6)).reciprocal().square().square()
        beliefs = beliefs / beliefs.sum(dim=1, keepdim=True)
        beliefs = beliefs * (beliefs >= _LEAST_CHANCE)
        best = beliefs.argmax(dim=1)
        near = beliefs.gather(1, self.neighbours[best]) * (self.chances[best] > 0)
        mean = (near[..., None] * self.centres.T[self.neighbours[best]]).sum(dim=1)
        mean = mean / near.sum(dim=1, keepdim=True)
        seen = features - mean[:, AXES:]
        doubt = seen.norm(dim=1, keepdim=True) - squares.amin(dim=1, keepdim=True).sqrt()
        features = mean[:, AXES:] + seen / (1 + doubt.square().square())
        return torch.cat([mean[:, :AXES], features], dim=1), beliefs


@njit(fastmath=True)
def track(
    outputs: Floats,
    beliefs: Floats,
    projection: Floats,
    centres: Floats,
    shares: Floats,
    neighbours: Indices,
    chances: Floats,
) -> Floats:
    """Return the states for a batch of the network's outputs, and update `beliefs` in place."""
    states = np.zeros((len(outputs), SIZE), np.float32)
    for row in range(len(outputs)):
        belief, state, prior = beliefs[row], states[row], np.float32(_MOVED) * shares
        for cell in np.flatnonzero(belief):
            for at in range(neighbours.shape[1]):
                prior[neighbours[cell, at]] += belief[cell] * chances[cell, at]
        features, squares = (outputs[row] * projection.T).sum(axis=1), np.zeros_like(shares)
        for axis in range(FEATURES):
            squares += np.square(centres[AXES + axis] - features[axis])
        # The tails are heavy, so that one bad reading does not move the robot across the map.
        fits = np.float32(1) / (
            np.float32(1) + np.minimum(squares / np.float32(1.5), np.float32(1e6))
        )
        belief[:] = prior * np.square(np.square(fits))
        belief /= belief.sum()
        belief *= belief >= np.float32(_LEAST_CHANCE)
        # Between rival places there is only wall, so the mean is of the likeliest and its own.
        best = belief.argmax()
        near = belief[neighbours[best]] * (chances[best] > 0)
        for kept in np.flatnonzero(near):
            state += near[kept] * centres[:, neighbours[best, kept]]
        state /= near.sum()
        # A reading that suits another place better is a mistake. One that suits none is news.
        seen = features - state[AXES:]
        doubt = np.sqrt(np.square(seen).sum()) - np.sqrt(squares.min())
        state[AXES:] += seen / (1 + doubt**4)
    return states


def follow(outputs: Floats, data: Dataset, machine: Machine | None, *arrays: Any) -> Floats:
    """Return the state of every row of the data."""
    states = np.empty((len(outputs), SIZE), np.float32)
    for start, end in pairwise(map(int, [0, *data.episode_ends])):
        belief, first = np.zeros((1, len(arrays[2])), np.float32), range(start, end)[:_LOOK_AHEAD]
        if machine:
            seen = outputs[first] @ arrays[0], data.actions[first]
            belief = machine.origin(*seen, arrays[1][AXES:].T)
        else:
            for row in first[:0:-1]:
                track(outputs[row : row + 1], belief, *arrays)
        for row in range(start, end):
            states[row] = track(outputs[row : row + 1], belief, *arrays)
            belief = machine.moved(belief, data.actions[row]) if machine else belief
    return states
