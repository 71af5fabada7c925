"""Matching goals and states to the data once the data itself is gone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gas_gym._kernels.lookup import Lookup
from gas_gym._kernels.neighbours import nearest, pairs_within
from gas_gym.utils.types import Floats, Indices, Mask

MAX_INDEXED_GOALS = 32_768
ENOUGH_MATCHES = 64
SPEED_MARGIN = 0.1
_RIVAL = 0.6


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
    def of(
        cls, examples: Floats, scale: Floats, others: Floats, least: float, share: float
    ) -> "Coverage":
        """Reach a little further from `examples` than a `share` of `others`, also data, need."""
        gaps = nearest(others * scale, examples * scale)[1]
        return cls(scale, max(least, 1.5 * float(np.quantile(gaps, share))))


@dataclass(frozen=True)
class GoalIndex:
    """A sample of the data's states, with the goal that each achieves."""

    goals: Floats
    states: Floats
    speeds: Floats
    """How fast each state's achieved goal is changing, in steps per step."""
    anchors: Indices
    """The node nearest to each state."""
    columns: Indices
    """Where in a state its achieved goal stands. Empty if it is not a part of the state."""
    scale: Floats
    reach: float

    def match(
        self,
        goal: Floats,
        tolerance: float | None,
        horizon: float,
        embed: Callable[[Floats], Floats],
    ) -> tuple[Floats, bool]:
        """Return the states that meet `goal`, and whether the data comes near it at all."""
        gaps = np.linalg.norm((self.goals - goal) * self.scale, axis=1)
        near = gaps.min() <= self.reach
        if tolerance is None:
            tolerance = gaps.min() + 0.5
            if len(self.columns):
                # These states will be moved onto the goal, so more of them can be drawn on.
                enough = np.sort(gaps)[:ENOUGH_MATCHES][-1]
                tolerance = max(tolerance, min(enough, horizon / 2))
        else:
            gaps = np.linalg.norm(self.goals - goal, axis=1)
            near |= gaps.min() <= tolerance
        rows = np.flatnonzero(gaps <= max(tolerance, gaps.min()))
        # States beside one node are alike to a route, so the best of them stands for them all.
        rows = rows[np.argsort((self.speeds if len(self.columns) else gaps)[rows], kind="stable")]
        rows = rows[np.unique(self.anchors[rows], return_index=True)[1]]
        states = self.states[rows]
        if len(self.columns) and near:
            states[:, self.columns] = goal
        points = embed(states)
        # A state that only rushes through the goal gives way to a nearby one that can stay there.
        pairs = pairs_within(points, 2 * horizon)
        lead = np.subtract(*self.speeds[rows][pairs].T)
        rushed = np.append(pairs[lead > SPEED_MARGIN, 0], pairs[lead < -SPEED_MARGIN, 1])
        return np.delete(states, rushed, axis=0), bool(near)

    def achieving(self, goals: Floats, horizon: float) -> Floats:
        """Return every sampled state that is at one of `goals`, whatever else it is doing."""
        mine, theirs = self.goals * self.scale, goals * self.scale
        closest = Lookup.over(mine).nearest(theirs, self.reach)[0]
        owners = Lookup.over(theirs).nearest(mine, horizon / 4)[0]
        rows = np.append(closest[closest >= 0], np.flatnonzero(owners >= 0))
        states = self.states[rows]
        if len(self.columns):
            states[:, self.columns] = np.vstack([goals[closest >= 0], goals[owners[owners >= 0]]])
        return states


def place_of(extents: Floats) -> Mask:
    """Return the two inputs that take the most steps to cross, and any that rival them."""
    return extents >= _RIVAL * np.sort(extents)[-2:][0]


def in_any_pose(goal: Floats, states: Floats, scale: Floats, horizon: float) -> Floats:
    """Return `goal`, then its place in each pose that one of `states` has near it."""
    place = place_of(states.std(axis=0) * scale)
    gaps = np.linalg.norm(((states - goal) * scale)[:, place], axis=1)
    return np.vstack([goal, np.where(place, goal, states[gaps <= horizon / 2])])


def copied_columns(goals: Floats, states: Floats) -> Mask:
    """Return whether each column of `goals` equals each column of `states` in every row."""
    return np.array([(states == column[:, None]).all(axis=0) for column in goals.T])
