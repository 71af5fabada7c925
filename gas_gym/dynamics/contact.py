"""The forecast among objects, where a model may miss what a touch does."""

from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from gas_gym.data.sampling import evenly
from gas_gym.dynamics.forecast import Simulator, bare
from gas_gym.graph.trials import NO_ROUTE, TIMED_OUT
from gas_gym.model import Forecast, Model
from gas_gym.networks.tdr import to_direction
from gas_gym.torch_utils import seeded
from gas_gym.utils.types import Floats

_STRETCHES, _LONGEST = 500, 200
_LEAST_EXPLAINED = 0.1


class ContactSimulator(Simulator):
    """Plays episodes only if the model can redo most of the data's own events."""

    def _redoes_events(self) -> bool:
        data, held = self.data, self.data.dynamics_trajectories
        starts = rows = evenly(held.held_out_rows, _STRETCHES).cpu().numpy()
        states, last_rows = data.states[starts], held.last_rows.cpu().numpy()[starts]
        for _ in range(min(round(2 * data.horizon), _LONGEST)):
            going, stepped = (
                rows < last_rows,
                self._step(states, data.dataset.actions[rows], starts),
            )
            states, rows = np.where(going[:, None], stepped, states), rows + going

        # An encoder's own is finer than any model of contact, and this asks only if there is one.
        is_own = data.model.encoder.own_tolerance() is not None
        tolerance = self.place_tolerance(data.model) if is_own else self.tolerance(data.model)

        def at_end(states: Floats) -> np.ndarray:
            return tolerance.misses(self.offsets(states, rows)) <= 1

        changed = ~at_end(data.states[starts])
        return bool(2 * at_end(states)[changed].sum() > changed.sum())

    @torch.no_grad()
    def _imitates(self, model: Model) -> bool:
        """Return whether the policy explains some of the actions that made held-out events."""
        assert model.actor is not None
        data, held = self.data, self.data.trajectories
        rows = evenly(held.held_out_rows, _STRETCHES)
        moves = model.routes.subgoals(data, model.config).draw_moves(
            rows, seeded(0, device=data.device)
        )
        outputs = model.actor(held.states[rows], to_direction(moves, model.config.arrival))
        taken = model.actions.encode(held.actions[rows])
        errors = (model.actions.mean(outputs) - taken).square().mean()
        return bool(errors < (1 - _LEAST_EXPLAINED) * taken.var(dim=0).mean())

    def forecast(self, model: Model, *, recovers: bool = True) -> Model:
        """Where it cannot, an episode needs a route, and a policy that follows the data."""
        if self._redoes_events():
            return replace(model, forecast=super().forecast(model).forecast)
        starts, _, first = self.trips(bare(model).planner())
        causes = [NO_ROUTE for env in range(len(starts)) if first.goal_problem(env)]
        if not self._imitates(model):
            causes += [TIMED_OUT] * (len(starts) - len(causes))
        failures = dict(Counter(causes).most_common())
        return replace(model, forecast=Forecast(len(starts) - len(causes), failures))
