"""Checking an env's observations against an agent's, and the space of steered observations."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from gas_gym.errors import GASValueError
from gas_gym.preprocessing.observations import StateLayout


def check_env_fits(layout: StateLayout, space: spaces.Space[Any]) -> dict[str, spaces.Space[Any]]:
    """Return the space of each entry of the state, or raise if the env lacks one."""
    entries = layout.entries(_plain(space), "env's observation")
    for key, entry in entries.items():
        if not layout.fits(key, entry.shape or ()):
            raise GASValueError(
                f"The env's {key!r} has shape {entry.shape}, but the agent's data has shape "
                f"{layout.shapes[key]}. Use an env like the one that the data came from."
            )
    return entries


def _plain(space: spaces.Space[Any]) -> Any:
    # For a Dict space, `in` asks about samples and not about keys.
    if isinstance(space, spaces.Dict):
        return {key: _plain(entry) for key, entry in space.items()}
    return space


def check_key_is_free(entries: Mapping[str, Any]) -> None:
    if "direction" in entries:
        raise GASValueError(
            "The state has an entry named 'direction', which steered observations need for "
            "themselves. Rename it in the data and in the env."
        )


def steered_space(entries: Mapping[str, spaces.Space[Any]], direction_size: int) -> spaces.Dict:
    """Return the state's entries beside `direction`, all at the top level as SB3 requires."""
    return spaces.Dict({**entries, "direction": spaces.Box(-1, 1, (direction_size,), np.float32)})
