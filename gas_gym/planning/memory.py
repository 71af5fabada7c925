"""What is remembered within an episode, and what it lets a stalled agent try."""

import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gas_gym.planning.graph import NodeGraph
from gas_gym.planning.neighbours import Floats, Indices, nearest
from gas_gym.planning.routes import Aim

# In horizons: how long the route may fail to shorten, and how long the side-step then lasts.
_PATIENCE = 4
_SIDE_STEP = 0.75
# In horizons: a stall this near the goal may come from its pose.
_NEAR_GOAL = 6


class Memory(NamedTuple):
    """One row for each env. It is the `state` that `predict` returns."""

    handed_over: NDArray[np.bool_]
    points: Floats
    goals: Floats
    fewest_steps: NDArray[np.float64]
    """The shortest that the route has been."""
    waited: Indices
    """Steps since then."""
    detours: Indices
    """The node of a side-step that is under way, or -1."""
    loose: NDArray[np.bool_]
    """Whether the goal's place will do for now, in any pose."""

    @classmethod
    def carried_to(
        cls, points: Floats, goals: Floats, before: "Memory | None", starts: object, horizon: float
    ) -> "Memory":
        """Return a new memory, blank for envs with a new episode, a new goal or a jump in ψ."""
        count = len(points)
        blank = cls(
            np.zeros(count, bool),
            points,
            goals.copy(),
            np.full(count, np.inf),
            np.zeros(count, np.int64),
            np.full(count, -1),
            np.zeros(count, bool),
        )
        if before is not None and before.goals.shape == goals.shape:
            same = (before.goals == goals).all(axis=1) & ~np.asarray(starts, bool)
            same &= np.linalg.norm(points - before.points, axis=1) <= horizon
            for name in ("handed_over", "fewest_steps", "waited", "detours", "loose"):
                getattr(blank, name)[same] = getattr(before, name)[same]
        return blank

    def recover(self, env: int, aim: Aim, graph: NodeGraph, horizon: float) -> Aim:
        """Note an env's progress. Returns `aim`, or a nearby node's for a while after a stall.

        A deterministic policy that is caught on a corner would otherwise push at it for ever.
        """
        self.waited[env] += 1
        fewest, loose = self.fewest_steps[env], self.loose[env]
        if self.detours[env] >= 0:
            if self.waited[env] >= _SIDE_STEP * horizon:
                self.detours[env], self.fewest_steps[env] = -1, np.inf
        elif aim.steps < fewest - 1 or (aim.steps <= horizon and not loose):
            self.fewest_steps[env], self.waited[env] = aim.steps, 0
        elif fewest <= 2 * horizon < aim.steps - horizon and not loose:
            # It came close and missed.
            self.loose[env], self.fewest_steps[env] = True, np.inf
        elif self.waited[env] >= _PATIENCE * horizon:
            self.detours[env], self.waited[env] = _any_neighbour(self.points[env], graph), 0
            self.loose[env] = fewest <= _NEAR_GOAL * horizon and not loose
        node = int(self.detours[env])
        return aim if node < 0 else aim._replace(point=graph.nodes[node], subgoal=node)


def _any_neighbour(point: Floats, graph: NodeGraph) -> int:
    """Pick a node next to `point` from which there is a way back. The point seeds the choice."""
    anchor = int(nearest(point[None], graph.nodes)[0][0])
    choices = [node for node in graph.successors(anchor) if anchor in graph.successors(node)]
    return int(choices[zlib.crc32(point.tobytes()) % len(choices)]) if choices else anchor
