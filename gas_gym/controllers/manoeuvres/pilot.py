"""Driving by the search from step to step: when it drives, and when it makes room to try again."""

from functools import partial
from typing import Any

import numpy as np

from gas_gym.acting.costs import Spots
from gas_gym.acting.memory import Rows, starts_none
from gas_gym.acting.router import Router
from gas_gym.acting.routes import Routes
from gas_gym.acting.steering import GraphSteering
from gas_gym.controllers.manoeuvres.search import Aim, Found, Motion, Search, steps_to_go
from gas_gym.controllers.players import NOISE
from gas_gym.graph.graph import NO_ROUTE
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Indices

# In manoeuvres: how long an approach may go without coming nearer, and how long a retreat lasts.
_PATIENCE, _RETREAT = 1.5, 0.7
# A step at which the best manoeuvre gains less than this uses up patience this many times as fast.
_LITTLE_GAIN, _IDLE = 2.0, 4
# After this many retreats, something may be in the way, and the route's own recovery joins in.
_MOST_RETREATS = 3
# In horizons: the actor drives this near to where the agent has stalled.
_BESIDE_A_STALL = 2
_PLANNING_ROUNDS = 4
# An episode's notes: the lowest that its approach has scored, the patience used since, the steps of
# retreat that are left, and the retreats and the steps so far.
_NO_NOTES = np.array([np.inf, 0, 0, 0, 0], np.float32)


def manoeuvre_steps(horizon: float) -> int:
    return int(np.clip(4 * horizon, 12, 24))


def weights_of(tolerance: Tolerance, columns: Indices, units: Floats) -> tuple[Floats, Floats]:
    """Return an `Aim`'s weights and widths, over the whole state."""
    weights, widths = np.zeros(len(units), np.float32), np.full(len(units), np.inf, np.float32)
    widths[columns] = tolerance.widths
    weights[:] = max(1, (widths / units).min()) / widths
    if tolerance.is_envs:  # What it does not test is still wanted.
        weights[columns] = np.where(np.isinf(widths), 1 / units, weights)[columns]
    return weights, widths


class Pilot:
    def __init__(self, motion: Motion, known_nodes: int, router: Router) -> None:
        self.motion, self.router, self.gauge = motion, router, router.gauge
        self.known_nodes = known_nodes
        """Later nodes were added with data that the model has not learned from."""
        self.steps = manoeuvre_steps(router.horizon)
        self.size = motion.change.first.shape[1] - len(motion.units) - len(motion.change.waves)

    def __call__(
        self,
        states: Floats,
        steering: GraphSteering,
        outputs: Floats,
        memory: Rows,
        starts: Any,
        random: Any,
    ) -> tuple[Floats, Rows]:
        """Return the actor's `outputs`, with the search's wherever it may drive, and the memory."""
        count, outputs = len(states), outputs.copy()
        plans = np.zeros((count, self.steps, self.size), np.float32)
        notes, goals = np.tile(_NO_NOTES, (count, 1)), np.zeros_like(states)
        fits = [np.shape(each) for each in memory] == [plans.shape, notes.shape, goals.shape]
        goes_on = starts_none(starts, count) & fits
        for env, state in enumerate(states):
            if (aim := self._aim(steering, env)) is None:
                continue
            goals[env] = aim.goal
            if goes_on[env] and np.array_equal(memory[2][env], aim.goal):
                plans[env], notes[env] = memory[0][env], memory[1][env]
            search = Search(self.motion, state, aim, self.steps, notes[env, 2] > 0)
            found = search.run(plans[env], int(notes[env, -1]))
            notes[env, -1] += 1
            plans[env] = np.vstack([found.plan[1:], found.plan[-1:]])
            if self._is_clear(found, steering, env, search.left):
                outputs[env] = found.plan[0]
                if random is not None:
                    outputs[env] += NOISE * random.standard_normal(self.size)
                self._note(notes[env], search, found, steering, env)
        return outputs, (plans, notes, goals)

    def steps_left(self, state: Floats, steering: GraphSteering) -> float:
        """Return a plan's steps. Near the goal ψ overlooks what a sideways offset takes."""
        steps, aim = steering.steps(0), self._aim(steering, 0)
        if aim is None or steps >= self.steps:
            return steps
        search = Search(self.motion, state, aim, self.steps)
        plan = np.zeros((self.steps, self.size), np.float32)
        for turn in range(_PLANNING_ROUNDS):
            plan, path, _ = search.run(plan, turn)
        within = aim.within(self.motion.offsets(path[..., None], aim.goal))[:, 0] <= 1
        return max(steps, float(within.argmax() if within.any() else self.steps + steps))

    def _aim(self, steering: GraphSteering, env: int) -> Aim | None:
        goals, target, router = steering.goals, steering.targets[env], self.router
        columns, entry = self.gauge.columns(goals.partial), steering.entry(env)
        if columns is None or steering.memory.detours[env] >= 0 or target.avoided:
            return None
        routes = target.routes
        if entry < len(routes.costs) and routes.costs[entry] >= NO_ROUTE:
            return None
        if self.known_nodes < len(routes.costs):
            ahead = [*router.graph.lookup.nearest(steering.memory.points[[env]])[0]]
            if max(ahead + routes.path(entry)[:-1][: self.steps]) >= self.known_nodes:
                return None
        goal = np.zeros_like(self.motion.units)
        goal[columns] = target.goals[target.owner(entry) if len(target.goals) > 1 else 0]
        tolerance = self.gauge.tolerance(goals.partial, goals.tolerance)
        weights, widths = weights_of(tolerance, columns, self.motion.units)
        vertices = np.vstack([router.graph.nodes, routes.targets])
        return Aim(goal, weights, widths, tolerance.order, partial(self._to_go, routes, vertices))

    def _to_go(self, routes: Routes, vertices: Floats, states: Floats) -> Floats:
        points = self.router.tdr.embed(states)
        nearest = routes.graph.lookup.nearest(points)[0]
        return steps_to_go(points, nearest, vertices, routes.following, routes.costs)

    def _is_clear(self, found: Found, steering: GraphSteering, env: int, left: float) -> bool:
        """The model knows of no edits, costs, teleports or stalls, so the actor drives there."""
        router = self.router
        if (router.cost_weight or len(router.graph.teleports)) and left > self.steps:
            return False
        zones = [*router.edge_costs.zones, *(zone for zone, _ in router.penalised)]
        stalls = [*steering.memory.penalties(env), *router.kept]
        if not (zones or stalls):
            return True
        states = np.vstack([found.path, (found.path[1:] + found.path[:-1]) / 2])
        states = self.gauge.in_range(states, np.arange(states.shape[1]))
        spots = Spots(states, router.tdr.embed(states))
        gaps = (np.linalg.norm(spots.points - s[: spots.points.shape[1]], axis=1) for s in stalls)
        if any(gap.min() < _BESIDE_A_STALL * router.horizon for gap in gaps):
            return False
        return not any(zone.holds(spots).any() for zone in zones)

    def _note(
        self, notes: Floats, search: Search, found: Found, steering: GraphSteering, env: int
    ) -> None:
        """Retreat if an approach is stuck: beside the goal, any small move may make it worse."""
        least, waited, retreat, retreats = notes[:-1].tolist()
        offsets = self.motion.offsets(search.state, search.aim.goal)
        score = search.left + float(search.price_of(search.misses(search.left_to_make(offsets)))[0])
        is_near, has_arrived = search.left < 2 * self.steps, search.aim.within(offsets)[0] <= 1
        if retreat or has_arrived or not is_near:
            least, waited, retreat = np.inf, 0, max(retreat - 1, 0)
        elif score < least - 1:
            least, waited = score, 0
        elif (
            waited := waited + (1 if found.score < -_LITTLE_GAIN else _IDLE)
        ) > _PATIENCE * self.steps:
            retreat, retreats = round(_RETREAT * self.steps), retreats + 1
        notes[:-1] = least, waited, retreat, retreats
        if has_arrived or retreat or (is_near and retreats < _MOST_RETREATS):
            # Going away to come back is no stall.
            route = steering.memory
            route.waited[env], route.fewest_steps[env] = 0, np.inf
