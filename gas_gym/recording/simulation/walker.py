"""A small network, trained with SAC for this project, that walks OGBench's ant along a heading."""

import math
from pathlib import Path

import numpy as np


class Walker:
    """Sees the ant from its own body's frame, so one gait serves every direction."""

    def __init__(self) -> None:
        with np.load(Path(__file__).with_name("walker.npz")) as weights:
            self._layers = [(weights[f"w{layer}"], weights[f"b{layer}"]) for layer in range(3)]

    def __call__(self, observation: np.ndarray, heading: np.ndarray) -> np.ndarray:
        """Return the action for `heading`, a unit xy vector in the world's frame."""
        state = observation.tolist()
        length = math.hypot(*state[3:7])
        w, x, y, z = (part / length for part in state[3:7])
        yaw = math.atan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
        cos, sin = math.cos(yaw), math.sin(yaw)

        def to_body(east: float, north: float) -> tuple[float, float]:
            return cos * east + sin * north, cos * north - sin * east

        up = (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y))
        # The factors are the input scales that the network was trained with.
        hidden = np.array(
            [
                5 * (state[2] - 0.6),
                *(2 * value for value in (*up, *state[7:15])),
                *to_body(*state[15:17]),
                *state[17:21],
                *(0.3 * speed for speed in state[21:]),
                *to_body(*(2 * heading).tolist()),
            ],
            dtype=np.float32,
        )
        for weight, bias in self._layers[:-1]:
            hidden = np.maximum(hidden @ weight + bias, 0)
        weight, bias = self._layers[-1]
        return np.tanh(hidden @ weight + bias)
