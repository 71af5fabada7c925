"""The same episodes for every version of the agent, to tell which is the best."""

from typing import Any

import numpy as np

from gas_gym.acting.goals import Goals
from gas_gym.acting.planner import Planner
from gas_gym.envs.goals import GoalSource, succeeded
from gas_gym.envs.kitchen import subtask_score
from gas_gym.errors import GASValueError
from gas_gym.training.practice.envs import Observed, Step
from gas_gym.training.practice.episodes import Lesson
from gas_gym.utils.types import Floats, Indices, stacked

# An attempt that the env has not ended by then has failed.
_LONGEST = 2000
# With as many successes, a version may take this many times the steps and be no worse.
_AS_QUICK = 1.15


def matches(results: np.ndarray, best: np.ndarray) -> bool:
    """Return whether a trial's `results` are as good as the `best`, on the episodes of both."""
    own = results[np.isin(results[:, 0], best[:, 0])]
    other = best[np.isin(best[:, 0], results[:, 0])]
    lead = own[:, 1].sum() - other[:, 1].sum()
    is_as_quick = own[:, 1] @ own[:, 2] <= _AS_QUICK * other[:, 1] @ other[:, 2]
    return bool(lead > 0 or (lead == 0 and is_as_quick and len(own)))


def described(results: np.ndarray) -> str:
    """Return what `matches` goes by, in words."""
    successes, steps = results[:, 1].sum(), results[:, 1] @ results[:, 2]
    pace = f", in {steps / successes:.0f} steps each" if successes else ""
    return f"{successes:.3g} of {len(results)} goals ({successes / max(len(results), 1):.0%}{pace})"


class Trial(Lesson):
    """Its goals are the env's. Where it gives none, they are nodes of the `given`, in its ψ.

    Args:
        quotas: How many episodes each env plays. With none, they play until they are stopped.
    """

    def __init__(self, given: Planner, size: int, quotas: Indices | None, seed: int) -> None:
        self.given, self.quotas, self.source = given, quotas, GoalSource(given._encoder.goal_key)
        self.played, self.lengths = np.zeros((2, size), np.int64)
        self.randoms = [np.random.default_rng([seed, env]) for env in range(size)]
        self.wanted: list[Any] = [None] * size
        self.has_own_goals = False
        self.results = np.empty((0, 3))
        """Each finished episode's number, success and steps."""
        self.arrived = np.zeros(size, bool)

    def begin(self, env: int, seen: Observed) -> None:
        self.lengths[env] = 0
        try:
            self.wanted[env] = self.source.find(*seen)
        except GASValueError:
            self.has_own_goals = True
            self._draw(env)

    def _draw(self, env: int) -> None:
        self.wanted[env] = self.randoms[env].choice(self.given._graph.states)

    def goals(self, states: Floats) -> Goals:
        if not self.has_own_goals:
            return self.given._read_goals(None, stacked(self.wanted), len(states))
        router, rows = self.given._router, np.array(self.wanted)
        gaps = np.linalg.norm(router.tdr.embed(states) - router.tdr.embed(rows), axis=1)
        self.arrived = gaps <= router.horizon / 2
        return Goals(rows, False)

    def note(self, env: int, step: Step) -> None:
        assert step.seen is not None
        self.lengths[env] += 1
        ended, info = step.terminated or step.truncated, step.seen.info
        if not self.has_own_goals:
            self.wanted[env] = self.source.find(*step.seen, self.wanted[env])
        if not (ended or self.arrived[env] or self.lengths[env] >= _LONGEST):
            return
        if self.quotas is None or self.played[env] < self.quotas[env]:
            done = self.arrived[env] if self.has_own_goals else subtask_score(info)
            done = succeeded(info, step.terminated, step.truncated) if done is None else done
            number = self.played[env] * len(self.played) + env
            self.results = np.vstack([self.results, [number, float(done), self.lengths[env]]])
            self.played[env] += 1
        self.lengths[env] = 0
        if self.has_own_goals and not ended:
            self._draw(env)

    def is_over(self) -> bool:
        return self.quotas is not None and bool((self.played >= self.quotas).all())
