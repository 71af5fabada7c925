"""The graph as GraphML, with the settings that following it takes."""

import json
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym._kernels.neighbours import main_axes
from gas_gym.model import Model
from gas_gym.modes import mode_of
from gas_gym.objects.successors import IN_PLACE


def as_graphml(model: Model) -> bytes:
    """GraphML has no arrays, so each is JSON text."""
    assert model.graph is not None
    graph, nodes, config, layout = (
        model.graph.to_igraph(),
        model.graph.nodes,
        model.config,
        model.layout,
    )
    graph.vs["embedding"] = [json.dumps(point) for point in nodes.tolist()]
    if not layout.images:
        states = (layout.unflatten(state) for state in model.graph.states)
        graph.vs["observation"] = [json.dumps(each, default=np.ndarray.tolist) for each in states]
    graph.vs["x"], graph.vs["y"] = (nodes @ main_axes(nodes, 2)).T.tolist()
    costs = model.planner()._router.edge_costs
    first, landings, chances = model.graph.gambles
    outcomes = list(zip(landings.tolist(), chances.tolist(), strict=True))
    graph.es["outcomes"] = [json.dumps(outcomes[start:end]) for start, end in pairwise(first)]
    graph.es["weight"] = costs.weights[: graph.ecount()].tolist()
    graph.vs["clearance"], graph.vs["risky"] = costs.clearance.tolist(), costs.risky.tolist()
    graph.delete_edges(graph.es.select(weight=np.inf))
    graph["settings"] = json.dumps(
        {
            "horizon": config.horizon,
            "edges": mode_of(config).name,
            "hand_over": config.hand_over,
            "arrival": config.arrival,
            "chunks": (config.chunk or 1) > 1,
            "avoids": bool(costs.zones),
            "goal_key": layout.goal_key,
            "partial_goals": model.goal_index is not None,
        }
        | _search_settings(model)
    )
    # igraph writes only to a real file.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.graphml")
        graph.write_graphml(str(path))
        return path.read_bytes()


def _search_settings(model: Model) -> dict[str, Any]:
    """Return what it takes to search with `events.onnx`. Each list has a value for each column."""
    if (successors := model.successors) is None:
        return {}
    origin = model.layout.unflatten(np.zeros(model.layout.size, np.float32))
    entries = origin.values() if isinstance(origin, dict) else [origin]
    return {
        "origin": np.concatenate([entry.ravel() for entry in entries]).tolist(),
        "grain": (successors.tdr.column_scales() / IN_PLACE).tolist(),
        "body": successors.is_body.tolist(),
        "errands": bool(successors.errands),
        "goal_columns": model.goal_index and model.goal_index.columns.tolist(),
    }
