"""Gymnasium-Robotics' kitchen as the paper has it: 30 positions in, and a goal of the same form."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from gas_gym.data.kitchen import ENV_SIZE, KETTLE_AT_START, POSITIONS, SUBTASK_COLUMNS
from gas_gym.errors import GASValueError

KITCHEN_ID = "FrankaKitchen-v1"
# The pose in the goal of the paper's own evaluation.
_GOAL_ARM = (-2.43081, -1.44401, 1.0222, -1.78693, 0.18872, 1.61708, 1.2863, 0.02542, 0.00743)
_PARTIAL = ("microwave", "kettle", "light switch", "slide cabinet")
_TARGETS = {
    "partial": _PARTIAL,
    "complete": _PARTIAL,
    "mixed": ("microwave", "kettle", "bottom burner", "light switch"),
}
_NAMES = {KITCHEN_ID: _PARTIAL, f"gymnasium_robotics:{KITCHEN_ID}": _PARTIAL} | {
    form.format(kind): subtasks
    for kind, subtasks in _TARGETS.items()
    for form in ("kitchen-{}", "kitchen-{}-v0", "D4RL/kitchen/{}-v2")
}


def kitchen_subtasks(name: str, chosen: Any = None) -> list[str]:
    """Return the `chosen` subtasks, else those that go with `name`; none if it is no kitchen's."""
    if name not in _NAMES or chosen is None:
        return list(_NAMES.get(name, ()))
    subtasks = list(chosen) if np.iterable(chosen) else []
    if not subtasks or any(str(subtask) not in SUBTASK_COLUMNS for subtask in subtasks):
        raise GASValueError(
            f"tasks_to_complete must be a list of some of {list(SUBTASK_COLUMNS)}, not {chosen!r}."
        )
    return subtasks


def has_nested_goals(space: spaces.Space[Any]) -> bool:
    """Tell whether this is the observation space of the kitchen as Gymnasium makes it."""
    entries = space.spaces if isinstance(space, spaces.Dict) else {}
    state, goal = entries.get("observation"), entries.get("desired_goal")
    is_nested = isinstance(goal, spaces.Dict) and goal.keys() <= SUBTASK_COLUMNS.keys()
    return is_nested and state is not None and state.shape == (ENV_SIZE,)


def with_flat_goals(
    env: gymnasium.Env[Any, Any], state_size: int | None = None
) -> gymnasium.Env[Any, Any]:
    """Return Gymnasium's kitchen as a `Kitchen`, unless the agent's states have another size."""
    fits = state_size in (None, len(POSITIONS))
    return Kitchen(env) if fits and has_nested_goals(env.observation_space) else env


def subtask_score(info: Mapping[str, Any]) -> float | None:
    """Return the share of its subtasks that a kitchen episode has done; None for other envs."""
    if not {"episode_task_completions", "tasks_to_complete"} <= info.keys():
        return None
    done = set(info["episode_task_completions"])
    return len(done) / len(done.union(info["tasks_to_complete"]))


class Kitchen(gymnasium.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Keeps the 30 positions, makes the goal such a state, and adds `score` and `is_success`."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        RecordConstructorArgs.__init__(self)
        super().__init__(env)
        box = spaces.Box(-np.inf, np.inf, POSITIONS.shape, np.float64)
        self.observation_space = spaces.Dict({"observation": box, "desired_goal": deepcopy(box)})

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return _flat(observation), _scored(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return _flat(observation), reward, terminated, truncated, _scored(info)


def _flat(observation: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Whatever no subtask names stays as it starts."""
    goal = np.concatenate([_GOAL_ARM, np.zeros(14), KETTLE_AT_START])
    for subtask, values in observation["desired_goal"].items():
        goal[SUBTASK_COLUMNS[subtask]] = values
    return {"observation": observation["observation"][POSITIONS], "desired_goal": goal}


def _scored(info: dict[str, Any]) -> dict[str, Any]:
    # The env empties this very list at its next reset, which a VecEnv does before anyone looks.
    done, score = list(info["episode_task_completions"]), subtask_score(info)
    return info | {"episode_task_completions": done, "score": score, "is_success": score == 1}
