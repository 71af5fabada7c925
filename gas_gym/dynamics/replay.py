"""Episodes stitched from the data's own steps, for states that no model can step.

From where the agent is, an episode goes on with the nearby stretch of the data whose actions are
most like the agent's (Fonteneau, Murphy, Wehenkel and Ernst, 2013).
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gas_gym.acting.goals import Goals
from gas_gym.acting.memory import Memory
from gas_gym.acting.step import Slots, step
from gas_gym.data.sampling import evenly
from gas_gym.dynamics import forecast
from gas_gym.graph.trials import CONFUSED, NO_ROUTE, TIMED_OUT
from gas_gym.model import Forecast, Model
from gas_gym.torch_utils import seeded
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices, Mask

_POOL, _CANDIDATES = 30_000, 16
# In steps: how long a stretch lasts, and how near to its goal an episode must come.
_STRETCH = 4
# Of an action's variance: the price of a hop as long as a step.
_HOP = 0.1
# The data's stretches are slower than an agent that chooses every step.
_PATIENCE, _GRACE, _MOST_STEPS = 4, 30, 2000
# An episode is lost through the encoder if this share of its readings look like other places.
_OFTEN = 0.15
# At most this share of the data counts as being at any one goal.
_AT_GOAL = 0.06
# Between two places, typically. Noise alone gives 1.
_FEWEST_STEPS = 2.5


class Replay:
    """It measures in steps of the data, since ψ is on trial."""

    def __init__(self, data: TrainingData) -> None:
        self.data, held = data, data.trajectories
        stretch = 1 if data.horizon == 1 else _STRETCH  # With a node for each state, it is exact.
        self.span = stretch + (data.model.config.history or 0)
        self.pool = evenly(held.rows, _POOL)
        points = torch.from_numpy(data.places(data.states, data.step_scale > 0)).to(data.device)
        stride = (points[self.pool + 1] - points[self.pool]).norm(dim=1).mean().clamp_min(1e-9)
        self.points = (points - points.mean(dim=0)) / stride
        self.known, self.taken = self.points[self.pool], data.model.actions.encode(held.actions)
        self.variance = self.taken[self.pool].var(dim=0).sum().nan_to_num().clamp_min(1e-9)
        gaps = self._nearby(evenly(held.held_out_rows, 500))[0][:, -1]
        shuffled = torch.randperm(len(self.known), generator=seeded(0)).to(data.device)
        apart = (self.known - self.known[shuffled]).norm(dim=1)
        self.is_blurred = stretch > 1 and apart.median() < _FEWEST_STEPS
        """Whether one step goes almost as far as any two places are apart, so arriving is luck."""
        self.near = min(max(stretch, float(gaps.median())), float(apart.quantile(_AT_GOAL)))

    def _nearby(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        count = min(_CANDIDATES, len(self.pool))
        gaps, found = torch.cdist(self.points[rows], self.known).topk(count, largest=False)
        return gaps, self.pool[found]

    @torch.no_grad()
    def _hop(self, model: Model, rows: Indices, directions: Floats) -> Indices:
        """Return the nearby rows whose next actions are most like the agent's there."""
        assert model.actor is not None
        data = self.data
        gaps, nearby = self._nearby(torch.as_tensor(rows, device=data.device))
        ways = torch.as_tensor(directions, device=data.device).repeat_interleave(gaps.shape[1], 0)
        costs = _HOP * self.span * gaps.square()
        for offset in range(self.span):
            at = data.trajectories.later(nearby.flatten(), offset)
            wanted = model.actions.mean(model.actor(model.encoder.actor_inputs(data, at), ways))
            errors = (wanted.clamp(-1, 1) - self.taken[at]).square().sum(dim=1) / self.variance
            costs += errors.view_as(costs)
        return nearby.gather(1, costs.argmin(dim=1, keepdim=True))[:, 0].cpu().numpy()

    def forecast(self, model: Model) -> Model:
        data, planner = self.data, replace(model, edits=()).planner()
        count = min(forecast.EPISODES // 2, model.encoder.rows_to_check // _CANDIDATES)
        if self.is_blurred:
            return replace(model, forecast=Forecast(0, {CONFUSED: count}))
        rows, ends = forecast.draw_pairs(data, data.graph, count)
        slots, points = Slots(model.encoder.replayed(data), planner._aim), self.points.cpu().numpy()

        def alone(rows: Indices) -> tuple[Floats, Mask]:
            """Return the rows' states with no past to go by, and whether they are misplaced."""
            states = slots.observe(rows, (), True).states
            return states, model.encoder.are_apart(states, data.states[rows])

        (shown, is_mistaken), partial = alone(ends), data.partial_goals is not None
        goals = shown if data.partial_goals is None else data.partial_goals[ends]
        first = planner._steer(data.states[rows], Goals(goals, partial))
        planned = np.array([first.steps(env) for env in range(len(rows))])
        allowed = (_PATIENCE * planned * min(1, 2 / data.graph.pace) + _GRACE).clip(max=_MOST_STEPS)
        failures, lost, last_rows = Counter[str](), np.zeros(len(rows)), data.trajectories.last_rows
        playing, memory, steps = np.arange(len(rows)), Memory(), 0
        while len(playing):
            _, memory, _, steering = step(slots, rows, Goals(goals[playing], partial), memory)
            rows = rows if steps % self.span else self._hop(model, rows, steering.directions)
            rows, steps = np.minimum(rows + 1, last_rows[rows].cpu().numpy()), steps + 1
            arrived = np.linalg.norm(points[rows] - points[ends[playing]], axis=1) <= self.near
            states, is_misplaced = alone(rows)
            lost[playing] += is_misplaced
            if not partial:  # So does a place that reads exactly as the goal does.
                arrived |= (states == shown[playing])[:, : model.encoder.feature_size].all(axis=1)
            going = ~arrived & (steps <= allowed[playing])
            for env in playing[~going & ~arrived]:
                cause = NO_ROUTE if first.goal_problem(env) else TIMED_OUT
                is_confused = (is_mistaken[env] and not partial) or lost[env] > _OFTEN * steps
                failures[CONFUSED if is_confused else cause] += 1
            playing, rows, memory = playing[going], rows[going], memory.take(going)
        result = Forecast(
            len(ends) - failures.total(), dict(failures.most_common()), {"steps": self.near}
        )
        return replace(model, forecast=result)
