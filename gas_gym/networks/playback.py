"""Playing a chunk out over several steps. What is left of it lives in `predict`'s `state`."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from gas_gym.errors import GASValueError
from gas_gym.networks.chunks import ChunkActor
from gas_gym.utils.types import Floats

# A direction that turns this far in a step is for another subgoal.
_TURN = 0.25
# In usual steps, as a mean square over the inputs: no step is this long, so it was a reset.
_JUMP = 25


class ChunkPlayer:
    """Plays the start of each chunk. It remembers the actions left, the state and the direction."""

    def __init__(self, actor: ChunkActor) -> None:
        self.actor = deepcopy(actor).cpu()
        self.played = actor.played

    @torch.inference_mode()
    def act(
        self,
        states: Floats,
        directions: Floats,
        memory: tuple[np.ndarray, ...],
        starts: Any,
        random: np.random.Generator | None,
    ) -> tuple[Floats, tuple[np.ndarray, ...]]:
        """Return the actions and the new memory. With no `random`, the state decides the noise."""
        actor, count = self.actor, len(states)
        states, directions = np.array(states, np.float32), np.array(directions, np.float32)
        left = np.full((count, self.played, actor.width.shape[1]), np.nan, np.float32)
        before = states
        if [np.shape(each) for each in memory] == [left.shape, states.shape, directions.shape]:
            inputs = actor.tdr.encoding(
                torch.from_numpy(np.vstack([states, memory[1]], dtype=np.float32))
            )
            steps = (
                ((inputs[:count] - inputs[count:]) * actor.per_step).square().mean(dim=1).numpy()
            )
            goes_on = (steps <= _JUMP) & ~_as_starts(starts, count)
            kept = goes_on & (np.linalg.norm(directions - memory[2], axis=1) < _TURN)
            before = np.where(goes_on[:, None], memory[1], states)
            left[kept, :-1] = memory[0][kept, 1:]
        if len(due := np.flatnonzero(np.isnan(left[:, 0, 0]))):
            given = [states[due], before[due], directions[due]]
            if random is not None:
                given.append(
                    random.standard_normal(
                        (len(due), actor.samples, actor.width.numel()), np.float32
                    )
                )
            left[due] = actor.chunks(*map(torch.from_numpy, given))[:, : self.played].numpy()
        return left[:, 0], (left, states, directions)


def _as_starts(starts: Any, count: int) -> np.ndarray:
    if starts is not None and np.size(starts) not in (1, count):
        raise GASValueError(
            f"episode_start has shape {np.shape(starts)} for {count} observations. Give one each."
        )
    return np.ravel(starts).astype(bool)
