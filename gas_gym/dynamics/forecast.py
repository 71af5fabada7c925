"""Running the agent inside the dynamics, between held-out states, to see whether it arrives."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gas_gym._kernels.lookup import Lookup
from gas_gym.acting.goals import Goals
from gas_gym.acting.memory import Memory
from gas_gym.acting.step import Seen, Slots, step
from gas_gym.data.sampling import evenly
from gas_gym.dynamics.model import MEMBERS
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.graph.graph import NodeGraph, components
from gas_gym.model import Check, Forecast, Model
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices

EPISODES = 200
LOW = 0.7
_REPLAYED_STEPS = 16
# An episode may take this many times its plan's steps, and this many more.
_PATIENCE, _GRACE = 3, 30

CONFUSED = "mistook one place for another"
_ADVICE = {
    "found no route": "The graph is at fault: the data is thin or goes one way only, or ψ is "
    "undertrained. Record more, or raise effort.",
    CONFUSED: "The encoder is at fault: places look alike to it. Record more, raise effort, add a "
    "sensor or a landmark, or log a pose as the achieved goal.",
    "left the data": "The policy is at fault: it steers where the data has not been. Record more, "
    "above all near obstacles, or raise effort.",
    "ran out of time": "The policy is at fault: it does not follow its route. Check that the "
    "observation holds the whole state and that the actions are those that were taken, or raise "
    "effort.",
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
        in_goals = data.in_goals[data.tdr.encoding.sources]
        named = torch.from_numpy(in_goals).to(data.device)
        self.achieved = partial(
            data.places, chosen=named if (named * data.step_scale).any() else None
        )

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

    def near(self, horizon: float) -> float:
        """Return how near to its goal an episode must come."""
        return max(self.gap, float(np.clip(horizon / 2, 1, 4)))

    def trips(self, model: Model) -> tuple[Indices, Indices, Goals]:
        """Return the episodes' first rows, the rows of their goals, and those goals."""
        assert model.graph is not None
        data, (starts, ends) = self.data, draw_pairs(self.data, model.graph, EPISODES)
        goals = data.states if data.partial_goals is None else data.partial_goals
        return starts, ends, Goals(goals[ends], data.partial_goals is not None)

    def forecast(self, model: Model, *, recovers: bool = True) -> Model:
        """Return the model with its forecast, and with the pace that it showed."""
        data, graph = self.data, model.graph
        assert graph is not None and model.config.horizon is not None
        bare = replace(model, edits=(), correction=None)  # The dynamics know of neither.
        planner, (starts, ends, every) = bare.planner(), self.trips(model)
        slots = Slots(lambda states, *_: Seen(None, states), *bare.slots(planner)[1:3])
        states, wanted = data.states[starts], self.achieved(data.states[ends])
        first = planner._steer(states, every)
        planned = np.array([first.steps(env) for env in range(len(starts))])
        # A useless policy plans to be slow, which must not make its episodes endless.
        allowed = _PATIENCE * planned * min(1, 2 / graph.pace) + _GRACE
        near = self.near(model.config.horizon)
        failures, paces = Counter[str](), []
        playing, memory, count = np.arange(len(starts)), Memory(), 0
        while len(playing):
            actions, memory, *_ = step(
                slots, states, every._replace(rows=every.rows[playing]), memory
            )
            states, count = self._step(states, actions, playing), count + 1
            arrived = np.linalg.norm(self.achieved(states) - wanted[playing], axis=1) <= near
            lost = self.known.nearest(data.places(states), self.stray)[0] < 0
            going = ~arrived & ~lost & (count <= allowed[playing])
            paces += list(count / planned[playing[arrived]].clip(min=1))
            for index in np.flatnonzero(~going & ~arrived):
                cause = "left the data" if lost[index] else "ran out of time"
                failures["found no route" if first.goal_problem(playing[index]) else cause] += 1
            playing, states, memory = playing[going], states[going], memory.take(going)
            memory = memory if recovers else memory._replace(route=None)
        forecast = Forecast(len(paces), dict(failures.most_common()))
        if forecast.success_rate >= LOW:
            graph = replace(graph, pace=graph.pace * float(np.median(paces)))
        return replace(model, graph=graph, forecast=forecast)

    def _step(self, states: Floats, actions: np.ndarray, episodes: Indices) -> Floats:
        model, device = self.data.model, self.data.device
        given = states, model.actions.normalise(actions), episodes % MEMBERS
        predicted = self.dynamics.step(*(torch.from_numpy(each).to(device) for each in given))
        return model.encoder.after_step(states, actions, predicted.cpu().numpy())


def draw_pairs(data: TrainingData, graph: NodeGraph, count: int) -> tuple[Indices, Indices]:
    """Draw starts, and goals in the same part of the graph: `connected` judges the parts."""
    random = np.random.default_rng(data.model.seed)
    rows = random.choice(data.dynamics_trajectories.held_out_rows.cpu().numpy(), 10 * count)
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
