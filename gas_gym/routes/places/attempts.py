"""Reading recorded steps as attempts at edges, to learn their outcomes and their costs.

The data does not say where it was making for. Its actions do: a step counts for the edges that it
runs beside, and that such an action usually moves along there.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gas_gym._kernels.neighbours import nearest_within
from gas_gym.graph.graph import NodeGraph, components, unit
from gas_gym.utils.types import Floats, Indices, Mask

# What came of a step. The last row of an episode has no step.
MOVED, LAST, JUMPED, FAILED, STALLED = range(5)

# In horizons: how far beside an edge a step still counts.
_WIDTH = 0.25
_NEAREST_STEPS = 10
# A step counts by this power of its heading's cosine, and a little whatever its heading.
_SHARPNESS, _ANY_HEADING = 8, 0.01
# The agent spends what the data's fast steps do.
_SPEED_POWER = 4
# Each edge is taken to have been passed this often already, so that one failure is no certainty.
_PRIOR_PASSES = 0.5
_LEAST_RISK = 0.002
_ROWS_PER_NODE = 1000
_FEWEST_JUMPS = 3
_GUESS_PRICE = 2


class Steps(NamedTuple):
    """The data's rows, each with the step that follows it."""

    points: Floats
    states: Floats
    actions: np.ndarray
    """As vectors, with a choice one-hot."""
    kinds: np.ndarray
    costs: Floats | None
    aims: dict[int, Floats]
    """The point that some rows are known to have made for."""


class _Tally(NamedTuple):
    """What the steps say of one edge."""

    landings: Indices
    counts: np.ndarray
    rate: float


def with_attempts(
    graph: NodeGraph, steps: Steps, horizon: float, shares: Floats, *, exact: bool
) -> NodeGraph:
    """Add what the steps show to the graph's outcomes and costs.

    Args:
        shares: For each node, how much the steps count beside the costs that the graph has.
        exact: Whether every state is a node and every action a choice, so that nothing need be
            guessed.
    """
    if not (exact or steps.costs is not None or len(graph.outcomes) or (steps.kinds > LAST).any()):
        return graph
    graph = _with_ways_back(graph, steps.points[steps.kinds == JUMPED])
    reader = (_Choices if exact else _Headings)(graph, steps, horizon)
    known, moves, counts = np.diff(graph.stochastic_edges.first) > 0, [], []
    rates = np.full(len(graph.edges), np.nan, np.float32)
    for edge, tally in reader.tallies():
        source, target = graph.edges[edge]
        rates[edge], lost = tally.rate, tally.counts[tally.landings != target].sum()
        if known[edge] or lost > _LEAST_RISK * tally.counts.sum():
            moves += [(source, target, landing) for landing in tally.landings]
            counts += list(tally.counts)
    outcomes = graph.outcomes.added(np.array(moves, np.int64).reshape(-1, 3), np.array(counts))
    graph = replace(graph, outcomes=outcomes)
    if steps.costs is not None:
        if graph.rates is not None:
            rates = graph.rates + shares[graph.edges[:, 0]] * np.nan_to_num(rates - graph.rates)
        usual = steps.costs[steps.kinds != LAST].mean()
        graph = replace(graph, rates=np.nan_to_num(rates, nan=usual))
    return reader.with_teleports(graph) if isinstance(reader, _Headings) else graph


def _with_ways_back(graph: NodeGraph, jumps: Floats) -> NodeGraph:
    """Assume a way back from where every recorded trip ends in a teleport."""
    if not len(jumps):
        return graph
    walked = ~np.isin(graph.edges, graph.teleports).any(axis=1)
    edges, count = graph.edges[walked], len(graph.nodes)
    parts = components(count, edges, "strong")
    entrances = np.bincount(graph.lookup.nearest(jumps)[0], minlength=count) >= _FEWEST_JUMPS
    funnel = _leading_to(entrances, edges) & ~_leading_to(
        parts == np.bincount(parts).argmax(), edges
    )
    final = funnel[edges[:, 1]] & (parts[edges[:, 0]] != parts[edges[:, 1]])
    weights = _GUESS_PRICE * graph.weights[walked][final]
    return graph.with_edges(edges[final, ::-1], weights, np.zeros(len(weights), np.int64))


def _leading_to(nodes: Mask, edges: Indices) -> Mask:
    nodes = nodes.copy()
    while (new := nodes[edges[:, 1]] & ~nodes[edges[:, 0]]).any():
        nodes[edges[new, 0]] = True
    return nodes


class _Reader:
    def __init__(self, graph: NodeGraph, steps: Steps, horizon: float) -> None:
        self.graph, self.steps, self.horizon = graph, steps, horizon
        real = np.setdiff1d(np.arange(len(graph.nodes)), graph.teleports)
        labels = np.append(real, -1)[nearest_within(steps.points, graph.nodes[real], horizon)]
        following = np.append(labels[1:], -1)
        # A jump to where there is no node is as good as a failure.
        lost = (steps.kinds == FAILED) | (following < 0)
        self.landings = np.where(lost, -1 - np.where(following < 0, labels, following), following)
        self.labels = np.where(steps.kinds == LAST, -1, labels)
        self._order = np.argsort(self.labels, kind="stable")
        self._bounds = np.searchsorted(self.labels[self._order], np.arange(len(graph.nodes) + 1))

    def rows_at(self, node: int) -> Indices:
        return self._order[self._bounds[node] : self._bounds[node + 1]]

    def edges_from(self, node: int) -> Indices:
        return np.arange(*self.graph.first_edges[node : node + 2])


class _Choices(_Reader):
    """Making for a node is taking the action that most often leads there."""

    def tallies(self) -> Iterator[tuple[int, _Tally]]:
        graph, steps = self.graph, self.steps
        for node in range(len(graph.nodes)):
            rows = self.rows_at(node)
            rows = rows[(steps.states[rows] == graph.states[node]).all(axis=1)]
            if not len(rows):
                continue
            choices = np.unique(steps.actions[rows], axis=0, return_inverse=True)[1].ravel()
            taken, landings = np.bincount(choices), self.landings[rows]
            places = np.where(landings < 0, -1 - landings, landings)
            for edge in self.edges_from(node):
                target = graph.edges[edge, 1]
                gaps = np.linalg.norm(graph.nodes[places] - graph.nodes[target], axis=1)
                merits = np.bincount(choices, (places == target) - 1e-3 * gaps) / (taken + 0.5)
                own = choices == merits.argmax()
                found, counts = np.unique(landings[own], return_counts=True)
                # An action that always does the same is the policy's business, not chance.
                found = found if len(found) > 1 or found[0] < 0 else np.array([target])
                rate = np.nan if steps.costs is None else float(steps.costs[rows[own]].mean())
                yield edge, _Tally(found, counts, rate)


class _Headings(_Reader):
    """Failures come at a rate for each unit of progress, which depends on the place and heading."""

    def __init__(self, graph: NodeGraph, steps: Steps, horizon: float) -> None:
        super().__init__(graph, steps, horizon)
        self._intents: dict[int, tuple[Indices, Floats, Floats]] = {}

    def tallies(self) -> Iterator[tuple[int, _Tally]]:
        graph, steps = self.graph, self.steps
        wanted = np.full(len(graph.nodes), steps.costs is not None)
        wanted[self.labels[(steps.kinds > LAST) & (self.labels >= 0)]] = True
        wanted[graph.edges[wanted[graph.edges[:, 1]], 0]] = True
        wanted[graph.outcomes.moves[:, 0]], wanted[graph.teleports] = True, False
        for node in np.flatnonzero(wanted).tolist():
            edges = self.edges_from(node)
            edges = edges[~np.isin(graph.edges[edges, 1], graph.teleports)]
            targets = graph.edges[edges, 1]
            tallies = self._towards(node, targets, graph.nodes[targets])
            yield from zip(edges, tallies, strict=False)

    def _steps_at(self, node: int) -> tuple[Indices, Floats, Floats]:
        """Return a node's rows, the move that each should have made, and the one that it did."""
        if node not in self._intents:
            steps, rows = self.steps, self.rows_at(node)
            if len(rows) > _ROWS_PER_NODE:
                rows = np.random.default_rng(node).choice(rows, _ROWS_PER_NODE, replace=False)
            points, jumped = steps.points[rows], steps.kinds[rows] == JUMPED
            goes_on: Mask = ~np.isin(steps.kinds[rows - 1], (LAST, JUMPED))
            last = (points - steps.points[rows - 1]) * goes_on[:, None]
            terms = np.column_stack([steps.actions[rows], last, np.ones(len(rows))])
            made, fitted = steps.points[rows + 1] - points, terms[~jumped]
            squares = fitted.T @ fitted + np.eye(terms.shape[1])
            intents = (terms @ np.linalg.solve(squares, fitted.T @ made[~jumped])).astype("f4")
            made[jumped] = intents[jumped]
            for index in np.flatnonzero(np.isin(rows, list(steps.aims))):
                intents[index] = steps.aims[rows[index]] - points[index]
            self._intents[node] = rows, unit(intents), made
        return self._intents[node]

    def _towards(self, node: int, targets: Indices, ends: Floats) -> Iterator[_Tally]:
        """Yield a tally for the way from a node to each of some points, if it has data."""
        steps, start = self.steps, self.graph.nodes[node]
        nearby = np.union1d(self.graph.edges[self.edges_from(node), 1], node)
        rows, intents, made = map(np.concatenate, zip(*map(self._steps_at, nearby), strict=True))
        if not len(rows):
            return
        ways, lengths = unit(ends - start).T, np.linalg.norm(ends - start, axis=1)
        offsets = steps.points[rows] - start
        along = offsets @ ways
        gaps = np.square(offsets).sum(axis=1)[:, None] - np.square(along)
        gaps += np.square(along - along.clip(0, lengths))
        # With many poses at each place, even the nearest steps lie some way off.
        usual = np.sort(gaps, axis=0)[:_NEAREST_STEPS][-1].clip(max=(self.horizon / 2) ** 2)
        beside = np.exp(-(gaps - usual).clip(min=0) / (2 * (_WIDTH * self.horizon) ** 2))
        aimed, progress = beside * (intents @ ways).clip(min=0) ** _SHARPNESS, made @ ways
        walked = (aimed * progress).sum(axis=0).clip(min=0)
        walked += _ANY_HEADING * np.linalg.norm(made, axis=1) @ beside
        passes = walked / lengths.clip(min=1e-3) + _PRIOR_PASSES
        weights, rates = aimed + _ANY_HEADING * beside, np.full(len(ends), np.nan)
        if steps.costs is not None:
            shares = aimed * progress.clip(min=0) ** _SPEED_POWER + 1e-6 * weights + 1e-30
            rates = steps.costs[rows] @ shares / shares.sum(axis=0)
        kinds = steps.kinds[rows]
        landings = np.where(kinds == STALLED, node, self.landings[rows])[kinds > LAST]
        found, groups = np.unique(landings, return_inverse=True)
        for index, own in enumerate(weights[kinds > LAST].T):
            hazards = np.bincount(groups, own, len(found)) / passes[index]
            sure = np.exp(-hazards.sum())
            chances = np.append(hazards * (1 - sure) / max(hazards.sum(), 1e-30), sure)
            kept = chances > _LEAST_RISK / 10
            places = np.append(found, targets[index])
            yield _Tally(places[kept], chances[kept] * passes[index], rates[index])

    def with_teleports(self, graph: NodeGraph) -> NodeGraph:
        """Add a node beyond each place where pressing on makes the state jump.

        Its edges lead to where the jumps land. A route can then use them, and has a point to aim at
        until the jump happens.
        """
        steps, horizon = self.steps, self.horizon
        jumps = np.flatnonzero((steps.kinds == JUMPED) & (self.labels >= 0))
        entrances = np.flatnonzero(np.bincount(self.labels[jumps]) >= _FEWEST_JUMPS)
        served = graph.edges[np.isin(graph.edges[:, 1], graph.teleports), 0]
        for node in np.setdiff1d(entrances, served):
            rows, intents, _ = self._steps_at(node)
            if not (own := steps.kinds[rows] == JUMPED).any():
                continue
            origin, heading = steps.points[rows[own]].mean(axis=0), unit(intents[own].sum(axis=0))
            beyond = origin + horizon * np.array([[1], [0.75], [0.5]], np.float32) * heading
            point = beyond[self.graph.lookup.nearest(beyond)[1].argmax()]
            (tally,) = self._towards(node, np.array([node]), point[None])
            near = jumps[np.linalg.norm(steps.points[jumps] - origin, axis=1) <= 2 * horizon]
            if tally.counts[tally.landings != node].sum() > tally.counts.sum() / 2 and len(near):
                state = steps.states[rows[own][0]]
                graph = _with_teleport(graph, node, point, state, self.landings[near])
        return graph


def _with_teleport(
    graph: NodeGraph, entrance: int, point: Floats, state: Floats, landings: Indices
) -> NodeGraph:
    teleport, (found, counts) = len(graph.nodes), np.unique(landings, return_counts=True)
    exits = found[found >= 0]
    edges = np.array([(entrance, teleport), *((teleport, each) for each in exits)])
    weights = np.append(np.linalg.norm(point - graph.nodes[entrance]) + 1, np.ones(len(exits)))
    moves = np.array([(teleport, each, landing) for each in exits for landing in found], np.int64)
    graph = replace(
        graph,
        nodes=np.vstack([graph.nodes, point], dtype=np.float32),
        states=np.vstack([graph.states, state]),
        outcomes=graph.outcomes.added(moves.reshape(-1, 3), np.tile(counts, len(exits))),
        teleports=np.append(graph.teleports, teleport),
    )
    return graph.with_edges(edges, weights, np.append(counts.sum(), counts[found >= 0]))
