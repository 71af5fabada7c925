"""From a goal to its routes over the graph as it stands, and the cache of those."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gas_gym._kernels.lookup import Lookup
from gas_gym.acting.costs import Blockage, EdgeCosts, Spots
from gas_gym.acting.goals import Form, Goals
from gas_gym.acting.memory import PlannerState
from gas_gym.acting.routes import Routes
from gas_gym.acting.tolerances import Gauge
from gas_gym.config import GASConfig
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import Coverage, GoalIndex, in_any_pose
from gas_gym.graph.graph import NodeGraph
from gas_gym.networks.callables import EagerTDR, Embedded
from gas_gym.utils.types import Floats, Indices

if TYPE_CHECKING:
    from gas_gym.networks.inference import CompiledTDR

# One batch's routes are kept even if they need more.
CACHE_BYTES = 128 * 2**20
_ENTRY_BYTES, _INDICES_KEPT = 2048, 8
# Past this, a squared distance could overflow float32.
_LARGEST = 1e16

GOAL_OFF_THE_DATA = "the goal is far from all of the data"
GOAL_AVOIDED = "the goal is among the avoided states"


def check_size(values: Floats, what: str) -> None:
    if not (np.abs(values) < _LARGEST).all():
        raise GASValueError(f"The {what} is too large to embed. Check its units.")


class Target(NamedTuple):
    routes: Routes
    goals: Floats
    owners: Indices
    """Which of `goals` each of the routes' targets meets."""
    near_data: bool
    avoided: bool

    def problem(self, entry: int) -> str | None:
        """Return why the goal cannot be reached by way of the vertex `entry`, or None."""
        if not self.near_data:
            return GOAL_OFF_THE_DATA
        if self.avoided:
            return GOAL_AVOIDED
        problem = self.routes.problem(entry)
        return f"{problem}, outside what is avoided" if problem and self.routes.waits else problem

    def owner(self, vertex: int) -> int:
        """Return the goal that the path from `vertex` ends at."""
        return int(self.owners[self.routes.path(vertex)[-1] - len(self.routes.costs)])


class Router:
    """Holds all that changes when the graph grows or the user edits it."""

    def __init__(
        self,
        tdr: "CompiledTDR | EagerTDR",
        kind: type[Routes],
        graph: NodeGraph,
        coverage: Coverage,
        goal_index: GoalIndex | None,
        config: GASConfig,
        gauge: Gauge,
    ) -> None:
        assert config.horizon is not None
        self.tdr, self.graph, self.coverage, self.goal_index = tdr, graph, coverage, goal_index
        self.config, self.horizon, self.kind = config, config.horizon, kind
        self.gauge, self._indices = gauge, dict[Form, GoalIndex]()
        self._examples = Lookup.over(graph.states * coverage.scale)
        spent = 0.0 if graph.rates is None else float(np.abs(graph.rates).sum())
        self.cost_weight = len(graph.edges) / spent if spent else 0.0
        self.margin = 0.0
        """How far routes keep from what is avoided."""
        self.edit([])

    def edit(self, changes: Sequence[Blockage | Floats]) -> None:
        """Replace what is avoided and the stalls that are kept."""
        blockages = [change for change in changes if isinstance(change, Blockage)]
        edge_costs = EdgeCosts.of(
            self.graph, self.horizon, blockages, self.cost_weight, self.margin
        )
        self.penalised = [(each.zone, each.price) for each in blockages if each.price is not None]
        self.avoidance = edge_costs.clearance
        kept = [change for change in changes if not isinstance(change, Blockage)]
        self.kept = np.concatenate(kept) if kept else np.empty(0, np.float32)
        self.edge_costs = edge_costs.after(self.kept) if kept else edge_costs
        self.forget()

    def forget(self) -> None:
        """Empty the cache."""
        self._cache: OrderedDict[tuple[bytes, Form, bool, bytes], Target] = OrderedDict()
        self.cached_bytes = 0
        self.legs: dict[bytes, Any] = {}
        """What is known of the latest tours."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": OrderedDict(), "cached_bytes": 0}

    def embed(self, states: Floats, what: str) -> Floats:
        points = self.tdr.embed(states)
        check_size(points, what)
        return points

    def embedded(self, states: Floats) -> Embedded:
        embedded = self.tdr.run(states)
        if not embedded.finite:
            raise GASValueError("The observation is too large to embed. Check its units.")
        if not len(states):
            raise GASValueError("The batch of observations is empty. Give at least one.")
        return embedded

    def examples(self, states: Floats) -> Floats:
        """Return the points that stand for some states to avoid."""
        return self.tdr.embed(states)

    def near_data(self, states: Floats) -> np.ndarray:
        near = self._examples.nearest(states * self.coverage.scale, self.coverage.reach)[0] >= 0
        return near & self.gauge.encoding.knows(states)

    def targets(self, goals: Goals, memory: PlannerState | None = None) -> list[Target]:
        """Return each env's routes, which depend on its goal and on what it remembers."""
        rows, count, cache = goals.rows, len(goals.rows), self._cache
        names = (
            rows.view(f"V{4 * rows.shape[1]}")[:, 0].tolist() if count != 1 else [rows.tobytes()]
        )
        is_exact = goals.partial or (goals.several and goals.several.exact)
        loose = [False] * count if memory is None or is_exact else memory.loose.tolist()
        penalties = [b""] * count
        if memory is not None and memory.stalls.size:
            for env in set(np.nonzero(memory.stalls[..., -1] > 0)[0].tolist()):
                penalties[env] = memory.penalties(env).tobytes()
        found: list[Target] = []
        for key in zip(names, itertools.repeat(goals.partial), loose, penalties):
            target = cache.get(key)
            if target is None:
                env, edge_costs = len(found), self.edge_costs
                if memory is not None and penalties[env]:
                    edge_costs = edge_costs.after(memory.penalties(env))
                own = goals.several.rows if goals.several else rows[env : env + 1].copy()
                target = cache[key] = self._route(own, goals.partial, loose[env], edge_costs)
                self.cached_bytes += _size(key, target)
            cache.move_to_end(key)
            found.append(target)
        while self.cached_bytes > CACHE_BYTES and len(cache) > count:
            self.cached_bytes -= _size(*cache.popitem(last=False))
        return found

    def index_of(self, form: Form) -> GoalIndex:
        """Return the data's index of partial goals, or one over the columns that a goal names."""
        if not isinstance(form, tuple):
            assert self.goal_index is not None
            return self.goal_index
        if form not in self._indices:
            kept = dict(list(self._indices.items())[1 - _INDICES_KEPT :])
            self._indices = kept | {
                form: self.gauge.index_over(np.array(form), self.graph.states, self._anchors)
            }
        return self._indices[form]

    def _anchors(self, states: Floats) -> Indices:
        return self.graph.lookup.nearest(self.tdr.embed(states))[0]

    def meeting(self, goal: Floats, partial: Form, loose: bool) -> tuple[Floats, bool]:
        """Return the states that meet one goal, and whether the data comes near it."""
        if partial:
            index, radius = self.index_of(partial), self.config.goal_tolerance
            if partial is not True:
                goal, radius = self.gauge.in_range(goal, index.columns), None
            return index.match(goal, radius, self.horizon, self.tdr.embed)
        states = goal[None]
        if loose:
            states = in_any_pose(goal, self.graph.states, self.coverage.scale, self.horizon)
        return states, bool(self.near_data(goal[None])[0])

    def _route(self, goals: Floats, partial: Form, loose: bool, edge_costs: EdgeCosts) -> Target:
        check_size(goals, "goal")
        parts, nears = zip(*(self.meeting(goal, partial, loose) for goal in goals), strict=True)
        owners = np.repeat(np.arange(len(parts)), [len(states) for states in parts])
        states, near = np.concatenate(parts), np.array(nears)[owners]
        spots = Spots(states, self.embed(states, "goal"))
        avoided = edge_costs.avoids(spots)
        faults = 2 * ~near + avoided
        best = np.flatnonzero(faults == faults.min())
        routes = self.kind.over(edge_costs, spots.take(best))
        return Target(routes, goals, owners[best], bool(near[best[0]]), bool(avoided[best[0]]))


def _size(key: tuple[bytes, Form, bool, bytes], target: Target) -> int:
    return _ENTRY_BYTES + len(key[0]) + len(key[3]) + target.goals.nbytes + target.routes.nbytes
