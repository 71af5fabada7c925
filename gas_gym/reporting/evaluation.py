"""`evaluate`: an agent's success rate over an env's tasks, with its interval."""

import dataclasses
import warnings
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator

from gas_gym._kernels.jit import wait_for_compiler
from gas_gym.acting.planner import Planner
from gas_gym.encoders.spaces import default_direction_key
from gas_gym.envs.goals import GoalFunction, is_steered
from gas_gym.envs.kitchen import with_flat_goals
from gas_gym.envs.make import GoalEnv, count_tasks, make_env
from gas_gym.envs.pool import EnvPool, Outcome, Reset
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.reporting.failures import cause_of, look_back
from gas_gym.utils.checks import whole_number
from gas_gym.utils.intervals import wilson_interval
from gas_gym.utils.progress import progress
from gas_gym.utils.types import copied, stacked

DEFAULT_MAX_STEPS = 2000
# Envs made from an id run side by side, so that one pass of the networks serves them all.
_SIDE_BY_SIDE = 25
# Fewer of those that are slow to make and large, beside which the networks cost little.
_HEAVY_SIDE_BY_SIDE = 8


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
    score: float | None = None
    """The share of the subtasks that it did, in an env that has subtasks."""
    cause: str | None = dataclasses.field(default=None, compare=False)
    """Why it failed: "no route", "strayed", "stalled", "ended by the env", "missed the goal" or
    "out of time"."""
    info: dict[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    """That of a failure's last step, as plain values."""
    last_observation: Any = dataclasses.field(default=None, compare=False, repr=False)
    """Where it failed."""
    trajectory: dict[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)
    """Its `observations` and `actions`, if they were kept. `load_dataset` takes a list of these."""

    def _summary(self) -> dict[str, Any]:
        arrays = "last_observation", "trajectory"
        return {name: value for name, value in vars(self).items() if name not in arrays}


@dataclass(frozen=True)
class Evaluation:
    """The outcome of some episodes."""

    episodes: tuple[Episode, ...]
    env: str | None = dataclasses.field(default=None, compare=False)
    """The env's id, or else the name of its class."""

    @property
    def success_rate(self) -> float:
        """The share of episodes whose last step was at the goal, from 0 to 1."""
        return sum(episode.success for episode in self.episodes) / len(self.episodes)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `success_rate`."""
        return wilson_interval(self.success_rate, len(self.episodes))

    @property
    def score(self) -> float | None:
        """The mean share of subtasks done, from 0 to 1; None if the env has no subtasks."""
        scores = [episode.score for episode in self.episodes if episode.score is not None]
        return sum(scores) / len(scores) if scores else None

    @property
    def causes(self) -> dict[str, float]:
        """The share of all the episodes that each cause made fail, the commonest first."""
        counts = Counter(episode.cause for episode in self.episodes if episode.cause)
        return {cause: count / len(self.episodes) for cause, count in counts.most_common()}

    @property
    def mean_length(self) -> float:
        return sum(episode.length for episode in self.episodes) / len(self.episodes)

    @property
    def tasks(self) -> dict[int | None, "Evaluation"]:
        """Each task's own episodes."""
        return {
            task: Evaluation(tuple(each for each in self.episodes if each.task == task), self.env)
            for task in dict.fromkeys(episode.task for episode in self.episodes)
        }

    def summary(self) -> dict[str, Any]:
        """Return the figures, each task's and each episode's, as plain values."""
        return {
            "env": self.env,
            **self._figures(),
            "tasks": [{"task": task} | own._figures() for task, own in self.tasks.items()],
            "episodes": [episode._summary() for episode in self.episodes],
        }

    def _figures(self) -> dict[str, Any]:
        return {
            "success_rate": self.success_rate,
            "interval": list(self.interval),
            **({} if self.score is None else {"score": self.score}),
            "causes": self.causes,
            "n_episodes": len(self.episodes),
            "mean_length": self.mean_length,
        }

    def __repr__(self) -> str:
        low, high = self.interval
        score = "" if self.score is None else f"score {self.score:.1%}, "
        causes = "".join(f", {share:.0%} {cause}" for cause, share in self.causes.items())
        env = "" if self.env is None else f"{self.env!r}, "
        return (
            f"Evaluation({env}success {self.success_rate:.1%}, "
            f"95% interval {low:.1%} to {high:.1%}, {score}{len(self.episodes)} episodes{causes})"
        )


def evaluate(
    agent: Any,
    env: str | gymnasium.Env[Any, Any] | Callable[[], gymnasium.Env[Any, Any]],
    episodes: int = 50,
    seed: int = 0,
    *,
    max_steps: int | None = None,
    goal_key: str | None = None,
    goal_fn: GoalFunction | None = None,
    workers: int = 1,
    keep_trajectories: bool | Literal["failed"] = False,
    progress_bar: bool = False,
) -> Evaluation:
    """Run `episodes` episodes of each of the env's tasks, acting deterministically.

    Args:
        agent: A `GASAgent`, or anything with SB3's `predict`.
        env: An id, an env, or a function that makes one. One made with a `task_id` runs that task
            alone.
        episodes: How many for each task.
        seed: Gives every episode a seed of its own.
        max_steps: Ends an episode that the env has not. By default it is the env's own limit, or
            2,000 if it declares none.
        goal_key: As for `make_env`.
        goal_fn: As for `make_env`.
        workers: How many processes step the envs, counting this one. The results are the same
            for any number. More than one needs an id or a function as `env`.
        keep_trajectories: Give each episode its `trajectory`, or with "failed" only those that
            fail. `view` replays them.
        progress_bar: Show progress on standard error.
    """
    episodes, seed = whole_number("episodes", episodes, 1), whole_number("seed", seed, 0)
    max_steps = None if max_steps is None else whole_number("max_steps", max_steps, 1)
    workers = whole_number("workers", workers, 1)
    if isinstance(keep_trajectories, str) and keep_trajectories != "failed":
        raise GASValueError(
            f'keep_trajectories must be True, False or "failed", not {keep_trajectories!r}.'
        )
    if not hasattr(agent, "predict"):
        raise GASValueError(f"agent must have a predict method; {type(agent).__name__} has none.")
    given = isinstance(env, gymnasium.Env)
    if given and workers > 1:
        raise GASValueError(
            "One env cannot run in several processes. Give its id, or a function that makes it, "
            "such as env=lambda: make_env(...)."
        )
    wait_for_compiler()
    encoder = agent._model.encoder if hasattr(agent, "_model") else None
    key, size = (
        (goal_key or encoder.goal_key, encoder.observed_size) if encoder else (goal_key, None)
    )
    direction = default_direction_key(encoder.shapes if encoder else ())
    spec = _portable_spec(env) if workers > 1 else None

    def make() -> gymnasium.Env[Any, Any]:
        """Return an env with the goal, or else a direction, in its observations."""
        if isinstance(env, str):
            if spec is not None:
                gymnasium.registry.setdefault(env, spec)
            return make_env(env, goal_key=key, goal_fn=goal_fn)
        own = env() if callable(env) and not isinstance(env, gymnasium.Env) else env
        if not isinstance(own, gymnasium.Env):
            raise GASValueError(
                f"env must be an id or one Gymnasium env, or a function that makes one, not "
                f"{type(own).__name__}. For a VecEnv, use SB3's evaluate_policy."
            )
        if is_steered(own, direction):
            return own
        return GoalEnv(with_flat_goals(own, size), _pinned_task(own), key, goal_fn)

    with ExitStack() as made:
        first = make() if given else made.enter_context(make())
        if hasattr(agent, "_check_env"):
            agent._check_env(first.observation_space, first.action_space)
        cap = max_steps or step_limit(first)
        jobs = [Reset(t, _seed(seed, t, i), cap) for t in tasks_of(first) for i in range(episodes)]
        slots = 1 if given else min(_side_by_side(first), len(jobs))
        pool = EnvPool(first, make, slots, workers, made)
        plans = not is_steered(first, direction) and hasattr(agent, "_check_env")
        begin = partial(_Game, agent.planner if plans else None, keep_trajectories)
        result = Evaluation(_play(agent, pool, jobs, begin, progress_bar), _name(env, first))
    if capped := sum(episode.capped for episode in result.episodes):
        warnings.warn(
            f"The env did not end {capped} of {len(jobs)} episodes, so they were stopped at the "
            f"cap of {cap} steps. Set max_steps=, or give the env a TimeLimit.",
            GASWarning,
            stacklevel=2,
        )
    return result


def _seed(seed: int, task: int | None, episode: int) -> int:
    return int(np.random.SeedSequence([seed, task or 0, episode]).generate_state(1)[0] // 2)


def _name(given: Any, made: gymnasium.Env[Any, Any]) -> str:
    spec = made.unwrapped.spec
    return given if isinstance(given, str) else spec.id if spec else type(made.unwrapped).__name__


def _portable_spec(env: Any) -> EnvSpec | None:
    """Return what an id is registered as, for workers: they do not run the caller's script."""
    spec = gymnasium.registry.get(env) if isinstance(env, str) else None
    if spec is None or not isinstance(spec.entry_point, str):
        return spec
    portable: Any = copy(spec)
    portable.entry_point = load_env_creator(spec.entry_point)
    return portable


def _side_by_side(env: gymnasium.Env[Any, Any]) -> int:
    """Return how many copies to run. Rounding depends on it, so it ignores the machine."""
    entries = cast(spaces.Dict, env.observation_space).values()
    draws = any(entry.dtype == np.uint8 and len(entry.shape or ()) > 1 for entry in entries)
    is_kitchen = type(env.unwrapped).__name__ == "KitchenEnv"
    return _HEAVY_SIDE_BY_SIDE if draws or is_kitchen else _SIDE_BY_SIDE


def _pinned_task(env: gymnasium.Env[Any, Any]) -> int | None:
    is_pinned = count_tasks(env) and env.has_wrapper_attr("task_id")
    return env.get_wrapper_attr("task_id") if is_pinned else None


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


class _Game:
    """An episode that is under way."""

    def __init__(
        self, planner: Planner | None, keeps: bool | str, reset: Reset, first: Any
    ) -> None:
        self.planner, self.reset, self.first = planner, reset, copied(first)
        self.length, self.reached, self.keeps_success = 0, False, keeps != "failed"
        self.seen = deque([self.first], None if keeps else look_back(planner) + 1)
        self.actions: list[Any] | None = [] if keeps else None

    def note(self, action: Any, outcome: Outcome) -> None:
        self.length, self.reached = self.length + 1, self.reached or outcome.success
        self.seen.append(copied(outcome.observation))
        if self.actions is not None:
            self.actions.append(np.array(action))

    def finished(self, outcome: Outcome) -> Episode:
        facts = outcome.success, self.length, self.reached, not outcome.ended, outcome.score
        seen, more = list(self.seen), dict[str, Any]()
        if self.actions is not None and (self.keeps_success or not outcome.success):
            more["trajectory"] = {"observations": stacked(seen), "actions": np.array(self.actions)}
        if not outcome.success:
            cause = cause_of(self.planner, self.first, seen, outcome.terminated, self.reached)
            more |= {"cause": cause, "info": outcome.last_info, "last_observation": seen[-1]}
        return Episode(self.reset.task, self.reset.seed, *facts, **more)


def _play(
    agent: Any, pool: EnvPool, jobs: list[Reset], begin: Callable[..., _Game], progress_bar: bool
) -> tuple[Episode, ...]:
    """Play each job in the first env to come free. Returns the episodes in the jobs' order."""
    waiting, playing, done, state = deque(jobs), dict[int, _Game](), {}, None
    observations: list[Any] = [None] * pool.size
    with progress("Evaluating", len(jobs), show=progress_bar) as advance:
        while waiting or playing:
            free = [slot for slot in range(pool.size) if slot not in playing][: len(waiting)]
            resets, starts = {slot: waiting.popleft() for slot in free}, np.zeros(pool.size, bool)
            for slot, outcome in pool.run(resets).items():
                observations[slot], starts[slot] = outcome.observation, True
                playing[slot] = begin(resets[slot], outcome.observation)
            actions, state = agent.predict(
                stacked(observations), state=state, episode_start=starts, deterministic=True
            )
            for slot, outcome in pool.run({slot: actions[slot] for slot in playing}).items():
                observations[slot], game = outcome.observation, playing[slot]
                game.note(actions[slot], outcome)
                if outcome.last_info is not None:
                    done[game.reset] = playing.pop(slot).finished(outcome)
                    advance(1)
    return tuple(done[job] for job in jobs)
