"""The user's changes to a planner's routes, each of which can be undone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gas_gym.acting.costs import Blockage, Spots
from gas_gym.errors import GASValueError
from gas_gym.graph.graph import NodeGraph
from gas_gym.utils.types import Floats, Mask, unbatch

if TYPE_CHECKING:
    from gas_gym.encoders.reading import Reading

Change = Blockage | Floats
"""States to keep out of, or stalls to plan round."""

OTHER_TDR = (
    "The planner's edits are places in ψ, so they cannot be carried over to a ψ that is learned "
    "afresh. Undo them (planner.edits lists them), and make them again on the new graph."
)
# In horizons. Fine-tuning moves a usual node far less, and another ψ far more.
_MOST_SHIFT = 2


class Edit:
    """What `Planner.avoid`, `.penalize` and `.keep` return. A `with` block undoes it at its end."""

    def __init__(self, change: Change, remove: Callable[["Edit"], None]) -> None:
        self._change, self._remove = change, remove

    def undo(self) -> None:
        """Take the change back. Other edits stay, and undoing twice does nothing more."""
        self._remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    @property
    def _summary(self) -> str:
        if isinstance(self._change, Blockage):
            nodes, edges = np.sum(self._change.clearance == 0), self._change.closed.sum()
            verb = "avoiding" if self._change.price is None else "penalizing"
            return f"{verb} {nodes:,} nodes and {edges:,} moves"
        return f"keeping {len(self._change):,} stalls"

    def __repr__(self) -> str:
        return f"Edit({self._summary})"


def run_test(test: Callable[[Any], Any], encoder: "Reading", states: Floats) -> Mask:
    """Apply the user's test to each state, in the form of the data's observations."""
    found = np.empty(len(states), bool)
    for row, observation in enumerate(unbatch(encoder.unflatten(states))):
        answer = test(observation)
        if answer is None or np.size(answer) != 1:
            raise GASValueError(
                "A test is given one observation at a time, and must return True or False, "
                f"not {answer!r}. To combine several conditions, use all() or any()."
            )
        found[row] = bool(answer)
    return found


def well_inside(passes: Mask, graph: NodeGraph) -> Mask:
    """Return the nodes that pass a test, but for those on its border that have a deeper neighbour.

    An agent that stops on the border may stop just outside.
    """
    edges = np.vstack([graph.edges, graph.edges[:, ::-1]])
    totals = np.bincount(edges[:, 0], passes[edges[:, 1]], len(passes))
    depths = passes * (totals + 1) / (np.bincount(edges[:, 0], minlength=len(passes)) + 1)
    deepest = depths.copy()
    np.maximum.at(deepest, edges[:, 0], depths[edges[:, 1]])
    return passes & (depths >= deepest)


class Map(NamedTuple):
    """What an edit is expressed in."""

    graph: NodeGraph
    embed: Callable[[Floats], Floats]
    horizon: float


def carried_over(changes: Sequence[Change], old: Map, new: Map) -> tuple[Change, ...]:
    """Return the same changes on another graph, whose ψ is the old one or a fine-tuning of it."""
    if not changes or old.graph is new.graph:
        return tuple(changes)
    states, count = old.graph.states, len(old.graph.nodes)
    alike = [(each.nodes.shape[1], each.states.shape[1]) for each in (old.graph, new.graph)]
    shifts = (
        new.embed(states) - old.embed(states) if alike[0] == alike[1] else np.inf * states[:, :1]
    )
    if not np.median(np.linalg.norm(shifts, axis=1)) <= _MOST_SHIFT * old.horizon:
        raise GASValueError(OTHER_TDR)
    kept = count * np.array_equal(new.graph.states[:count], states)

    def moved(points: Floats) -> Floats:
        return points + shifts[old.graph.lookup.nearest(points)[0]]

    def carry(change: Change) -> Change:
        if not isinstance(change, Blockage):
            size = shifts.shape[1]
            return np.hstack([moved(change[:, :size]), change[:, size:]])
        zone = change.zone
        zone = zone if zone.examples is None else replace(zone, examples=moved(zone.examples))
        return change.on(new.graph, new.horizon, zone, kept)

    return tuple(map(carry, changes))


def untested_nodes(changes: Sequence[Change], graph: NodeGraph) -> int:
    """Return how many nodes are in a zone only because its saved test was never run near them."""
    untested = np.zeros(len(graph.nodes), bool)
    for change in changes:
        if isinstance(change, Blockage) and change.zone.cleared is not None:
            zone = replace(change.zone.near_nodes(), cleared=None)
            untested |= ~zone.holds(Spots(graph.states, graph.nodes))
    return int(untested.sum())
