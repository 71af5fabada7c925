"""What is remembered within an episode. It is the `state` that `predict` returns."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gas_gym.errors import GASValueError
from gas_gym.utils.types import Floats, Indices, Mask

Rows = tuple[np.ndarray, ...]
"""Arrays that each have a row for every env."""


class PlannerState(NamedTuple):
    """The planner's part, with one row for each env.

    A step never changes the memory that it was given. `stalls` and `tour` seldom change, so one
    step shares them with the next and replaces them when they do.
    """

    handed_over: Mask
    points: Floats
    goals: Floats
    fewest_steps: NDArray[np.float64]
    """The shortest that the route has been, in ψ."""
    waited: Indices
    """Steps since then."""
    detours: Indices
    """The node of a side-step that is under way, or -1. The paper's planner keeps its entry."""
    loose: Mask
    """Whether the goal's place will do in any pose. Among objects, whether the route is a guess."""
    stalls: Floats
    """For each stall, its point, its heading and the level of its penalty. Unused rows are NaN."""
    tour: Indices
    """The goals in their order, each as its index, or as -1 - index once it has been reached."""
    route: Floats
    """Among objects, the events that are planned. Unused rows are NaN."""

    def penalties(self, env: int | slice) -> Floats:
        """Return the stalls that have made edges dearer."""
        stalls = self.stalls[env]
        return stalls[stalls[..., -1] > 0]


class Memory(NamedTuple):
    """Each slot's part."""

    route: PlannerState | None = None
    history: Rows = ()
    """The encoder's, such as the latest frames."""
    chunk: Rows = ()
    """The controller's, such as the actions that it has yet to play."""

    @classmethod
    def of(cls, state: Any, history_size: int = 0) -> "Memory":
        """Read a caller's `state`, which SB3 requires to be one flat tuple of arrays."""
        if state is None or isinstance(state, PlannerState):
            return cls(state)
        count = len(PlannerState._fields)
        if not (isinstance(state, tuple | list) and (len(state) >= count or not state)):
            raise GASValueError(
                f"state must be what predict returned, or None, not {type(state).__name__}."
            )
        route = PlannerState(*map(np.asarray, state[:count])) if state else None
        return cls(route, tuple(state[count:][:history_size]), tuple(state[count:][history_size:]))

    def as_state(self) -> Rows | None:
        if self.history or self.chunk:
            return (*(self.route or ()), *self.history, *self.chunk)
        return self.route

    def take(self, envs: Mask) -> "Memory":
        route, history, chunk = (tuple(rows[envs] for rows in part or ()) for part in self)
        return Memory(PlannerState._make(route) if route else None, history, chunk)


def with_rows(lists: list[Floats]) -> Floats:
    """Stack each env's rows, with NaN where one has fewer than another."""
    stacked = np.full((len(lists), max(map(len, lists)), lists[0].shape[1]), np.nan, np.float32)
    for own, rows in zip(stacked, lists, strict=True):
        own[: len(rows)] = rows
    return stacked


def starts_none(starts: Any, count: int) -> Mask:
    """Return which envs are not starting an episode."""
    same = np.empty(count, bool)
    try:
        same[:] = True if starts is None else np.logical_not(starts)
    except ValueError as error:
        raise GASValueError(
            f"episode_start has shape {np.shape(starts)} for {count} observations. Give one each."
        ) from error
    return same
