"""`GASPlannerWrapper`: turns reaching a far goal into following a direction."""

import os
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.utils import RecordConstructorArgs

from gas_gym.acting.planner import Planner
from gas_gym.envs.goals import GoalFunction
from gas_gym.envs.guide import Guide, Reward, as_planner
from gas_gym.envs.kitchen import with_flat_goals
from gas_gym.errors import GASValueError
from gas_gym.utils.files import PathLike


class GASPlannerWrapper(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Replaces the goal with the direction in which the planner would go.

    Observations become `{"observation", "direction"}`; a dict state keeps its own keys beside
    `direction`. `info` gains `subgoal` (an observation), `steps_left`, `reachable` and
    `off_graph`.

    Args:
        env: A goal-conditioned env.
        planner: `agent.planner`, or the path of a saved agent.
        reward: "env" keeps the env's reward. "direction" pays the steps gained along the direction.
        goal_key: Where the observation or `info` holds the goal, if not in `desired_goal`,
            `info["goal"]` or the key named when the data was loaded.
        goal_fn: Computes the goal from `(observation, info)` at every step instead. It may return
            None to keep the goal.
        direction_key: The direction's name in the observations. By default it is `direction`, or
            `direction_` if the state has an entry of that name.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        planner: Planner | PathLike,
        *,
        reward: Reward = "env",
        goal_key: str | None = None,
        goal_fn: GoalFunction | None = None,
        direction_key: str | None = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise GASValueError(
                f"GASPlannerWrapper takes one Gymnasium env, not {type(env).__name__}. Use "
                "GASVectorPlannerWrapper for a Gymnasium VectorEnv; for SB3's, wrap each sub-env."
            )
        RecordConstructorArgs.__init__(
            self,
            planner=os.fspath(planner) if isinstance(planner, os.PathLike) else planner,
            reward=reward,
            goal_key=goal_key,
            goal_fn=goal_fn,
            direction_key=direction_key,
            _disable_deepcopy=True,
        )
        self.planner = as_planner(planner)
        super().__init__(with_flat_goals(env, self.planner._encoder.observed_size))
        self._guide = Guide(
            self.planner, self.env.observation_space, reward, goal_key, goal_fn, direction_key
        )
        self.direction_key = self._guide.direction_key
        self.observation_space = self._guide.observation_space

    @property
    def planner_state(self) -> tuple[Any, ...] | None:
        """This episode's memory, for `Planner.keep` and `Planner.plan`. None before `reset`."""
        return self._guide.memory

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        steered, additions = self._guide.start(observation, info)
        return steered, info | additions

    def step(self, action: Any) -> tuple[dict[str, Any], SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        steered, reward, additions = self._guide.advance(action, observation, reward, info)
        return steered, reward, terminated, truncated, info | additions
