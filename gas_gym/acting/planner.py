"""The planner: from an observation and a goal to a route, and the ways to change that route."""

import math
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from gas_gym.acting import tours
from gas_gym.acting.costs import Blockage, Zone
from gas_gym.acting.edits import (
    Change,
    Edit,
    Map,
    carried_over,
    run_test,
    untested_nodes,
    well_inside,
)
from gas_gym.acting.goals import Goal, Goals, GoalSet, listed_rows, read_goals
from gas_gym.acting.memory import Memory, PlannerState
from gas_gym.acting.router import Router, check_size
from gas_gym.acting.steering import Steering
from gas_gym.acting.step import Seen
from gas_gym.acting.tolerances import NO_DATA_WITHIN
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.preprocessing.observations import as_numbers
from gas_gym.utils.locks import Lock, locked
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Mask

if TYPE_CHECKING:
    import igraph


OFF_THE_DATA = "the observation is far from all of the data"


@dataclass(frozen=True)
class Plan:
    """A route to a goal.

    Attributes:
        waypoints: Real observations from the data along the route, in order: an array with a row
            for each, or a dict of such arrays. Empty if no route connects the goal, or if the
            goal is near enough to head straight for. Among objects, they are the arrangements
            that the route passes, which the data need not hold.
        steps: The steps that the agent should need, or infinity if no route connects the goal.
        reachable: Whether the data connects the observation to the goal.
        problem: Why not, or None.
        order: Of several goals, the indices of those that the route visits, in order.
        chance: The probability of arriving, given the failures, slips and jumps in the data, and
            at most what the forecast found for a route this long, at this tolerance.
        cost: What the data's costs add up to along the route: 0 if it has none, and infinity if
            no route connects the goal.
    """

    waypoints: Any
    steps: float
    reachable: bool
    problem: str | None = None
    order: tuple[int, ...] = ()
    chance: float = 1.0
    cost: float = 0.0

    def __repr__(self) -> str:
        if not self.reachable:
            return f"Plan(unreachable: {self.problem})"
        rows = self.waypoints
        count = len(next(iter(rows.values())) if isinstance(rows, dict) else rows)
        goals = f", to goal {' then '.join(map(str, self.order))}" if self.order else ""
        chance = f", chance {self.chance:.0%}" if self.chance < 0.995 else ""
        cost = f", cost {self.cost:.3g}" if self.cost else ""
        return f"Plan({count} waypoints, about {self.steps:.0f} steps{chance}{cost}{goals})"


class Planner:
    """Plans over the graph. Get one from `GASAgent.planner`."""

    def __init__(
        self,
        encoder: Any,
        router: Router,
        steer: Callable[..., Steering],
        pilot: Any = None,
    ) -> None:
        """`encoder` is an `Encoder`, or in an export only its `Reading`."""
        self._seen, self._pilot = router.gauge.sample, pilot
        self._encoder, self._router, self._rule = encoder, router, steer
        self._graph, self._config = router.graph, router.config
        self._edits: list[Edit] = []
        self._lock = Lock()

    @cached_property
    def graph(self) -> "igraph.Graph":
        """The directed graph, for reading: changing it does not change the plans.

        Vertices have `embedding` and `observation`. Edges have `length` in steps, the `weight`
        that a route pays before any edit, `support`, the number of times that the data makes
        the move, the `chance` of arriving by it, and its `cost` if the data has costs.
        """
        graph = self._graph.to_igraph()
        graph.vs["observation"] = [self._encoder.unflatten(state) for state in self._graph.states]
        return graph

    def embed(self, observation: Any) -> Floats:
        """Return ψ of one observation, or of a batch."""
        states, batched = self._encoder.flatten(observation)
        points = self._router.embed(states, "observation")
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

    @locked
    def plan(
        self, observation: Any, goal: Any = None, *, state: Any = None, tolerance: Any = None
    ) -> Plan:
        """Return the route from one observation to `goal`, or to the goal that it holds.

        With `predict`'s `state`, the route allows for that episode's stalls and finished goals.
        With a `tolerance`, as `Goal` takes it, the data must meet the goal that closely.
        """
        states, _ = self._encoder.flatten(observation)
        if len(states) != 1:
            raise GASValueError(f"plan takes one observation, not a batch of {len(states)}.")
        memory = Memory.of(state).route
        if memory is not None and len(memory.points) != 1:
            raise GASValueError(
                f"state holds {len(memory.points)} envs. Give one: [rows[[env]] for rows in state]."
            )
        goals = self._read_goals(observation, goal, 1, tolerance)
        steering = self._steer(states, goals, memory)
        problem = steering.goal_problem(0)
        if problem is None and not self._near_data(states[0]):
            problem = OFF_THE_DATA
        gauge, rows = self._router.gauge, goals.several.rows if goals.several else goals.rows
        if problem is None and goals.tolerance:
            met = [gauge.is_met(row, goals.partial, goals.tolerance) for row in rows]
            problem = None if (all if goals.is_tour else any)(met) else NO_DATA_WITHIN
        if problem:
            none = self._encoder.unflatten(self._graph.states[:0])
            return Plan(none, np.inf, False, problem, chance=0.0, cost=np.inf)
        waypoints = self._encoder.unflatten(steering.waypoints(0))
        order = () if callable(goal) else tuple(steering.order(0))
        steps = self._pilot.steps_left(states[0], steering) if self._pilot else steering.steps(0)
        chance = min(steering.chance(0), gauge.chance(steps, goals.partial, goals.tolerance))
        return Plan(waypoints, steps, True, None, order, chance, steering.cost(0))

    @locked
    def arrived(self, observation: Any, goal: Any = None, *, tolerance: Any = None) -> Any:
        """Return whether an observation meets its goal: a bool, or an array for a batch.

        The tolerance is the given one, else the env's, else the one that the forecast states.
        """
        states, batched = self._encoder.flatten(observation)
        goals = self._read_goals(observation, goal, len(states), tolerance)
        if goals.is_tour:
            raise GASValueError(
                "A tour is over once plan(observation, tour, state=state).order is empty."
            )
        each = goals.several.rows[:, None] if goals.several else [goals.rows]
        met = np.any(
            [self._meets(observation, states, goals._replace(rows=rows)) for rows in each], axis=0
        )
        return met if batched else bool(met[0])

    def _meets(self, observation: Any, states: Floats, goals: Goals) -> Mask:
        router, gauge, form = self._router, self._router.gauge, goals.partial
        if not (form or gauge.names):  # A scan or a photograph has no units.
            gaps = router.tdr.embed(states) - router.tdr.embed(goals.rows)
            return np.linalg.norm(gaps, axis=1) <= router.horizon / 2
        told = observation.get("achieved_goal", ()) if isinstance(observation, Mapping) else ()
        if gauge.columns(form) is None and np.size(told) == len(states) * goals.rows.shape[1]:
            achieved = as_numbers(told, "achieved goal", self._encoder.goal_origin)
            offsets = achieved.reshape(len(states), -1) - goals.rows
        else:
            offsets = gauge.achieved_offsets(states, goals.rows, form)
        return gauge.tolerance(form, goals.tolerance).misses(offsets) <= 1

    def nearest_of(self, goals: Any) -> GoalSet:
        """Return a goal that any one of `goals` meets. The route leads to the cheapest.

        Args:
            goals: A batch of goals, or a list of them. Or a test that is given one observation and
                returns True if it will do. It is run here once, on recorded states.
        """
        if not callable(goals):
            return GoalSet(*listed_rows(goals, self._encoder, self._router.goal_index, "goal"))
        graph = self._graph
        passes = run_test(goals, self._encoder, graph.states)
        passes[graph.teleports] = False
        rows = graph.states[well_inside(passes, graph)]
        rows = rows if len(rows) else self._seen[run_test(goals, self._encoder, self._seen)]
        if not len(rows):
            raise GASValueError(
                "No recorded state passes the goal's test. Check its units, loosen it, or give a "
                "state as the goal."
            )
        return GoalSet(rows, False, exact=True)

    def tour(self, goals: Any, *, within: float | None = None) -> GoalSet:
        """Return a goal that visits all of `goals`, in a good order. It needs `predict`'s `state`.

        Args:
            goals: A batch of goals, or a list of them.
            within: How near a goal counts as reached, in steps. By default, a quarter of the
                horizon.
        """
        within = _steps("within", within, self._router.horizon / 4)
        rows, is_partial = listed_rows(goals, self._encoder, self._router.goal_index, "goal")
        if len(rows) > tours.MOST_GOALS:
            raise GASValueError(
                f"A tour takes up to {tours.MOST_GOALS} goals, not {len(rows)}. Split it in parts."
            )
        return GoalSet(rows, is_partial, within)

    def avoid(self, states: Callable[[Any], Any] | Any, *, radius: float | None = None) -> Edit:
        """Keep routes out of some states, from the next step on, until the edit is undone.

        Args:
            states: Examples, in any form that a goal or a batch of goals takes. Or a test that is
                given one observation and returns True if it must be avoided.
            radius: How far around each example to avoid, in steps. By default, half the horizon.
        """
        with self._lock.held:
            return self._add(self._blockage(states, radius, None))

    def penalize(
        self, states: Callable[[Any], Any] | Any, weight: float, *, radius: float | None = None
    ) -> Edit:
        """The soft form of `avoid`: routes enter these states only where that saves enough.

        Args:
            states: As for `avoid`.
            weight: How many steps each step among them counts for, on top of its own.
            radius: As for `avoid`.
        """
        with self._lock.held:
            return self._add(self._blockage(states, radius, _weight("weight", weight)))

    @property
    def cost_weight(self) -> float:
        """The steps that one unit of the data's cost is worth. At 0, routes are the quickest.

        It starts where a usual step's cost counts as much as its time, and may be set at any time.
        """
        return self._router.cost_weight

    @cost_weight.setter
    def cost_weight(self, weight: float) -> None:
        if _weight("cost_weight", weight) and self._graph.rates is None:
            raise GASValueError("The agent knows no costs. Load its data with cost=, and learn.")
        with self._lock.held:
            self._router.cost_weight = float(weight)
            self._router.edit(self._changes)

    def _blockage(self, states: Any, radius: float | None, price: float | None) -> Blockage:
        router = self._router
        if callable(states):
            if radius is not None:
                raise GASValueError("radius is for examples. Put any margin in the test itself.")
            test = partial(run_test, states, self._encoder)
            zone = Zone(test, router.tdr.embed(self._seen[test(self._seen)]))
        else:
            radius = _steps("radius", radius, router.horizon / 2)
            rows, is_partial = listed_rows(states, self._encoder, router.goal_index, "example")
            check_size(rows, "example")
            if is_partial:
                rows = router.index_of(is_partial).achieving(rows, router.horizon)
            else:
                # ψ maps what it has never seen to anywhere, which may be onto the graph.
                rows = rows[router.near_data(rows)]
            if not len(rows):
                raise GASValueError(
                    "The examples are far from all of the data, where no route goes. Check their "
                    "units."
                )
            zone = Zone(examples=router.examples(rows), radius=radius)
        return Blockage.of(zone, self._graph, router.horizon, price)

    def keep(self, state: Any) -> Edit:
        """Make every episode plan round what one has stalled at, until the edit is undone.

        Args:
            state: What `predict` returned, or a wrapper's `planner_state`. All its envs count.
        """
        memory = Memory.of(state).route
        if memory is None or memory.points.shape[1] != self._graph.nodes.shape[1]:
            raise GASValueError("keep needs a state that this agent's predict has returned.")
        return self._add(memory.penalties(slice(None)))

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The edits in force, which `save` and `export` keep."""
        return tuple(self._edits)

    @property
    def _changes(self) -> tuple[Change, ...]:
        return tuple(edit._change for edit in self._edits)

    @property
    def _map(self) -> Map:
        return Map(self._graph, self._router.tdr.embed, self._router.horizon)

    def __repr__(self) -> str:
        nodes, edges = len(self._graph.nodes), len(self._graph.edges)
        parts = [f"{nodes:,} nodes", f"{edges:,} edges", f"horizon {self._router.horizon:g}"]
        return f"Planner({', '.join(parts + [edit._summary for edit in self._edits])})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Planner":
        # Gymnasium copies a wrapper's arguments whenever its spec is read, and edits must reach
        # every wrapper.
        return self

    @locked
    def _copy(self, memo: dict[int, Any]) -> None:
        """Put a true copy in `deepcopy`'s `memo`, for an agent that is being copied."""
        twin = memo[id(self)] = object.__new__(Planner)
        vars(twin).update(deepcopy(vars(self), memo))

    @locked
    def _add(self, *changes: Change) -> Edit:
        self._router.edit([*self._changes, *changes])
        self._edits += [Edit(change, self._remove) for change in changes]
        return self._edits[-1]

    @locked
    def _remove(self, edit: Edit) -> None:
        if edit in self._edits:
            self._edits.remove(edit)
            self._router.edit(self._changes)

    @locked
    def _become(self, other: "Planner") -> None:
        """Take over another planner's ψ and graph, for all who hold this one. The edits stay."""
        router = other._router
        changes = carried_over(self._changes, self._map, other._map)
        if untested := untested_nodes(changes, router.graph):
            warnings.warn(
                f"An edit was saved without its test, which is code. The test never ran near "
                f"{untested:,} of the graph's places, so the edit covers them too. To free them, "
                "undo it (planner.edits lists it) and make it again.",
                GASWarning,
                stacklevel=5,
            )
        if self._graph.rates is not None and router.graph.rates is not None:
            router.cost_weight = self.cost_weight
        router.edit(changes)
        for edit, change in zip(self._edits, changes, strict=True):
            edit._change = change
        self.__dict__ = vars(other) | {"_edits": self._edits, "_lock": self._lock}

    def _read_goals(self, observation: Any, goal: Any, count: int, tolerance: Any = None) -> Goals:
        if isinstance(goal, Goals):
            return goal
        if isinstance(goal, Goal):
            goal, tolerance = goal.target, goal.tolerance if tolerance is None else tolerance
        goal = self.nearest_of(goal) if callable(goal) else goal
        goals = read_goals(observation, goal, count, self._encoder, self._router.goal_index)
        if tolerance is None:
            return goals
        names = self._router.gauge.names_of(goals.partial)
        is_listed = isinstance(tolerance, list | tuple) or np.ndim(tolerance) == 1
        if is_listed and isinstance(goal, Mapping) and {*goal} == {*names}:
            # A list follows the goal's own order.
            tolerance = dict(zip(goal, Tolerance.read(tolerance, names).widths, strict=True))
        return goals._replace(tolerance=Tolerance.read(tolerance, names))

    def _near_data(self, state: Floats) -> bool:
        return bool(self._router.near_data(state[None])[0])

    def _aim(self, seen: Seen, goal: Any, memory: PlannerState | None, starts: Any) -> Steering:
        """The route's part of a step."""
        goals = self._read_goals(seen.observation, goal, len(seen.states))
        if memory is None and goals.is_tour and not np.all(starts):
            raise GASValueError(
                "A tour's finished goals live in `state`. Begin an episode with "
                "episode_start=True, then pass back the state that predict returns."
            )
        steering = self._steer(seen.states, goals, memory, starts)
        if goals.tolerance and not goals.several:
            # Waiting within the tolerance is no stall, and must not set off a side-step.
            steering.memory.waited[self._meets(seen.observation, seen.states, goals)] = 0
        return steering

    @locked
    def _steer(
        self, states: Floats, goals: Goals, memory: PlannerState | None = None, starts: Any = None
    ) -> Steering:
        return self._rule(self._router, states, goals, memory, starts)


def _steps(name: str, value: Any, default: float) -> float:
    if value is None:
        return default
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise GASValueError(f"{name} must be a number of steps above 0, not {value!r}.")
    return float(value)


def _weight(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise GASValueError(f"{name} must be a number from 0 up, not {value!r}.")
    return float(value)
