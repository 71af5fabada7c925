"""Measuring each input of the state, to scale it and to decide whether ψ should see it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.sampling import Trajectories

_ROWS_AT_ONCE = 65536
_LAG = 4
# Each fast input multiplies the places that the graph must tell apart, so only a few are kept.
_AFFORDABLE_FAST_INPUTS = 3


@dataclass(frozen=True)
class InputStatistics:
    """Each field has one value per column."""

    mean: Tensor
    spread: Tensor
    """The standard deviation; 0 for a constant."""
    step: Tensor
    """The root mean square change over one step."""
    lagged_step: Tensor
    """The same over `_LAG` steps."""
    two_valued: Tensor

    @classmethod
    def measure(cls, values: Tensor, data: Trajectories) -> "InputStatistics":
        """Measure `values`, which has a row for each row of `data`."""
        low, high = values.amin(dim=0), values.amax(dim=0)
        mean = sum(block.double().sum(dim=0) for block in values.split(_ROWS_AT_ONCE)) / len(values)
        sums = torch.zeros(3, values.shape[1], dtype=torch.float64, device=values.device)
        two_valued = torch.ones_like(low, dtype=torch.bool)
        for rows in torch.arange(len(values), device=values.device).split(_ROWS_AT_ONCE):
            block = values[rows]
            two_valued &= ((block == low) | (block == high)).all(dim=0)
            others = mean, values[data.later(rows, 1)], values[data.later(rows, _LAG)]
            sums += torch.stack([(block.double() - other).square().sum(dim=0) for other in others])
        moves = len(values) - len(data.episode_ends)
        spread, step, lagged = (sums / sums.new_tensor([[len(values)], [moves], [moves]])).sqrt()
        # A spread within float32's rounding is no signal.
        varies = high - low > 2.5e-7 * high.abs()
        mean = torch.as_tensor(mean).float()
        return cls(mean, (spread * varies).float(), step.float(), lagged.float(), two_valued)

    @property
    def standardise(self) -> Tensor:
        """The factor that gives a centred input a spread of 1, or removes a constant one."""
        return torch.where(self.spread > 0, 1 / self.spread, 0)

    @property
    def per_step(self) -> Tensor:
        """The factor that makes an input change by about 1 in a step."""
        moves = (self.spread > 0) & (self.step > 0)
        return torch.where(moves, 1 / self.step, self.standardise)

    def novelty(self, used: Tensor) -> Tensor:
        """Return the factors that turn a difference from the data into steps away from it."""
        # The data cannot change a constant, so each percent of it counts as a step.
        return torch.where(
            self.spread > 0, self.per_step * used, 100 / self.mean.abs().clamp_min(1)
        )

    def _memory(self, change: Tensor) -> Tensor:
        """Return the autocorrelation that a change of this size implies."""
        return (1 - (change * self.standardise).square() / 2) * (self.spread > 0)

    def slow(self) -> Tensor:
        """Return which inputs say where the agent is, as opposed to noise or its gait."""
        varies = self.spread > 0
        signal = self._memory(self.step) > 0.1
        if not signal.any():
            return varies
        memory = self._memory(self.lagged_step)
        fast = (memory < 0.7) & ~self.two_valued
        has_landmark = ((memory > 0.9) & (self.step > 0)).any()
        if has_landmark and (fast & signal).sum() > _AFFORDABLE_FAST_INPUTS:
            signal &= ~fast
        return signal

    def weighted(self, used: Tensor) -> Tensor:
        """Return ψ's factors: a step is alike in each `used` input, and the mean square is 1."""
        factors = self.per_step * used
        return factors / (self.spread * factors).square().mean().sqrt()

    def extent(self, used: Tensor) -> float:
        """Return roughly how many steps it takes to cross the widest of the `used` inputs."""
        return float(np.sqrt(12) * (self.spread * self.per_step)[used].max())
