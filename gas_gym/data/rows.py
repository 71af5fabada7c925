"""Rows: what every reader produces, before it is checked as a Dataset."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.arrays import ActionSpace, Observations
from gas_gym.errors import GASValueError


@dataclass(frozen=True)
class Rows:
    """Episodes laid end to end, with an action for every row and the goal already removed."""

    observations: Observations
    actions: np.ndarray
    episode_ends: np.ndarray
    achieved_goals: np.ndarray | None = None
    goal_key: str = "desired_goal"
    action_space: ActionSpace | None = None
    n_skipped: int = 0
    # True when each episode's last row came from next_observations, and is no row of the source.
    ends_added: bool = False

    def source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers by which the user knows these rows."""
        if not self.ends_added:
            return rows
        return rows - np.searchsorted(self.episode_ends, rows, side="right")


def concatenate(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    goals = [part.achieved_goals for part in parts if part.achieved_goals is not None]
    if 0 < len(goals) < len(parts):
        raise GASValueError(
            "Some parts of the data have achieved goals and some have none. "
            "Pass achieved_goal= or achieved_key= to give them to all."
        )
    goal_keys = {part.goal_key for part in parts} - {"desired_goal"}
    if len(goal_keys) > 1:
        raise GASValueError(f"The goal keys {sorted(goal_keys)} differ. Choose with goal_key=.")
    action_spaces = [part.action_space for part in parts if part.action_space is not None]
    for space in action_spaces:
        if space is not action_spaces[0] and space != action_spaces[0]:
            raise GASValueError(
                f"The action spaces {action_spaces[0]} and {space} differ. "
                "Choose with action_space=."
            )
    starts = np.cumsum([0] + [len(part.actions) for part in parts[:-1]])
    return Rows(
        observations=arrays.combine([part.observations for part in parts], np.concatenate),
        actions=_concatenate_actions(parts),
        episode_ends=np.concatenate(
            [part.episode_ends + start for part, start in zip(parts, starts, strict=True)]
        ),
        achieved_goals=arrays.combine(goals, np.concatenate) if goals else None,
        goal_key=goal_keys.pop() if goal_keys else "desired_goal",
        action_space=action_spaces[0] if action_spaces else None,
        n_skipped=sum(part.n_skipped for part in parts),
    )


def _concatenate_actions(parts: Sequence[Rows]) -> np.ndarray:
    # A one-row episode took no action, so it cannot say what shape or dtype actions have.
    actions = [arrays.as_columns(part.actions) for part in parts]
    model = max(actions, key=len)
    actions = [part if len(part) > 1 else np.zeros_like(model[:1]) for part in actions]
    return arrays.combine(actions, np.concatenate)
