"""What SB3's `HerReplayBuffer` needs of an env, which OGBench's do not have."""

import traceback
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from gas_gym.errors import GASValueError

_NEEDS = "HER needs an 'achieved_goal' in the observation and a compute_reward method"
_FIX = (
    "make_env(..., her=True) adds both to OGBench's point, ant and humanoid mazes with vector "
    "observations. For another env, add them with a wrapper of your own."
)


class HindsightMaze(gymnasium.ObservationWrapper[Any, Any, Any], RecordConstructorArgs):
    """An OGBench maze from `make_env`, whose goal is met within a distance in x and y."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        maze: Any = env.unwrapped
        if type(maze).__name__ != "MazeEnv" or getattr(maze, "_ob_type", None) != "states":
            raise GASValueError(f"{_NEEDS}, and this env has neither. {_FIX}")
        entries: Any = env.observation_space
        self._goal_space = entries["desired_goal"]
        self.observation_space = spaces.Dict(dict(entries) | {"achieved_goal": self._goal_space})

    def observation(self, observation: Any) -> Any:
        achieved = observation["observation"][: self._goal_space.shape[0]]
        return observation | {"achieved_goal": achieved.astype(self._goal_space.dtype)}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        """Return the maze's own reward, for one pair of goals or a batch."""
        maze: Any = self.unwrapped
        gaps = np.linalg.norm(achieved_goal[..., :2] - desired_goal[..., :2], axis=-1)
        return (gaps <= maze._goal_tol) - float(maze._reward_task_id is not None)


def check_not_under_her() -> None:
    """Raise if the caller is an SB3 model that is setting out to learn with HER, and could not.

    HER asks nothing of its env until it samples, and by then it has met a bare `KeyError`.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_setup_learn":
            buffer: Any = getattr(frame.f_locals.get("self"), "replay_buffer", None)
            if hasattr(buffer, "her_ratio") and "achieved_goal" not in buffer.observations:
                raise GASValueError(f"{_NEEDS}. {_FIX}")
