"""Planning on expected cost over the edges' outcomes, and the chance of arriving."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.jit import njit
from gas_gym.graph.graph import NO_ROUTE, UNCERTAIN, NodeGraph
from gas_gym.utils.types import Indices, Mask

Values = NDArray[np.float64]

# A failure or a dead end costs this many times the dearest route to the goal.
_FAILURE_COST = 20
# In horizons: the time that a stall wastes.
_STALL = 4
_MOST_SWEEPS = 1000


def expected_weights(
    graph: NodeGraph, weights: Values, exits: Values, costs: Values, ends: Mask, horizon: float
) -> Values:
    """Return the weights under which shortest paths have the least expected cost.

    Args:
        costs: Each node's cost if every edge were sure.
        ends: The nodes at the goal, where the end of an episode is no failure.
    """
    order, links = _with_a_route(costs), _links(graph)
    if not len(order):
        return weights
    failure_cost = min(
        _FAILURE_COST * max((costs[order] % UNCERTAIN).max(), horizon), UNCERTAIN / 10
    )
    # A reversed edge has no outcomes, so it is one more way out.
    (sources, targets), exits = graph.options[0][len(graph.edges) :].T, exits.copy()
    np.minimum.at(exits, sources, weights[len(graph.edges) :] + costs[targets])
    return _reweighted(
        weights, exits, costs.copy(), order, ends, failure_cost, _STALL * horizon, *links
    )


def arrival_chances(graph: NodeGraph, following: np.ndarray, costs: Values, ends: Mask) -> Values:
    """Return each node's chance of arriving, if the agent plans again wherever it lands."""
    return _chances(following, costs, _with_a_route(costs), ends, *_links(graph))


def _with_a_route(costs: Values) -> Indices:
    """Return those nodes, from the goal outwards."""
    return np.argsort(costs)[: np.count_nonzero(costs < NO_ROUTE)]


def _links(graph: NodeGraph) -> tuple[np.ndarray, ...]:
    """Return the edges and their outcomes, as both kernels take them."""
    *_, targets, first_edges = graph.arrays
    return first_edges, targets, *graph.stochastic_edges


def _plain_reweighted(*given: Any) -> Values:
    """Sweep all of the nodes at once, which takes more sweeps to reach the same values."""
    weights, exits, values, order, ends, failure_cost, stall = given[:7]
    first_edges, targets, first, landings, chances = given[7:]
    count, own = len(targets), weights[: len(targets)]
    sources = np.repeat(np.arange(len(values)), np.diff(first_edges))
    owners, routed = (
        np.repeat(np.arange(count), np.diff(first)),
        np.isin(np.arange(len(values)), order),
    )
    uncertainty, stalls = values // UNCERTAIN * UNCERTAIN, landings == sources[owners]
    fails = (landings < 0) & ~ends[(-1 - landings).clip(min=0)]
    fixed = own + np.bincount(owners, chances * (stalls * stall + fails * failure_cost), count)
    leaving = (1 - np.bincount(owners, chances * stalls, count)).clip(min=1e-9)
    moves, base = chances * ((landings >= 0) & ~stalls), uncertainty[sources]
    is_sure = np.diff(first) == 0
    for _ in range(_MOST_SWEEPS):
        after = (values[landings.clip(min=0)] - base[owners]).clip(0, failure_cost)
        totals = base + np.minimum(
            (fixed + np.bincount(owners, moves * after, count)) / leaving, own + failure_cost
        )
        onward, least = values[targets], exits.copy()
        counts = ~is_sure & routed[sources] & (onward < base + UNCERTAIN)
        np.minimum.at(
            least, sources, np.where(counts, totals, np.where(is_sure, own + onward, np.inf))
        )
        change = np.abs(least - values)[order] / (least - uncertainty + 1)[order]
        values[order] = least[order]
        if change.max() < 1e-6:
            break
    return np.append(
        np.where(counts, np.maximum(totals - onward, 1e-3 * own), own), weights[count:]
    )


@njit(plain=_plain_reweighted)
def _reweighted(
    weights: Values,
    exits: Values,
    values: Values,
    order: Indices,
    ends: Mask,
    failure_cost: float,
    stall: float,
    first_edges: Indices,
    targets: Indices,
    first: Indices,
    landings: Indices,
    chances: Values,
) -> Values:
    """Value iteration, from the goal outwards."""
    result = weights.copy()
    for _ in range(_MOST_SWEEPS):
        change = 0.0
        for node in order:
            # No stochastic edge changes how many uncertain moves a route needs.
            least, uncertainty = exits[node], values[node] // UNCERTAIN * UNCERTAIN
            for edge in range(first_edges[node], first_edges[node + 1]):
                total, onward = weights[edge], values[targets[edge]]
                if first[edge] == first[edge + 1]:
                    least = min(least, total + onward)
                    continue
                leaving = 1.0
                for row in range(first[edge], first[edge + 1]):
                    landing = landings[row]
                    if landing == node:
                        total, leaving = total + chances[row] * stall, leaving - chances[row]
                    elif landing >= 0:
                        total += chances[row] * min(
                            max(values[landing] - uncertainty, 0), failure_cost
                        )
                    elif not ends[-1 - landing]:
                        total += chances[row] * failure_cost
                total = min(total / max(leaving, 1e-9), weights[edge] + failure_cost)
                if onward < uncertainty + UNCERTAIN:
                    result[edge] = max(uncertainty + total - onward, 1e-3 * weights[edge])
                    least = min(least, uncertainty + total)
            change = max(change, abs(least - values[node]) / (least - uncertainty + 1))
            values[node] = least
        if change < 1e-5:
            break
    return result


@njit()
def _chances(
    following: np.ndarray,
    costs: Values,
    order: Indices,
    ends: Mask,
    first_edges: Indices,
    targets: Indices,
    first: Indices,
    landings: Indices,
    chances: Values,
) -> Values:
    found = np.zeros(len(costs))
    for _ in range(_MOST_SWEEPS):
        change = 0.0
        for node in order:
            total = 1.0 if following[node] >= len(costs) else found[following[node]]
            for edge in range(first_edges[node], first_edges[node + 1]):
                if targets[edge] == following[node] and first[edge] < first[edge + 1]:
                    total = 0.0
                    for row in range(first[edge], first[edge + 1]):
                        landing = landings[row]
                        if landing < 0:
                            total += chances[row] * ends[-1 - landing]
                        elif costs[landing] < costs[node] + UNCERTAIN / 2:
                            total += chances[row] * found[landing]
            change, found[node] = max(change, total - found[node]), total
        if change < 1e-6:
            break
    return found
