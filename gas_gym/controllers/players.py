"""Playing a controller's network from step to step. An export ships this file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gas_gym.acting.memory import Rows, starts_none
from gas_gym.utils.types import Floats, Mask

# Of half the data's range of actions, or of a logit.
NOISE = 0.05

# A direction that turns this far in a step is for another subgoal.
_TURN = 0.25
# In usual steps, as a mean square over the inputs: no step is this long, so it was a reset.
_JUMP = 25


@dataclass(frozen=True)
class OneStepPlayer:
    actor: Any

    def __call__(
        self, inputs: Floats, directions: Floats, embedded: Any, memory: Rows, _: Any, random: Any
    ) -> tuple[Floats, Rows]:
        outputs = self.actor.run(inputs, directions, embedded)
        if random is not None:
            outputs = outputs + NOISE * random.standard_normal(outputs.shape, np.float32)
        return outputs, ()


@dataclass(frozen=True)
class ChunkPlayer:
    """Plays the start of each chunk. It remembers the actions left, the state and the direction."""

    draw: Callable[..., Floats]
    """From states, those a step earlier, directions and noise, to the actions to play."""
    in_steps: Callable[[Floats], Floats]
    """From states to the actor's inputs, each in its usual steps."""
    played: tuple[int, int]
    noise: tuple[int, int]
    """With `played`, the shapes for one env."""

    def __call__(
        self, states: Floats, directions: Floats, _: Any, memory: Rows, starts: Any, random: Any
    ) -> tuple[Floats, Rows]:
        """With no `random` generator, the noise is NaN, and the state decides it."""
        states, directions = np.array(states, np.float32), np.array(directions, np.float32)
        count, before = len(states), states
        left = np.full((count, *self.played), np.nan, np.float32)
        if [np.shape(each) for each in memory] == [left.shape, states.shape, directions.shape]:
            goes_on = self._follows(states, memory[1]) & starts_none(starts, count)
            kept = goes_on & (np.linalg.norm(directions - memory[2], axis=1) < _TURN)
            before = np.where(goes_on[:, None], memory[1], states)
            left[kept, :-1] = memory[0][kept, 1:]
        if len(due := np.flatnonzero(np.isnan(left[:, 0, 0]))):
            shape = len(due), *self.noise
            noise = random.standard_normal(shape, np.float32) if random else np.full(shape, np.nan)
            left[due] = self.draw(states[due], before[due], directions[due], noise)
        return left[:, 0], (left, states, directions)

    def _follows(self, states: Floats, before: Floats) -> Mask:
        now, then = np.split(self.in_steps(np.vstack([states, before])), 2)
        return np.square(now - then).mean(axis=1) <= _JUMP
