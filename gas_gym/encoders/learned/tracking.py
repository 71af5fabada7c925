"""Following the robot over the map: a Bayes filter on its cells."""

from typing import Any, NamedTuple

import numpy as np

from gas_gym._kernels.jit import njit
from gas_gym.utils.types import Floats, Indices

AXES = 8

FEATURES = 16

SIZE = AXES + FEATURES
# The chance in each step of having been picked up and put anywhere.
_MOVED = 1e-4
# A less likely cell is forgotten.
_LEAST_CHANCE = 1e-5


def _plain_spread(belief: Floats, prior: Floats, neighbours: Indices, chances: Floats) -> None:
    cells = np.flatnonzero(belief)
    moved = belief[cells, None] * chances[cells]
    prior += np.bincount(neighbours[cells].ravel(), moved.ravel(), len(prior))


@njit(fastmath=True, plain=_plain_spread)
def _spread(belief: Floats, prior: Floats, neighbours: Indices, chances: Floats) -> None:
    for cell in np.flatnonzero(belief):
        for at in range(neighbours.shape[1]):
            prior[neighbours[cell, at]] += belief[cell] * chances[cell, at]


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
        _spread(belief, prior, neighbours, chances)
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


class Moves(NamedTuple):
    """A `Machine`'s tables."""

    choices: Floats
    successors: Indices

    def _following(self, actions: Any) -> Indices:
        choices = self.choices
        gaps = np.abs(np.reshape(actions, (-1, 1, choices.shape[1])) - choices).sum(axis=2)
        return self.successors[gaps.argmin(axis=1)]

    def moved(self, beliefs: Floats, actions: Any) -> Floats:
        """Return the beliefs after these actions."""
        after = np.zeros((len(beliefs), beliefs.shape[1] + 1), np.float32)
        np.add.at(after, (np.arange(len(beliefs))[:, None], self._following(actions)), beliefs)
        return np.ascontiguousarray(after[:, :-1])

    def origin(self, features: Floats, actions: Any, looks: Floats) -> Floats:
        """Return a belief in the cell from which `actions` show these `features` for longest."""
        cells, agreed = np.arange(len(looks)), np.zeros(len(looks), int)
        going = np.arange(len(looks))
        for seen, following in zip(features, self._following(actions), strict=True):
            gaps = np.linalg.norm(looks[cells[going]] - seen, axis=1)
            going = going[gaps < 1]
            agreed[going] += 1
            cells[going] = following[cells[going]]
            going = going[cells[going] < len(looks)]
        return (agreed == agreed.max())[None].astype(np.float32)
