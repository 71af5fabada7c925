"""The goal index as a module, so that an exported agent can take partial goals."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.graph.goal_index import ENOUGH_MATCHES, SPEED_MARGIN
from gas_gym.model import Model
from gas_gym.networks.portable import portable


class Match(nn.Module):
    """From one partial goal to the embeddings that meet it: `GoalIndex.match`, in torch."""

    def __init__(self, model: Model, reader: nn.Module) -> None:
        super().__init__()
        assert model.goal_index and model.graph and model.config.horizon
        index, encoder = model.goal_index, model.encoder
        self.tdr, self.nodes, self.reach = (
            portable(model.tdr),
            len(model.graph.nodes),
            index.reach,
        )
        self.horizon, self.tolerance = model.config.horizon, model.config.goal_tolerance
        self.goals, self.states, self.speeds, self.scale = (
            torch.tensor(array, dtype=torch.float32)
            for array in (index.goals, index.states, index.speeds, index.scale)
        )
        self.anchors = torch.tensor(index.anchors, dtype=torch.int64)
        self.is_in_state = bool(len(index.columns))
        # Which of the goal's values stands in each column of a state, or -1.
        sources = np.full(encoder.size, -1)
        sources[index.columns] = np.arange(len(index.columns))
        self.sources = torch.tensor(sources)
        self.reader = reader

    def forward(self, goal: Tensor) -> Tensor:
        goal = self.reader(goal)
        gaps = ((self.goals - goal) * self.scale).norm(dim=1)
        near = gaps.min() <= self.reach
        if self.tolerance is None:
            tolerance = gaps.min() + 0.5
            if self.is_in_state:
                enough = gaps.topk(min(ENOUGH_MATCHES, len(gaps)), largest=False).values.max()
                tolerance = torch.maximum(tolerance, enough.clamp(max=self.horizon / 2))
        else:
            gaps = (self.goals - goal).norm(dim=1)
            near, tolerance = (
                near | (gaps.min() <= self.tolerance),
                gaps.min().clamp(self.tolerance),
            )
        ranks = torch.where(gaps <= tolerance, self.speeds if self.is_in_state else gaps, math.inf)
        is_best = (gaps <= tolerance) & (ranks == self._least_of_node(ranks))
        numbers = torch.where(is_best, torch.arange(len(gaps)), math.inf)
        rows = (is_best & (numbers == self._least_of_node(numbers))).nonzero()[:, 0]
        moved = near & (self.sources >= 0)
        states = torch.where(moved, goal[self.sources.clamp(min=0)], self.states[rows])
        points, speeds = self.tdr(states)[0], self.speeds[rows]
        exact = points.double()
        squares = exact.square().sum(dim=1)
        close = squares[:, None] + squares - 2 * exact @ exact.T <= (2 * self.horizon) ** 2
        rushed = (close & (speeds[:, None] - speeds > SPEED_MARGIN)).any(dim=1)
        return points[(~rushed).nonzero()[:, 0]]

    def _least_of_node(self, values: Tensor) -> Tensor:
        """Return, for each sampled state, the least value among the states beside its node."""
        least = torch.full((self.nodes,), math.inf).scatter_reduce(0, self.anchors, values, "amin")
        return least[self.anchors]
