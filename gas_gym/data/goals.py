"""Finding the goal that each row achieves, and keeping copies of it out of the state."""

import difflib
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.arrays import Observations
from gas_gym.data.options import AchievedGoal, Options
from gas_gym.data.rows import Rows
from gas_gym.errors import GASValueError, GASWarning


def separate_goals(rows: Rows, options: Options) -> Rows:
    """Return `rows` with their achieved goals filled in and their final state."""
    state, goals = rows.observations, rows.achieved_goals
    if options.achieved_key is not None:
        named = _gather(state, options.achieved_key)
        # A saved dataset has already moved this entry out of its state.
        if named is None and (goals is None or options.achieved_key != "achieved_goal"):
            found = f"have the keys {list(state)}" if isinstance(state, dict) else "are flat"
            raise GASValueError(
                f"achieved_key={options.achieved_key!r} is not in the observations, which {found}. "
                "Name a key of the state, or give columns with achieved_goal=."
            )
        goals = goals if named is None else named
    if isinstance(state, dict):
        achieved = _gather(state, "achieved_goal")
        goals = achieved if goals is None else goals
        if achieved is not None and _copies_columns(achieved, state.get("observation")):
            state = {key: state[key] for key in state if not arrays.is_under(key, "achieved_goal")}
        if list(state) == ["observation"]:
            state = state["observation"]
    if options.achieved_goal is not None:
        goals = _select(state, options.achieved_goal)
    return replace(rows, observations=state, achieved_goals=goals)


def warn_if_goal_key_is_a_typo(observations: Any, goal_key: str | None) -> None:
    """Logs need not hold their goal, but a misspelt key would leave it in the state."""
    if isinstance(observations, list | tuple) and observations:
        observations = observations[0]
    if goal_key is None or not isinstance(observations, Mapping):
        return
    keys = sorted(map(str, observations))
    if goal_key not in keys and difflib.get_close_matches(goal_key, keys, cutoff=0.8):
        warnings.warn(
            f"goal_key={goal_key!r} is not in the observations, which have the keys {keys}. "
            "If one of them is the goal, name it, or it becomes part of the state.",
            GASWarning,
            stacklevel=2,
        )


def _gather(state: Observations, parent: str) -> np.ndarray | None:
    """Return an entry as columns, or its nested entries side by side in key order."""
    if not isinstance(state, dict):
        return None
    parts = [arrays.as_columns(state[key]) for key in state if arrays.is_under(key, parent)]
    return np.concatenate(parts, axis=1, dtype=np.float32) if parts else None


def _copies_columns(goals: np.ndarray, observation: np.ndarray | None) -> bool:
    if observation is None:
        return False
    columns = arrays.as_columns(observation).T
    return all(
        any(goal[-1] == column[-1] and np.array_equal(goal, column) for column in columns)
        for goal in goals.T
    )


def _select(state: Observations, achieved_goal: AchievedGoal) -> np.ndarray:
    if callable(achieved_goal):
        goals = achieved_goal(state)
    elif isinstance(state, dict):
        raise GASValueError(
            f"achieved_goal= gives columns, but observations have the keys {list(state)}. "
            "Name one with achieved_key=, or pass a function."
        )
    else:
        columns = arrays.as_columns(state)
        try:
            goals = columns[:, np.arange(columns.shape[1])[np.index_exp[achieved_goal, ...]]]
        except (IndexError, TypeError, ValueError) as error:
            raise GASValueError(
                f"achieved_goal={achieved_goal!r} must be a function or a list of column "
                f"indices below {columns.shape[1]}."
            ) from error
    return arrays.as_goals(goals, "achieved_goal", arrays.count_rows(state))
