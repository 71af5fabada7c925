"""What the single and the vector wrapper share: the new spaces, and one env's episode."""

import os
from copy import deepcopy
from typing import Any, Literal

from gymnasium import spaces

from gas_gym._kernels.jit import uncompiled_at_first
from gas_gym.acting.memory import Memory, PlannerState
from gas_gym.acting.planner import Planner
from gas_gym.acting.steering import Steering
from gas_gym.acting.step import Slots, step
from gas_gym.encoders.spaces import check_env_fits, default_direction_key, steered_space
from gas_gym.envs.goals import GoalFunction, GoalSource
from gas_gym.errors import GASValueError
from gas_gym.saving.format import load_model
from gas_gym.utils.files import PathLike

Reward = Literal["env", "direction"]
Info = dict[str, Any]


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
        encoder = planner._encoder
        if goal_key in encoder.shapes:
            raise GASValueError(
                f"The agent learned {goal_key!r} as part of the state, so it cannot be the goal. "
                f"Load or collect the data with goal_key={goal_key!r}, and train again."
            )
        key = default_direction_key(encoder.shapes) if direction_key is None else direction_key
        taken = [*encoder.steered_keys, *dict.fromkeys([encoder.goal_key, "desired_goal"])]
        if direction_key is not None and (not (isinstance(key, str) and key) or key in taken):
            raise GASValueError(
                f"direction_key must be a name that neither the state nor the goal has, not "
                f"{key!r}. Those have {taken}."
            )
        entries = encoder.steered_spaces(check_env_fits(encoder, observation_space))
        self.planner, self.reward, self.direction_key = planner, reward, key
        self.source = GoalSource(goal_key or encoder.goal_key, goal_fn)
        self.observation_space = steered_space(entries, planner._config.latent_size, key)
        self.goal: Any = None
        self._steering: Steering | None = None
        self._memory = Memory()

    @property
    def memory(self) -> PlannerState | None:
        return self._memory.route

    def start(self, observation: Any, info: Info) -> tuple[dict[str, Any], Info]:
        """Begin an episode. Returns the steered observation and the additions to `info`."""
        self.goal, self._steering, self._memory = None, None, Memory()
        return self._steer(observation, info)

    def advance(self, action: Any, observation: Any, reward: Any, info: Info) -> tuple[Any, ...]:
        """Take in a step. Returns the steered observation, the reward and the additions."""
        before, memory = self._steering, self._memory
        if memory.history:
            history = self.planner._encoder.acted(memory.history, action)
            self._memory = Memory(memory.route, history)
        steered, additions = self._steer(observation, info)
        if self.reward == "direction" and before and self._steering:
            move = self._steering.memory.points[0] - before.memory.points[0]
            reward = float(move @ before.directions[0, : len(move)])
        return steered, reward, additions

    @uncompiled_at_first
    def _steer(self, observation: Any, info: Info) -> tuple[dict[str, Any], Info]:
        planner, encoder = self.planner, self.planner._encoder
        self.goal = self.source.find(observation, info, self.goal)
        slots, starts = Slots(encoder.observe, planner._aim), self._steering is None
        # A tour's later legs are routed only when asked for.
        with planner._lock.held:
            _, memory, seen, steering = step(slots, observation, self.goal, self._memory, starts)
            steps, reachable = steering.steps(0), steering.reachable(0)
        self._memory, self._steering = memory, steering
        steered = deepcopy(encoder.entries(seen.observation))
        return steered | {self.direction_key: steering.directions[0].copy()}, {
            "subgoal": encoder.unflatten(steering.subgoal(0)),
            "steps_left": steps,
            "reachable": reachable,
            "off_graph": not planner._near_data(seen.states[0]),
        }
