"""What moves what: shuffle one input of the dynamics, and see which predictions suffer."""

import math

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.dynamics.model import Dynamics
from gas_gym.torch_utils import seeded
from gas_gym.utils.types import Floats, Mask

_PREDICTIONS = 400_000
# An influence must explain this share of a column's motion, by this many standard errors.
_SHARE, _STANDARD_ERRORS = 0.02, 4


@torch.no_grad()
def influences(dynamics: Dynamics, data: Trajectories, dtype: torch.dtype) -> Floats:
    """Return the share of each column's motion that each column explains, and then the action.

    The shape is (columns + 1, columns), and a share that may be chance is 0.
    """
    size = data.states.shape[1]
    rows = evenly(data.held_out_rows, int(np.clip(_PREDICTIONS / size, 2000, 10_000)))
    states, taken, following = data.states[rows], data.actions[rows], data.states[rows + 1]
    order = torch.randperm(len(rows), generator=seeded(0)).to(rows.device)
    # The losses of a model that knows nothing.
    blind = torch.stack(
        [dynamics.motion.clamp_min(1e-9), torch.full_like(dynamics.motion, math.log(2))]
    )
    answers = dynamics.answers(states, following)

    def errors(states: Tensor, taken: Tensor) -> Tensor:
        outputs = dynamics.outputs(dynamics.inputs(states, taken), dtype)
        return torch.stack([each.mean(dim=0) for each in dynamics.errors(outputs, answers)])

    usual = errors(states, taken)
    found = states.new_zeros(size + 1, size)
    for source in range(size + 1):
        shuffled = states.clone()
        shuffled[:, source : source + 1] = states[order, source : source + 1]
        harm = errors(shuffled, taken[order] if source == size else taken) - usual
        mean, uncertainty = harm.mean(dim=1), harm.std(dim=1) / math.sqrt(len(rows))
        real = (mean > _SHARE * blind) & (mean > _STANDARD_ERRORS * uncertainty)
        found[source] = (real * mean / blind).amax(dim=0).clamp_max(1)
    return (found * (dynamics.motion > 0)).cpu().numpy()


def spread(start: Mask, links: Mask) -> Mask:
    """Return the columns that a chain of `links`, from row to column, leads to from `start`."""
    while not np.array_equal(reached := start | links[start].any(axis=0), start):
        start = reached
    return start
