"""Counting the moves that the data makes between nodes, and which of them become edges."""

from dataclasses import dataclass

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym.graph.graph import edge_lengths
from gas_gym.utils.types import Floats, Indices

# With this many visits to both ends, a move that was never seen cannot be made.
_WELL_KNOWN = 10
# With this many moves one way and none back, the way back is closed.
_ONE_WAY = 3
# Getting there by a longer way than this, relative to the distance, is going round something.
_DETOUR = 1.6
_MAX_VISITS_AHEAD = 64
# What a route pays, in horizons, for each factor of e by which a move is unlikely.
_SURPRISE = 1.5
_PLENTY_OF_MOVES = 30


@dataclass(frozen=True)
class Traffic:
    """How often trajectories visit each node, and go from one node to another."""

    visits: Indices
    keys: Indices
    """Sorted; a move from i to j has the key i * nodes + j."""
    counts: Indices
    direct: Indices
    """The keys of the moves that were made with no other node in between."""

    @classmethod
    def count(
        cls, labels: Indices, episode_ends: Indices, nodes: Floats, reach: float
    ) -> "Traffic":
        """Follow each trajectory from each node it visits until it has walked `reach`."""
        path, hops = _visits(labels, episode_ends, nodes)
        visits = np.bincount(path, minlength=len(nodes))
        keys, counts, direct = _count(path, hops, visits, nodes, reach).T
        order = np.argsort(keys)
        return cls(visits, keys[order], counts[order], keys[direct > 0])

    def moves(self, sources: Indices, targets: Indices) -> Indices:
        """Return how often each move was made."""
        wanted = sources * len(self.visits) + targets
        found = np.searchsorted(self.keys, wanted)
        return np.append(self.counts, 0)[found] * (np.append(self.keys, -1)[found] == wanted)


@njit()
def _visits(labels: Indices, episode_ends: Indices, nodes: Floats) -> tuple[Indices, Floats]:
    """Return the nodes in the order of their visits, and the hop to each: -1 to a first one."""
    path, hops = np.empty(len(labels), np.int64), np.empty(len(labels), np.float32)
    count = start = 0
    for end in episode_ends:
        last = -1
        for label in labels[start:end]:
            if label >= 0 and label != last:
                hop = np.sqrt(squared_distance(nodes, last, nodes, label)) if last >= 0 else -1
                path[count], hops[count], last, count = label, hop, label, count + 1
        start = end
    return path[:count], hops[:count]


@njit()
def _count(path: Indices, hops: Floats, visits: Indices, nodes: Floats, reach: float) -> Indices:
    """Return (key, count, whether ever direct) for each move, taking one source at a time."""
    size = len(nodes)
    places, by_node = np.cumsum(visits) - visits, np.empty(len(path), np.int64)
    for visit, node in enumerate(path):
        by_node[places[node]] = visit
        places[node] += 1
    slots, counted_for, moves = np.full(size, -1), np.full(size, -1), [0][:0]
    for source in range(size):
        first = len(moves)
        for visit in by_node[places[source] - visits[source] : places[source]]:
            walked = 0.0
            for later in range(visit + 1, min(len(path), visit + _MAX_VISITS_AHEAD)):
                target, is_next = path[later], later == visit + 1
                walked += hops[later]
                if hops[later] < 0 or target == source or (walked > reach and not is_next):
                    break
                gap = np.sqrt(squared_distance(nodes, source, nodes, target))
                if walked <= _DETOUR * gap and counted_for[target] != visit:
                    counted_for[target] = visit
                    if slots[target] < first:
                        slots[target] = len(moves)
                        for value in (source * size + target, 0, 0):
                            moves.append(value)
                    moves[slots[target] + 1] += 1
                    moves[slots[target] + 2] |= is_next
    return np.array(moves, np.int64).reshape(-1, 3)


def observed_edges(nearby: Indices, traffic: Traffic) -> Indices:
    """Return the moves that the data shows, and `nearby` ones where it is too thin to object."""
    size = len(traffic.visits)
    keys = np.sort(np.concatenate([nearby @ [size, 1], traffic.direct]))
    sources, targets = np.divmod(keys[np.diff(keys, prepend=-1) > 0], size)
    there, back = traffic.moves(sources, targets), traffic.moves(targets, sources)
    known = np.minimum(traffic.visits[sources], traffic.visits[targets]) >= _WELL_KNOWN
    keep = (there > 0) | (~known & (back < _ONE_WAY))
    return np.stack([sources, targets], axis=1)[keep]


def _trust(there: Indices, back: Indices) -> float:
    """Return how much the counts of moves are worth. Few, from a random walk, are mostly luck."""
    total = (there + back).astype(np.float64)
    # 0 if each move's direction is a coin toss, 1 if every edge is only ever used one way.
    habit = (np.square(there - back) - total).sum() / max((total * (total - 1)).sum(), 1)
    plenty = there.sum() / max(len(there), 1) / _PLENTY_OF_MOVES
    return float(np.clip(max(2 * habit, plenty), 0.2, 1))


def edge_weights(nodes: Floats, edges: Indices, traffic: Traffic, horizon: float) -> Floats:
    """Routes prefer short, usual moves: the policy knows those."""
    lengths, support = edge_lengths(nodes, edges), traffic.moves(*edges.T)
    price = _SURPRISE * horizon * _trust(support, traffic.moves(*edges.T[::-1]))
    chance = (support + 0.05) / (traffic.visits[edges[:, 0]] + 1)
    return lengths * np.maximum(1, lengths / horizon) - price * np.log(chance)
