"""How a forecast's episodes ended, in enough detail to judge them by another tolerance."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats, Mask

NO_ROUTE, LEFT, FAILED = "found no route", "left the data", "ended in failure"
TIMED_OUT, MISSED = "ran out of time", "missed the tolerance"
CONFUSED = "mistook one place for another"


@dataclass(frozen=True, eq=False)
class Trials:
    names: tuple[str, ...]
    """Of a goal's values."""
    tolerance: Tolerance
    """The one that the episodes were played to."""
    offsets: Floats
    """From each episode's goal, at its few closest steps: shape (episodes, steps, values)."""
    causes: tuple[str, ...]
    """What ended each episode, should it not count as arrived."""
    mean_steps: float
    """Of their plans."""

    def arrived(self, tolerance: Tolerance) -> Mask:
        is_near = tolerance.misses(self.offsets).min(axis=1) <= 1
        return is_near & (np.array(self.causes) != CONFUSED)

    def failures(self, tolerance: Tolerance) -> dict[str, int]:
        return dict(Counter(np.array(self.causes)[~self.arrived(tolerance)].tolist()).most_common())

    def chance(self, steps: float, tolerance: Tolerance) -> float:
        """Return the share of routes this long that arrive. A longer one has more to go wrong."""
        arrived, causes = self.arrived(tolerance), np.array(self.causes)
        routed = arrived | (causes != NO_ROUTE)
        lasted = arrived | ~np.isin(causes, [NO_ROUTE, LEFT, FAILED])
        if not lasted.any():
            return 0.0
        survival = (lasted.sum() / routed.sum()) ** (steps / max(self.mean_steps, 1))
        return float(survival * arrived.sum() / lasted.sum())
