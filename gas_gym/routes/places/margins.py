"""Making routes keep their distance from obstacles, which show only as the data's outline.

A shortest path grazes every corner, and an aim ahead on it then cuts through. Places here are the
state's few widest inputs, in steps.
"""

from dataclasses import replace

import numpy as np

from gas_gym._kernels.lookup import Lookup
from gas_gym.graph.graph import NodeGraph
from gas_gym.utils.types import Floats, Indices

# In steps.
_MARGIN, _LAG = 3.0, 2
_PROBES = 16
_EXPOSURE_PRICE, _WALL_PRICE = 30, 3000


def with_margins(graph: NodeGraph, node_places: Floats, places: Floats) -> NodeGraph:
    """Price each node by how much of the ground round it the data leaves empty."""
    ways = np.random.default_rng(0).normal(size=(_PROBES, places.shape[1]))
    ways *= _MARGIN / np.linalg.norm(ways, axis=1, keepdims=True)
    probes = (node_places[:, None] + np.vstack([ways, -ways])).reshape(-1, places.shape[1])
    gaps = Lookup.over(places).nearest(probes, _MARGIN)[1].clip(max=_MARGIN)
    exposure = gaps.reshape(len(node_places), -1).mean(axis=1) / _MARGIN
    excess = (exposure - np.quantile(exposure, 0.1)).clip(min=0)
    return _dearer(graph, _EXPOSURE_PRICE * excess[graph.edges].mean(axis=1))


def with_thin_walls(graph: NodeGraph, places: Floats, labels: Indices, rows: Indices) -> NodeGraph:
    """Price the nodes that trajectories leave on the side that they came from.

    A wall with no thickness leaves no gap, and a node on it holds states from both sides, so each
    of its edges is real. `labels` are the nodes of `rows`, which lie well inside their episodes.
    """
    count = np.bincount(labels, minlength=len(graph.nodes)).clip(min=1)

    def means(values: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(count), *values.shape[1:]))
        np.add.at(totals, labels, values)
        return (totals.T / count).T

    before, after = (
        each - means(each)[labels] for each in (places[rows - _LAG], places[rows + _LAG])
    )
    shared = means(before[:, :, None] * after[:, None])
    spread = means(before[:, :, None] * before[:, None] + after[:, :, None] * after[:, None])
    # The highest correlation, along any direction, between where a visit comes from and goes to.
    ratios = np.linalg.solve(spread + np.eye(places.shape[1]), shared + shared.swapaxes(1, 2))
    correlation = np.linalg.eigvals(ratios).real.max(axis=1)
    excess = (correlation - np.median(correlation)).clip(min=0)
    return _dearer(graph, _WALL_PRICE * np.square(excess)[graph.edges].max(axis=1))


def inner_rows(episode_ends: Indices) -> Indices:
    """Return the rows that `with_thin_walls` can look either way from."""
    near_ends = np.append(0, episode_ends)[:, None] + np.arange(-_LAG, _LAG)
    return np.setdiff1d(np.arange(episode_ends[-1]), near_ends)


def _dearer(graph: NodeGraph, shares: np.ndarray) -> NodeGraph:
    return replace(graph, weights=(graph.weights * (1 + shares)).astype(np.float32))
