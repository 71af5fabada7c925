"""Noticing that the actuators no longer do what they did in the data, and making up for it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from gas_gym.data.dataset import Dataset
from gas_gym.data.sampling import evenly
from gas_gym.dynamics.model import Dynamics
from gas_gym.model import Model
from gas_gym.training_data import TrainingData

_ROWS, _FEWEST_ROWS, _UPDATES = 2000, 100, 80
# The dynamics' own flaws can always be fitted a little. A change must explain this much error.
_EVIDENCE = 0.1
# Keeps an actuator whose effect does not show as it was, and a dead one from being driven wild.
_PRIOR = 0.01


class Response(NamedTuple):
    """An action now does what `gain * action + offset` did in the data. Both are normalised."""

    gain: Tensor
    offset: Tensor

    def as_felt(self, model: Model, new: Dataset) -> Dataset:
        """Return new episodes with the actions that would have made them in the data."""
        gain, offset = (each.cpu().numpy() for each in self)
        bare, states = replace(model, correction=None), model.encoder.flatten(new.observations)[0]
        felt = bare.restore(gain * bare.normalise(new.actions, states) + offset, states)
        return new._replace(actions=felt.reshape(new.actions.shape))

    def made_up_for(self, model: Model) -> Model:
        """Return the model, which now asks for what has its old actions' effect."""
        inverse = self.gain / (self.gain.square() + _PRIOR)
        return replace(model, correction=torch.stack([inverse, self.offset]).cpu().numpy())


def changed_response(dynamics: Dynamics, new: TrainingData) -> Response | None:
    """Fit the response under which the old `dynamics` explain new steps in familiar places."""
    data = new.trajectories
    rows = evenly(data.rows, 4 * _ROWS)
    known = new.model.routes.familiar(new.model, new.states[rows.cpu().numpy()])
    rows = evenly(rows[torch.from_numpy(known).to(new.device)], _ROWS)
    if len(rows) < _FEWEST_ROWS:
        return None
    states, actions, following = data.states[rows], data.actions[rows], data.states[rows + 1]
    answers = dynamics.answers(states, following)

    def error(change: Tensor) -> Tensor:
        outputs = dynamics(states, (1 + change[0]) * actions + change[1])
        return dynamics.errors(outputs, answers)[0].mean()

    change = actions.new_zeros(2, actions.shape[1])
    before, optimiser = error(change), torch.optim.Adam([change.requires_grad_()])
    with torch.enable_grad():
        for update in range(_UPDATES):
            optimiser.param_groups[0]["lr"] = 0.1 * (1 - update / _UPDATES)
            optimiser.zero_grad()
            (error(change) / before + _PRIOR * change.square().mean()).backward()
            optimiser.step()
    change = change.detach()
    return Response(1 + change[0], change[1]) if error(change) < (1 - _EVIDENCE) * before else None
