"""The planner: from an observation and a goal to a route, or to the direction to take now."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from gas_gym.config import GASConfig
from gas_gym.encoder import Encoder, to_direction
from gas_gym.errors import GASValueError
from gas_gym.observations import StateLayout, as_numbers, as_rows
from gas_gym.planning.goals import Coverage, GoalIndex, in_any_pose
from gas_gym.planning.graph import NodeGraph
from gas_gym.planning.memory import Memory
from gas_gym.planning.neighbours import Floats, nearest
from gas_gym.planning.routes import Aim, EventRoutes, Routes

if TYPE_CHECKING:
    import igraph

_CACHED_GOALS = 512


@dataclass(frozen=True)
class Plan:
    """A route to a goal.

    Attributes:
        waypoints: Real observations from the data along the route, in order: an array with a row
            for each, or a dict of such arrays. Empty if no route connects the goal, or if the
            goal is near enough to head straight for.
        steps: The route's length in steps, or infinity if no route connects the goal.
        reachable: Whether the data connects the observation to the goal.
        problem: Why not, or None.
    """

    waypoints: Any
    steps: float
    reachable: bool
    problem: str | None = None

    def __repr__(self) -> str:
        if not self.reachable:
            return f"Plan(unreachable: {self.problem})"
        rows = self.waypoints
        count = len(next(iter(rows.values())) if isinstance(rows, dict) else rows)
        return f"Plan({count} waypoints, about {self.steps:.0f} steps)"


class Goals(NamedTuple):
    """A batch of goals: whole states, or partial goals in the form of `achieved_goal`."""

    rows: Floats
    partial: bool


class _Target(NamedTuple):
    routes: Routes
    near_data: bool


@dataclass(frozen=True)
class Steering:
    """One step's decision for each env of a batch."""

    directions: Floats
    memory: Memory
    aims: list[Aim]
    targets: list[_Target]

    def goal_problem(self, index: int) -> str | None:
        """Return why an env's goal cannot be reached, or None."""
        if not self.targets[index].near_data:
            return "the goal is far from all of the data"
        return self.targets[index].routes.problem(self.aims[index].entry)

    def nodes_ahead(self, index: int) -> list[int]:
        """Return the nodes that an env will follow, even to a goal that it may not reach."""
        return self.targets[index].routes.path(self.aims[index].entry)[:-1]


class Planner:
    """Plans over the graph. Get one from `GASAgent.planner`."""

    def __init__(
        self,
        layout: StateLayout,
        encoder: Encoder,
        graph: NodeGraph,
        coverage: Coverage,
        goal_index: GoalIndex | None,
        config: GASConfig,
    ) -> None:
        assert config.horizon is not None
        self._layout, self._encoder = layout, encoder
        self._graph, self._coverage, self._goal_index = graph, coverage, goal_index
        self._config, self._horizon = config, config.horizon
        self._examples = graph.states * coverage.scale
        self._targets: OrderedDict[tuple[bool, bool, bytes], _Target] = OrderedDict()

    @cached_property
    def graph(self) -> "igraph.Graph":
        """The directed graph, for reading: changing it does not change the plans.

        Vertices have `embedding` and `observation`. Edges have `length` in steps, the `weight`
        that a route pays, and `support`, the number of times that the data makes the move.
        """
        graph = self._graph.to_igraph()
        graph.vs["observation"] = [self._layout.unflatten(state) for state in self._graph.states]
        return graph

    def embed(self, observation: Any) -> Floats:
        """Return ψ of one observation, or of a batch."""
        states, batched = self._layout.flatten(observation)
        points = self._encoder.embed(states)
        return points if batched else points[0]

    def distance(self, a: Any, b: Any) -> Any:
        """Return the learned steps between two observations: a float, or an array for batches.

        It is symmetric, and understates long distances. `plan(a, b).steps` is neither.
        """
        first, second = self.embed(a), self.embed(b)
        if first.ndim == second.ndim == 2 and len({len(first), len(second)} - {1}) > 1:
            raise GASValueError(
                f"The batches hold {len(first)} and {len(second)} observations. Give equally many."
            )
        distance = np.linalg.norm(first - second, axis=-1)
        return distance if distance.ndim else float(distance)

    def plan(self, observation: Any, goal: Any = None) -> Plan:
        """Return the route from one observation to `goal`, or to the goal that it holds."""
        states, _ = self._layout.flatten(observation)
        if len(states) != 1:
            raise GASValueError(f"plan takes one observation, not a batch of {len(states)}.")
        steering = self._steer(states, self._read_goals(observation, goal, 1))
        aim, problem = steering.aims[0], steering.goal_problem(0)
        if problem is None and not self._near_data(states[0]):
            problem = "the observation is far from all of the data"
        nodes = [] if problem else steering.nodes_ahead(0)
        waypoints = self._layout.unflatten(self._graph.states[nodes])
        return Plan(waypoints, np.inf if problem else aim.steps, problem is None, problem)

    def __repr__(self) -> str:
        nodes, edges = len(self._graph.nodes), len(self._graph.edges)
        return f"Planner({nodes:,} nodes, {edges:,} edges, horizon {self._horizon:g})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Planner":
        # Gymnasium copies a wrapper's arguments whenever its spec is read. A planner is constant.
        return self

    def _read_goals(self, observation: Any, goal: Any, count: int) -> Goals:
        """Return `goal`, or else the observation's own, with a row for each of `count` states."""
        layout = self._layout
        if goal is None and isinstance(observation, Mapping):
            goal = observation.get(layout.goal_key, observation.get("desired_goal"))
        if goal is None:
            found = list(observation) if isinstance(observation, Mapping) else "none"
            raise GASValueError(
                f"There is no goal: the observation needs the key {layout.goal_key!r} (keys found: "
                f"{found}). Pass goal=, or make the env with make_env. If another key holds the "
                "goal, name it with goal_key= when loading or collecting the data."
            )
        rows, partial = self._goal_rows(goal)
        if len(rows) not in (1, count):
            raise GASValueError(
                f"There are {len(rows)} goals for {count} observations. Give one, or one each."
            )
        return Goals(np.broadcast_to(rows, (count, rows.shape[1])), partial)

    def _goal_rows(self, goal: Any) -> tuple[Floats, bool]:
        layout, index = self._layout, self._goal_index
        if isinstance(goal, Mapping):
            return layout.flatten(goal, "goal")[0], False
        array = as_numbers(goal, "goal")
        forms = [(index.goals.shape[1:], True)] if index else []
        forms += [(shape, False) for shape in layout.shapes.values() if len(layout.shapes) == 1]
        for shape, partial in forms:
            if fitted := as_rows(array, shape):
                return fitted[0], partial
        raise GASValueError(
            f"The goal has shape {array.shape}, but a whole state has {dict(layout.shapes)}"
            + (
                f" and the data's achieved goals have {index.goals.shape[1:]}. Give one of those."
                if index
                else ". For partial goals, say what each state achieves when loading the data: "
                "achieved_goal=[columns], or achieved_key= for dict observations."
            )
        )

    def _near_data(self, state: Floats) -> bool:
        gap = nearest(state[None] * self._coverage.scale, self._examples)[1][0]
        return bool(gap <= self._coverage.reach)

    def _target(self, goal: Floats, partial: bool, loose: bool) -> _Target:
        key = partial, loose and not partial, goal.tobytes()
        target = self._targets.pop(key, None)
        if target is None:
            if partial and self._goal_index:
                points, near = self._goal_index.match(
                    goal, self._config.goal_tolerance, self._horizon, self._encoder.embed
                )
            else:
                states = goal[None]
                if loose:
                    scale = self._coverage.scale
                    states = in_any_pose(goal, self._graph.states, scale, self._horizon)
                points, near = self._encoder.embed(states), self._near_data(goal)
            observed = self._config.edges == "observed"
            kind = EventRoutes if self._config.inputs == "objects" else Routes
            target = _Target(kind.to(points, self._graph, self._horizon, observed=observed), near)
        self._targets[key] = target
        if len(self._targets) > _CACHED_GOALS:
            self._targets.popitem(last=False)
        return target

    def _steer(
        self, states: Floats, goals: Goals, memory: Memory | None = None, starts: Any = None
    ) -> Steering:
        """Choose each env's direction. The wrappers and `predict` both come through here."""
        points = self._encoder.embed(states)
        if not np.isfinite(points).all():
            raise GASValueError("The observation is too large to embed. Check its units.")
        config, horizon = self._config, self._horizon
        memory = Memory.carried_to(points, goals.rows, memory, starts, horizon)
        targets = [
            self._target(goal, goals.partial, bool(loose))
            for goal, loose in zip(goals.rows, memory.loose, strict=True)
        ]
        aims = []
        for env, target in enumerate(targets):
            aim = target.routes.aim(points[env], config.hand_over, bool(memory.handed_over[env]))
            memory.handed_over[env] = aim.handed_over
            # Objects stand still while the body works, and that is no stall.
            if config.edges == "observed" and config.inputs != "objects":
                aim = memory.recover(env, aim, self._graph, horizon)
            aims.append(aim)
        moves = torch.from_numpy(np.stack([aim.point for aim in aims]) - points)
        return Steering(to_direction(moves, config.arrival).numpy(), memory, aims, targets)
