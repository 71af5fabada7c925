"""Running the agent inside the dynamics, between held-out states, to see whether it arrives."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch

from gas_gym._kernels.lookup import Lookup
from gas_gym.acting.goals import Goals
from gas_gym.acting.memory import Memory
from gas_gym.acting.planner import Planner
from gas_gym.acting.steering import Steering
from gas_gym.acting.step import Seen, Slots, step
from gas_gym.data.sampling import evenly
from gas_gym.dynamics.aliasing import are_ambiguous
from gas_gym.dynamics.model import MEMBERS
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.graph.graph import NodeGraph, components
from gas_gym.graph.trials import CONFUSED, FAILED, LEFT, MISSED, NO_ROUTE, TIMED_OUT, Trials
from gas_gym.model import Check, Forecast, Model
from gas_gym.training_data import TrainingData
from gas_gym.utils.progress import progress
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Indices, Mask

EPISODES = 200
LOW = 0.7
_REPLAYED_STEPS = 16
# An episode may take this many times its plan's steps, and this many more.
_PATIENCE, _GRACE = 3, 30
# Once it has arrived, it goes on for this many steps, and its few closest are kept.
_SETTLING, _CLOSEST = 10, 4
# A search is slow, so its episodes are cut to this many steps in all. It may try again, though.
_SEARCHED_STEPS, _FEWEST_EPISODES, _RETRYING = 4000, 20, 90
# Rows this close to a failure are neither starts nor goals, since nothing may save them.
_DOOMED = 16
# A goal to stay at is one that some action moves by less than this share of a step.
_AT_REST, _RESTS, _TRIED_ACTIONS = 0.15, 40, 32
_RUN_UP, _STAY = 4, 30

_POLICY = "The policy is at fault: "
_ADVICE = {
    NO_ROUTE: "The graph is at fault: the data is thin or goes one way only, or ψ is "
    "undertrained. Record more, or raise effort.",
    CONFUSED: "The encoder is at fault: places look alike to it. Record more, raise effort, add a "
    "sensor or a landmark, or log a pose as the achieved goal.",
    LEFT: f"{_POLICY}it steers where the data has not been. Record more, above all near obstacles, "
    "or raise effort.",
    FAILED: f"{_POLICY}it does what ended the data's episodes in failure. Record more near those "
    "places, or practise.",
    TIMED_OUT: f"{_POLICY}it does not follow its route. Check that the observation holds the whole "
    "state and that the actions are those that were taken, or raise effort.",
}


class Simulator:
    """Plays episodes in the dynamics. It measures in steps of the data, since ψ is on trial."""

    def __init__(self, data: TrainingData) -> None:
        self.data, self.dynamics, held = data, dynamics_of(data), data.dynamics_trajectories
        known, unseen = (
            data.places(data.states[evenly(rows, count).cpu().numpy()])
            for rows, count in ((held.rows, 50_000), (held.held_out_rows, 2000))
        )
        self.known = Lookup.over(known)
        self.gap = 2 * float(np.quantile(self.known.nearest(unseen)[1], 0.99))
        """How far from the data another recording might go."""
        self.stray = 0.5 + self.gap + self._drift()
        self.gauge = replace(data.model.gauge(), trials=None)
        own = self.gauge.columns(self.gauge.form)
        self.columns = np.arange(len(self.gauge.units)) if own is None else own
        """Those that an episode is judged by: the goal's own, if it is a part of the state."""
        self.judges_goals = own is not None

    def _drift(self) -> float:
        """Return how far the dynamics themselves go astray, when they replay held-out actions."""
        data, held = self.data, self.data.dynamics_trajectories
        rows = evenly(held.held_out_rows, 500)
        states, members = held.states[rows], rows % MEMBERS
        for _ in range(_REPLAYED_STEPS):
            going = (rows < held.last_rows[rows])[:, None]
            states = torch.where(
                going, self.dynamics.step(states, held.actions[rows], members), states
            )
            rows = held.later(rows, 1)
        errors = data.in_steps(states, data.place) - data.in_steps(held.states[rows], data.place)
        return float(errors.norm(dim=1).quantile(0.9))

    def tolerance(self, model: Model, *, exact: bool = False) -> Tolerance:
        """Return the known one. With none, an actor must reach a place, and a search a pose."""
        gauge = self.gauge
        if self.judges_goals and gauge.known:
            return gauge.known
        if self.judges_goals and (exact or model.motion):
            return replace(gauge, steps=1.0).tolerance(gauge.form)
        return self.place_tolerance(model)

    def place_tolerance(self, model: Model) -> Tolerance:
        gauge, data = self.gauge, self.data
        assert model.config.horizon is not None
        near = max(self.gap, float(np.clip(model.config.horizon / 2, 1, 4)))
        tested = data.in_goals & gauge.seen & self.judges_goals
        if not tested.any():
            tested[
                data.tdr.encoding.sources[(data.place & (data.step_scale > 0)).cpu().numpy()]
            ] = True
        return Tolerance(tuple(np.where(tested, near * gauge.units, np.inf)[self.columns]), 2)

    def offsets(self, states: Floats, rows: Indices) -> Floats:
        """Return how far some states are from the goals that some rows of the data achieve."""
        return self.gauge.offsets(states, self.data.states[rows][:, self.columns], self.columns)

    def goals(self, rows: Indices) -> Goals:
        partial = self.data.partial_goals
        return Goals((self.data.states if partial is None else partial)[rows], partial is not None)

    def trips(self, planner: Planner) -> tuple[Indices, Indices, Steering]:
        """Return the episodes' first rows, the rows of their goals, and their first plans."""
        starts, ends = draw_pairs(self.data, planner._graph, EPISODES)
        return starts, ends, planner._steer(self.data.states[starts], self.goals(ends))

    def _played(
        self,
        model: Model,
        planner: Planner,
        starts: Indices,
        ends: Indices,
        going: Mask,
        *,
        recovers: bool,
    ) -> Iterator[tuple[Indices, Floats, Mask]]:
        """Yield each step's episodes, states and failures, until the caller clears `going`."""
        slots = Slots(lambda states, *_: Seen(None, states), *bare(model).slots(planner)[1:3])
        states, every, memory = self.data.states[starts], self.goals(ends), Memory()
        while len(playing := np.flatnonzero(going)):
            goals = every._replace(rows=every.rows[playing])
            actions, memory, *_ = step(slots, states, goals, memory)
            failed = np.zeros(len(states), bool)
            if model.motion:
                taken = model.normalise(actions, states)
                failed = model.motion.hazard(states.T, taken.T)[0] > 0
            states = self._step(states, actions, playing)
            yield playing, states, failed
            states, memory = states[going[playing]], memory.take(going[playing])
            memory = memory if recovers else memory._replace(route=None)

    def forecast(self, model: Model, *, recovers: bool = True) -> Model:
        """Return the model with its forecast, and with the pace that it showed."""
        data, graph, tolerance = self.data, model.graph, self.tolerance(model)
        assert graph is not None
        starts, ends, first = self.trips(planner := bare(model).planner())
        planned = np.array([first.steps(env) for env in range(len(starts))])
        if model.motion:
            count = int(_SEARCHED_STEPS / (planned.mean() + _SETTLING))
            starts, ends, planned = (
                e[: max(count, _FEWEST_EPISODES)] for e in (starts, ends, planned)
            )
        # A useless policy plans to be slow, which must not make its episodes endless.
        allowed = _PATIENCE * planned * min(1, 2 / graph.pace) + _GRACE
        allowed += _RETRYING * bool(model.motion)
        closest = self.offsets(data.states[starts], ends)[:, None].repeat(_CLOSEST, axis=1)
        arrivals, causes = np.full(len(starts), np.inf), np.full(len(starts), TIMED_OUT, object)
        going = np.ones(len(starts), bool)
        played = self._played(model, planner, starts, ends, going, recovers=recovers)
        with progress("Forecasting", len(starts), show=data.progress_bar) as advance:
            for count, (playing, states, failed) in enumerate(played, start=1):
                offsets = np.hstack(
                    [closest[playing], self.offsets(states, ends[playing])[:, None]]
                )
                order = np.argsort(misses := tolerance.misses(offsets), axis=1)[:, :-1, None]
                closest[playing] = np.take_along_axis(offsets, order, axis=1)
                arrived = playing[misses.min(axis=1) <= 1]
                arrivals[arrived], causes[arrived] = np.minimum(arrivals[arrived], count), MISSED
                lost = self.known.nearest(data.places(states), self.stray)[0] < 0
                for cause, happened in ((LEFT, lost), (FAILED, failed)):
                    causes[playing[happened & np.isinf(arrivals[playing])]] = cause
                last = np.where(np.isinf(arrivals), allowed, arrivals + _SETTLING)[playing]
                going[playing] = ~lost & ~failed & (count <= last)
                advance(int((~going[playing]).sum()))
        for env in np.flatnonzero(np.isinf(arrivals)).tolist():
            causes[env] = NO_ROUTE if first.goal_problem(env) else causes[env]
        causes[np.isfinite(arrivals) & are_ambiguous(data, data.states[ends])] = CONFUSED
        names = tuple(np.array(model.encoder.column_names())[self.columns].tolist())
        trials = Trials(names, tolerance, closest, tuple(causes), float(planned.mean()))
        forecast = Forecast.of(trials, tolerance)
        if forecast.success_rate >= LOW:
            paces = (arrivals / planned.clip(min=1))[np.isfinite(arrivals)]
            graph = replace(graph, pace=graph.pace * float(np.median(paces)))
        forecast = forecast if self.judges_goals else replace(forecast, trials=None)
        return replace(model, graph=graph, forecast=forecast)

    def staying(self) -> Callable[[Model], float]:
        """Return a measure of how often an agent stays at goals that some action can hold.

        A goal that is unstable is one that the data only ever passes through, or falls from.
        """
        data, held, random = self.data, self.data.trajectories, np.random.default_rng(0)
        rows = evenly(held.rows_with_a_past(_RUN_UP), 4000)
        states = held.states[rows].repeat_interleave(_TRIED_ACTIONS, dim=0)
        actions = random.uniform(-1, 1, (len(states), data.model.actions.size)).astype(np.float32)
        blocks = zip(
            states.split(8192), torch.from_numpy(actions).to(data.device).split(8192), strict=True
        )
        following = torch.cat(
            [self.dynamics.step(s, a, s.new_zeros(len(s)).long()) for s, a in blocks]
        )
        moves = (data.in_steps(following) - data.in_steps(states)).norm(dim=1)
        rests = rows[moves.view(-1, _TRIED_ACTIONS).amin(dim=1) < _AT_REST].cpu().numpy()
        # One at each node, however little time the data spends there.
        nodes = data.graph.lookup.nearest(data.embeddings[rests])[0]
        rests = random.permutation(rests[np.unique(nodes, return_index=True)[1]])[:_RESTS]

        def share(model: Model) -> float:
            going, stays = np.ones((2, len(rests)), bool)
            tolerance = self.tolerance(model, exact=True)
            planner = bare(model).planner()
            played = self._played(model, planner, rests - _RUN_UP, rests, going, recovers=False)
            for count, (_, states, _) in enumerate(played, start=1):
                stays &= (tolerance.misses(self.offsets(states, rests)) <= 4) | (2 * count < _STAY)
                going &= count < _STAY
            return float(stays.mean()) if len(rests) else 1.0

        return share

    def _step(self, states: Floats, actions: np.ndarray, episodes: Indices) -> Floats:
        model, device = self.data.model, self.data.device
        given = states, model.normalise(actions, states), episodes % MEMBERS
        predicted = self.dynamics.step(*(torch.from_numpy(each).to(device) for each in given))
        return model.encoder.after_step(states, actions, predicted.cpu().numpy())


def bare(model: Model) -> Model:
    """Return the model without what the dynamics know nothing of, or an earlier forecast."""
    return replace(model, edits=(), correction=None, forecast=None)


def draw_pairs(data: TrainingData, graph: NodeGraph, count: int) -> tuple[Indices, Indices]:
    """Draw starts, and goals in the same part of the graph: `connected` judges the parts."""
    random, held = np.random.default_rng(data.model.seed), data.dynamics_trajectories
    rows = held.held_out_rows.cpu().numpy()
    if (failures := data.dataset.failures) is not None:
        lasts = held.last_rows.cpu().numpy()[rows]
        is_safe = ~failures[lasts - 1] | (lasts - rows > _DOOMED)
        rows = rows[is_safe] if is_safe.mean() > 0.25 else rows
    rows = random.choice(rows, 10 * count)
    anchors = graph.lookup.nearest(data.embeddings[rows])[0]
    parts = components(len(graph.nodes), graph.edges)[anchors]
    return rows[:count], np.array([random.choice(rows[parts == part]) for part in parts[:count]])


def check_forecast(model: Model) -> Check:
    forecast = model.forecast
    assert forecast is not None
    rate, problem = forecast.success_rate, None
    if rate < LOW:
        cause, count = next(iter(forecast.failures.items()))
        failed = next((check for check in model.health if not check.ok), None)
        # A policy cannot steer by places that it cannot tell apart.
        failed = None if cause == CONFUSED else failed
        advice = failed and f"The {failed.stage} stage is at fault: see its check {failed.name}."
        problem = (
            "Health check forecast: in a model of the data, the agent reaches only "
            f"{rate:.0%} of its goals, and {count} of {forecast.episodes} episodes {cause}. "
            f"{advice or _ADVICE[cause]}"
        )
    return Check("forecast", "forecast", rate, problem)
