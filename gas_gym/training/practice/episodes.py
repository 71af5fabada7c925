"""Playing an agent in its envs, and recording all that it does."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gas_gym.acting import step as acting
from gas_gym.acting.goals import Goals
from gas_gym.acting.memory import Memory, PlannerState
from gas_gym.acting.planner import Planner
from gas_gym.acting.steering import Steering
from gas_gym.envs.goals import failed, step_cost
from gas_gym.model import Model
from gas_gym.training.practice.envs import Envs, Observed, Step
from gas_gym.training.practice.log import Episode, Log
from gas_gym.training_data import Stall
from gas_gym.utils.types import Floats, Mask, stacked

# How many waypoints ahead stand for where a stalled agent was going.
_AHEAD = 3


class Lesson(Protocol):
    """What the agent is asked to do. It may also overrule the planner, and the policy."""

    def begin(self, env: int, seen: Observed) -> None: ...
    def goals(self, states: Floats) -> Goals: ...
    def note(self, env: int, step: Step) -> None: ...

    def directions(self, steering: Steering) -> Floats:
        return steering.directions

    def actions(self, actions: np.ndarray, states: Floats) -> np.ndarray:
        return actions

    def is_driving(self, env: int) -> bool:
        return True

    def is_over(self) -> bool:
        return False


class Recorder:
    """`on_step` is given what SB3 tells its callbacks of each step, and returns False to stop."""

    def __init__(
        self, envs: Envs, log: Log, cost: str | None, on_step: Callable[[dict[str, Any]], bool]
    ) -> None:
        self.envs, self.log, self.cost, self.on_step = envs, log, cost, on_step
        self.stopped = False

    def play(
        self,
        model: Model,
        planner: Planner,
        lesson: Lesson,
        steps: int,
        seed: int,
        *,
        searches: bool = True,
    ) -> None:
        """Play from a reset, for at most this many steps over all of the envs.

        Unless it `searches`, the actor drives, since only that follows a lesson's own directions.
        """
        envs, encoder, slots = self.envs, model.encoder, model.slots(planner, searches=searches)
        seen = envs.reset(seed)
        episodes = [Episode(model, each.observation) for each in seen]
        for env, each in enumerate(seen):
            lesson.begin(env, each)

        def steer(now: Any, _: Any, before: PlannerState | None, starts: Mask) -> Steering:
            states = now.states.reshape(envs.size, -1)
            steering = planner._steer(states, lesson.goals(states), before, starts)
            for env in np.flatnonzero(_new_stalls(before, steering.memory)).tolist():
                _note_stall(episodes[env], steering, env, lesson)
            steering.directions = lesson.directions(steering)
            return steering

        slots, memory, starts = slots._replace(steer=steer), Memory(), np.ones(envs.size, bool)
        batch = stacked([encoder.entries(each.observation) for each in seen])
        for _ in range(steps // envs.size):
            actions, memory, now, _ = acting.step(slots, batch, None, memory, starts)
            actions = lesson.actions(actions, now.states)
            memory = memory._replace(history=encoder.acted(memory.history, actions))
            for env, step in enumerate(made := envs.step(actions)):
                if step.seen:
                    seen[env] = step.seen
                    cost = step_cost(self.cost, step.reward, step.seen.info)
                    episodes[env].add(actions[env], step.seen.observation, cost)
                    lesson.note(env, step)
                    if step.terminated or step.truncated:
                        self.log.add(episodes[env], failed=failed(step.seen.info, step.terminated))
                        episodes[env] = Episode(model, step.seen.observation)
                starts[env] = step.start is not None
                if step.start:
                    seen[env], episodes[env] = step.start, Episode(model, step.start.observation)
                    lesson.begin(env, step.start)
            batch = stacked([encoder.entries(each.observation) for each in seen])
            self.stopped = not self.on_step(
                {
                    "actions": actions,
                    "new_obs": batch,
                    "rewards": np.array([step.reward for step in made]),
                    "dones": np.array([step.terminated or step.truncated for step in made]),
                    "infos": [step.seen.info if step.seen else {} for step in made],
                }
            )
            if self.stopped or lesson.is_over():
                break
        for episode in episodes:
            self.log.add(episode)


def _new_stalls(before: PlannerState | None, now: PlannerState) -> Mask:
    if before is None or now.stalls is before.stalls:
        return np.zeros(len(now.points), bool)
    old, new = (np.sum(each.stalls[..., -1] >= 0, axis=1) for each in (before, now))
    return new > old


def _note_stall(episode: Episode, steering: Steering, env: int, lesson: Lesson) -> None:
    """One stall alone is mostly a stumble, and one with no route is no edge's fault."""
    levels = steering.memory.stalls[env, :, -1]
    level = levels[levels >= 0][-1]
    if level and lesson.is_driving(env) and steering.reachable(env):
        for aim in steering.waypoints(env)[:_AHEAD][-1:]:
            episode.stalls[len(episode.actions)] = Stall(aim, level > 1)
