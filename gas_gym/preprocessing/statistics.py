"""Measuring each input of the state, to scale it and to decide whether ψ should see it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.sampling import Trajectories
from gas_gym.preprocessing.encoding import Encoding

_VALUES_AT_ONCE = 2**18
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
    def measure(
        cls, values: Tensor, data: Trajectories, encoding: Encoding | None = None
    ) -> "InputStatistics":
        """Measure `values`, which has a row for each of `data`, as `encoding` gives them."""
        encode = (encoding or Encoding(values.shape[1])).to(values.device)
        origin = encode(values[:1])[0]
        size = max(256, _VALUES_AT_ONCE // len(origin))
        starts = range(0, len(values), size)
        extremes = origin.new_empty(len(starts), 2, len(origin))
        sums = origin.new_zeros(4, len(origin), dtype=torch.float64)
        two_valued = torch.ones_like(origin, dtype=torch.bool)
        for start, own in zip(starts, extremes, strict=True):
            window = encode(values[start : start + size + _LAG])
            # torch finds extremes along rows many times sooner than down columns.
            block = window[:size].T.contiguous()
            own[0], own[1] = block.amin(dim=1), block.amax(dim=1)
            two_valued &= torch.minimum(block.T - own[0], own[1] - block.T).amax(dim=0) == 0
            # About one of the rows, a sum of squares keeps the spread of a column far from 0.
            window = window.double() - origin
            block = window[:size]
            rows = torch.arange(len(block), device=values.device) + start
            sums[0] += block.sum(dim=0)
            sums[1] += block.square().sum(dim=0)
            for total, lag in zip(sums[2:], (1, _LAG), strict=True):
                later = window.index_select(0, data.later(rows, lag) - start)
                total += later.sub_(block).square_().sum(dim=0)
        low, high = extremes.flatten(0, 1).aminmax(dim=0)
        two_valued &= ((extremes == low) | (extremes == high)).flatten(0, 1).all(dim=0)
        moves = len(values) - len(data.episode_ends)
        offset, (step, lagged) = sums[0] / len(values), (sums[2:] / moves).sqrt()
        spread = (sums[1] / len(values) - offset.square()).clamp_min(0).sqrt()
        # A spread within float32's rounding is no signal. Derived inputs round as 1 does.
        derived = torch.arange(len(origin), device=values.device) >= values.shape[1]
        varies = high - low > 2.5e-7 * (high.abs() + 10 * derived)
        mean = (origin + offset).float()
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

    def memory(self, change: Tensor) -> Tensor:
        """Return the autocorrelation that a change of this size implies."""
        return (1 - (change * self.standardise).square() / 2) * (self.spread > 0)

    def slow(self) -> Tensor:
        """Return which inputs say where the agent is, as opposed to noise or its gait."""
        varies = self.spread > 0
        signal = self.memory(self.step) > 0.1
        if not signal.any():
            return varies
        memory = self.memory(self.lagged_step)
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
