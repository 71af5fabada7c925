"""The paper's graph and the subgoal rows from 1M embeddings, against the baseline's."""

import numpy as np

from benchmarks.measure import Result
from benchmarks.plain import graph as plain
from benchmarks.speed import synthetic
from benchmarks.speed.timing import Options, now, ratio
from gas_gym import GASConfig
from gas_gym.graph.graph import NodeGraph
from gas_gym.paper.clustering import join_nearby
from gas_gym.paper.te_filter import subgoal_rows, temporal_efficiency
from gas_gym.routes.places.base import graph_over


def _ours(
    points: np.ndarray, ends: np.ndarray, config: GASConfig
) -> tuple[np.ndarray, np.ndarray, NodeGraph]:
    subgoals = subgoal_rows(points, ends, config.horizon)
    efficiency = temporal_efficiency(points, ends, subgoals, round(config.horizon))
    kept = np.flatnonzero(efficiency >= config.te_threshold)
    return subgoals, kept, graph_over(points, points, ends, kept, config.horizon, join_nearby)


def graph(options: Options) -> Result:
    rows, config = options.size(1_000_000, 10_000), synthetic.PAPER
    points, ends = synthetic.embeddings(rows), synthetic.episode_ends(rows)
    _ours(points[: ends[9]], ends[:10], config)

    times = [now(options.device)]
    _ours(points, ends, config)
    times.append(now(options.device))
    rows_wanted, nodes, edges = plain.build_graph(points, ends, config.horizon, config.te_threshold)
    times.append(now(options.device))
    subgoals, kept, built = _ours(points, ends, config)
    before, theirs, after = np.diff([*times, now(options.device)])

    same_nodes = nodes.shape == built.nodes.shape and np.allclose(nodes, built.nodes, atol=1e-3)
    return {
        "ratios": [ratio("Graph: baseline / ours", theirs, (before + after) / 2, "s", at_least=20)],
        "kept_rows": len(kept),
        "nodes": len(built.nodes),
        "edges": len(built.edges),
        "same_nodes": bool(same_nodes),
        "same_edges": set(edges.to_directed().edges) == set(map(tuple, built.edges.tolist())),
        # A distance within float32's rounding of the horizon can fall on either side of it.
        "other_subgoal_rows": int((subgoals != rows_wanted).sum()),
    }
