"""The options of load_dataset."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, get_args, get_origin

import numpy as np

from gas_gym.data.arrays import ActionSpace, check_action_space
from gas_gym.data.columns import Choice, Names, as_list, as_names, is_positive
from gas_gym.errors import GASValueError

AchievedGoal = Sequence[int] | Sequence[str] | slice | Callable[[Any], Any]
Mark = str | int | Callable[[Any, np.ndarray], Any]

DEFAULT_MAX_BYTES = 16 * 2**30

# A type that is checked, and what a message calls it.
_Switch = Annotated[bool | np.bool_, "True or False"]
_Name = Annotated[str | None, "the name of a column or key"]
_Mark = Annotated[str | int | np.integer | Callable | None, "a key, a column or a function"]


@dataclass(frozen=True)
class Options:
    """See `load_dataset`."""

    observation: Names | None = None
    action: Names | None = None
    episode: _Name = None
    time: _Name = None
    rate: float | None = None
    max_gap: float | None = None
    image_size: int | Sequence[int] | None = None
    ignore: Choice | None = None
    angles: Choice | None = None
    cost: _Mark = None
    failure: _Mark = None
    goal_key: _Name = None
    achieved_key: _Name = None
    achieved_goal: AchievedGoal | None = None
    action_space: ActionSpace | None = None
    one_trajectory: _Switch = False
    ignore_terminals: _Switch = False
    split_at_jumps: Annotated[bool | np.bool_ | None, "True, False or None"] = None
    split_at_missing: _Switch = False
    n_envs: Annotated[int | np.integer | None, "a whole number"] = None
    trim_kitchen: _Switch = True
    dataset_dir: Annotated[str | os.PathLike | None, "a folder"] = None
    max_bytes: Annotated[int | float, "a number"] = DEFAULT_MAX_BYTES
    # Those that the user gave. A reader may fill in others, which no message must blame.
    passed: frozenset[str] = frozenset()

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "Options":
        """Return the options among `load_dataset`'s arguments."""
        known = {field.name: field for field in fields(cls) if field.name != "passed"}
        if given["unknown"]:
            raise GASValueError(
                f"load_dataset has no option {', '.join(map(repr, given['unknown']))}. "
                f"Its options are {', '.join(known)}."
            )
        given |= {key: as_names(given[key], key) or None for key in ("observation", "action")}
        passed = {key: given[key] for key in known if given[key] is not known[key].default}
        for name, value in passed.items():
            if get_origin(known[name].type) is Annotated:
                kind, description = get_args(known[name].type)
                if not isinstance(value, kind):
                    raise GASValueError(f"{name} must be {description}, not {value!r}.")
        for name, unit in {"rate": "steps a second", "max_gap": "seconds"}.items():
            if name in passed and not is_positive(passed[name]):
                raise GASValueError(f"{name} must be above 0, in {unit}, not {passed[name]!r}.")
        if "max_gap" in passed and "rate" not in passed:
            raise GASValueError("max_gap= says how long a reading holds at a rate=. Give both.")
        if "image_size" in passed:
            passed["image_size"] = _as_size(passed["image_size"])
        if passed.get("n_envs", 1) < 1:
            raise GASValueError(f"n_envs must be at least 1, not {passed['n_envs']}.")
        if passed.get("one_trajectory") and "episode" in passed:
            raise GASValueError("episode= and one_trajectory=True contradict each other. Drop one.")
        if {"achieved_key", "achieved_goal"} <= passed.keys():
            raise GASValueError("achieved_key= and achieved_goal= do one job: give one, not both.")
        check_action_space(passed.get("action_space"))
        return cls(**passed, passed=frozenset(passed))

    def advice(self, **sentences: str) -> str:
        """Return a message's sentences about those options that the user has not passed yet."""
        return "".join(f" {text}" for name, text in sentences.items() if name not in self.passed)

    def refuse_to_join(self) -> None:
        if self.one_trajectory:
            raise GASValueError(
                "one_trajectory=True ignores the flags of a file or mapping. This source is "
                "already cut into episodes, with no action between them: leave that option out."
            )


def _as_size(size: Any) -> int | list[int]:
    sides = as_list(size)
    are_sides = all(isinstance(side, int | np.integer) and 8 <= side <= 4096 for side in sides)
    if len(sides) not in (1, 2) or not are_sides:
        raise GASValueError(
            "image_size must be the longer side, or (height, width), in 8 to 4,096 pixels, "
            f"not {size!r}."
        )
    return int(sides[0]) if len(sides) == 1 else list(map(int, sides))
