"""What has come of making for each edge's target. An edge with no record is sure."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gas_gym.utils.types import Floats, Indices


class StochasticEdges(NamedTuple):
    """Edge e's outcomes are rows `first[e]` up to `first[e + 1]`."""

    first: Indices
    landings: Indices
    chances: NDArray[np.float64]


@dataclass(frozen=True)
class Outcomes:
    moves: Indices = field(default_factory=lambda: np.empty((0, 3), np.int64))
    """Sorted (source, target, landing) rows. The landing is the target for an arrival, the source
    for a stall, and -1 - n for an episode that ends in failure at node n."""
    counts: Floats = field(default_factory=lambda: np.empty(0, np.float32))

    def __len__(self) -> int:
        return len(self.counts)

    def added(self, moves: Indices, counts: np.ndarray) -> "Outcomes":
        moves, kinds = np.unique(np.vstack([self.moves, moves]), axis=0, return_inverse=True)
        totals = np.bincount(kinds.ravel(), np.append(self.counts, counts), len(moves))
        return Outcomes(moves[totals > 0], totals[totals > 0].astype(np.float32))

    def by_edge(self, edges: Indices) -> StochasticEdges:
        """Return the chances for some sorted edges. Records of other edges are left out."""
        owners = find_edges(edges, self.moves[:, :2])
        landings, counts = self.moves[owners >= 0, 2], self.counts[owners >= 0]
        owners = owners[owners >= 0]
        chances = counts / np.bincount(owners, counts, len(edges))[owners]
        return StochasticEdges(
            np.searchsorted(owners, np.arange(len(edges) + 1)), landings, chances
        )


def find_edges(edges: Indices, wanted: Indices) -> Indices:
    """Return where each wanted pair stands among some sorted edges, or -1."""
    keys, sought = edges @ [2**31, 1], wanted @ [2**31, 1]
    found = np.searchsorted(keys, sought)
    return np.where(np.append(keys, -1)[found] == sought, found, -1)
