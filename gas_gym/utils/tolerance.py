"""How near to a goal is near enough, in the goal's own units."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gas_gym.errors import GASValueError


@dataclass(frozen=True)
class Tolerance:
    widths: tuple[float, ...]
    """How far each value of a goal may be off: infinity for one that is not tested."""
    order: float = math.inf
    """Of the norm that joins the values' misses: infinity tests each alone, and 2 is a radius."""
    is_envs: bool = False
    """Whether it is an env's test of success, which may end the episode the moment it is met."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(map(float, self.widths)))
        object.__setattr__(self, "order", float(self.order))
        if not (all(width > 0 for width in self.widths) and self.order >= 1):
            raise GASValueError(f"A tolerance must be above 0, not {list(self.widths)}.")

    @classmethod
    def read(cls, given: Any, names: Sequence[str]) -> "Tolerance":
        """Read a radius, a width for each of a goal's values, or some widths by name."""
        if isinstance(given, Tolerance):
            return given
        if isinstance(given, Mapping):
            if not given or not given.keys() <= set(names):
                raise GASValueError(
                    f"The tolerance names {list(given)}, but the goal has {list(names)}. Name one "
                    "or more of those."
                )
            given = [given.get(name, math.inf) for name in names]
        widths = np.asarray(given, object)
        if widths.shape not in ((), (len(names),)) or not all(map(_is_number, widths.flat)):
            raise GASValueError(
                f"tolerance must be one number, a dict by name, or a number for each of "
                f"{list(names)}, not {given!r}."
            )
        if np.isinf(widths.astype(float)).all():
            raise GASValueError("The tolerance leaves everything free. Give a finite number.")
        return cls(tuple(np.broadcast_to(widths, len(names))), math.inf if widths.ndim else 2)

    def misses(self, offsets: np.ndarray) -> np.ndarray:
        """Return the size of each row of `offsets` from a goal, in tolerances."""
        return np.linalg.norm(offsets / np.array(self.widths), self.order, axis=-1)

    def saved(self) -> dict[str, Any]:
        """Return it for JSON, which has no infinity."""
        order, *widths = (each if each < math.inf else None for each in (self.order, *self.widths))
        return {"widths": widths, "order": order, "is_envs": self.is_envs}

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "Tolerance":
        order, *widths = (math.inf if e is None else e for e in (saved["order"], *saved["widths"]))
        return cls(tuple(widths), float(order), bool(saved["is_envs"]))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
