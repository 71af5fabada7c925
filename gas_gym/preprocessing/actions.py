"""Between an env's actions and the actor's, which lie in [-1, 1] or count from 0."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from gas_gym.data.arrays import choices
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.preprocessing.outputs import Amounts, Choices
from gas_gym.utils.types import Floats

MAX_CHOICES = 4096


@dataclass(frozen=True)
class ActionScale(ABC):
    """An action space and the part of it that the data covers, with one class for each kind."""

    is_continuous: ClassVar[bool] = False

    space: Any
    low: Floats
    high: Floats

    @staticmethod
    def fit(actions: NDArray[Any], space: spaces.Space[Any] | None) -> "ActionScale":
        """Describe `actions`, which have one row per transition, within `space` if there is one."""
        rows = actions.reshape(len(actions), -1)
        low, high = rows.min(axis=0).astype(np.float32), rows.max(axis=0).astype(np.float32)
        if space is None and actions.ndim == 1:
            start = min(0, int(low[0]))
            space = spaces.Discrete(int(high[0]) + 1 - start, start=start)
        elif space is None:
            space = spaces.Box(low, high)
        if fitted := ActionScale.of(space, low, high)._within_space(rows):
            return fitted
        raise GASValueError(
            f"The data's actions have {rows.shape[1]} values from {low.min():g} to {high.max():g}, "
            f"which do not fit the action space {space}. Pass the env that the data came from."
        )

    @staticmethod
    def of(space: spaces.Space[Any], low: Floats, high: Floats) -> "ActionScale":
        if isinstance(space, spaces.Box):
            return BoxActions(space, low, high)
        if isinstance(space, spaces.Discrete):
            return DiscreteActions(space, low, high)
        if isinstance(space, MultiActions.kinds):
            return MultiActions(space, low, high)
        raise GASValueError(
            f"Actions must be a Box, Discrete, MultiDiscrete or MultiBinary, not {space}. "
            "Use an ActionWrapper."
        )

    @staticmethod
    def spanning(space: spaces.Space[Any]) -> "ActionScale":
        """Describe a whole space, for want of data."""
        if not isinstance(space, spaces.Box):
            return ActionScale.of(space, *np.zeros((2, math.prod(space.shape or ())), np.float32))
        if not space.is_bounded():
            raise GASValueError(
                f"With no data to go by, actions need bounds, and {space} has none."
            )
        return BoxActions(space, *np.array([space.low.ravel(), space.high.ravel()], np.float32))

    def check(self, space: spaces.Space[Any]) -> None:
        """Raise unless an env with this action space can take the agent's actions."""
        if not self._suits(space):
            raise GASValueError(
                f"The env takes actions in {space}, but the agent gives {self.space}. "
                "Use an env like the one that its data came from."
            )

    @property
    def dtype(self) -> torch.dtype:
        return torch.from_numpy(np.zeros(0, self.space.dtype)).dtype

    @abstractmethod
    def _within_space(self, rows: NDArray[Any]) -> "ActionScale | None": ...

    @abstractmethod
    def _suits(self, space: spaces.Space[Any]) -> bool: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of outputs that the actor needs."""

    @abstractmethod
    def normalise(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Return the data's actions as the actor's."""

    @property
    @abstractmethod
    def restore(self) -> Amounts | Choices:
        """Turns the actor's outputs, shape (batch, size), into a batch of the env's actions."""

    @abstractmethod
    def restore_tensor(self, outputs: Tensor) -> Tensor:
        """`restore`, in torch."""

    @abstractmethod
    def mean(self, outputs: Tensor) -> Tensor:
        """Return the mean action of the actor's outputs, in the form that `encode` gives."""

    @abstractmethod
    def encode(self, taken: Tensor) -> Tensor:
        """Return normalised actions as vectors of `size` values."""

    @abstractmethod
    def cloning_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """Return each row's -log π(action), less any constant."""

    @abstractmethod
    def shortfall(self, outputs: Tensor, taken: Tensor) -> Tensor:
        """Return how far each action that was taken falls short of the actor's."""

    def critic_sizes(self, features: int) -> tuple[int, int]:
        """Return the sizes of a critic's input and output."""
        return features + self.size, 1

    def q(self, critics: Callable[[Tensor], Tensor], features: Tensor, actions: Tensor) -> Tensor:
        """Value encoded actions. Returns (critics, batch)."""
        return critics(torch.cat([features, actions], dim=-1))[..., 0]

    def tangent(self, slope: Tensor) -> Tensor:
        """Return the part of a gradient that an encoded action can follow."""
        return slope


class BoxActions(ActionScale):
    """The actor gives the mean of a unit Gaussian.

    Its range is the data's, so that wide or infinite bounds cost it no resolution.
    """

    is_continuous = True

    def _within_space(self, rows: NDArray[Any]) -> ActionScale | None:
        if self.space.low.size != rows.shape[1]:
            return None
        least, most = self.space.low.reshape(-1), self.space.high.reshape(-1)
        # Logs often hold actions from before the env clipped them, but not mostly.
        middle, slack = np.median(rows, axis=0), 1e-6 * np.maximum(-self.low, self.high)
        if (middle < least - slack).any() or (middle > most + slack).any():
            return None
        low, high = np.clip([self.low, self.high], least, most).astype(np.float32)
        return BoxActions(self.space, low, high)

    def _suits(self, space: spaces.Space[Any]) -> bool:
        if not isinstance(space, spaces.Box) or space.shape != self.space.shape:
            return False
        allowed = np.clip([self.low, self.high], space.low.ravel(), space.high.ravel())
        fits = bool((np.ptp(allowed, axis=0) >= 0.25 * (self.high - self.low)).all())
        if fits and not np.allclose(allowed, [self.low, self.high]):
            warnings.warn(
                f"The agent's actions run from {self.low} to {self.high}, past the env's "
                f"{space}. If it is the right env, train with env= to keep them inside.",
                GASWarning,
                stacklevel=5,
            )
        return fits

    @property
    def size(self) -> int:
        return len(self.low)

    def normalise(self, actions: NDArray[Any]) -> NDArray[Any]:
        half_range = np.where(self.high > self.low, self.high - self.low, 2) / 2
        centred = actions.reshape(len(actions), -1) - (self.high + self.low) / 2
        centred /= half_range
        return centred.clip(-1, 1, out=centred).astype(np.float32, copy=False)

    @cached_property
    def restore(self) -> Amounts:
        low, high = self.low.reshape(self.space.shape), self.high.reshape(self.space.shape)
        lowest, highest = (np.clip(end, self.space.low, self.space.high) for end in (low, high))
        return Amounts((low + high) / 2, (high - low) / 2, lowest, highest, self.space.dtype.name)

    def restore_tensor(self, outputs: Tensor) -> Tensor:
        middle, half, lowest, highest = (
            torch.tensor(each, device=outputs.device) for each in self.restore[:-1]
        )
        actions = middle + half * outputs.reshape(-1, *middle.shape)
        actions = actions.to(lowest.dtype).clamp(lowest, highest)
        return (actions if self.dtype.is_floating_point else actions.round()).to(self.dtype)

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs

    def encode(self, taken: Tensor) -> Tensor:
        return taken

    def cloning_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        return 0.5 * (outputs - taken).square().sum(dim=-1)

    def shortfall(self, outputs: Tensor, taken: Tensor) -> Tensor:
        actions = outputs.clamp(-1, 1)
        return ((actions - taken) * actions).sum(dim=-1)


@dataclass(frozen=True)
class MultiActions(ActionScale):
    """Several choices at once. The actor gives each one's logits, side by side.

    There are too many combinations to value at once, so a critic takes the action as an input.
    """

    kinds: ClassVar[Any] = spaces.MultiDiscrete | spaces.MultiBinary

    def __post_init__(self) -> None:
        if self.size > MAX_CHOICES:
            raise GASValueError(
                f"There are {self.size} discrete actions in all, and the limit is {MAX_CHOICES}. "
                "If they are amounts and not choices, store them as floats, in a Box."
            )

    @cached_property
    def _ends(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Each part's first and last choice."""
        ends = choices(self.space)
        assert ends is not None
        return ends

    @cached_property
    def _counts(self) -> list[int]:
        return (self._ends[1] - self._ends[0] + 1).tolist()

    def _parts(self, values: Tensor) -> tuple[Tensor, ...]:
        return tuple(values.split(self._counts, dim=-1))

    def _each(self, taken: Tensor) -> tuple[Tensor, ...]:
        return taken.reshape(len(taken), -1).unbind(dim=-1)

    def _within_space(self, rows: NDArray[Any]) -> ActionScale | None:
        first, last = self._ends
        if rows.shape[1] != len(first) or (rows % 1).any():
            return None
        return self if ((first <= self.low) & (self.high <= last)).all() else None

    def _suits(self, space: spaces.Space[Any]) -> bool:
        ends = (end.reshape(self.space.shape).astype(self.space.dtype) for end in self._ends)
        return isinstance(space, self.kinds) and all(end in space for end in ends)

    @property
    def size(self) -> int:
        return sum(self._counts)

    def normalise(self, actions: NDArray[Any]) -> NDArray[Any]:
        first, last = self._ends
        return actions.reshape(len(actions), -1).astype(np.int64).clip(first, last) - first

    @cached_property
    def restore(self) -> Choices:
        return Choices(self._counts, self._ends[0], self.space.shape, self.space.dtype.name)

    def _picks(self, outputs: Tensor) -> Tensor:
        return torch.stack([part.argmax(dim=-1) for part in self._parts(outputs)], dim=-1)

    def restore_tensor(self, outputs: Tensor) -> Tensor:
        picks = self._picks(outputs) + torch.tensor(self._ends[0], device=outputs.device)
        return picks.reshape(-1, *self.space.shape).to(self.dtype)

    def mean(self, outputs: Tensor) -> Tensor:
        return torch.cat([part.softmax(dim=-1) for part in self._parts(outputs)], dim=-1)

    def encode(self, taken: Tensor) -> Tensor:
        # `one_hot` would read the largest value back from a GPU.
        parts = zip(self._each(taken), self._counts, strict=True)
        ones = [
            part[..., None] == torch.arange(count, device=taken.device) for part, count in parts
        ]
        return torch.cat(ones, dim=-1).float()

    def cloning_loss(self, outputs: Tensor, taken: Tensor) -> Tensor:
        parts = zip(self._parts(outputs), self._each(taken), strict=True)
        losses = [functional.cross_entropy(*part, reduction="none") for part in parts]
        return torch.stack(losses).sum(dim=0)

    def shortfall(self, outputs: Tensor, taken: Tensor) -> Tensor:
        return (self._picks(outputs) != taken.reshape(len(taken), -1)).float().sum(dim=-1)

    def tangent(self, slope: Tensor) -> Tensor:
        parts = self._parts(slope)
        return torch.cat([part - part.mean(dim=-1, keepdim=True) for part in parts], dim=-1)


class DiscreteActions(MultiActions):
    """One choice, so a critic values every action at once."""

    kinds = spaces.Discrete

    def normalise(self, actions: NDArray[Any]) -> NDArray[Any]:
        return super().normalise(actions)[:, 0]

    def critic_sizes(self, features: int) -> tuple[int, int]:
        return features, self.size

    def q(self, critics: Callable[[Tensor], Tensor], features: Tensor, actions: Tensor) -> Tensor:
        return (critics(features) * actions).sum(dim=-1)
