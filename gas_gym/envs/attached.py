"""The env that an agent may be given: a source of spaces, and something for callbacks to hold."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gas_gym.data.dataset import Dataset
from gas_gym.envs.make import make_registered
from gas_gym.errors import GASValueError

_RESETS = 8


def attach(env: Any) -> VecEnv | None:
    """Return an env, a VecEnv or an id as the VecEnv that SB3's callbacks expect."""
    if env is None or isinstance(env, VecEnv):
        return env
    single = make_registered(env) if isinstance(env, str) else env
    if not isinstance(single, gymnasium.Env):
        raise GASValueError(
            f"env must be a Gymnasium env, an SB3 VecEnv or an id, not {type(env).__name__}."
        )
    return DummyVecEnv([lambda: single])


def with_achieved_goals(dataset: Dataset, env: VecEnv | None) -> Dataset:
    """Give flat data its achieved goals, if the env shows which columns they are."""
    states = dataset.observations
    if env is None or dataset.achieved_goals is not None or isinstance(states, dict):
        return dataset
    space = env.observation_space
    if not (isinstance(space, spaces.Dict) and {"observation", "achieved_goal"} <= space.keys()):
        return dataset
    resets: list[Any] = [env.reset() for _ in range(_RESETS)]
    seen, achieved = (
        np.concatenate([reset[key].reshape(env.num_envs, -1) for reset in resets])
        for key in ("observation", "achieved_goal")
    )
    matches = (achieved[:, :, None] == seen[:, None, :]).all(axis=0)
    if seen.shape[1:] != states.shape[1:] or (matches.sum(axis=1) != 1).any():
        return dataset
    return Dataset(
        states,
        dataset.actions,
        dataset.episode_ends,
        achieved_goals=states[:, matches.argmax(axis=1)],
        goal_key=dataset.goal_key,
        action_space=dataset.action_space,
    )
