"""For the kinds whose whole state the wrapper adds to an observation, as one entry."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from gas_gym.encoders.reading import Reading
from gas_gym.errors import GASValueError


def added_state(entries: Mapping[str, Tensor], key: str) -> Tensor:
    if key not in entries:
        raise GASValueError(
            f"This policy needs the {key!r} that GASPlannerWrapper adds to observations."
        )
    return entries[key].float()


def added_spaces(reading: Reading, key: str, size: int, given: Any) -> dict[str, Any]:
    """Return the state's space, after the images' unless an env has `given` its own."""
    images = () if given else reading.images
    found = {name: spaces.Box(0, 255, reading.shapes[name], np.uint8) for name in images}
    return found | {key: spaces.Box(-np.inf, np.inf, (size,))}
