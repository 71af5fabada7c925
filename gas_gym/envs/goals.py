"""Finding the goal and the outcome, wherever an env keeps them."""

import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from gas_gym.errors import GASValueError, GASWarning
from gas_gym.utils.types import detached

GoalFunction = Callable[[Any, dict[str, Any]], Any]


@dataclass(frozen=True)
class GoalSource:
    """Looks for the goal in a function of the user's, then the observation, then `info`."""

    key: str | None = None
    function: GoalFunction | None = None

    def __post_init__(self) -> None:
        if self.function is not None and not callable(self.function):
            raise GASValueError("goal_fn must be a function from (observation, info) to the goal.")

    @property
    def observation_keys(self) -> list[str]:
        return [key for key in dict.fromkeys([self.key, "desired_goal"]) if key]

    @property
    def info_keys(self) -> list[str]:
        return [key for key in dict.fromkeys([self.key, "goal"]) if key]

    def find(self, observation: Any, info: dict[str, Any], previous: Any = None) -> Any:
        """Return the goal; `previous` if this step names none. Raises if there is neither."""
        entries = observation if isinstance(observation, Mapping) else {}
        if self.function is not None:
            goals = [self.function(observation, info)]
        else:
            goals = [entries.get(key) for key in self.observation_keys]
            goals += [info.get(key) for key in self.info_keys]
        for goal in goals:
            if goal is not None:
                return deepcopy(detached(goal))
        if previous is None:
            raise GASValueError(
                f"The env gives no goal. Its observation has the keys {list(entries)} and reset's "
                f"info has {list(info)}, but one of {self.observation_keys} is needed in the first "
                f"or one of {self.info_keys} in the second. Name the key with goal_key= (when "
                "loading or collecting the data too), or pass goal_fn=."
            )
        return previous


def is_steered(env: Any, direction_key: str) -> bool:
    """Return whether an env, or an SB3 VecEnv, gives a direction in place of a goal.

    `direction_key` is the agent's default one.
    """
    keys = getattr(env.observation_space, "spaces", {})
    if "desired_goal" in keys:
        return False
    has = getattr(env, "has_wrapper_attr", None) or env.has_attr
    return direction_key in keys or has("direction_key")


def succeeded(info: Mapping[str, Any], terminated: bool, truncated: bool) -> bool:
    """Return whether a step ended at the goal."""
    for key in ("is_success", "success"):
        if key in info:
            return bool(np.all(info[key]))
    if terminated or truncated:
        warnings.warn(
            "The env's info has neither 'is_success' nor 'success', so termination counts as "
            "success. If that is not what it means in this env, add info['is_success'].",
            GASWarning,
            stacklevel=1,
        )
    return bool(terminated)


def failed(info: Mapping[str, Any], terminated: bool) -> bool:
    """Return whether the env ended an episode at a step that it says is no success."""
    flags = [info[key] for key in ("is_success", "success") if key in info]
    return bool(terminated and flags and not np.all(flags[0]))


def step_cost(key: str | None, reward: Any, info: Mapping[str, Any]) -> float | None:
    """Return the entry of `info` that `key` names, or the reward. A leading minus negates it."""
    if key is None:
        return None
    name, known = str(key).removeprefix("-"), {"reward": reward, **info}
    if name not in known or np.size(known[name]) != 1:
        raise GASValueError(
            f"cost= has {key!r}, but needs a key of one number in each step's info, or '-reward'. "
            f"The info has the keys {list(info)}."
        )
    return float(np.ravel(known[name])[0]) * (1 if name == key else -1)
