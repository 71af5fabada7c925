"""One way to step an env, several copies of it, or either library's vector env."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import DictInfoToList
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gas_gym.encoders.base import Encoder
from gas_gym.envs.kitchen import with_flat_goals
from gas_gym.envs.make import GoalEnv
from gas_gym.envs.registry import make_registered
from gas_gym.envs.vector import autoreset_mode
from gas_gym.errors import GASValueError
from gas_gym.utils.types import copied, unbatch

_SIDE_BY_SIDE = 4


class Observed(NamedTuple):
    observation: Any
    info: dict[str, Any]


class Step(NamedTuple):
    seen: Observed | None
    """What the action led to. None if the env ignored it, and only began an episode."""
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    start: Observed | None = None
    """The next episode's first."""


class Envs(Protocol):
    size: int
    observation_space: Any
    action_space: Any

    def reset(self, seed: int) -> list[Observed]: ...
    def step(self, actions: np.ndarray) -> list[Step]: ...

    def for_callbacks(self) -> VecEnv:
        """Return what SB3's callbacks take for the training env. They read its size and spaces."""
        blanks: list[Any] = [gymnasium.Env() for _ in range(self.size)]
        for env in blanks:
            env.observation_space, env.action_space = self.observation_space, self.action_space
        return DummyVecEnv([lambda env=env: env for env in blanks])  # type: ignore[misc]


def open_envs(env: Any, encoder: Encoder, made: ExitStack) -> Envs:
    """Whatever is made here is closed with `made`. The caller's own env stays open."""
    if isinstance(env, VecEnv):
        return _VecEnv(env)
    if isinstance(env, VectorEnv):
        return _VectorEnv(env)
    if isinstance(env, gymnasium.Env):
        return _Singles([env], encoder)
    if isinstance(env, str):
        copies = [made.enter_context(make_registered(env)) for _ in range(_SIDE_BY_SIDE)]
        return _Singles(copies, encoder)
    raise GASValueError(
        "env must be a Gymnasium env or vector env, an SB3 VecEnv or an id, not "
        f"{type(env).__name__}."
    )


class _Singles(Envs):
    def __init__(self, envs: Sequence[gymnasium.Env[Any, Any]], encoder: Encoder) -> None:
        self.envs, self.size = (
            [with_flat_goals(env, encoder.observed_size) for env in envs],
            len(envs),
        )
        if type(envs[0].unwrapped).__module__.startswith("ogbench"):  # It ignores its seed.
            self.envs = [GoalEnv(env) for env in self.envs]
        self.observation_space = self.envs[0].observation_space
        self.action_space = self.envs[0].action_space

    def reset(self, seed: int) -> list[Observed]:
        self.seeds = [np.random.default_rng([seed, index]) for index in range(self.size)]
        return [self._start(index) for index in range(self.size)]

    def _start(self, index: int) -> Observed:
        return Observed(*self.envs[index].reset(seed=int(self.seeds[index].integers(2**31))))

    def step(self, actions: np.ndarray) -> list[Step]:
        steps = []
        for index, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            observation, reward, terminated, truncated, info = env.step(action)
            if ended := terminated or truncated:
                observation = copied(observation)
            start = self._start(index) if ended else None
            flags = bool(terminated), bool(truncated)
            steps.append(Step(Observed(observation, info), float(reward), *flags, start))
        return steps


class _VecEnv(Envs):
    def __init__(self, env: VecEnv) -> None:
        self.env, self.size = env, env.num_envs
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, seed: int) -> list[Observed]:
        self.env.seed(seed)
        return self._starts(self.env.reset())

    def _starts(self, batch: Any) -> list[Observed]:
        return list(map(Observed, unbatch(batch), self.env.unwrapped.reset_infos))

    def step(self, actions: np.ndarray) -> list[Step]:
        batch, rewards, dones, infos = self.env.step(actions)
        steps = []
        for index, start in enumerate(self._starts(batch)):
            reward, done, info = float(rewards[index]), dones[index], infos[index]
            seen = Observed(info["terminal_observation"] if done else start.observation, info)
            cut = bool(info.get("TimeLimit.truncated"))
            steps.append(Step(seen, reward, not cut, cut, start) if done else Step(seen, reward))
        return steps

    def for_callbacks(self) -> VecEnv:
        return self.env


class _VectorEnv(Envs):
    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        self.env: Any = DictInfoToList(env)
        self.size = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.mode = autoreset_mode(env)

    def _each(self, batch: Any, infos: Any) -> list[Observed]:
        rows = iterate(self.env.observation_space, copied(batch))
        return [Observed(*pair) for pair in zip(rows, infos, strict=True)]

    def reset(self, seed: int) -> list[Observed]:
        self.waiting = np.zeros(self.size, bool)
        return self._each(*self.env.reset(seed=seed))

    def step(self, actions: np.ndarray) -> list[Step]:
        batch, rewards, terminated, truncated, infos = self.env.step(actions)
        ended, steps = terminated | truncated, []
        starts = seen = self._each(batch, infos)
        if self.mode == AutoresetMode.DISABLED and ended.any():
            starts = self._each(*self.env.reset(options={"reset_mask": ended}))
        for index, each in enumerate(seen):
            outcome = float(rewards[index]), bool(terminated[index]), bool(truncated[index])
            if self.waiting[index]:
                steps.append(Step(None, start=each))
            elif not ended[index] or self.mode == AutoresetMode.NEXT_STEP:
                steps.append(Step(each, *outcome))
            else:
                last = each.info.get("final_obs", each.observation)
                info = each.info.get("final_info", each.info)
                steps.append(Step(Observed(last, info), *outcome, starts[index]))
        self.waiting = ended & (self.mode == AutoresetMode.NEXT_STEP)
        return steps
