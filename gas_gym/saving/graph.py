"""The graph's part of a file: its places, outcomes and costs, and the planner's edits."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gas_gym.acting.costs import Blockage, Zone
from gas_gym.acting.edits import Change
from gas_gym.graph.goal_index import Coverage, GoalIndex
from gas_gym.graph.graph import NodeGraph
from gas_gym.graph.outcomes import Outcomes
from gas_gym.model import Model
from gas_gym.saving.container import Arrays
from gas_gym.saving.reader import Reader

# The arrays of each part that is not a network, under their attributes' names.
_FIELDS = {
    "graph": ("nodes", "states", "edges", "weights", "support", "pace"),
    "coverage": ("scale", "reach"),
    "goal_index": ("goals", "states", "speeds", "anchors", "columns", "scale", "reach"),
}


def read_graph(model: Model, size: int, reader: Reader) -> None:
    nodes, state_size = reader.take("graph.nodes", (None, size)), model.encoder.size
    edges = reader.indices("graph.edges", (None, 2), len(nodes))
    weights = reader.take("graph.weights", (len(edges),))
    is_sound = (np.diff(edges[:, 0]) >= 0).all() and (weights > 0).all()
    if not (len(nodes) and model.config.horizon and is_sound):
        raise ValueError("the graph is empty, unsorted or has weights that are not positive")
    states = reader.take("graph.states", (len(nodes), state_size))
    support = reader.take("graph.support", (len(edges),), np.int64)
    optional = _optional(reader, len(nodes), len(edges))
    model.graph = NodeGraph(nodes, states, edges, weights, support, **optional)
    scale = reader.take("coverage.scale", (state_size,))
    model.coverage = Coverage(scale, reader.number("coverage.reach"))
    if reader.names("goal_index"):
        goals = reader.take("goal_index.goals", (None, None))
        columns = reader.indices("goal_index.columns", (None,), state_size)
        if not goals.size or len(columns) not in (0, goals.shape[1]):
            raise ValueError("the index of goals is empty, or its columns do not fit")
        model.goal_index = GoalIndex(
            goals,
            reader.take("goal_index.states", (len(goals), state_size)),
            reader.take("goal_index.speeds", (len(goals),)),
            reader.indices("goal_index.anchors", (len(goals),), len(nodes)),
            columns,
            reader.take("goal_index.scale", goals.shape[1:]),
            reader.number("goal_index.reach"),
        )


def graph_arrays(model: Model) -> Arrays:
    """Return the graph's arrays, with those of the outcomes, teleports and costs that it has."""
    if (graph := model.graph) is None:
        return {}
    optional: dict[str, Any] = {
        "outcomes.moves": graph.outcomes.moves,
        "outcomes.counts": graph.outcomes.counts,
        "graph.portals": graph.teleports,
        "graph.rates": graph.rates,
    }
    return {
        f"{name}.{field}": np.asarray(getattr(part, field))
        for name, fields in _FIELDS.items()
        if (part := getattr(model, name))
        for field in fields
    } | {name: array for name, array in optional.items() if array is not None and len(array)}


def _optional(reader: Reader, count: int, n_edges: int) -> dict[str, Any]:
    """Return those of a graph's fields that not every file has."""
    found: dict[str, Any] = {}
    if "pace" in reader.names("graph"):  # format 1 has none
        found["pace"] = reader.number("graph.pace")
        if found["pace"] <= 0:
            raise ValueError("the graph's pace is not positive")
    if reader.names("outcomes"):
        moves = reader.take("outcomes.moves", (None, 3), np.int64)
        counts = reader.take("outcomes.counts", (len(moves),))
        if not ((moves >= [0, 0, -count]) & (moves < count) & (counts[:, None] > 0)).all():
            raise ValueError("an outcome's node is out of range, or its count is not positive")
        found["outcomes"] = Outcomes().added(moves, counts)
    if "portals" in reader.names("graph"):
        found["teleports"] = reader.indices("graph.portals", (None,), count)
    if "rates" in reader.names("graph"):
        found["rates"] = reader.take("graph.rates", (n_edges,))
    return found


def saved_edit(model: Model, change: Change, name: str, arrays: Arrays) -> dict[str, Any]:
    """Add an edit's arrays, and return the rest of it. A test is kept as what it closed."""
    if not isinstance(change, Blockage):
        arrays[f"{name}.stalls"] = change
        return {"kind": "stalls"}
    zone = change.zone
    if zone.examples is not None and zone.test is None and zone.cleared is None:
        arrays[f"{name}.points"] = zone.examples
        return {"kind": "examples", "radius": zone.radius, "price": change.price}
    arrays |= {f"{name}.moves": change.moves, f"{name}.clearance": change.clearance}
    assert model.graph is not None and model.config.horizon is not None
    arrays[f"{name}.cleared"] = change.cleared(model.graph, model.config.horizon)
    return {"kind": "closed", "price": change.price}


def read_edits(model: Model, manifest: Mapping[str, Any], reader: Reader) -> None:
    graph, horizon = model.graph, model.config.horizon
    assert graph is not None and horizon is not None
    count, size = graph.nodes.shape

    def read(name: str, edit: Mapping[str, Any]) -> Change:
        if edit["kind"] == "stalls":
            return reader.take(f"{name}.stalls", (None, 2 * size + 1))
        price = _amount(edit["price"])
        if edit["kind"] == "examples":
            points = reader.take(f"{name}.points", (None, size))
            zone = Zone(examples=points, radius=_amount(edit["radius"]) or 0.0)
            return Blockage.of(zone, graph, horizon, price)
        moves = reader.indices(f"{name}.moves", (None, 2), count)
        clearance = reader.take(f"{name}.clearance", (count,))
        has_balls = "cleared" in reader.names(name)  # Format 4 has none.
        cleared = reader.take(f"{name}.cleared", (count,)) if has_balls else clearance
        return Blockage.without_test(moves, clearance, cleared, price, graph, horizon)

    listed = enumerate(manifest.get("edits", ()))  # Formats 1 to 3 have none.
    model.edits = tuple(read(f"edits.{number}", edit) for number, edit in listed)
    model.cost_weight = _amount(manifest.get("cost_weight"))


def _amount(value: Any) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(f"{value!r} is not a weight")
    return None if value is None else float(value)
