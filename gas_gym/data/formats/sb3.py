"""Stable-Baselines3's replay buffers: rings of (slots, envs, ...)."""

from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from gas_gym.data import arrays
from gas_gym.data.options import Options
from gas_gym.data.rows import TERMINATIONS, Rows
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.flags import RESETS
from gas_gym.errors import GASValueError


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

    resets, ended = buffer.dones[slots].T != 0, (buffer.dones * (1 - buffer.timeouts))[slots].T
    kept = np.ones_like(resets)
    if shares:  # The slot after the newest has no step, and follows on only within an episode.
        kept[:, -1], ended[:, -1] = ~resets[:, -2], 0
    resets[:, -1] = True
    if not buffer.handle_timeout_termination:
        # Then the longest episodes timed out. One whose start was overwritten may have too.
        lasts = np.flatnonzero(resets)
        lengths = np.diff(lasts, prepend=-1)
        is_cut = buffer.full & ((lasts + 1 - lengths) % len(slots) == 0)
        ended.flat[lasts[is_cut | (lengths == (lengths * ended.flat[lasts]).max())]] = 0

    def env_by_env(ring: Any) -> Any:
        envs, steps = np.nonzero(kept)
        return arrays.map_entries(ring, lambda _, array: array[slots[steps], envs])

    space = options.action_space or buffer.action_space
    table = {
        "observations": env_by_env(buffer.observations),
        "actions": _as_the_env_took(env_by_env(buffer.actions), space, options),
        "action_space": space,
        RESETS: resets[kept],
        "rewards": env_by_env(buffer.rewards),
        TERMINATIONS: ended[kept],
    }
    if not shares:
        table["next_observations"] = env_by_env(buffer.next_observations)
    return read_table(table, replace(options, n_envs=1))


def _as_the_env_took(actions: np.ndarray, space: spaces.Space, options: Options) -> np.ndarray:
    """SB3's algorithms store continuous actions scaled to [-1, 1]. Larger ones were not."""
    if not isinstance(space, spaces.Box) or not space.is_bounded() or np.abs(actions).max() > 1.001:
        return actions
    low, high = space.low.ravel(), space.high.ravel()
    if low.size != actions.shape[1] or ((low == -1) & (high == 1)).all():
        return actions
    fills_the_range = actions.min() < -0.9 and actions.max() > 0.9
    is_unsure = not fills_the_range and ((low <= actions) & (actions <= high)).all()
    if is_unsure and "action_space" not in options.passed:
        arrays.warn(
            f"The buffer's actions are scaled from [-1, 1] to {space}, since SB3's algorithms "
            "store them that way. If you added the env's own actions yourself, pass "
            f"action_space=Box(-1, 1, {space.shape}) to keep them as they are."
        )
    return low + (actions + 1) / 2 * (high - low)
