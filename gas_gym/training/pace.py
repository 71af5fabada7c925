"""What a finished stage notes for later: the states that ψ has seen, and the agent's pace."""

from dataclasses import replace

import numpy as np
import torch

from gas_gym.data.sampling import evenly
from gas_gym.networks.tdr import to_direction
from gas_gym.planning.routes import SMOOTHING
from gas_gym.training.stages import Stages

SEEN_STATES = 8192
_ROWS = 8192
_PIXEL_ROWS = 1024
# The agent goes as the data's brisk stretches do: rows count by this power of their speed.
_BRISKNESS = 5
_SLOWEST = 20.0


def conclude(stage: str, stages: Stages) -> None:
    model = stages.model
    if stage == "tdr":
        model.seen = stages.states[stages.spread_rows(SEEN_STATES)]
    elif model.graph is not None and model.actor is not None:
        model.graph = replace(model.graph, pace=_pace(stages))


@torch.no_grad()
def _pace(stages: Stages) -> float:
    """Return the steps that the agent takes for each unit of ψ, estimated without an env.

    The data is noisy and timid, and the policy is neither. So the data's progress is regressed on
    how far its action falls short of the policy's, and read off where it does not.
    """
    model, data, points = stages.model, stages.data, stages.embeddings
    actor, horizon = model.actor, model.config.horizon
    assert actor is not None and horizon is not None
    if stages.events:
        return 1.0  # ψ already gives each event the steps that one takes.
    rows = evenly(data.rows, _PIXEL_ROWS if actor.reads_pixels else _ROWS)
    later = data.later(rows, max(1, round(SMOOTHING * horizon))).cpu().numpy()
    now = rows.cpu().numpy()
    moves = points[later] - points[now]
    lengths = np.linalg.norm(moves, axis=1).clip(min=1e-6)
    headings, spans = moves / lengths[:, None], later - now
    progress = np.einsum("ij,ij->i", points[now + 1] - points[now], headings)
    # A stretch that its episode's end cuts short has had less time to slow down or turn.
    weights = (lengths / spans) ** _BRISKNESS * spans.astype(np.float64) ** 2

    states = stages.footage.raw_rows(rows) if actor.reads_pixels else data.states[rows]
    aims = torch.from_numpy(np.float32(horizon) * headings).to(rows.device)
    outputs, taken = actor(states, to_direction(aims, model.config.arrival)), data.actions[rows]
    if model.actions.discrete:
        shortfall = (outputs.argmax(dim=-1) != taken).float()
    else:
        actions = outputs.clamp(-1, 1)
        shortfall = ((actions - taken) * actions).sum(dim=-1)
    terms = np.stack([np.ones(len(now)), shortfall.cpu().numpy()], axis=1)
    roots = np.sqrt(weights / weights.max())
    speed = np.linalg.lstsq(terms * roots[:, None], progress * roots)[0][0]
    return float(1 / max(speed, 1 / _SLOWEST))
