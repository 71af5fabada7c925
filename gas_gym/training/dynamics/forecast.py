"""Running the agent inside the dynamics, between held-out states, to see whether it arrives."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from gas_gym._kernels.lookup import Lookup
from gas_gym.data.sampling import evenly
from gas_gym.graph.goal_index import place_of
from gas_gym.graph.graph import components
from gas_gym.model import Check, Forecast
from gas_gym.planning.goals import Goals
from gas_gym.planning.planner import Planner
from gas_gym.planning.state import PlannerState
from gas_gym.policies import GASPolicy
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.training.data import TrainingData
from gas_gym.training.dynamics.columns import dynamics_of
from gas_gym.training.dynamics.ensemble import MEMBERS
from gas_gym.utils.types import Floats, Indices, Mask

EPISODES = 100
LOW = 0.7
_SAMPLE_ROWS = 50_000
# An episode may take this many times its route's length, and this many steps more.
_PATIENCE, _GRACE = 3, 30

_ADVICE = {
    "found no route": "The graph is at fault: the data is thin or goes one way only, or ψ is "
    "undertrained. Record more, or raise effort.",
    "left the data": "The policy is at fault: it steers where the data has not been. Record more, "
    "above all near obstacles, or raise effort.",
    "ran out of time": "The policy is at fault: it does not follow its route. Check that the "
    "observation holds the whole state and that the actions are those that were taken, or raise "
    "effort.",
}


class _Ruler(NamedTuple):
    """Measures between states in steps of the data, since ψ itself is on trial."""

    encoding: Encoding
    scale: Floats

    def __call__(self, states: Floats) -> Floats:
        inputs = self.encoding(torch.from_numpy(states).to(self.encoding.kept.device))
        return (inputs.cpu().numpy() * self.scale)[:, self.scale > 0]


def add_forecast(data: TrainingData) -> Check:
    """Give a finished model its forecast, and the pace that it showed."""
    model = data.model
    assert model.graph is not None
    model.forecast, slowness = _simulate(data)
    model.graph = replace(model.graph, pace=model.graph.pace * (slowness or 1))
    model.health = [*model.health, _check(model.forecast, model.health)]
    return model.health[-1]


def _simulate(data: TrainingData) -> tuple[Forecast, float | None]:
    """Return the forecast, and the steps that the successes took for each that they planned."""
    model, encoding, trajectories = data.model, data.tdr.encoding, data.dynamics_trajectories
    planner, policy = model.planner(), GASPolicy(model)
    dynamics, statistics = dynamics_of(data), data.statistics(encoding)
    ruler = _Ruler(encoding, (statistics.per_step * (data.tdr.scale != 0)).cpu().numpy())
    known, unseen = (
        ruler(data.states[evenly(rows, count).cpu().numpy()])
        for rows, count in ((trajectories.rows, _SAMPLE_ROWS), (trajectories.held_out_rows, 2000))
    )
    examples = Lookup.over(known)
    stray = max(1.0, 1.5 * float(np.quantile(examples.nearest(unseen)[1], 0.99)))

    in_goals = data.goal_columns().any(axis=0)[encoding.sources]
    place = place_of(statistics.spread.cpu().numpy() * ruler.scale)
    to_goal = ruler._replace(
        scale=ruler.scale * (in_goals if (in_goals * ruler.scale).any() else place)
    )
    near = float(np.clip(planner._router.horizon / 2, 1.5, 4))

    starts, ends = _pairs(data, planner)
    states, wanted = data.states[starts], to_goal(data.states[ends])
    goals = data.states[ends] if data.partial_goals is None else data.partial_goals[ends]
    first = planner._steer(states, Goals(goals, data.partial_goals is not None))
    planned = np.array([subgoal.steps for subgoal in first.subgoals])
    outcomes, paces = Counter[str](), []
    playing, memory, step = np.arange(len(starts)), None, 0
    while len(playing):
        steering = planner._steer(
            states, Goals(goals[playing], data.partial_goals is not None), memory
        )
        actions = policy._act(None, states, steering.directions, True, steering.embedded)
        moved = dynamics.step(
            *(
                torch.from_numpy(each).to(data.device)
                for each in (states, model.actions.normalise(actions), playing % MEMBERS)
            )
        )
        states, step = moved.cpu().numpy(), step + 1
        gaps = np.linalg.norm(to_goal(states) - wanted[playing], axis=1)
        lost = examples.nearest(ruler(states), stray)[0] < 0
        over: Mask = lost | (gaps <= near) | (step > _PATIENCE * planned[playing] + _GRACE)
        for env, is_lost, gap in zip(playing[over], lost[over], gaps[over], strict=True):
            if gap <= near:
                paces.append(step / max(planned[env], 1))
            else:
                cause = "left the data" if is_lost else "ran out of time"
                outcomes["found no route" if first.goal_problem(env) else cause] += 1
        playing, states = playing[~over], states[~over]
        memory = PlannerState(*(rows[~over] for rows in steering.memory))
    forecast = Forecast(len(paces), dict(outcomes.most_common()))
    return forecast, float(np.median(paces)) if forecast.success_rate >= LOW else None


def _pairs(data: TrainingData, planner: Planner) -> tuple[Indices, Indices]:
    """Draw starts, and goals in the same part of the graph: `connected` reports on the parts."""
    graph, random = planner._graph, np.random.default_rng(data.model.seed)
    rows = random.choice(data.dynamics_trajectories.held_out_rows.cpu().numpy(), 10 * EPISODES)
    anchors = graph.lookup.nearest(data.embeddings[rows])[0]
    parts = components(len(graph.nodes), graph.edges)[anchors]
    return rows[:EPISODES], np.array(
        [random.choice(rows[parts == part]) for part in parts[:EPISODES]]
    )


def _check(forecast: Forecast, earlier: list[Check]) -> Check:
    rate, problem = forecast.success_rate, None
    if rate < LOW:
        cause, count = next(iter(forecast.failures.items()))
        stage = next((check for check in earlier if not check.ok), None)
        advice = stage and f"The {stage.stage} stage is at fault: see its check {stage.name}."
        problem = (
            f"Health check forecast: in a model of the data, the agent reaches only "
            f"{rate:.0%} of its goals, and {count} of {forecast.episodes} episodes {cause}. "
            f"{advice or _ADVICE[cause]}"
        )
    return Check("forecast", "forecast", rate, problem)
