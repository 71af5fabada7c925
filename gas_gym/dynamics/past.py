"""Whether the past tells a step better than the present observation and action do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.sampling import evenly
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.training_data import TrainingData

_MOST_STEPS = 12
_ROWS, _ROWS_PER_WEIGHT = 4000, 10
# The past must leave at most this share of a column's error, and explain this share of its motion.
_LEFT, _EXPLAINED = 0.7, 0.15
# The fewest steps are taken that give this share of the gain.
_ENOUGH = 0.95


@torch.no_grad()
def steps_that_matter(data: TrainingData, ignored: Sequence[int]) -> tuple[int, str]:
    """Return how many past actions the state needs, and the evidence.

    The dynamics know the present. On rows that they have not seen, a linear fit corrects them by a
    column's last change and the past actions. The `ignored` columns count by the actions alone,
    since a passer-by's next step follows from the last one too.
    """
    held, dynamics, actions = data.dynamics_trajectories, dynamics_of(data), data.model.actions
    most = int(np.clip(np.median(np.diff(held.episode_ends, prepend=0)) // 3, 1, _MOST_STEPS))
    rows = evenly(replace(held, rows=held.held_out_rows).rows_with_a_past(most), _ROWS)
    most = min(most, len(rows) // (2 * _ROWS_PER_WEIGHT * actions.size) - 1)
    if most < 1:
        return 0, ""
    before, now, after = (held.states[rows + lag] for lag in (-1, 0, 1))
    told = dynamics(now, held.actions[rows])[0].mean(dim=0)
    last, made = (dynamics.change(*pair) / dynamics.unit for pair in ((before, now), (now, after)))
    last[:, list(ignored)] = 0
    taken = [actions.encode(held.actions[rows - age]) for age in range(1 + most)]

    def error(column: int, steps: int) -> float:
        own = [torch.ones_like(told[:, 0]), told[:, column], last[:, column] * (steps > 0)]
        return _error(torch.column_stack([*own, *taken[: 1 + steps]]), made[:, column])

    needs, motion = {}, made.abs().mean(dim=0).tolist()
    for column in {*range(len(motion))} - {*dynamics.encoding.categories}:
        present, best = error(column, 0), error(column, most)
        if best < _LEFT * present and present - best > _EXPLAINED * motion[column]:
            enough = present - _ENOUGH * (present - best)
            steps = next(count for count in range(1, 1 + most) if error(column, count) <= enough)
            needs[column] = steps, 1 - best / present
    if not needs:
        return 0, ""
    column = max(needs, key=needs.__getitem__)
    (steps, share), name = needs[column], data.model.encoder.column_names()[column]
    return steps, f"the last {steps} step(s) explain {share:.0%} of what is unforeseen in {name}"


def _error(inputs: Tensor, wanted: Tensor) -> float:
    """Fit every other row, and return the mean absolute error on the rest.

    Reweighting makes it a fit of least absolute error, which a few collisions do not bend.
    """
    inputs, wanted = inputs.cpu().double(), wanted.cpu().double()
    weighted, ridge = inputs[::2], 1e-6 * torch.eye(inputs.shape[1])
    for _ in range(5):
        weights = torch.linalg.solve(weighted.T @ inputs[::2] + ridge, weighted.T @ wanted[::2])
        errors = (inputs @ weights - wanted).abs()
        weighted = inputs[::2] / errors[::2, None].clamp_min(1e-3)
    return float(errors[1::2].mean())
