"""Where on its route each env of a batch should aim, in one compiled call.

Each env has routes of its own, and numba takes no list of arrays cheaply. So the batch arrives as
a table of their addresses (`Routes.row`), and the caller keeps the routes alive meanwhile.
"""

from typing import Any

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import carray, njit, pointer
from gas_gym._kernels.lookup import ANYWHERE, Lookup, sweep
from gas_gym.graph.graph import NO_ROUTE
from gas_gym.utils.types import Floats, Indices

Choice = tuple[Floats, Indices, np.ndarray]
"""Each env's subgoal as a point, its (subgoal, entry) vertices, and its route's length in ψ."""

_ROW_SIZE = 7
# A path that comes back within this many horizons only changes lanes, and can be cut short. One
# that takes longer is going round something.
_SHORT_LOOP = 5
# In horizons: how far past its node an aim reaches even when right beside an obstacle.
_LEAST_LEAD = 0.25
# One type for every vertex, or numba would compile each helper once for each.
_index: Any = np.int64


@njit(inline="always")
def route_of(table: Indices, env: int, nodes: Floats) -> Any:
    """Return an env's costs, following vertices, lengths, clearance and targets, and `waits`."""
    row, (count, size) = table[env * _ROW_SIZE : (env + 1) * _ROW_SIZE], nodes.shape
    return (
        carray(pointer(row[0]), count, np.float64),
        carray(pointer(row[1]), count, np.int32),
        carray(pointer(row[2]), count, np.float32),
        carray(pointer(row[3]), count, np.float32),
        carray(pointer(row[4]), (row[5], size), np.float32),
        row[6] != 0,
    )


@njit(fastmath=True)
def away(points: Floats, row: int, vertex: int, nodes: Floats, targets: Floats) -> Any:
    if vertex < len(nodes):
        return np.sqrt(squared_distance(points, row, nodes, vertex))
    return np.sqrt(squared_distance(points, row, targets, vertex - len(nodes)))


@njit(fastmath=True)
def anchor_of(
    points: Floats, env: int, lookup: Lookup, clearance: Floats, horizon: float, spare: Indices
) -> int:
    """Return the nearest node. An avoided one counts only if no other is within the horizon."""
    anchor = max(sweep(points, env, lookup, ANYWHERE, spare[:0]), 0)
    if clearance[anchor] == 0:
        least = np.float32(3e38)
        for index in range(sweep(points, env, lookup, horizon, spare)):
            distance = squared_distance(points, env, lookup.sites, spare[index])
            if clearance[spare[index]] > 0 and distance < least:
                anchor, least = spare[index], distance
    return anchor


@njit(fastmath=True, error_model="numpy")
def _slide(aim: Floats, here: Floats, beyond: Floats, reach: float, horizon: float) -> None:
    """Move `aim` towards `beyond` until it is `reach` from `here`, so that it never jumps."""
    length, lead, slack = 0.0, 0.0, reach * reach
    for axis in range(len(aim)):
        along, offset = beyond[axis] - aim[axis], aim[axis] - here[axis]
        length, lead, slack = length + along**2, lead + offset * along, slack - offset**2
    share = (np.sqrt(lead * lead + length * max(slack, 0.0)) - lead) / length
    for axis in range(len(aim)):
        aim[axis] += np.float32(share) * (beyond[axis] - aim[axis])
        if reach < horizon:
            # The same heading, at the distance that the policy knows best.
            aim[axis] = here[axis] + (aim[axis] - here[axis]) * horizon / reach


@njit(fastmath=True, error_model="numpy")
def choose_subgoals(
    points: Floats,
    table: Indices,
    handed_over: np.ndarray,
    nearby: bool,
    horizon: float,
    hand_over: int,
    nodes: Floats,
    axes: Floats,
    keys: Floats,
    order: Indices,
    successors: Indices,
    first_edges: Indices,
) -> Choice:
    """Enter each env's route, and walk it to the last vertex in reach.

    With `nearby`, any node within the horizon is a way in, as in the paper. A path of `hand_over`
    vertices or fewer hands over to the goal, which sets `handed_over`.
    """
    (envs, size), count, lookup = points.shape, len(nodes), Lookup(nodes, axes, keys, order)
    aims, chosen = np.empty((envs, size), np.float32), np.empty((envs, 2), np.int64)
    left, spare = np.empty(envs, np.float64), np.empty(count, np.int64)
    for env in range(envs):
        costs, following, lengths, clearance, targets, avoids = route_of(table, env, nodes)
        anchor = anchor_of(points, env, lookup, clearance, horizon, spare)
        gap = away(points, env, anchor, nodes, targets)
        # With no route, going straight on might lead through what is avoided.
        waits = avoids and costs[anchor] >= NO_ROUTE
        goal = count
        to_goal: Any = np.float32(3e38)
        for vertex in range(count, count + len(targets)):
            distance = away(points, env, vertex, nodes, targets)
            if distance < to_goal:
                goal, to_goal = vertex, distance
        # Any straight line within `free` is safe. With nothing in the way, both are the horizon.
        free = min(horizon, clearance[anchor] - gap)
        reach = min(horizon, max(free, gap + _LEAST_LEAD * horizon))

        entry, beyond = anchor, -1
        length: float = np.float64(gap)
        choices = successors[first_edges[anchor] : first_edges[anchor + 1]]
        # Costs fall along a path, so past the cheapest node in reach it never comes back.
        cheapest = -1.0
        if nearby:
            choices, cheapest = spare[: sweep(points, env, lookup, max(free, 0.0), spare)], 1e30
        for node in choices:
            cheapest = min(cheapest, costs[node])
            if costs[node] < length + costs[entry]:
                distance = away(points, env, node, nodes, targets)
                if distance <= free and distance + costs[node] < length + costs[entry]:
                    entry, length = node, distance
        last_leg = following[anchor] >= count and to_goal <= reach
        if (last_leg or (nearby and to_goal <= free)) and not waits:
            entry, length = goal, to_goal

        subgoal, vertex, vertices = entry, entry, 1
        loop = 0.0 if reach > free else 1e30 if nearby else _SHORT_LOOP * horizon
        while vertex < count:
            after = _index(following[vertex])
            may_return = length <= loop and costs[vertex] > cheapest
            if not (may_return or beyond < 0 or vertices <= hand_over):
                break
            if after >= count and waits:
                break
            length += away(nodes, vertex, after, nodes, targets)
            vertex, vertices = after, vertices + 1
            if away(points, env, vertex, nodes, targets) > reach:
                beyond = vertex if beyond < 0 else beyond
            elif length <= loop or (beyond < 0 and reach > free):
                subgoal, beyond = vertex, -1
        length += lengths[vertex] if vertex < count else 0
        in_reach = free == horizon or to_goal <= free
        handed_over[env] = (handed_over[env] or vertices <= hand_over) and in_reach and not waits
        if handed_over[env]:
            subgoal, entry, length, beyond = goal, goal, to_goal, -1

        point = nodes[subgoal] if subgoal < count else targets[subgoal - count]
        for axis in range(size):
            aims[env, axis] = point[axis]
        slides = not nearby or reach < horizon
        if slides and beyond >= 0 and away(points, env, subgoal, nodes, targets) < reach:
            point = nodes[beyond] if beyond < count else targets[beyond - count]
            _slide(aims[env], points[env], point, reach, horizon)
        chosen[env, 0], chosen[env, 1], left[env] = subgoal, entry, length
    return aims, chosen, left


@njit(error_model="numpy")
def directions_to(aims: Floats, points: Floats, arrival: float) -> Floats:
    """Return what `to_direction` does for the move from each point to its aim."""
    count, size = points.shape
    directions = np.empty((count, size + (arrival > 0)), np.float32)
    for env in range(count):
        total = arrival * arrival
        for axis in range(size):
            total += np.float64(aims[env, axis] - points[env, axis]) ** 2
        factor = 1 / np.sqrt(total or size)
        for axis in range(size):
            directions[env, axis] = (aims[env, axis] - points[env, axis] if total else 1) * factor
        if arrival > 0:
            directions[env, size] = arrival * factor
    return directions
