"""From the actor's outputs to the env's actions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gas_gym.utils.types import Floats


class Targets(NamedTuple):
    """Each field has an entry for each value of an action, as `ActionScale` normalises it."""

    columns: np.ndarray
    """The column that follows it. For an angle given as a pair, its cosine."""
    sines: np.ndarray
    """That pair's sine, or -1."""
    slopes: Floats
    offsets: Floats
    """With `slopes`, they turn the column into the action that holds it still."""
    periods: Floats
    """At which the action wraps, or 0."""
    widths: Floats
    """The gap past which the column moves no faster."""

    @property
    def size(self) -> int:
        """How many of an action's values are targets."""
        return int(np.count_nonzero(self.slopes))

    def _held(self, states: Any, library: Any) -> Any:
        first, second = states[:, self.columns], states[:, self.sines.clip(min=0)]
        angles = library.atan2(second, first)
        return library.where(self.sines >= 0, angles, first) * self.slopes + self.offsets

    def _wrapped(self, values: Any, library: Any) -> Any:
        turns = library.round(values / library.where(self.periods > 0, self.periods, 1))
        return values - self.periods * turns

    def relative(self, actions: Floats, states: Floats) -> Floats:
        return (self._wrapped(actions - self._held(states, np), np) / self.widths).clip(-1, 1)

    def absolute(self, outputs: Any, states: Any, library: Any = np) -> Any:
        """Undo `relative`. `library` is NumPy or torch, as the fields and the arguments are."""
        gaps = outputs.clip(-1, 1) * self.widths
        return self._wrapped(self._held(states, library) + gaps, library)


class Amounts(NamedTuple):
    """The middle, half the width and the ends of the data's range, in a Box's shape."""

    middle: np.ndarray
    half: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray
    dtype: str

    def __call__(self, outputs: Floats) -> np.ndarray:
        actions = self.middle + self.half * outputs.reshape(-1, *self.middle.shape)
        # A control loop comes through here, and `clip` takes twice as long as its two halves.
        actions = np.minimum(np.maximum(actions, self.lowest), self.highest)
        return (actions if "float" in self.dtype else actions.round()).astype(self.dtype)


class Choices(NamedTuple):
    """The outputs are the logits of each part of an action, side by side."""

    counts: list[int]
    firsts: np.ndarray
    shape: tuple[int, ...]
    dtype: str

    def __call__(self, outputs: Floats) -> np.ndarray:
        if not self.shape:  # A control loop comes through here, and has no parts to split.
            return (outputs.argmax(axis=1) + self.firsts).astype(self.dtype)
        parts = np.split(outputs, np.cumsum(self.counts[:-1], dtype=int), axis=1)
        picks = np.stack([part.argmax(axis=1) for part in parts], axis=1) + self.firsts
        return picks.reshape(-1, *self.shape).astype(self.dtype)


@dataclass(frozen=True)
class Restorer:
    scale: Amounts | Choices
    targets: Targets | None
    correction: Floats | None
    """The factor and the offset that make up for worn actuators."""

    def __call__(self, outputs: Floats, states: Floats) -> np.ndarray:
        if self.correction is not None:
            outputs = (outputs - self.correction[1]) * self.correction[0]
        return self.scale(self.targets.absolute(outputs, states) if self.targets else outputs)
