"""Replaying recorded observations through an agent, to see what it decides at each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gas_gym.acting.memory import Memory, PlannerState
from gas_gym.acting.planner import OFF_THE_DATA
from gas_gym.acting.step import step
from gas_gym.data.columns import order_of
from gas_gym.data.dataset import Dataset
from gas_gym.errors import GASValueError
from gas_gym.reporting.evaluation import Episode
from gas_gym.utils.types import Floats


class Track(NamedTuple):
    """An episode to replay. It has one more observation than actions."""

    label: str
    observations: Any
    actions: np.ndarray
    goal: Any = None
    """None where each observation holds its own."""
    poses: np.ndarray | None = None
    """The achieved goals that a log keeps beside its observations."""


class Decision(NamedTuple):
    """What the agent made of one observation."""

    observation: Any
    """With what the agent remembers of the episode added."""
    goal: Any
    waypoints: Floats
    subgoal: Floats
    steps_left: float
    action: np.ndarray
    stalled: bool
    problem: str | None


def row_of(batch: Any, rows: int | slice) -> Any:
    if isinstance(batch, Mapping):
        return {key: row_of(entry, rows) for key, entry in batch.items()}
    return np.asarray(batch[rows])


def played_tracks(agent: Any, episodes: Sequence[Episode]) -> list[Track]:
    """Return the episodes that `evaluate` kept."""
    tracks = []
    for episode in episodes:
        if (kept := episode.trajectory) is None:
            continue
        if (
            not isinstance(kept["observations"], Mapping)
            or _goal(agent, kept["observations"]) is None
        ):
            raise GASValueError(
                "These episodes hold no goal. Evaluate in the env without GASPlannerWrapper."
            )
        outcome = "reached in" if episode.success else f"{episode.cause} after"
        label = f"task {episode.task or 1}, seed {episode.seed}: {outcome} {episode.length} steps"
        tracks.append(Track(label, kept["observations"], kept["actions"]))
    return tracks


def logged_tracks(agent: Any, data: Dataset, count: int | None) -> list[Track]:
    """Return a log's first episodes, each with its last row as the goal."""
    model, observations, actions = agent._model, data.observations, data.actions
    if order := order_of(data.column_names, model.encoder.names, "columns", "observation"):
        observations = np.asarray(observations)[:, order]
    if order := order_of(data.action_names, model.action_names, "actions", "action"):
        actions = actions[:, order]
    tracks, ends = [], data.episode_ends[:count].tolist()
    for start, end in zip([0, *ends], ends, strict=False):
        rows, goal = slice(start, end), row_of(observations, end - 1)
        if model.goal_index and np.shape(goal) == model.goal_index.goals.shape[1:]:
            goal = model.encoder.entries(goal)  # Bare, it would pass for an achieved goal.
        poses = None if data.achieved_goals is None else data.achieved_goals[rows]
        label = f"rows {start} to {end - 1} of the log"
        tracks.append(Track(label, row_of(observations, rows), actions[rows][:-1], goal, poses))
    return tracks


def _goal(agent: Any, observation: Mapping[str, Any]) -> Any:
    return observation.get(agent._model.encoder.goal_key, observation.get("desired_goal"))


def replay(agent: Any, track: Track) -> Iterator[Decision]:
    """Take `predict`'s own step at each observation."""
    model, planner, memory = agent._model, agent.planner, Memory()
    # The history must hold the action that led to the next row, not the one that the agent chose.
    slots = model.slots(planner, agent.policy._player())._replace(acted=lambda kept, _: kept)
    for row in range(len(track.actions) + 1):
        observation, before = row_of(track.observations, row), memory.route
        goal = _goal(agent, observation) if track.goal is None else track.goal
        with planner._lock.held:
            actions, memory, seen, steering = step(slots, observation, goal, memory, row == 0)
            problem = None if steering.reachable(0) else steering.goal_problem(0)
            if problem is None and not planner._near_data(seen.states[0]):
                problem = OFF_THE_DATA
            route = steering.waypoints(0), steering.subgoal(0), steering.steps(0)
        if row < len(track.actions):
            if (logged := track.actions[row]).size != actions[0].size:
                raise GASValueError(
                    f"The recorded actions have {logged.size} values, but the agent's have "
                    f"{actions[0].size}. Give data like the one that it learned from."
                )
            history = model.encoder.acted(memory.history, np.reshape(logged, actions.shape))
            memory = memory._replace(history=history)
        stalled = _has_stalled(before, steering.memory)
        yield Decision(seen.observation, goal, *route, actions[0], stalled, problem)


def _has_stalled(before: PlannerState | None, after: PlannerState) -> bool:
    if before is None:
        return False
    old, new = (each.stalls[0][each.stalls[0, :, -1] >= 0] for each in (before, after))
    # A memory that is full of one stall stays the same, but a side-step still begins.
    turns_aside = before.detours[0] < 0 <= after.detours[0]
    return bool(len(new) and (turns_aside or not np.array_equal(old, new)))
