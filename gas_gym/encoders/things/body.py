"""The body is what the actions move. Each action gets the column that answers it most closely."""

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor

from gas_gym.encoders.things.columns import Reckoning
from gas_gym.utils.types import Floats, Indices

MOST_STEPS = 24
RESPONSES = (1.0, 0.0), (1.0, 0.5), (0.0, 0.0), (0.5, 0.0), (0.6, 0.6)
"""The share of its place that a body keeps in a step, which is all of it if an action is a speed
and less if it is a place to go, and the share of its speed."""

_LEAST_SEEN = 0.5
# A driver's habits tell much of any recent action. To be a place, one must be seen as well as any.
_AS_WELL = 0.08
# In the action's spreads: the sum that takes a gripper from one stop to the other.
_STROKE = 4


class Responses:
    """Where each response would put the body in each row of the data, but for a constant."""

    def __init__(self, actions: Tensor) -> None:
        taken, paths = (actions - actions.mean(dim=0)).cpu().double().numpy(), []
        for kept, lag in RESPONSES:
            path = lfilter([0, 1], np.convolve([1, -kept], [1, -lag]), taken, axis=0)
            moves = path[MOST_STEPS:] - kept**MOST_STEPS * path[:-MOST_STEPS]
            paths.append(path / moves.std(axis=0).clip(1e-6))
        self.paths = torch.from_numpy(np.stack(paths, axis=1)).to(actions.device)
        self.keeps = actions.new_tensor([[kept] for kept, _ in RESPONSES])

    def errors(self, outputs: Tensor, rows: Tensor, later: Tensor) -> tuple[Tensor, Tensor]:
        """Return how far the outputs for both rows are from each response's move, and that move."""
        (here, there), kept = outputs.chunk(2), self.keeps ** (later - rows)[:, None, None]
        moves = (self.paths[later] - kept * self.paths[rows]).float()
        return (there - kept * here - moves).abs(), moves


def chosen(shares: Tensor) -> Tensor:
    """From the share of its moves that is seen, by response and action, to 1 for those to use."""
    is_place = torch.tensor([[kept < 1] for kept, _ in RESPONSES])
    shares = shares.masked_fill(is_place & (shares < shares.max() - _AS_WELL), 0)
    most, best = shares.max(dim=0)
    return ((torch.arange(len(shares))[:, None] == best) & (most > _LEAST_SEEN)).float()


def reckoning(actions: Floats, shares: Tensor, episode_ends: Indices) -> Reckoning:
    """Return how to follow by their sums the actions whose place is not seen, but whose use is.

    The sum of one that no frame tells anything of would only teach the policy to repeat it.
    """
    unseen = ((chosen(shares).sum(dim=0) == 0) & (shares.amax(dim=0) > _LEAST_SEEN / 2)).numpy()
    actions = actions.reshape(len(actions), -1).astype(np.float32)
    low, high, spread = actions.min(axis=0), actions.max(axis=0), actions.std(axis=0)
    zero = np.where(np.abs(low + high) < (high - low) / 2, 0, (low + high) / 2)
    gain = np.divide(unseen, _STROKE * spread, out=np.zeros_like(spread), where=spread > 0)
    sums = Reckoning(zero, gain, 0 * zero).followed(actions, episode_ends)
    return Reckoning(zero, gain, sums.mean(axis=0).round())
