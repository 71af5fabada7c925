"""Between an env's actions and the actor's, which lie in [-1, 1] or count from 0."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from gas_gym.errors import GASValueError, GASWarning
from gas_gym.utils.types import Floats

ActionSpace = spaces.Box | spaces.Discrete
MAX_CHOICES = 4096


@dataclass(frozen=True)
class ActionScale:
    """An action space, and the part of it that the data covers.

    The actor's range is the data's, so that wide or infinite bounds cost it no resolution.
    """

    space: ActionSpace
    low: Floats
    high: Floats

    @classmethod
    def fit(cls, actions: NDArray[Any], space: spaces.Space[Any] | None) -> "ActionScale":
        """Describe `actions`, which have one row per transition, within `space` if there is one."""
        rows = actions.reshape(len(actions), -1)
        low, high = rows.min(axis=0).astype(np.float32), rows.max(axis=0).astype(np.float32)
        if space is None and actions.ndim == 1:
            start = min(0, int(low[0]))
            space = spaces.Discrete(int(high[0]) + 1 - start, start=start)
        elif space is None:
            space = spaces.Box(low, high)
        if isinstance(space, spaces.Discrete):
            if space.n > MAX_CHOICES:
                raise GASValueError(
                    f"There are {space.n} discrete actions, and the limit is {MAX_CHOICES}. "
                    "If the actions are amounts and not choices, store them as floats."
                )
            within = space.start <= low[0] and high[0] < space.start + space.n
            if rows.shape[1] == 1 and within and not (rows % 1).any():
                return cls(space, low, high)
        elif isinstance(space, spaces.Box):
            if space.low.size == rows.shape[1]:
                bounds = space.low.reshape(-1), space.high.reshape(-1)
                # Logs often hold actions from before the env clipped them, but not mostly.
                middle, slack = np.median(rows, axis=0), 1e-6 * np.maximum(-low, high)
                if (middle >= bounds[0] - slack).all() and (middle <= bounds[1] + slack).all():
                    low, high = np.clip([low, high], *bounds).astype(np.float32)
                    return cls(space, low, high)
        else:
            raise GASValueError(
                f"Actions must be a Box or Discrete, not {space}. Use an ActionWrapper."
            )
        raise GASValueError(
            f"The data's actions have {rows.shape[1]} values from {low.min():g} to {high.max():g}, "
            f"which do not fit the action space {space}. Pass the env that the data came from."
        )

    @property
    def discrete(self) -> bool:
        return isinstance(self.space, spaces.Discrete)

    @property
    def size(self) -> int:
        """The number of outputs that the actor needs."""
        return int(self.space.n) if isinstance(self.space, spaces.Discrete) else len(self.low)

    def normalise(self, actions: NDArray[Any]) -> NDArray[Any]:
        """Return the data's actions as the actor's."""
        if isinstance(self.space, spaces.Discrete):
            choices = actions.reshape(-1).astype(np.int64) - self.space.start
            return choices.clip(0, self.space.n - 1)
        half_range = np.where(self.high > self.low, self.high - self.low, 2) / 2
        centred = actions.reshape(len(actions), -1) - (self.high + self.low) / 2
        centred /= half_range
        return centred.clip(-1, 1, out=centred).astype(np.float32, copy=False)

    def restore(self, outputs: Floats) -> NDArray[Any]:
        """Return the actor's outputs, shape (batch, size), as a batch of the env's actions."""
        space = self.space
        if isinstance(space, spaces.Discrete):
            return (outputs.argmax(axis=1) + space.start).astype(space.dtype)
        middle, half, lowest, highest = self._range
        actions = middle + half * outputs.reshape(-1, *middle.shape)
        # A control loop comes through here, and `clip` takes twice as long as its two halves.
        actions = np.minimum(np.maximum(actions, lowest), highest)
        return (actions if space.low.dtype.kind == "f" else actions.round()).astype(space.dtype)

    @cached_property
    def _range(self) -> tuple[NDArray[Any], ...]:
        """The middle, half the width and the ends of the data's range, in the space's shape."""
        assert isinstance(self.space, spaces.Box)
        low, high = self.low.reshape(self.space.shape), self.high.reshape(self.space.shape)
        ends = (np.clip(end, self.space.low, self.space.high) for end in (low, high))
        return (low + high) / 2, (high - low) / 2, *ends

    def check(self, space: spaces.Space[Any]) -> None:
        """Raise unless an env with this action space can take the agent's actions."""
        fits = space == self.space
        if isinstance(space, spaces.Discrete) and isinstance(self.space, spaces.Discrete):
            fits = self.space.start in space and self.space.start + self.space.n - 1 in space
        elif isinstance(space, spaces.Box) and not self.discrete:
            fits = space.shape == self.space.shape
            if fits:
                allowed = np.clip([self.low, self.high], space.low.ravel(), space.high.ravel())
                fits = bool((np.ptp(allowed, axis=0) >= 0.25 * (self.high - self.low)).all())
                if fits and not np.allclose(allowed, [self.low, self.high]):
                    warnings.warn(
                        f"The agent's actions run from {self.low} to {self.high}, past the env's "
                        f"{space}. If it is the right env, train with env= to keep them inside.",
                        GASWarning,
                        stacklevel=4,
                    )
        if not fits:
            raise GASValueError(
                f"The env takes actions in {space}, but the agent gives {self.space}. "
                "Use an env like the one that its data came from."
            )
