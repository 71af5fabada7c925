"""The user's changes to a planner's routes, each of which can be undone."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.graph.graph import NodeGraph
from gas_gym.planning.costs import Blockage
from gas_gym.preprocessing.observations import StateLayout
from gas_gym.utils.types import Floats, Mask, unbatch

Change = Blockage | Floats
"""States to keep out of, or stalls to plan round."""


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


def run_test(test: Callable[[Any], Any], layout: StateLayout, states: Floats) -> Mask:
    """Apply the user's test to each state, in the form of the data's observations."""
    found = np.empty(len(states), bool)
    for row, observation in enumerate(unbatch(layout.unflatten(states))):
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


def carried_over(changes: Sequence[Change], graph: NodeGraph, horizon: float) -> tuple[Change, ...]:
    """Return the same changes for a graph that has grown."""
    return tuple(
        each.on(graph, horizon) if isinstance(each, Blockage) else each for each in changes
    )
