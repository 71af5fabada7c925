"""What is known of the columns that are no plain numbers, for code that has no networks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gas_gym.utils.types import Floats, Mask


def wrapped(changes: np.ndarray, periods: Floats | float) -> np.ndarray:
    """Return changes the short way round. A period of 0 leaves one as it is."""
    return changes - periods * np.round(changes / np.where(periods > 0, periods, 1))


class Forms(NamedTuple):
    """As `Encoding` takes them."""

    quaternions: tuple[int, ...]
    angles: dict[int, float]
    categories: dict[int, Sequence[float]]

    def knows(self, states: Floats) -> Mask:
        """Return whether each state's categories are all among the data's."""
        known = np.ones(len(states), bool)
        for column, values in self.categories.items():
            known &= np.isin(states[:, column], values)
        return known
