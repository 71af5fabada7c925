"""The names of a state's columns, and finding the ones that the user means."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from numbers import Integral, Real
from typing import Any

from gas_gym.data import arrays
from gas_gym.data.arrays import Observations
from gas_gym.errors import GASValueError
from gas_gym.utils.text import listing as listing
from gas_gym.utils.tolerance import Tolerance

Choice = int | str | Sequence[int | str]
Names = tuple[str, ...]

_MARKS = "ignore", "angles"
_SAME_PERIOD = 1.1  # Periods within this ratio differ only by jitter.


@dataclass(frozen=True)
class Labels:
    """What is known of the columns. All by name, since loading may drop entries of the state."""

    column_names: Names | None = None
    action_names: Names | None = None
    ignore: Names = ()
    angles: Names = ()
    tolerance: Tolerance | None = None
    """The env's test of success, for the achieved goals."""
    period: float | None = None
    topics: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        for field, names in self.names().items():
            object.__setattr__(self, field, as_names(names, field))
        if isinstance(self.tolerance, dict):
            object.__setattr__(self, "tolerance", Tolerance.restored(self.tolerance))

    def names(self) -> dict[str, Names | None]:
        return {key: getattr(self, key) for key in ("column_names", "action_names", *_MARKS)}

    def saved(self) -> dict[str, Any]:
        """Return the constructor's arguments, for JSON."""
        tolerance = self.tolerance.saved() if self.tolerance else None
        known = {"tolerance": tolerance, "period": self.period, "topics": self.topics}
        return {**self.names(), **{key: value for key, value in known.items() if value}}


def as_period(period: Any) -> float | None:
    if period is not None and not is_positive(period):
        raise GASValueError(f"period must be the seconds that a step takes, not {period!r}.")
    return None if period is None else float(period)


def is_positive(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf


def as_topics(topics: Any) -> dict[str, Any] | None:
    """Return a copy of `Dataset.topics`, as JSON would give it back."""
    with suppress(TypeError, ValueError):
        if topics is None or isinstance(topics, dict):
            return json.loads(json.dumps(topics, allow_nan=False))
    raise GASValueError("topics must be a dict of plain JSON values, as a bag's Dataset has.")


def as_names(names: Any, what: str, count: int | None = None) -> Names | None:
    """Return distinct names as a tuple, `count` of them if that is given."""
    if names is None:
        return None
    listed = as_list(names)
    if not all(isinstance(name, str) for name in listed) or len(set(listed)) < len(listed):
        raise GASValueError(f"{what} must be a list of distinct names, not {names!r}.")
    if count is not None and len(listed) != count:
        raise GASValueError(f"{what} has {len(listed)} name(s) for {count} column(s).")
    return tuple(map(str, listed))


def as_list(choice: Any) -> list[Any]:
    """Return one name or index, or several, as a list."""
    is_many = isinstance(choice, Iterable) and not isinstance(choice, str)
    return list(choice) if is_many and getattr(choice, "ndim", None) != 0 else [choice]


def first_few(rows: Any, count: int) -> str:
    """Return rows' numbers for a message."""
    return ", ".join(map(str, rows[:count])) + (", ..." if len(rows) > count else "")


@lru_cache(maxsize=4096)
def folded(name: str) -> str:
    """Return the form in which names that differ only in letter case or Unicode form are equal."""
    return unicodedata.normalize("NFC", name).casefold()


def natural(name: object) -> str:
    """A key that sorts run2 before run10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(24), str(name))


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the name itself, or else those that fit its * and ?, or else those in another case.

    Example:
        >>> matching("q[*]", ["q[1]", "t", "q[0]"]), matching("x*", ["X0", "Y0"])
        (['q[1]', 'q[0]'], ['X0'])
    """
    if pattern in names:
        return [pattern]
    pattern = pattern.replace("[", "[[]")
    exact = [name for name in names if fnmatchcase(name, pattern)]
    return exact or [name for name in names if fnmatchcase(folded(name), folded(pattern))]


def default_names(state: Observations) -> list[str]:
    """Return a name for each number in the state, images aside.

    Example:
        >>> import numpy as np
        >>> default_names({"arm": np.zeros((5, 2)), "grip": np.zeros((5, 1))})
        ['arm[0]', 'arm[1]', 'grip[0]']
    """
    entries = state if isinstance(state, dict) else {"observation": state}
    return [
        f"{key}[{index}]"
        for key in sorted(entries)
        if not arrays.is_image(entries[key])
        for index in range(math.prod(entries[key].shape[1:]))
    ]


def indices(choice: Any, what: str, state: Observations, names: Names | None) -> tuple[int, ...]:
    """Return the sorted columns that `choice` gives by index, name, pattern or Dict key."""
    wanted = [] if choice is None else as_list(choice)
    defaults = default_names(state) if wanted else []
    keys = [name.rpartition("[")[0] for name in defaults]
    chosen: set[int] = set()
    for item in wanted:
        found: list[int] = []
        if isinstance(item, str):
            for known in (names or (), defaults):
                found = found or [known.index(name) for name in matching(item, known)]
            found = found or [at for at, key in enumerate(keys) if arrays.is_under(key, item)]
        elif isinstance(item, Integral) and not isinstance(item, bool):
            found = [int(item)] if 0 <= int(item) < len(defaults) else []
        if not found:
            raise GASValueError(
                f"{what}= has {item!r}, which is no column of the state. Give indices below "
                f"{len(defaults)}, or names from: {listing(names or defaults)}."
            )
        chosen.update(found)
    return tuple(sorted(chosen))


def join(parts: Sequence[Labels]) -> Labels:
    """Return the labels of parts laid end to end. Parts that name their columns must agree."""

    def agreed(given: list[Names | None]) -> Names | None:
        distinct = list(dict.fromkeys(filter(None, given)))
        if len(distinct) > 1:
            raise GASValueError(
                f"The data does not fit together: one part has the columns {listing(distinct[0])} "
                f"and another has {listing(distinct[1])}. Choose the same columns, in one order."
            )
        return distinct[0] if distinct else None

    tests = {part.tolerance for part in parts if part.tolerance}
    return Labels(
        agreed([part.column_names for part in parts]),
        agreed([part.action_names for part in parts]),
        tuple(sorted({name for part in parts for name in part.ignore})),
        tuple(sorted({name for part in parts for name in part.angles})),
        tests.pop() if len(tests) == 1 else None,
        _joined_period(sorted(part.period for part in parts if part.period)),
        _joined_topics([part.topics for part in parts if part.topics]),
    )


def _joined_period(periods: list[float]) -> float | None:
    if periods and periods[-1] > _SAME_PERIOD * periods[0]:
        arrays.warn(
            f"A step takes {periods[0]:.3g} s in one part of the data and {periods[-1]:.3g} s in "
            "another, so the same action has different effects. Load them at one rate=."
        )
        return None
    return periods[len(periods) // 2] if periods else None


def _joined_topics(given: list[dict[str, Any]]) -> dict[str, Any] | None:
    if any(each != given[0] for each in given):
        arrays.warn(
            "The parts of the data were made from ROS messages in different ways, so `topics` "
            "is left empty. Load their bags in one call."
        )
        return None
    return given[0] if given else None


def order_of(
    given: Sequence[str] | None, wanted: Sequence[str] | None, what: str, option: str
) -> list[int] | None:
    """Return where some data has each of an agent's columns, or None if they need no sorting."""
    if not given or not wanted or tuple(given) == tuple(wanted):
        return None
    if missing := [name for name in wanted if name not in given]:
        raise GASValueError(
            f"The agent's {what} are {listing(wanted)}, but the data's are {listing(given)}, "
            f"without {listing(missing)}. Rename them, or choose them with {option}=."
        )
    return [list(given).index(name) for name in wanted]
