"""The env that an agent may be given: a source of spaces, and something for callbacks to hold."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from gas_gym.data.arrays import is_image
from gas_gym.data.dataset import Dataset
from gas_gym.data.frames import FrameFormat
from gas_gym.envs.kitchen import with_flat_goals
from gas_gym.envs.registry import make_registered
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import copied_columns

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


def fit_to_goals(dataset: Dataset, env: Attached | None) -> Dataset:
    """Return the data in a form that the env's goals can be matched to, or raise."""
    space = env and env.observation_space
    if env is None or not isinstance(space, spaces.Dict):
        return dataset
    goal = space.spaces.get(dataset.goal_key)
    states, achieved = dataset.observations, dataset.achieved_goals
    entries = list(states.values()) if isinstance(states, dict) else [states]
    forms = [array.shape[1:] for array in (achieved, *entries) if array is not None]
    if goal is None or goal.shape is None or (goal.shape or (1,)) in forms:
        return dataset
    if any(is_image(each) and FrameFormat(each.shape[1:], 1).fits(goal.shape) for each in entries):
        return dataset
    if achieved is None and {"observation", "achieved_goal"} <= space.keys():
        resets: list[Any] = [env.reset() for _ in range(_RESETS)]
        count = env.num_envs if isinstance(env, VecEnv) else 1
        seen, met = (
            np.concatenate(
                [(r[0] if isinstance(r, tuple) else r)[key].reshape(count, -1) for r in resets]
            )
            for key in ("observation", "achieved_goal")
        )
        copies = copied_columns(met, seen)
        if forms == [seen.shape[1:]] and (copies.sum(axis=1) == 1).all():
            return dataset._replace(achieved_goals=entries[0][:, copies.argmax(axis=1)])
    raise GASValueError(
        f"The env's goals have shape {goal.shape}, but the data's states and achieved goals have "
        f"{forms}. Use the env that the data came from, or say what each state achieves when "
        "loading it: achieved_goal=[columns], or achieved_key= for dict observations."
    )
