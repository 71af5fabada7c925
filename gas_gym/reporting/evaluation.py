"""`evaluate`: an agent's success rate over an env's tasks, with its interval."""

import dataclasses
import math
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import gymnasium
import numpy as np

from gas_gym.envs.goals import GoalFunction, succeeded
from gas_gym.envs.make import GoalEnv, count_tasks, make_env
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.progress import progress

DEFAULT_MAX_STEPS = 2000
# Envs made from an id run side by side, so that one pass of the networks serves them all.
_SIDE_BY_SIDE = 25


@dataclass(frozen=True)
class Episode:
    """One episode's outcome."""

    task: int | None
    seed: int
    success: bool
    """Whether its last step was at the goal."""
    length: int
    reached: bool
    """Whether any step was."""
    capped: bool
    """Whether `evaluate` ended it, because the env did not."""


@dataclass(frozen=True)
class Evaluation:
    """The outcome of some episodes."""

    episodes: tuple[Episode, ...]

    @property
    def success_rate(self) -> float:
        """The share of episodes whose last step was at the goal, from 0 to 1."""
        return sum(episode.success for episode in self.episodes) / len(self.episodes)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `success_rate`."""
        return wilson_interval(self.success_rate, len(self.episodes))

    @property
    def mean_length(self) -> float:
        return sum(episode.length for episode in self.episodes) / len(self.episodes)

    @property
    def tasks(self) -> dict[int | None, "Evaluation"]:
        """Each task's own episodes."""
        return {
            task: Evaluation(tuple(each for each in self.episodes if each.task == task))
            for task in dict.fromkeys(episode.task for episode in self.episodes)
        }

    def summary(self) -> dict[str, Any]:
        """Return the figures, each task's and each episode's, as plain values."""
        return self._figures() | {
            "tasks": [{"task": task} | own._figures() for task, own in self.tasks.items()],
            "episodes": [dataclasses.asdict(episode) for episode in self.episodes],
        }

    def _figures(self) -> dict[str, Any]:
        return {
            "success_rate": self.success_rate,
            "interval": list(self.interval),
            "n_episodes": len(self.episodes),
            "mean_length": self.mean_length,
        }

    def __repr__(self) -> str:
        low, high = self.interval
        return (
            f"Evaluation(success {self.success_rate:.1%}, 95% interval {low:.1%} to {high:.1%}, "
            f"{len(self.episodes)} episodes)"
        )


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    pull = 1.959964**2 / count
    half = math.sqrt(pull * (rate * (1 - rate) + pull / 4))
    low, high = ((rate + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return min(max(low, 0.0), rate), max(min(high, 1.0), rate)


def evaluate(
    agent: Any,
    env: str | gymnasium.Env[Any, Any],
    episodes: int = 50,
    seed: int = 0,
    *,
    max_steps: int | None = None,
    goal_key: str | None = None,
    goal_fn: GoalFunction | None = None,
    progress_bar: bool = False,
) -> Evaluation:
    """Run `episodes` episodes of each of the env's tasks, acting deterministically.

    Args:
        agent: A `GASAgent`, or anything with SB3's `predict`.
        env: An id or an env. One made with a `task_id` runs that task alone.
        episodes: How many for each task.
        seed: Gives every episode a seed of its own.
        max_steps: Ends an episode that the env has not. By default it is the env's own limit, or
            2,000 if it declares none.
        goal_key: As for `make_env`.
        goal_fn: As for `make_env`.
        progress_bar: Show progress on standard error.
    """
    limits = {"episodes": (episodes, 1), "seed": (seed, 0), "max_steps": (max_steps, 1)}
    for name, (value, least) in limits.items():
        unset = name == "max_steps" and value is None
        if not (unset or (isinstance(value, Integral) and value >= least)):
            raise GASValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
    if not hasattr(agent, "predict"):
        raise GASValueError(f"agent must have a predict method; {type(agent).__name__} has none.")
    with ExitStack() as made:

        def another() -> gymnasium.Env[Any, Any]:
            assert isinstance(env, str)
            return made.enter_context(make_env(env, goal_key=key, goal_fn=goal_fn))

        key = goal_key or (agent._model.layout.goal_key if hasattr(agent, "_model") else None)
        envs = [another() if isinstance(env, str) else _as_goal_env(env, key, goal_fn)]
        if hasattr(agent, "_check_env"):
            agent._check_env(envs[0].observation_space, envs[0].action_space)
        jobs = [
            (task, int(np.random.SeedSequence([seed, task or 0, index]).generate_state(1)[0] // 2))
            for task in tasks_of(envs[0])
            for index in range(episodes)
        ]
        if isinstance(env, str):
            envs += [another() for _ in range(min(_SIDE_BY_SIDE, len(jobs)) - 1)]
        cap = max_steps or step_limit(envs[0])
        result = Evaluation(_play(agent, envs, jobs, cap, progress_bar))
    if capped := sum(episode.capped for episode in result.episodes):
        warnings.warn(
            f"The env did not end {capped} of {len(jobs)} episodes, so they were stopped at the "
            f"cap of {cap} steps. Set max_steps=, or give the env a TimeLimit.",
            GASWarning,
            stacklevel=2,
        )
    return result


def _as_goal_env(
    env: Any, key: str | None, function: GoalFunction | None
) -> gymnasium.Env[Any, Any]:
    if not isinstance(env, gymnasium.Env):
        raise GASValueError(
            f"env must be an id or one Gymnasium env, not {type(env).__name__}. "
            "For a VecEnv, use SB3's evaluate_policy."
        )
    space = env.observation_space
    steered = isinstance(space, Mapping) and "direction" in space.keys()  # noqa: SIM118
    return env if steered else GoalEnv(env, _pinned_task(env), key, function)


def _pinned_task(env: gymnasium.Env[Any, Any]) -> int | None:
    return (
        env.get_wrapper_attr("task_id")
        if count_tasks(env) and env.has_wrapper_attr("task_id")
        else None
    )


def tasks_of(env: gymnasium.Env[Any, Any]) -> Sequence[int | None]:
    """Return the tasks to run: the one that the env is held to, else all, else just None."""
    pinned = _pinned_task(env)
    return [pinned] if pinned or not count_tasks(env) else range(1, count_tasks(env) + 1)


def step_limit(env: Any) -> int:
    """Return the env's time limit, or the default cap if it has none."""
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return DEFAULT_MAX_STEPS


def _play(
    agent: Any,
    envs: list[gymnasium.Env[Any, Any]],
    jobs: list[tuple[int | None, int]],
    cap: int,
    progress_bar: bool,
) -> tuple[Episode, ...]:
    """Play each job in the first env to come free. Returns the episodes in the jobs' order."""
    waiting, done = deque(enumerate(jobs)), {}
    playing: dict[int, tuple[int, Episode]] = {}
    observations: list[Any] = [None] * len(envs)
    state = None
    with progress("Evaluating", len(jobs), show=progress_bar) as advance:
        while waiting or playing:
            starts = np.zeros(len(envs), bool)
            for slot, env in enumerate(envs):
                if waiting and slot not in playing:
                    job, (task, seed) = waiting.popleft()
                    options = {"task_id": task} if task else None
                    observations[slot], starts[slot] = (
                        env.reset(seed=seed, options=options)[0],
                        True,
                    )
                    playing[slot] = job, Episode(task, seed, False, 0, False, False)
            actions, state = agent.predict(
                _stack(observations), state=state, episode_start=starts, deterministic=True
            )
            for slot, (job, so_far) in list(playing.items()):
                observations[slot], _, terminated, truncated, info = envs[slot].step(actions[slot])
                success, length = succeeded(info, terminated, truncated), so_far.length + 1
                capped = length >= cap and not (terminated or truncated)
                reached = so_far.reached or success
                playing[slot] = (
                    job,
                    Episode(so_far.task, so_far.seed, success, length, reached, capped),
                )
                if terminated or truncated or capped:
                    done[job] = playing.pop(slot)[1]
                    advance(1)
    return tuple(done[job] for job in range(len(jobs)))


def _stack(items: list[Any]) -> Any:
    if isinstance(items[0], Mapping):
        return {key: _stack([item[key] for item in items]) for key in items[0]}
    return np.array(items)
