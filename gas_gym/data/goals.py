"""Finding the goal that each row achieves, and keeping copies of it out of the state."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import arrays, mapped
from gas_gym.data.arrays import Observations
from gas_gym.data.columns import Names, as_list, indices
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.errors import GASValueError


def separate_goals(rows: Rows, options: Options) -> Rows:
    """Return `rows` with their achieved goals filled in and their final state."""
    state, goals = rows.observations, rows.achieved_goals
    if options.achieved_key is not None:
        named = _gather(state, options.achieved_key)
        # A saved dataset has already moved this entry out of its state.
        was_moved = options.achieved_key == "achieved_goal" and (
            goals is not None or any(map(arrays.is_image, arrays.entries(state).values()))
        )
        if not _under(state, options.achieved_key) and not was_moved:
            found = f"have the keys {list(state)}" if isinstance(state, dict) else "are flat"
            raise GASValueError(
                f"achieved_key={options.achieved_key!r} is not in the observations, which {found}. "
                "Name a key of the state, or give columns with achieved_goal=."
            )
        goals = goals if named is None else named
    if isinstance(state, dict):
        achieved = _gather(state, "achieved_goal")
        goals = achieved if goals is None else goals
        own = _under(state, "achieved_goal")
        rest = {key: state[key] for key in state if key not in own}
        if achieved is None:
            state = {
                key: array
                for key, array in state.items()
                if key in rest or not any(_is_same(array, other) for other in rest.values())
            }
        elif _copies_columns(achieved, state.get("observation")):
            state = rest
        if list(state) == ["observation"]:
            state = state["observation"]
    topics = rows.labels.topics or {}
    is_read = "achieved_goal" in topics and not rows.is_saved  # A bag gives them itself.
    if options.achieved_goal is not None and not is_read:
        goals = _select(state, options.achieved_goal, rows.labels.column_names)
        topics = {role: parts for role, parts in topics.items() if role != "achieved_goal"}
    labels = replace(rows.labels, topics=topics or None)
    return replace(rows, observations=state, achieved_goals=goals, labels=labels)


def warn_if_goal_key_is_a_typo(observations: Any, goal_key: str | None) -> None:
    """Logs need not hold their goal, but a misspelt key would leave it in the state."""
    if goal_key is None or not isinstance(observations, Mapping):
        return
    keys = sorted(map(str, observations))
    if goal_key not in keys and difflib.get_close_matches(goal_key, keys, cutoff=0.8):
        arrays.warn(
            f"goal_key={goal_key!r} is not in the observations, which have the keys {keys}. "
            "If one of them is the goal, name it, or it becomes part of the state."
        )


def _under(state: Observations, parent: str) -> dict[str, np.ndarray]:
    if not isinstance(state, dict):
        return {}
    return {key: array for key, array in state.items() if arrays.is_under(key, parent)}


def _gather(state: Observations, parent: str) -> np.ndarray | None:
    """Return an entry as columns, or its nested entries side by side. Images give None."""
    parts = _under(state, parent).values()
    if not parts or any(map(arrays.is_image, parts)):
        return None
    return arrays.as_floats(np.concatenate([arrays.as_columns(part) for part in parts], axis=1))


def _is_same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and not any(map(np.any, mapped.differences(first, second)))


def _copies_columns(goals: np.ndarray, observation: np.ndarray | None) -> bool:
    if observation is None or arrays.is_image(observation):
        return False
    # One of the two may have stayed float64.
    goals, columns = arrays.as_float32(goals), arrays.as_float32(arrays.as_columns(observation)).T
    return _is_same(goals, columns.T) or all(
        any(goal[-1] == column[-1] and np.array_equal(goal, column) for column in columns)
        for goal in goals.T
    )


def _select(state: Observations, achieved_goal: Any, names: Names | None) -> np.ndarray:
    if callable(achieved_goal):
        goals = achieved_goal(state)
    elif isinstance(state, dict) or arrays.is_image(state):
        found = f"have the keys {list(state)}" if isinstance(state, dict) else "are images"
        raise GASValueError(
            f"achieved_goal= gives columns, but the observations {found}. Name a key with "
            "achieved_key=, or give a function. If goals are images too, leave it out."
        )
    else:
        columns, items = arrays.as_columns(state), as_list(achieved_goal)
        if names and all(isinstance(item, str) for item in items):
            named = [indices(item, "achieved_goal", state, names) for item in items]
            achieved_goal = [index for each in named for index in each]
        try:
            goals = columns[:, np.arange(columns.shape[1])[np.index_exp[achieved_goal, ...]]]
        except (IndexError, TypeError, ValueError) as error:
            raise GASValueError(
                f"achieved_goal={achieved_goal!r} must be a function or a list of column "
                f"indices below {columns.shape[1]}."
            ) from error
    goals = arrays.as_goals(goals, "achieved_goal", len(arrays.first_entry(state)))
    arrays.check_finite(goals, "achieved_goal")
    return goals
