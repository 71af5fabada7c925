"""Playing an episode one step at a time, for a picture or a video to follow."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium

from gas_gym.acting.planner import Planner
from gas_gym.envs.goals import succeeded
from gas_gym.envs.wrapper import GASPlannerWrapper
from gas_gym.reporting.evaluation import step_limit


class Moment(NamedTuple):
    """An episode after some steps."""

    step: int
    observation: Any
    goal: Any
    subgoal: Any
    outcome: str | None
    """How the episode went, if this is its last moment."""
    success: bool = False
    terminated: bool = False


def play(
    agent: Any,
    env: gymnasium.Env[Any, Any],
    task: int | None,
    seed: int,
    max_steps: int | None = None,
) -> Iterator[Moment]:
    """Yield each moment from the reset on, while the env is in that state."""
    steered = GASPlannerWrapper(env, agent.planner)
    observation, info = steered.reset(seed=seed, options={"task_id": task} if task else None)
    yield Moment(0, observation, steered._guide.goal, info["subgoal"], None)
    limit, state = max_steps or step_limit(env), None
    for step in range(1, limit + 1):
        action, state = agent.predict(observation, state, deterministic=True)
        observation, _, terminated, truncated, info = steered.step(action)
        outcome, success = None, succeeded(info, terminated, truncated)
        if terminated or truncated or step == limit:
            verb = "reached in" if success else "missed after"
            outcome = f"{verb} {step} steps"
        goal = steered._guide.goal
        yield Moment(step, observation, goal, info["subgoal"], outcome, success, terminated)
        if outcome:
            return


def route_tried(planner: Planner, moment: Moment) -> list[Any]:
    """Return the waypoints that the agent will follow. An unreachable `Plan` lists none."""
    states, _ = planner._encoder.flatten(moment.observation)
    with planner._lock.held:
        steering = planner._steer(states, planner._read_goals(None, moment.goal, 1))
        return [planner._encoder.unflatten(state) for state in steering.waypoints(0)]
