"""The paper's ablations that no setting gives."""

from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from gas_gym import GASAgent
from gas_gym.paper.subgoal_sampling import HorizonSubgoals
from gas_gym.routes.places import base as places


def farthest_points(
    count: int, points: np.ndarray, horizon: float, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Stand in for `cluster`: choose `count` of `rows`, each the farthest from those so far."""
    rows = np.arange(len(points)) if rows is None else rows
    points = points[rows]
    chosen, gaps = [0], np.full(len(points), np.inf, np.float32)
    norms = np.square(points).sum(axis=1)
    while len(chosen) < count:
        latest = chosen[-1]
        gaps = np.minimum(gaps, norms + norms[latest] - 2 * (points @ points[latest]))
        chosen.append(int(gaps.argmax()))
    return points[chosen], rows[chosen]


def farthest_points_graph(agent: GASAgent) -> GASAgent:
    """Choose as many nodes, from the same states."""
    with mock.patch.object(places, "cluster", partial(farthest_points, agent.summary()["nodes"])):
        return agent.build_graph()


def fixed_step_subgoals(agent: GASAgent) -> GASAgent:
    """Train towards the state `H` steps later, however near or far it is."""

    class FixedSteps(HorizonSubgoals):
        def __init__(self, data: Any, embeddings: np.ndarray, config: Any) -> None:
            super().__init__(data, embeddings, config)
            self.rows = data.later(
                torch.arange(len(embeddings)).to(self.rows), round(config.horizon)
            )
            self.gaps = (self.embeddings[self.rows] - self.embeddings).norm(dim=-1)

    with mock.patch.object(places, "HorizonSubgoals", FixedSteps):
        return agent.learn_policy()
