"""The map that the robot is tracked on, and tracking all of the data."""

from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.data.dataset import Dataset
from gas_gym.encoders.learned.cells import eigenmap, find_cells, links, means, step_length
from gas_gym.encoders.learned.tracking import (
    AXES,
    FEATURES,
    SIZE,
    Moves,
    track,
)
from gas_gym.utils.types import Floats

_NEIGHBOURS = 48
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


def follow(outputs: Floats, data: Dataset, machine: Moves | None, *arrays: Any) -> Floats:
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
