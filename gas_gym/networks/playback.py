"""Playing a chunk out over several steps. What is left of it lives in `predict`'s `state`."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch

from gas_gym.networks.chunks import ChunkActor
from gas_gym.preprocessing.spaces import starts_none
from gas_gym.utils.types import Floats, Mask

# A direction that turns this far in a step is for another subgoal.
_TURN = 0.25
# In usual steps, as a mean square over the inputs: no step is this long, so it was a reset.
_JUMP = 25


class ChunkPlayer:
    """Plays the start of each chunk. It remembers the actions left, the state and the direction."""

    def __init__(self, actor: ChunkActor) -> None:
        self.actor = deepcopy(actor).cpu()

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
        left = np.full((count, actor.played, actor.width.shape[1]), np.nan, np.float32)
        before = states
        if [np.shape(each) for each in memory] == [left.shape, states.shape, directions.shape]:
            goes_on = self._follows(states, memory[1]) & starts_none(starts, count)
            kept = goes_on & (np.linalg.norm(directions - memory[2], axis=1) < _TURN)
            before = np.where(goes_on[:, None], memory[1], states)
            left[kept, :-1] = memory[0][kept, 1:]
        if len(due := np.flatnonzero(np.isnan(left[:, 0, 0]))):
            given = [states[due], before[due], directions[due]]
            if random is not None:
                shape = len(due), actor.samples, actor.width.numel()
                given.append(random.standard_normal(shape, np.float32))
            left[due] = actor.chunks(*map(torch.from_numpy, given))[:, : actor.played].numpy()
        return left[:, 0], (left, states, directions)

    def _follows(self, states: Floats, before: Floats) -> Mask:
        both = torch.from_numpy(np.vstack([states, before], dtype=np.float32))
        now, then = self.actor.tdr.encoding(both).chunk(2)
        return ((now - then) * self.actor.per_step).square().mean(dim=1).numpy() <= _JUMP
