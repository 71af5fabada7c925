"""The graph as it stands now: what is avoided, and what costs and stalls have made dearer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gas_gym._kernels.lookup import Lookup
from gas_gym.graph.graph import UNCERTAIN, NodeGraph
from gas_gym.utils.types import Floats, Indices, Mask

# In horizons: how far apart a move is checked, and how far away an obstacle still matters.
_SPACING = 1 / 8
_RANGE = 2
# In horizons: how far round it a node stands for the states.
_TESTED = 0.6
_MOST_CHECKS = 16
_MOVES_AT_ONCE = 4096
# An edge costs this many times more right beside avoided states, and on the way out of them.
_WARINESS = 4
_ESCAPE = 100
# The first price of pressing on past a stall, in horizons, and its growth with each new stall.
_FIRST_PENALTY = 2.0
_PENALTY_GROWTH = 4.0
_HIGHEST_PENALTY = 3e4
# A node beside an obstacle, and not in it.
_TOUCHING = 1e-3
_IN_THE_OPEN = 1e9
# Near an edge that arrives less often than this, an aim keeps to its path.
_SAFE = 0.9
# However well a step is rewarded, it costs this share of its time.
_LEAST_PRICE = 0.05


class Spots(NamedTuple):
    """States, and their points in ψ."""

    states: Floats
    points: Floats

    def take(self, rows: Indices | Mask) -> "Spots":
        return Spots(self.states[rows], self.points[rows])


@dataclass(frozen=True)
class Zone:
    """States to keep out of: those that pass a test, or lie within `radius` of an example."""

    test: Callable[[Floats], Mask] | None = None
    examples: Floats | None = None
    """Points in ψ. Beside a test, they are some of the data's that pass it."""
    radius: float = 0.0
    cleared: Floats | None = None
    """For a test that was saved: how far round each example it is known to be false. The zone is
    then all that lies outside those balls, none of which is trusted past `radius`."""

    @cached_property
    def lookup(self) -> Lookup:
        assert self.examples is not None
        if self.cleared is None:
            return Lookup.over(self.examples)
        # On one more axis, a ball of any size is a slice of one of the full radius.
        heights = np.sqrt((self.radius**2 - self.cleared**2).clip(min=0)) + (self.cleared == 0)
        return Lookup.over(np.column_stack([self.examples, heights]))

    def holds(self, spots: Spots) -> Mask:
        if self.test is not None:
            return self.test(spots.states)
        if self.cleared is None:
            return self.lookup.nearest(spots.points, self.radius)[0] >= 0
        return self.lookup.nearest(np.pad(spots.points, ((0, 0), (0, 1))), self.radius)[0] < 0

    def near_nodes(self) -> "Zone":
        """Return the zone with a saved test trusted only right beside its nodes."""
        return (
            self if self.cleared is None else replace(self, radius=self.radius * _TESTED / _RANGE)
        )

    def crossings(
        self, starts: Spots, ends: Spots, graph: NodeGraph, horizon: float
    ) -> tuple[Indices, Floats]:
        """Check straight moves between their ends. Returns each hit's move, and its point."""
        lengths = np.linalg.norm(ends.points - starts.points, axis=1)
        checks = np.ceil(lengths / (_SPACING * horizon)).clip(1, _MOST_CHECKS).astype(np.int64)
        moves = np.repeat(np.arange(len(checks)), checks)
        shares = (np.arange(len(moves)) - (checks.cumsum() - checks)[moves] + 0.5) / checks[moves]
        states, points = (
            start[moves] + shares[:, None].astype(np.float32) * (end - start)[moves]
            for start, end in zip(starts, ends, strict=True)
        )
        # A test may use a cell's number as an index.
        states[:, graph.whole_columns] = states[:, graph.whole_columns].round()
        hits = self.holds(Spots(states, points))
        return moves[hits], points[hits]


class Blockage(NamedTuple):
    """What a zone does to a graph."""

    zone: Zone
    closed: Mask
    """For each of the graph's `options`."""
    clearance: Floats
    tested: Indices
    """Those options, as pairs of nodes."""
    price: float | None = None
    """If set, nothing is closed: each step there costs this many more."""

    @property
    def moves(self) -> Indices:
        return self.tested[self.closed]

    @classmethod
    def of(
        cls, zone: Zone, graph: NodeGraph, horizon: float, price: float | None = None
    ) -> "Blockage":
        nodes, count = Spots(graph.states, graph.nodes), len(graph.nodes)
        inside = zone.holds(nodes)
        keys, kinds = np.unique(np.sort(graph.options[0]) @ [count, 1], return_inverse=True)
        first, second = np.divmod(keys, count)
        closed, hits = inside[first] | inside[second], [graph.nodes[inside]]
        jumps = np.isin(first, graph.teleports) | np.isin(second, graph.teleports)
        unsure = np.flatnonzero(~(inside[first] & inside[second]) & ~jumps)
        for rows in np.split(unsure, range(_MOVES_AT_ONCE, len(unsure), _MOVES_AT_ONCE)):
            ends = nodes.take(first[rows]), nodes.take(second[rows])
            moves, points = zone.crossings(*ends, graph, horizon)
            closed[rows[moves]] = True
            hits.append(points)
        if zone.test is not None or zone.cleared is not None:
            gaps = _gaps(graph.nodes, np.concatenate(hits), horizon) - _SPACING * horizon
        else:
            farthest = zone.radius + _RANGE * horizon
            gaps = zone.lookup.nearest(graph.nodes, farthest)[1] - zone.radius
        clearance = np.where(inside, 0, gaps.clip(_TOUCHING, _IN_THE_OPEN)).astype(np.float32)
        return cls(zone, closed[kinds], clearance, graph.options[0], price)

    @classmethod
    def without_test(
        cls,
        moves: Indices,
        clearance: Floats,
        cleared: Floats,
        price: float | None,
        graph: NodeGraph,
        horizon: float,
    ) -> "Blockage":
        """Close again what a test once closed. A file holds no code, so the test is gone."""
        keys, edges = [len(graph.nodes), 1], graph.options[0]
        closed = np.isin(edges @ keys, moves @ keys)
        zone = Zone(None, graph.nodes, _RANGE * horizon, cleared)
        return cls(zone, closed, clearance, edges, price)

    def cleared(self, graph: NodeGraph, horizon: float) -> Floats:
        """Return how far round each node a test is known to be false, for when it is gone."""
        zone = self.zone
        assert zone.examples is not None
        if zone.cleared is not None:
            return zone.cleared if np.array_equal(zone.examples, graph.nodes) else self.clearance
        gaps = _gaps(graph.nodes, zone.examples, horizon) - _SPACING * horizon
        return np.minimum(self.clearance, gaps.clip(min=_TOUCHING))

    def on(self, graph: NodeGraph, horizon: float, zone: Zone, kept: int) -> "Blockage":
        """Return what `zone` does to another graph, whose first `kept` nodes are the old ones."""
        if zone.cleared is None:
            return self.of(zone, graph, horizon, self.price)
        new = self.of(zone.near_nodes(), graph, horizon, self.price)
        keys, edges = [len(graph.nodes), 1], graph.options[0]
        known = np.isin(edges @ keys, self.tested @ keys) & (kept > 0)
        closed = np.where(known, np.isin(edges @ keys, self.moves @ keys), new.closed)
        clearance = np.append(self.clearance[:kept], new.clearance[kept:])
        closed |= (clearance[edges] == 0).any(axis=1)
        assert zone.examples is not None
        gaps = _gaps(zone.examples, graph.nodes[clearance == 0], horizon)
        zone = replace(zone, cleared=np.minimum(zone.cleared, gaps))
        return Blockage(zone, closed, clearance, edges, self.price)


def _gaps(nodes: Floats, points: Floats, horizon: float) -> Floats:
    if not len(points):
        return np.full(len(nodes), np.inf, np.float32)
    return Lookup.over(points).nearest(nodes, _RANGE * horizon)[1]


def _risky(graph: NodeGraph) -> Mask:
    return np.isin(np.arange(len(graph.nodes)), graph.edges[graph.chances < _SAFE, 0])


@dataclass(frozen=True)
class EdgeCosts:
    graph: NodeGraph
    horizon: float
    weights: NDArray[np.float64]
    """What each of the graph's `options` costs: infinity if it is closed."""
    clearance: Floats
    """How far from each node an aim may leave the path. It is 0 at an avoided node."""
    zones: tuple[Zone, ...]
    to_leave: Mask
    """The nodes at which an agent with no route must not wait."""

    @classmethod
    def of(
        cls,
        graph: NodeGraph,
        horizon: float,
        changes: Sequence[Blockage] = (),
        cost_weight: float = 0.0,
        margin: float = 0.0,
    ) -> "EdgeCosts":
        """Within `margin` of what is avoided, routes only lead away from it."""
        edges, weights = graph.options
        surcharges = [each.price * each.closed for each in changes if each.price is not None]
        if cost_weight:
            surcharges.append(cost_weight * graph.option_rates)
        if surcharges:
            factors = (1 + np.sum(surcharges, axis=0)).clip(min=_LEAST_PRICE)
            own = weights % UNCERTAIN
            # No price may make a route look as if it did not exist.
            weights = weights - own + (own * factors).clip(max=_HIGHEST_PENALTY)
        clearance = np.full(len(graph.nodes), _IN_THE_OPEN, np.float32)
        blockages = [each for each in changes if each.price is None]
        zones, to_leave = tuple(each.zone for each in blockages), clearance == 0
        if blockages:
            clearance = np.min([each.clearance for each in blockages], axis=0)
            closed = np.any([each.closed for each in blockages], axis=0)
            lengths, to_leave = graph.option_lengths, clearance <= margin
            if margin and to_leave.any():
                closed |= to_leave[edges[:, 1]] & (np.diff(clearance[edges])[:, 0] <= 0)
                zones += (Zone(None, graph.nodes[to_leave], horizon / 2),)
            nearness = (1 - clearance[edges].min(axis=1) / horizon).clip(min=0)
            weights = np.where(
                clearance[edges[:, 0]] == 0,
                weights + _ESCAPE * lengths,
                np.where(closed, np.inf, weights + _WARINESS * nearness * lengths),
            )
        # A short cut must not lead through what the route goes round.
        for each in changes:
            clearance = np.minimum(clearance, each.clearance.clip(min=_TOUCHING))
        if len(graph.outcomes):
            gaps = _gaps(graph.nodes, graph.nodes[_risky(graph)], horizon)
            clearance = np.minimum(clearance, gaps.clip(min=_TOUCHING))
        return cls(graph, horizon, weights, clearance, zones, to_leave)

    @cached_property
    def risky(self) -> Mask:
        return _risky(self.graph)

    def avoids(self, spots: Spots) -> Mask:
        found = np.zeros(len(spots.points), bool)
        for zone in self.zones:
            found |= zone.holds(spots)
        return found

    def blocks(self, nodes: Indices, ends: Spots) -> Mask:
        """Return whether going straight from each node to each end meets an avoided state."""
        found = (self.clearance[nodes] == 0) | self.avoids(ends)
        starts = Spots(self.graph.states[nodes], self.graph.nodes[nodes])
        for zone in self.zones:
            found[zone.crossings(starts, ends, self.graph, self.horizon)[0]] = True
        return found

    def after(self, stalls: Floats) -> "EdgeCosts":
        """Put a penalty on pressing on from each stall. A row is its point, heading and level.

        Whatever holds an agent up is wider than one edge, so every edge that makes headway there
        pays. Going back stays free.
        """
        nodes, edges, horizon = self.graph.nodes, self.graph.options[0], self.horizon
        penalties, clearance = np.zeros(len(edges)), self.clearance
        for stall in stalls:
            (point, heading), level = np.split(stall[:-1], 2), min(float(stall[-1]), 32)
            radius = horizon * min(0.75 + level / 4, _RANGE)
            offsets = nodes - point
            gaps = np.linalg.norm(offsets, axis=1)
            near = np.flatnonzero((gaps <= radius)[edges].any(axis=1))
            headway = np.diff((offsets @ heading).clip(0, horizon)[edges[near]])[:, 0] / horizon
            penalty = min(
                _FIRST_PENALTY * horizon * _PENALTY_GROWTH ** (level - 1), _HIGHEST_PENALTY
            )
            penalties[near] = np.maximum(penalties[near], penalty * headway)
            clearance = np.minimum(clearance, (gaps - radius).clip(min=_TOUCHING))
        return replace(self, weights=self.weights + penalties, clearance=clearance)
