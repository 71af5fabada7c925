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
# Getting there by a longer way than this, relative to the distance, is going round something.
_DETOUR = 1.6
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
        """Follow each trajectory from each node it visits until it has walked `reach`."""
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
            source, walked = path[visit], 0.0
            visits[source] += 1
            for later in range(visit + 1, min(length, visit + _MAX_VISITS_AHEAD)):
                target, is_next = path[later], later == visit + 1
                walked += np.sqrt(squared_distance(nodes, path[later - 1], nodes, target))
                if target == source or (walked > reach and not is_next):
                    break
                straight = walked <= _DETOUR * np.sqrt(
                    squared_distance(nodes, source, nodes, target)
                )
                if straight and counted_for[target] != start + visit:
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
    return np.stack([sources, targets], axis=1)[keep]
