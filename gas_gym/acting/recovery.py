"""Carrying an episode's memory from step to step, and what it lets a stalled agent try."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym._kernels.lookup import ANYWHERE, Lookup, sweep
from gas_gym.acting.memory import PlannerState, starts_none
from gas_gym.errors import GASValueError
from gas_gym.graph.graph import NodeGraph
from gas_gym.utils.types import Floats, Indices

# In horizons: how long the route may fail to shorten, and how long the side-step then lasts.
_PATIENCE = 4
_SIDE_STEP = 0.75
# In horizons: a stall this near the goal may come from its pose.
_NEAR_GOAL = 6
# In horizons: stalls this close together have one cause.
_SAME_PLACE = 2
_MOST_STALLS = 64
# In ψ: a fast step can be longer than a short horizon, and is no jump.
_LONGEST_STEP = 5.0


def carried_to(
    points: Floats,
    goals: Floats,
    before: PlannerState | None,
    starts: Any,
    horizon: float,
) -> PlannerState:
    """Return a new memory, blank for envs with a new episode, a new goal or a jump in ψ."""
    count, same = len(points), None
    if before is not None and (before.goals.shape, before.points.shape) == (
        goals.shape,
        points.shape,
    ):
        if set(map(len, before)) != {count}:
            raise GASValueError("state's arrays must each have a row for every env.")
        same = starts_none(starts, count)
        if _goes_on(same, points, goals, before.points, before.goals, max(horizon, _LONGEST_STEP)):
            return PlannerState(
                before.handed_over.copy(),
                points,
                goals,
                before.fewest_steps.copy(),
                before.waited.copy(),
                before.detours.copy(),
                before.loose.copy(),
                before.stalls,
                before.tour,
                before.route,
            )
    flags, fewest, counts = _blank(count)
    stalls = np.empty((count, 0, 2 * points.shape[1] + 1), np.float32)
    lists = stalls, np.empty((count, 0), np.int64), stalls
    blank = PlannerState(flags[0], points, goals, fewest, counts[0], counts[1], flags[1], *lists)
    if before is None or same is None or not same.any():
        return blank
    for name in ("handed_over", "fewest_steps", "waited", "detours", "loose"):
        getattr(blank, name)[same] = getattr(before, name)[same]
    stalls = np.where(same[:, None, None], before.stalls, np.nan)
    stalls = stalls[:, ~np.isnan(stalls[..., -1]).all(axis=0)]
    route = np.where(same[:, None, None], before.route, np.nan)
    return blank._replace(stalls=stalls, tour=np.where(same[:, None], before.tour, 0), route=route)


def recover(
    memory: PlannerState,
    aims: Floats,
    chosen: Indices,
    lengths: NDArray[np.float64],
    graph: NodeGraph,
    clearance: Floats,
    horizon: float,
) -> PlannerState:
    """Note each env's progress, and after a stall turn its aim to a nearby node for a while.

    A deterministic policy that is caught on a corner would otherwise push at it for ever.
    """
    progress = memory.fewest_steps, memory.waited, memory.detours, memory.loose
    if _note_progress(lengths, horizon, len(graph.nodes), *progress):
        stalled = (memory.detours < 0) & (memory.waited >= _PATIENCE * horizon)
        for env in np.flatnonzero(stalled).tolist():
            memory = _after_stall(memory, env, aims[env], graph, clearance, horizon)
        _turn_aside(aims, chosen, memory.detours, graph.nodes)
    return memory


def _after_stall(
    memory: PlannerState, env: int, aim: Floats, graph: NodeGraph, clearance: Floats, horizon: float
) -> PlannerState:
    """Remember a stall, and begin a side-step."""
    own, near_goal = memory.stalls[env], memory.fewest_steps[env] <= _NEAR_GOAL * horizon
    own = own[own[:, -1] >= 0][1 - _MOST_STALLS :]
    count, rows, size = memory.stalls.shape
    stalls = np.full((count, max(rows, len(own) + 1), size), np.nan, np.float32)
    stalls[:, :rows], stalls[env, : len(own)] = memory.stalls, own
    own = stalls[env, : len(own) + 1]
    _write_stall(own, memory.points[env], aim, near_goal, horizon)
    # A side-step that does not move the agent must not be chosen again and again.
    # Rounding keeps the choice the same in a batch, or in an export, whose last digits differ.
    seed = zlib.crc32(own.round().astype(np.int64).tobytes())
    memory.detours[env] = _any_neighbour(memory.points, env, clearance, seed, *graph.arrays)
    memory.waited[env], memory.loose[env] = 0, near_goal and not memory.loose[env]
    return memory._replace(stalls=stalls)


@njit()
def _blank(count: int) -> tuple[np.ndarray, np.ndarray, Indices]:
    flags, counts = np.empty((2, count), np.bool_), np.empty((2, count), np.int64)
    fewest = np.empty(count, np.float64)
    for env in range(count):
        flags[0, env] = flags[1, env] = False
        fewest[env], counts[0, env], counts[1, env] = np.inf, 0, -1
    return flags, fewest, counts


@njit()
def _goes_on(
    same: np.ndarray,
    points: Floats,
    goals: Floats,
    last_points: Floats,
    last_goals: Floats,
    horizon: float,
) -> bool:
    """Clear `same` where the goal is new or the point has jumped. Returns whether all is left."""
    everywhere = True
    for env in range(len(same)):
        for column in range(goals.shape[1]):
            same[env] &= goals[env, column] == last_goals[env, column]
        same[env] &= squared_distance(points, env, last_points, env) <= horizon * horizon
        everywhere &= same[env]
    return everywhere


@njit()
def _note_progress(
    lengths: np.ndarray,
    horizon: float,
    nodes: int,
    fewest: np.ndarray,
    waited: Indices,
    detours: Indices,
    loose: np.ndarray,
) -> bool:
    """Returns whether any env has stalled, or is stepping aside."""
    troubled = False
    for env in range(len(lengths)):
        length = lengths[env]
        waited[env] += 1
        if detours[env] >= 0:
            if waited[env] >= _SIDE_STEP * horizon or detours[env] >= nodes:
                detours[env], fewest[env] = -1, np.inf
        elif length < fewest[env] - 1 or (length <= horizon and not loose[env]):
            fewest[env], waited[env] = length, 0
        elif fewest[env] <= 2 * horizon < length - horizon and not loose[env]:
            # It came close and missed.
            loose[env], fewest[env], waited[env] = True, np.inf, 0
        troubled |= detours[env] >= 0 or waited[env] >= _PATIENCE * horizon
    return troubled


@njit(error_model="numpy")
def _write_stall(own: Floats, point: Floats, aim: Floats, near_goal: Any, horizon: float) -> None:
    """Fill the last row. One stall alone is mostly a stumble, but each repeat raises a penalty."""
    last, size, length = len(own) - 1, len(point), 1e-18
    for axis in range(size):
        length += (aim[axis] - point[axis]) ** 2
    for axis in range(size):
        own[last, axis] = point[axis]
        own[last, size + axis] = (aim[axis] - point[axis]) / np.sqrt(length)
    # Near the goal, each kind of pose gets its turn first.
    level = -2 * near_goal
    for row in range(last):
        gap = 0.0
        for axis in range(size):
            gap += (own[row, axis] - point[axis]) ** 2
        level += gap <= (_SAME_PLACE * horizon) ** 2
    own[last, -1] = max(level, 0)


@njit()
def _any_neighbour(
    points: Floats,
    env: int,
    clearance: Floats,
    seed: int,
    nodes: Floats,
    axes: Floats,
    keys: Floats,
    order: Indices,
    successors: Indices,
    first_edges: Indices,
) -> int:
    """Pick a node next to an env's point from which there is a way back, or return -1."""
    choices, count = np.empty(len(nodes), np.int64), 0
    anchor = max(sweep(points, env, Lookup(nodes, axes, keys, order), ANYWHERE, choices[:0]), 0)
    for node in successors[first_edges[anchor] : first_edges[anchor + 1]]:
        clear = clearance[node] > np.sqrt(squared_distance(points, env, nodes, node))
        for back in successors[first_edges[node] : first_edges[node + 1]]:
            if clear and back == anchor and count < len(choices):
                choices[count], count = node, count + 1
    if count == 0:
        return anchor if clearance[anchor] > 0 else -1
    return choices[seed % count]


@njit()
def _turn_aside(aims: Floats, chosen: Indices, detours: Indices, nodes: Floats) -> None:
    for env in range(len(aims)):
        if detours[env] >= 0:
            chosen[env, 0] = detours[env]
            for axis in range(aims.shape[1]):
                aims[env, axis] = nodes[detours[env], axis]
