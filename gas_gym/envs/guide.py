"""What the single and the vector wrapper share: the new spaces, and one env's episode."""

import os
from copy import deepcopy
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from gas_gym._kernels.jit import hurried
from gas_gym.envs.goals import GoalFunction, GoalSource
from gas_gym.errors import GASValueError
from gas_gym.planning.planner import Planner
from gas_gym.planning.state import PlannerState
from gas_gym.planning.steering import Steering
from gas_gym.preprocessing.spaces import check_env_fits, default_direction_key, steered_space
from gas_gym.saving.format import load_model
from gas_gym.utils.files import PathLike

Reward = Literal["env", "direction"]


def as_planner(planner: Planner | PathLike) -> Planner:
    if isinstance(planner, str | os.PathLike):
        return load_model(planner).planner()
    if not isinstance(planner, Planner):
        raise GASValueError(
            f"planner must be agent.planner or a saved agent's path, not {type(planner).__name__}."
        )
    return planner


class Guide:
    """Follows one env through its episodes, turning each observation into a steered one."""

    def __init__(
        self,
        planner: Planner,
        observation_space: spaces.Space[Any],
        reward: Reward,
        goal_key: str | None,
        goal_fn: GoalFunction | None,
        direction_key: str | None = None,
    ) -> None:
        if reward not in ("env", "direction"):
            raise GASValueError(f"reward must be 'env' or 'direction', not {reward!r}.")
        layout = planner._layout
        if goal_key in layout.shapes:
            raise GASValueError(
                f"The agent learned {goal_key!r} as part of the state, so it cannot be the goal. "
                f"Load or collect the data with goal_key={goal_key!r}, and train again."
            )
        key = default_direction_key(layout.shapes) if direction_key is None else direction_key
        taken = [*layout.shapes, *dict.fromkeys([layout.goal_key, "desired_goal"])]
        if direction_key is not None and (not (isinstance(key, str) and key) or key in taken):
            raise GASValueError(
                f"direction_key must be a name that neither the state nor the goal has, not "
                f"{key!r}. Those have {taken}."
            )
        entries = layout.steered_spaces(check_env_fits(layout, observation_space))
        self.planner, self.reward, self.direction_key = planner, reward, key
        self.source = GoalSource(goal_key or layout.goal_key, goal_fn)
        self.observation_space = steered_space(entries, planner._config.latent_size, key)
        self._goal: Any = None
        self._steering: Steering | None = None
        self._history: tuple[np.ndarray, ...] = ()

    @property
    def memory(self) -> PlannerState | None:
        return self._steering.memory if self._steering else None

    def start(
        self, observation: Any, info: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Begin an episode. Returns the steered observation and the additions to `info`."""
        self._goal = self._steering = None
        return self._steer(observation, info)

    def advance(
        self, observation: Any, reward: Any, info: dict[str, Any]
    ) -> tuple[dict[str, Any], Any, dict[str, Any]]:
        """Take in a step. Returns the steered observation, the reward and the additions."""
        before = self._steering
        steered, additions = self._steer(observation, info)
        if self.reward == "direction" and before and self._steering:
            move = self._steering.memory.points[0] - before.memory.points[0]
            reward = float(move @ before.directions[0, : len(move)])
        return steered, reward, additions

    @hurried
    def _steer(
        self, observation: Any, info: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        planner, layout = self.planner, self.planner._layout
        self._goal = self.source.find(observation, info, self._goal)
        starting = self._steering is None
        observation, self._history = layout.with_history(observation, self._history, starting)
        states, _ = layout.flatten(observation)
        goals = planner._read_goals(None, self._goal, 1)
        # A tour's later legs are routed only when asked for.
        with planner._lock.held:
            steering = planner._steer(states, goals, self.memory)
            self._steering, steps, reachable = steering, steering.steps(0), steering.reachable(0)
        steered = deepcopy(layout.entries(observation))
        return steered | {self.direction_key: steering.directions[0].copy()}, {
            "subgoal": layout.unflatten(steering.subgoal(0)),
            "steps_left": steps,
            "reachable": reachable,
            "off_graph": not planner._near_data(states[0]),
        }
