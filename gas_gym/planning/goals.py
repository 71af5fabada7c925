"""Matching goals and states to the data once the data itself is gone."""

from dataclasses import dataclass

import numpy as np

from gas_gym.planning.neighbours import Floats, Indices, nearest

MAX_INDEXED_GOALS = 32_768


@dataclass(frozen=True)
class Coverage:
    """Tells points near the data from those far from it.

    ψ cannot: a network maps what it has never seen to anywhere, often right onto the graph.
    """

    scale: Floats
    """Makes each column change by about 1 in a step."""
    reach: float
    """How many such steps from the nearest example a point may lie."""

    @classmethod
    def of(cls, examples: Floats, scale: Floats, others: Floats, horizon: float) -> "Coverage":
        """Reach a little further from `examples` than `others`, which are also data, require."""
        gaps = nearest(others * scale, examples * scale)[1]
        return cls(scale, max(horizon, 1.5 * float(np.quantile(gaps, 0.999))))


@dataclass(frozen=True)
class GoalIndex:
    """A sample of the data's achieved goals, with the point in ψ of each one's state."""

    goals: Floats
    embeddings: Floats
    anchors: Indices
    """The node nearest to each embedding."""
    scale: Floats
    reach: float

    def match(self, goal: Floats, tolerance: float | None) -> tuple[Floats, bool]:
        """Return the points in ψ that meet `goal`, and whether the data comes near it at all.

        With no `tolerance`, a state meets the goal if it is within half a step of it, or about
        as near as any.
        """
        steps = np.linalg.norm((self.goals - goal) * self.scale, axis=1)
        if tolerance is None:
            gaps, tolerance = steps, steps.min() + 0.5
            near = steps.min() <= self.reach
        else:
            gaps = np.linalg.norm(self.goals - goal, axis=1)
            near = gaps.min() <= tolerance
        meeting = np.flatnonzero(gaps <= max(tolerance, gaps.min()))
        meeting = meeting[np.argsort(gaps[meeting], kind="stable")]
        # States beside one node are alike to a route, so the closest match stands for them all.
        best = np.unique(self.anchors[meeting], return_index=True)[1]
        return self.embeddings[meeting[best]], bool(near)
