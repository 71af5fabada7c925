"""Finding the picture in an observation."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gas_gym.data.arrays import is_image
from gas_gym.utils.frames import as_frames


def frame_of(observation: Any) -> np.ndarray | None:
    """Return an observation's first image as (height, width, 3), or None if it has none.

    Of a stack, it is the newest frame.
    """
    if isinstance(observation, Mapping):
        frames = (frame_of(observation[key]) for key in sorted(observation))
        return next((frame for frame in frames if frame is not None), None)
    image = np.asarray(observation)
    if not is_image(image[None]):
        return None
    image = as_frames(image[-1:] if image.ndim == 4 else image[None])[0]
    return image[..., -3:] if image.shape[2] % 3 == 0 else image[..., [-1] * 3]
