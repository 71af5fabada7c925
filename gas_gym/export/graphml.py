"""The graph as GraphML, for other programs to read."""

import json
from itertools import pairwise
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np

from gas_gym._kernels.neighbours import main_axes
from gas_gym.model import Model


def as_graphml(model: Model) -> bytes:
    """GraphML has no arrays, so each is JSON text."""
    assert model.graph is not None
    graph, nodes = model.graph.to_igraph(), model.graph.nodes
    config, encoder = model.config, model.encoder
    graph.vs["embedding"] = [json.dumps(point) for point in nodes.tolist()]
    if not encoder.feature_size:
        states = (encoder.unflatten(state) for state in model.graph.states)
        graph.vs["observation"] = [json.dumps(each, default=np.ndarray.tolist) for each in states]
    graph.vs["x"], graph.vs["y"] = (nodes @ main_axes(nodes, 2)).T.tolist()
    costs = model.planner()._router.edge_costs
    first, landings, chances = model.graph.stochastic_edges
    outcomes = list(zip(landings.tolist(), chances.tolist(), strict=True))
    graph.es["outcomes"] = [json.dumps(outcomes[start:end]) for start, end in pairwise(first)]
    graph.es["weight"] = costs.weights[: graph.ecount()].tolist()
    graph.vs["clearance"], graph.vs["risky"] = costs.clearance.tolist(), costs.risky.tolist()
    graph.delete_edges(graph.es.select(weight=np.inf))
    shared = {
        "horizon": config.horizon,
        "edges": model.routes.name,
        "hand_over": config.hand_over,
        "arrival": config.arrival,
        "avoids": bool(costs.zones),
        "goal_key": encoder.goal_key,
        "partial_goals": model.goal_index is not None,
    }
    return _as_xml(graph, json.dumps(shared))


def _as_xml(graph: Any, settings: str) -> bytes:
    """igraph's own writer needs a real file, and so room on some other disk."""
    root = Element("graphml", xmlns="http://graphml.graphdrawing.org/xmlns")
    whole = Element("graph", id="G", edgedefault="directed")
    nodes = [SubElement(whole, "node", id=f"n{node}") for node in range(graph.vcount())]
    edges = [
        SubElement(whole, "edge", source=f"n{a}", target=f"n{b}") for a, b in graph.get_edgelist()
    ]
    for kind, elements, table in (
        ("graph", [whole], {"settings": [settings]}),
        ("node", nodes, {name: graph.vs[name] for name in graph.vs.attributes()}),
        ("edge", edges, {name: graph.es[name] for name in graph.es.attributes()}),
    ):
        for name, values in table.items():
            form = {str: "string", bool: "boolean"}.get(type(next(iter(values), 0)), "double")
            key = f"{kind}_{name}"
            SubElement(root, "key", {"for": kind, "attr.name": name, "attr.type": form}, id=key)
            for element, value in zip(elements, values, strict=True):
                text = value if form == "string" else json.dumps(value)
                SubElement(element, "data", key=key).text = text
    root.append(whole)
    return tostring(root, "utf-8", xml_declaration=True)
