"""Checking an env's observations against an agent's, and the space of steered observations."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces

from gas_gym.encoders.base import Encoder
from gas_gym.encoders.reading import free_key
from gas_gym.errors import GASValueError
from gas_gym.preprocessing.observations import as_numbers


def check_env_fits(encoder: Encoder, space: spaces.Space[Any]) -> dict[str, spaces.Space[Any]]:
    """Return the space of each entry of the state, or raise if the env lacks one."""
    entries = encoder.entries(_plain(space), "env's observation")
    for key, entry in entries.items():
        if not encoder.fits(key, entry.shape or ()):
            raise GASValueError(
                f"The env's {key!r} has shape {entry.shape}, but the agent's data has shape "
                f"{encoder.shapes[key]}. Use an env like the one that the data came from."
            )
    return entries


def _plain(space: spaces.Space[Any]) -> Any:
    # For a Dict space, `in` asks about samples and not about keys.
    if isinstance(space, spaces.Dict):
        return {key: _plain(entry) for key, entry in space.items()}
    return space


default_direction_key = partial(free_key, "direction")


def find_direction(observation: Any, encoder: Encoder, size: int) -> Any:
    """Return a steered observation's direction, or None if it is not a steered one.

    Under a name of the user's, it is the one entry beside the state's, and a unit vector.
    """
    if not isinstance(observation, Mapping):
        return None
    others = [key for key in observation if key not in encoder.steered_keys]
    has_goal = encoder.goal_key in others or "desired_goal" in others
    if (key := default_direction_key(encoder.shapes)) in others:
        found = observation[key]
        # Beside a goal, an entry of another size is the env's own.
        return None if has_goal and np.shape(found)[-1:] != (size,) else found
    if has_goal or len(others) != 1 or np.shape(found := observation[others[0]])[-1:] != (size,):
        return None
    lengths = np.linalg.norm(as_numbers(found, f"entry {others[0]!r}"), axis=-1)
    return found if np.allclose(lengths, 1, atol=1e-2) else None


def steered_space(
    entries: Mapping[str, spaces.Space[Any]], direction_size: int, key: str | None = None
) -> spaces.Dict:
    """Return the state's entries beside the direction, all at the top level as SB3 requires."""
    direction = spaces.Box(-1, 1, (direction_size,), np.float32)
    return spaces.Dict({**entries, key or default_direction_key(entries): direction})
