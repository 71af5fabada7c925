"""From embeddings to the graph: subgoal rows, temporal efficiency, clusters and edges."""

import itertools

import networkx as nx
import numpy as np
from numpy.linalg import norm


def subgoal_rows(embeddings: np.ndarray, episode_ends: np.ndarray, horizon: float) -> np.ndarray:
    """Return each row's first later row at distance `horizon` or more, else its episode's last."""
    found = np.empty(len(embeddings), np.int64)
    for start, end in itertools.pairwise([0, *episode_ends]):
        for row in range(start, end):
            far = norm(embeddings[row:end] - embeddings[row], axis=1) >= horizon
            far[-1] = True
            found[row] = row + far.argmax()
    return found


def temporal_efficiency(
    embeddings: np.ndarray, episode_ends: np.ndarray, subgoals: np.ndarray, steps: int
) -> np.ndarray:
    """Return each row's TE. An episode's last `steps` rows get 1, so that all of them are kept."""
    efficiency = np.ones(len(embeddings), np.float32)
    for start, end in itertools.pairwise([0, *episode_ends]):
        rows = np.arange(start, end - steps)
        # In float32, rounding would decide a few rows in a million at the threshold.
        here = embeddings[rows].astype(np.float64)
        timed, aimed = embeddings[rows + steps] - here, embeddings[subgoals[rows]] - here
        lengths = np.maximum(norm(timed, axis=1) * norm(aimed, axis=1), 1e-12)
        efficiency[rows] = (timed * aimed).sum(axis=1) / lengths
    return efficiency


def cluster(points: np.ndarray, horizon: float) -> np.ndarray:
    """Return the mean of each leader's cluster."""
    leaders, clusters = points[:1], [[0]]
    for row in range(1, len(points)):
        distances = norm(leaders - points[row], axis=1)
        closest = distances.argmin()
        if distances[closest] > horizon / 2:
            leaders = np.vstack([leaders, points[row]])
            clusters.append([row])
        else:
            clusters[closest].append(row)
    return np.array([points[rows].mean(axis=0, dtype=np.float64) for rows in clusters], np.float32)


def connect(nodes: np.ndarray, horizon: float) -> nx.Graph:
    """Join the nodes within `horizon`, then separate components by their nearest pairs."""
    graph = nx.empty_graph(len(nodes))
    for node in range(len(nodes)):
        distances = norm(nodes[:node] - nodes[node], axis=1)
        near = np.flatnonzero(distances <= horizon).tolist()
        graph.add_weighted_edges_from((node, other, float(distances[other])) for other in near)
    components = [list(each) for each in nx.connected_components(graph)]
    while len(components) > 1:
        components.sort(key=len, reverse=True)
        inside = components.pop()
        outside = np.concatenate(components)
        others = nodes[outside]
        distances = np.array([norm(others - nodes[node], axis=1) for node in inside])
        a, b = np.unravel_index(distances.argmin(), distances.shape)
        graph.add_edge(inside[a], int(outside[b]), weight=float(distances[a, b]))
        next(each for each in components if outside[b] in each).extend(inside)
    return graph


def build_graph(
    embeddings: np.ndarray, episode_ends: np.ndarray, horizon: float, te_threshold: float
) -> tuple[np.ndarray, np.ndarray, nx.Graph]:
    """Return the subgoal rows, the nodes and the graph."""
    subgoals = subgoal_rows(embeddings, episode_ends, horizon)
    efficiency = temporal_efficiency(embeddings, episode_ends, subgoals, round(horizon))
    nodes = cluster(embeddings[efficiency >= te_threshold], horizon)
    return subgoals, nodes, connect(nodes, horizon)
