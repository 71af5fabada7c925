"""`make_env`: any goal env, with its goal in the observation and its outcome in `info`."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from typing import Any, SupportsFloat
from unittest.mock import patch

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from gas_gym.envs.goals import GoalFunction, GoalSource, succeeded
from gas_gym.envs.hindsight import HindsightMaze, check_not_under_her
from gas_gym.envs.registry import make_registered
from gas_gym.errors import GASValueError
from gas_gym.utils.types import detached


def make_env(
    id: str,
    task_id: int | None = None,
    *,
    goal_key: str | None = None,
    goal_fn: GoalFunction | None = None,
    her: bool = False,
    **kwargs: Any,
) -> gymnasium.Env[Any, Any]:
    """Make a registered goal env, or the env of an OGBench dataset.

    Its observations are dicts that hold the goal under `desired_goal`, and each step's `info`
    has `is_success`. The kitchen gives the paper's 30 inputs and goal, and also `score`.

    Args:
        id: A Gymnasium id, an OGBench dataset's name, or "kitchen-partial".
        task_id: The task of every episode, counted from 1, for envs that have tasks.
        goal_key: Where the observation or `info` holds the goal, if not in the usual places.
        goal_fn: Computes the goal from `(observation, info)` instead.
        her: Add `achieved_goal` and `compute_reward` to an OGBench maze, for SB3's HER.
        **kwargs: Passed to `gymnasium.make`.
    """
    env = GoalEnv(make_registered(id, **kwargs), task_id, goal_key, goal_fn)
    return HindsightMaze(env) if her and not env.has_wrapper_attr("compute_reward") else env


def count_tasks(env: gymnasium.Env[Any, Any]) -> int:
    """Return how many numbered tasks an env has: 0 if it has none."""
    return int(getattr(env.unwrapped, "num_tasks", 0))


@contextmanager
def global_random(generator: np.random.BitGenerator) -> Iterator[None]:
    """Have NumPy's global functions draw from `generator`."""
    callers = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
    np.random.set_bit_generator(generator)  # type: ignore[attr-defined,unused-ignore]
    try:
        yield
    finally:
        np.random.set_bit_generator(callers)  # type: ignore[attr-defined,unused-ignore]


class GoalEnv(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """The wrapper that `make_env` applies."""

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        task_id: int | None = None,
        goal_key: str | None = None,
        goal_fn: GoalFunction | None = None,
    ) -> None:
        RecordConstructorArgs.__init__(
            self, task_id=task_id, goal_key=goal_key, goal_fn=goal_fn, _disable_deepcopy=True
        )
        super().__init__(env)
        tasks = count_tasks(env)
        if task_id is not None and not (isinstance(task_id, Integral) and 1 <= task_id <= tasks):
            fix = (
                f"Choose from 1 to {tasks}." if tasks else "It has no numbered tasks: leave it out."
            )
            raise GASValueError(f"The env has no task_id {task_id!r}. {fix}")
        self.task_id = task_id
        self._source = GoalSource(goal_key, goal_fn)
        self._goal: Any = None
        self._uses_global_random = type(env.unwrapped).__module__.startswith("ogbench")
        self._random = np.random.MT19937()
        self._action_seeds = np.random.default_rng()

        inner = env.observation_space
        entries = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"observation": inner}
        held = [key for key in self._source.observation_keys if key in entries]
        self._kept = [key for key in entries if key not in held]
        self._goal_space = entries[held[0]] if held and not goal_fn else self._probe_goal(inner)
        self.observation_space = spaces.Dict(
            {key: entries[key] for key in self._kept} | {"desired_goal": self._goal_space}
        )

    def _probe_goal(self, inner: spaces.Space[Any]) -> spaces.Space[Any]:
        """Return the space of a goal that the observation space does not declare."""
        with self._own_randomness():
            goal = self._source.find(*self.env.reset())
        space = _unbounded(goal)
        is_uint8 = isinstance(inner, spaces.Box) and inner.dtype == np.uint8
        return inner if is_uint8 and isinstance(space, spaces.Box) and goal in inner else space

    def _own_randomness(self) -> AbstractContextManager[None]:
        """Lend this env's generator to NumPy's global functions, from which OGBench draws."""
        return global_random(self._random) if self._uses_global_random else nullcontext()

    def _seeded_actions(self) -> AbstractContextManager[Any]:
        """OGBench's arms take random actions to a goal, from a space that is new at each use."""
        kind = type(self.env.unwrapped)
        if self._uses_global_random and isinstance(getattr(kind, "action_space", None), property):
            space = self.env.unwrapped.action_space
            space.seed(self._action_seeds.integers(2**31).item())
            return patch.object(kind, "action_space", space)
        return nullcontext()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if "achieved_goal" not in self._kept:
            check_not_under_her()
        if self.task_id is not None and "task_info" not in (options or {}):
            options = {"task_id": self.task_id} | (options or {})
        if seed is not None and self._uses_global_random:
            self._random = np.random.MT19937(seed)
            self._action_seeds = np.random.default_rng(seed)
            self.env.unwrapped.action_space.seed(seed)
        with self._own_randomness(), self._seeded_actions():
            observation, info = self.env.reset(seed=seed, options=options)
        self._goal = None
        return self._with_goal(observation, info), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        with self._own_randomness():
            observation, reward, terminated, truncated, info = self.env.step(action)
        info = info | {"is_success": succeeded(info, terminated, truncated)}
        return self._with_goal(observation, info), reward, terminated, truncated, info

    def _with_goal(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        self._goal = self._source.find(observation, info, self._goal)
        entries = observation if isinstance(observation, Mapping) else {"observation": observation}
        goal = copy_into(self._goal_space, self._goal)
        return {key: entries[key] for key in self._kept} | {"desired_goal": goal}


def _unbounded(example: Any) -> spaces.Space[Any]:
    if isinstance(example, Mapping):
        return spaces.Dict({key: _unbounded(value) for key, value in example.items()})
    shape = np.shape(copy_into(spaces.Box(0, 1, (), np.float64), example))
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def copy_into(space: spaces.Space[Any], value: Any) -> Any:
    """Return a copy of `value` with the dtype that `space` declares."""
    if isinstance(space, spaces.Dict):
        return {key: copy_into(entry, value[key]) for key, entry in space.items()}
    try:
        return np.array(detached(value), space.dtype)[()] if space.dtype is not None else value
    except (TypeError, ValueError) as error:
        raise GASValueError(
            f"The env's goal holds {value!r:.80}, but a goal is made of numbers. Pass goal_fn=, to "
            "turn it into the observation or the position that it stands for."
        ) from error
