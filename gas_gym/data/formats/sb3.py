"""Stable-Baselines3's replay buffers: rings of (slots, envs, ...)."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gas_gym.data.options import Options
from gas_gym.data.rows import TERMINATIONS, Rows
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.flags import RESETS
from gas_gym.errors import GASValueError, GASWarning


def is_replay_buffer(source: Any) -> bool:
    names = ("observations", "actions", "dones", "pos", "full", "n_envs")
    return all(hasattr(source, name) for name in names)  # isinstance would import torch.


def read_replay_buffer(buffer: Any, options: Options) -> Rows:
    size, at = buffer.buffer_size, buffer.pos
    if not (buffer.full or at):
        raise GASValueError("The data is empty: the replay buffer holds no transition.")
    # To save memory, a buffer may keep each next observation in the following slot.
    shares = int(buffer.optimize_memory_usage)
    slots = (np.arange(size) + at + shares) % size if buffer.full else np.arange(at + shares)

    def env_by_env(ring: Any) -> Any:
        if isinstance(ring, dict):
            return {key: env_by_env(each) for key, each in ring.items()}
        return ring.swapaxes(0, 1)[:, slots].reshape(-1, *ring.shape[2:])

    resets = env_by_env(buffer.dones) != 0
    resets[len(slots) - 1 :: len(slots)] = True
    space = options.action_space or buffer.action_space
    table = {
        "observations": env_by_env(buffer.observations),
        "actions": _as_the_env_took(env_by_env(buffer.actions), space),
        "action_space": space,
        RESETS: resets,
        "rewards": env_by_env(buffer.rewards),
        TERMINATIONS: env_by_env(buffer.dones * (1 - buffer.timeouts)),
    }
    if not shares:
        table["next_observations"] = env_by_env(buffer.next_observations)
    return read_table(table, replace(options, n_envs=1))


def _as_the_env_took(actions: np.ndarray, space: spaces.Space) -> np.ndarray:
    """SB3's algorithms store continuous actions scaled to [-1, 1]. Larger ones were not."""
    if not isinstance(space, spaces.Box) or not space.is_bounded() or np.abs(actions).max() > 1.001:
        return actions
    low, high = space.low.ravel(), space.high.ravel()
    if low.size != actions.shape[1] or ((low == -1) & (high == 1)).all():
        return actions
    fills_the_range = actions.min() < -0.9 and actions.max() > 0.9
    if not fills_the_range and ((low <= actions) & (actions <= high)).all():
        warnings.warn(
            f"The buffer's actions are scaled from [-1, 1] to {space}, since SB3's algorithms "
            "store them that way. If you added the env's own actions yourself, pass "
            f"action_space=Box(-1, 1, {space.shape}) to keep them as they are.",
            GASWarning,
            stacklevel=2,
        )
    return low + (actions + 1) / 2 * (high - low)
