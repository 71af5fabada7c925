"""Which nodes to join: the paper's nearby pairs, or the moves that the data shows."""

from dataclasses import dataclass

import numpy as np
from numba import njit, types
from numba.typed import Dict

from gas_gym.planning.neighbours import Floats, Indices, pairs_within, squared_distance

# A move seen this rarely beside its reverse is an accident of where the clusters end.
_STRAY_SHARE = 0.05
# With this many visits to both ends, a move that was never seen cannot be made.
_WELL_KNOWN = 10
# With this many moves one way and none back, the way back is closed.
_ONE_WAY = 3
# How many returns must be missing before a node is taken to lie across a one-way passage.
_MISSING_RETURNS = 5.0
_MAX_VISITS_AHEAD = 64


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
        """Follow each trajectory from each node it visits until it is `reach` away."""
        visits, keys, counts, direct = _count(labels, episode_ends, nodes, reach)
        order = np.argsort(keys)
        return cls(visits, keys[order], counts[order], keys[direct])

    def moves(self, sources: Indices, targets: Indices) -> Indices:
        """Return how often each move was made."""
        wanted = sources * len(self.visits) + targets
        found = np.searchsorted(self.keys, wanted)
        return np.append(self.counts, 0)[found] * (np.append(self.keys, -1)[found] == wanted)


@njit(cache=True)
def _count(
    labels: Indices, episode_ends: Indices, nodes: Floats, reach: float
) -> tuple[Indices, Indices, Indices, np.ndarray]:
    size = len(nodes)
    visits, counted_for = np.zeros(size, np.int64), np.full(size, -1)
    # Twice the count, plus 1 if the move was ever direct.
    tally = Dict.empty(types.int64, types.int64)
    path, start = np.empty(len(labels), np.int64), 0
    for end in episode_ends:
        length = 0
        for label in labels[start:end]:
            if label >= 0 and (length == 0 or path[length - 1] != label):
                path[length], length = label, length + 1
        for visit in range(length):
            source = path[visit]
            visits[source] += 1
            for later in range(visit + 1, min(length, visit + _MAX_VISITS_AHEAD)):
                target, is_next = path[later], later == visit + 1
                beyond = squared_distance(nodes, source, nodes, target) > reach * reach
                if target == source or (beyond and not is_next):
                    break
                if counted_for[target] != start + visit:
                    counted_for[target] = start + visit
                    key = source * size + target
                    tally[key] = (tally.get(key, 0) + 2) | is_next
        start = end
    keys, values = np.empty(len(tally), np.int64), np.empty(len(tally), np.int64)
    for index, (key, value) in enumerate(tally.items()):
        keys[index], values[index] = key, value
    return visits, keys, values // 2, values % 2 == 1


def nearby_edges(nodes: Floats, horizon: float) -> Indices:
    """Return an edge each way between nodes within `horizon`, shape (edges, 2)."""
    pairs = pairs_within(nodes, horizon)
    return np.concatenate([pairs, pairs[:, ::-1]])


def observed_edges(nodes: Floats, traffic: Traffic, horizon: float) -> Indices:
    """Return the moves that the data shows, and nearby ones where it is too thin to object."""
    nearby = nearby_edges(nodes, horizon) @ [len(nodes), 1]
    sources, targets = np.divmod(np.union1d(nearby, traffic.direct), len(nodes))
    there, back = traffic.moves(sources, targets), traffic.moves(targets, sources)
    known = np.minimum(traffic.visits[sources], traffic.visits[targets]) >= _WELL_KNOWN
    keep = np.where(there > 0, there > _STRAY_SHARE * back, ~known & (back < _ONE_WAY))
    edges = np.stack([sources, targets], axis=1)[keep]
    return edges[~_leaks(edges, nodes, traffic)]


def _leaks(edges: Indices, nodes: Floats, traffic: Traffic) -> np.ndarray:
    """Mark the edges that would carry a route backwards through a one-way passage.

    A node that lies across such a passage is entered and left on both sides, so each of its edges
    is real, yet no trajectory ever goes through it from below to above. It keeps only the edges
    that go with the flow.
    """
    leaks = np.zeros(len(edges), bool)
    across = np.zeros(len(nodes), bool)
    splits = np.arange(len(nodes) + 1)
    by_target = np.argsort(edges[:, 1], kind="stable")
    outs, ins = np.searchsorted(edges[:, 0], splits), np.searchsorted(edges[by_target, 1], splits)
    made = traffic.moves(edges[:, 0], edges[:, 1])
    flows = np.zeros(len(nodes))
    for node in np.flatnonzero(traffic.visits >= _WELL_KNOWN):
        entering, leaving = by_target[ins[node] : ins[node + 1]], np.arange(*outs[node : node + 2])
        below, above = edges[entering, :1], edges[leaving, 1][None]
        expected = np.outer(made[entering], made[leaving]) / traffic.visits[node]
        inward, outward = nodes[node] - nodes[below[:, 0]], nodes[above[0]] - nodes[node]
        through = (
            (expected >= _MISSING_RETURNS)
            & (inward @ outward.T > 0)
            & (traffic.moves(below, above) == 0)
            & (traffic.moves(above, below) >= _MISSING_RETURNS)
        )
        across[node] = through.any()
        leaks[entering[through.any(axis=1)]] = leaks[leaving[through.any(axis=0)]] = True
    print("across", across.sum())
    return leaks | across[edges].all(axis=1)
