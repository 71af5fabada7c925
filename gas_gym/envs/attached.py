"""The env that an agent may be given: a source of spaces, and something for callbacks to hold."""

import warnings
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from gas_gym.data import arrays
from gas_gym.data.dataset import Dataset
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.spaces import default_direction_key
from gas_gym.envs.goals import GoalSource, is_steered
from gas_gym.envs.kitchen import with_flat_goals
from gas_gym.envs.registry import make_registered
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.graph.goal_index import copied_columns
from gas_gym.utils.frames import FrameFormat

Attached = gymnasium.Env | VecEnv

_RESETS = 8


def attach(env: Any) -> Attached | None:
    """Return the env for an env, a VecEnv, an id or None."""
    if isinstance(env, str):
        return make_registered(env)
    if not (env is None or isinstance(env, gymnasium.Env | VecEnv)):
        raise GASValueError(
            f"env must be a Gymnasium env, an SB3 VecEnv or an id, not {type(env).__name__}."
        )
    return with_flat_goals(env) if isinstance(env, gymnasium.Env) else env


def _shows_goal(env: Attached, encoder: Encoder) -> bool:
    """Return whether an env's observations hold a goal, or a direction in its place."""
    keys = getattr(env.observation_space, "spaces", {})
    named = any(key in keys for key in GoalSource(encoder.goal_key).observation_keys)
    return named or is_steered(env, default_direction_key(encoder.shapes))


def check_gives_goal(env: Attached | None, dataset: Dataset, encoder: Encoder) -> None:
    """Raise if a Dict env's goal is about to be learned as state, and warn if it has none.

    An env with no goal is no error, since `goal=` or `goal_fn=` may yet supply one.
    """
    if env is None or not isinstance(env.observation_space, spaces.Dict):
        return
    if _shows_goal(env, encoder):
        return
    reset: Any = env.reset()
    info = env.unwrapped.reset_infos[0] if isinstance(env, VecEnv) else reset[1]
    if any(info.get(key) is not None for key in GoalSource(encoder.goal_key).info_keys):
        return
    problem = (
        f"The env gives no goal: its observation has the keys {list(env.observation_space)}, "
        f"without {encoder.goal_key!r}, and reset's info has no 'goal'."
    )
    if key := _goal_in_state(dataset, encoder):
        raise GASValueError(
            f"{problem} {key!r} never changes within an episode, as a goal would not, but it is "
            f"part of the data's state. If it is the goal, load or collect the data with "
            f"goal_key={key!r}. If not, pass env=make_env(..., goal_fn=...), or no env."
        )
    warnings.warn(
        f"{problem} Acting will need goal=, goal_key= or goal_fn=. If one of those keys is the "
        "goal, stop now, and name it with goal_key= when loading or collecting the data.",
        GASWarning,
        stacklevel=3,
    )


def _goal_in_state(dataset: Dataset, encoder: Encoder) -> str | None:
    """Return an entry that has another's shape, and is fixed for the whole of each episode."""
    shapes = list(encoder.shapes.values())
    for key, entry in encoder.entries(dataset.observations).items():
        if shapes.count(encoder.shapes[key]) > 1 and key not in encoder.images:
            moves = np.flatnonzero((entry[1:] != entry[:-1]).reshape(len(entry) - 1, -1).any(1))
            if np.isin(moves + 1, dataset.episode_ends).all():
                return key
    return None


def check_can_evaluate(env: VecEnv | None, encoder: Encoder) -> None:
    """Raise unless `predict` will find a goal in an `EvalCallback`'s env."""
    if env is not None and not _shows_goal(env, encoder):
        raise GASValueError(
            f"EvalCallback's env has no goal in its observations, which need the key "
            f"{encoder.goal_key!r}. Make it with make_env, with goal_key= or goal_fn= if need be."
        )


def fit_to_goals(dataset: Dataset, env: Attached | None) -> Dataset:
    """Return the data in a form that the env's goals can be matched to, or raise."""
    space = env and env.observation_space
    if env is None or not isinstance(space, spaces.Dict):
        return dataset
    goal = space.spaces.get(dataset.goal_key)
    states, achieved = dataset.observations, dataset.achieved_goals
    entries = list(arrays.entries(states).values())
    forms = [array.shape[1:] for array in (achieved, *entries) if array is not None]
    if goal is None or goal.shape is None or (goal.shape or (1,)) in forms:
        return dataset
    if any(FrameFormat(e.shape[1:], 1).fits(goal.shape) for e in entries if arrays.is_image(e)):
        return dataset
    if achieved is None and {"observation", "achieved_goal"} <= space.keys():
        resets: Any = [env.reset() for _ in range(_RESETS)]
        resets = [each[0] if isinstance(each, tuple) else each for each in resets]
        count = _RESETS * (env.num_envs if isinstance(env, VecEnv) else 1)
        seen = np.reshape([each["observation"] for each in resets], (count, -1))
        met = np.reshape([each["achieved_goal"] for each in resets], (count, -1))
        copies = copied_columns(met, seen)
        if forms == [seen.shape[1:]] and (copies.sum(axis=1) == 1).all():
            return dataset._replace(achieved_goals=entries[0][:, copies.argmax(axis=1)])
    raise GASValueError(
        f"The env's goals have shape {goal.shape}, but the data's states and achieved goals have "
        f"{forms}. Use the env that the data came from, or say what each state achieves when "
        "loading it: achieved_goal=[columns], or achieved_key= for dict observations."
    )
