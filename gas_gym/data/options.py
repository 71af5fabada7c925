"""The options of load_dataset."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gas_gym.data.arrays import ActionSpace, check_action_space
from gas_gym.data.columns import Choice, as_names
from gas_gym.errors import GASValueError
from gas_gym.utils.files import PathLike

AchievedGoal = Sequence[int] | Sequence[str] | slice | Callable[[Any], Any]
Mark = str | int | Callable[[Any, np.ndarray], Any]

_MARK = str | int | np.integer | Callable | None, "a key, a column or a function"
_TYPES: dict[str, tuple[Any, str]] = {
    "cost": _MARK,
    "failure": _MARK,
    "episode": (str | None, "the name of a column"),
    "time": (str | None, "the name of a column"),
    "n_envs": (int | np.integer | None, "a whole number"),
    "split_at_missing": (bool | np.bool_, "True or False"),
    "goal_key": (str | None, "a key"),
    "achieved_key": (str | None, "a key"),
    "one_trajectory": (bool | np.bool_, "True or False"),
    "ignore_terminals": (bool | np.bool_, "True or False"),
    "split_at_jumps": (bool | np.bool_ | None, "True, False or None"),
    "trim_kitchen": (bool | np.bool_, "True or False"),
    "dataset_dir": (str | os.PathLike | None, "a folder"),
    "max_bytes": (int | float, "a number"),
}

DEFAULT_MAX_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Options:
    """See `load_dataset`."""

    observation: str | Sequence[str] | None = None
    action: str | Sequence[str] | None = None
    episode: str | None = None
    time: str | None = None
    n_envs: int | None = None
    split_at_missing: bool = False
    goal_key: str | None = None
    achieved_key: str | None = None
    achieved_goal: AchievedGoal | None = None
    action_space: ActionSpace | None = None
    one_trajectory: bool = False
    ignore_terminals: bool = False
    split_at_jumps: bool | None = None
    trim_kitchen: bool = True
    dataset_dir: PathLike | None = None
    max_bytes: int = DEFAULT_MAX_BYTES
    ignore: Choice | None = None
    angles: Choice | None = None
    cost: Mark | None = None
    failure: Mark | None = None

    def __post_init__(self) -> None:
        for name, (kind, description) in _TYPES.items():
            if not isinstance(getattr(self, name), kind):
                raise GASValueError(f"{name} must be {description}, not {getattr(self, name)!r}.")
        for name in ("observation", "action"):
            object.__setattr__(self, name, as_names(getattr(self, name), name) or None)
        if self.n_envs is not None and self.n_envs < 1:
            raise GASValueError(f"n_envs must be at least 1, not {self.n_envs}.")
        if self.one_trajectory and self.episode is not None:
            raise GASValueError("Pass episode= or one_trajectory=True, not both.")
        check_action_space(self.action_space)
        if self.achieved_key is not None and self.achieved_goal is not None:
            raise GASValueError("Pass achieved_key= or achieved_goal=, not both.")
