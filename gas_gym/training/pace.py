"""How fast the agent goes, which turns a route's length into steps."""

import numpy as np
import torch

from gas_gym.data.sampling import evenly
from gas_gym.networks.tdr import to_direction
from gas_gym.planning.routes import SMOOTHING
from gas_gym.training.data import TrainingData

# The agent goes as the data's fast stretches do: rows count by this power of their speed.
_SPEED_POWER = 5
_SLOWEST = 20.0


@torch.no_grad()
def estimate_pace(training: TrainingData) -> float:
    """Return the steps that the agent takes for each unit of ψ, estimated without an env.

    The data is noisy and timid, and the policy is neither. So the data's progress is regressed on
    how far its action falls short of the policy's, and read off where it does not.
    """
    model, data, points = training.model, training.trajectories, training.embeddings
    actor, horizon = model.actor, model.config.horizon
    assert actor is not None and horizon is not None
    if training.mode.counts_real_steps:
        return 1.0
    rows = evenly(data.rows, max(1024, 2 * training.rows_to_check))
    later = data.later(rows, max(1, round(SMOOTHING * horizon))).cpu().numpy()
    now = rows.cpu().numpy()
    moves = points[later] - points[now]
    lengths = np.linalg.norm(moves, axis=1).clip(min=1e-6)
    headings, spans = moves / lengths[:, None], later - now
    progress = np.einsum("ij,ij->i", points[now + 1] - points[now], headings)
    # A stretch that its episode's end cuts short has had less time to slow down or turn.
    weights = (lengths / spans) ** _SPEED_POWER * spans.astype(np.float64) ** 2

    states = training.actor_inputs(rows)
    aims = torch.from_numpy(np.float32(horizon) * headings).to(rows.device)
    outputs = actor(states, to_direction(aims, model.config.arrival))
    shortfall = model.actions.shortfall(outputs, data.actions[rows])
    terms = np.stack([np.ones(len(now)), shortfall.cpu().numpy()], axis=1)
    roots = np.sqrt(weights / weights.max())
    speed = np.linalg.lstsq(terms * roots[:, None], progress * roots)[0][0]
    return float(1 / max(speed, 1 / _SLOWEST))
