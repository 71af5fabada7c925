"""`GASVectorPlannerWrapper`: the planner wrapper for a Gymnasium `VectorEnv`."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from gas_gym.acting.planner import Planner
from gas_gym.data.kitchen import POSITIONS
from gas_gym.envs.goals import GoalFunction
from gas_gym.envs.guide import Guide, Info, Reward, as_planner
from gas_gym.envs.kitchen import has_nested_goals
from gas_gym.errors import GASValueError
from gas_gym.utils.files import PathLike


def autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    # Up to Gymnasium 1.3, all vector envs of one class of env write to the same metadata.
    stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))


class GASVectorPlannerWrapper(VectorWrapper):
    """`GASPlannerWrapper` for a `VectorEnv`, in any autoreset mode. It takes the same arguments.

    Each sub-env follows its own goal. `goal_fn` is given one sub-env's observation and `info`.
    """

    def __init__(
        self,
        env: VectorEnv,
        planner: Planner | PathLike,
        *,
        reward: Reward = "env",
        goal_key: str | None = None,
        goal_fn: GoalFunction | None = None,
        direction_key: str | None = None,
    ) -> None:
        if not isinstance(env, VectorEnv):
            raise GASValueError(
                f"GASVectorPlannerWrapper takes a Gymnasium VectorEnv, not {type(env).__name__}. "
                "Use GASPlannerWrapper on one env, or on each sub-env of an SB3 VecEnv."
            )
        super().__init__(env)
        self.planner = as_planner(planner)
        takes_positions = self.planner._encoder.observed_size == len(POSITIONS)
        if takes_positions and has_nested_goals(env.single_observation_space):
            raise GASValueError(
                "The sub-envs are kitchens with 59 values and nested goals, but the agent takes "
                "30 positions. Make each with gas_gym.make_env('FrankaKitchen-v1')."
            )
        given = env.single_observation_space, reward, goal_key, goal_fn, direction_key
        self._guides = [Guide(self.planner, *given) for _ in range(env.num_envs)]
        self.direction_key = self._guides[0].direction_key
        self.single_observation_space = self._guides[0].observation_space
        self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        self._mode = autoreset_mode(env)
        self._ended = np.zeros(env.num_envs, bool)
        self._latest: list[Any] = [None] * env.num_envs

    @property
    def planner_states(self) -> list[tuple[Any, ...] | None]:
        """Each sub-env's `GASPlannerWrapper.planner_state`."""
        return [guide.memory for guide in self._guides]

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        # Read first: the vector env takes the mask out of the options.
        mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        observations, infos = self.env.reset(seed=seed, options=options)
        for index, observation in enumerate(iterate(self.env.observation_space, observations)):
            if mask[index]:
                self._start(index, observation, infos)
        self._ended &= ~mask
        return self._batch(), infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        rewards, ended = np.array(rewards, np.float64), terminated | truncated
        for index, observation in enumerate(iterate(self.env.observation_space, observations)):
            if self._mode == AutoresetMode.NEXT_STEP and self._ended[index]:
                self._start(index, observation, infos)
            elif self._mode == AutoresetMode.SAME_STEP and ended[index]:
                final, final_infos = infos["final_obs"], infos.setdefault("final_info", {})
                self._advance(index, actions, final[index], rewards, final_infos)
                final[index] = self._latest[index]
                self._start(index, observation, infos)
            else:
                self._advance(index, actions, observation, rewards, infos)
        self._ended = ended
        return self._batch(), rewards, terminated, truncated, infos

    def _start(self, index: int, observation: Any, infos: Info) -> None:
        self._latest[index], additions = self._guides[index].start(observation, _own(infos, index))
        self._add_info(infos, additions, index)

    def _advance(
        self, index: int, actions: Any, observation: Any, rewards: np.ndarray, infos: Info
    ) -> None:
        self._latest[index], rewards[index], additions = self._guides[index].advance(
            actions[index], observation, rewards[index], _own(infos, index)
        )
        self._add_info(infos, additions, index)

    def _batch(self) -> Any:
        space = self.single_observation_space
        batch: Any = create_empty_array(space, self.num_envs)
        return concatenate(space, self._latest, batch)


def _own(infos: Info, index: int) -> Info:
    """Return one sub-env's part of a vector env's `info`."""
    return {
        key: _own(value, index) if isinstance(value, dict) else value[index]
        for key, value in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][index]
    }
