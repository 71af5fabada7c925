"""The graph as GraphML, with the settings that following it takes."""

import json
import tempfile
from pathlib import Path

import numpy as np

from gas_gym._kernels.neighbours import main_axes
from gas_gym.model import Model
from gas_gym.modes import mode_of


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
    graph["settings"] = json.dumps(
        {
            "horizon": config.horizon,
            "edges": mode_of(config).name,
            "hand_over": config.hand_over,
            "arrival": config.arrival,
            "goal_key": layout.goal_key,
            "partial_goals": model.goal_index is not None,
        }
    )
    # igraph writes only to a real file.
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "graph.graphml")
        graph.write_graphml(str(path))
        return path.read_bytes()
