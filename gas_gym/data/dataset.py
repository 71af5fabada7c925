"""The Dataset: recorded episodes, in the one form that training reads."""

import hashlib
import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns, mapped, precision
from gas_gym.data.arrays import ActionSpace, Observations
from gas_gym.data.columns import Choice, Labels
from gas_gym.data.formats.minari import write_minari
from gas_gym.data.formats.npz import write_npz
from gas_gym.data.rows import COSTS, FAILURES, Rows
from gas_gym.errors import GASValueError
from gas_gym.utils.files import File
from gas_gym.utils.tolerance import Tolerance


class Dataset:
    """Episodes laid end to end, one row per state. `load_dataset` and `collect` make one.

    Arrays that already have the right dtype are shared with the caller, not copied: treat them
    as read-only. Two datasets are equal when their observations, actions, episodes, achieved
    goals and costs are; the other attributes depend on the source and do not count.

    Attributes:
        observations: float32 of shape (n_rows, ...), or a flat dict of such arrays with sorted
            keys. Images stay uint8, and large ones may be a read-only `np.memmap`, which raises
            once its file is rewritten. The goal is never part of it. An array whose motion
            float32 would round away stays float64.
        actions: float32 (n_rows, action_dim); int64 (n_rows,) when discrete; int64 (n_rows, k) for
            MultiDiscrete and MultiBinary. The last row of an episode has no successor, and its
            action is zero.
        episode_ends: int64 (n_episodes,), the row after each episode's last.
        achieved_goals: float (n_rows, goal_dim), the goal that each row meets, or None.
        goal_key: The key under which this data's env gives its goal.
        action_space: The env's action space, or None when the source has none.
        n_skipped: How many one-row episodes were left out for holding no transition.
        column_names: A name for each column of a flat observation, or None.
        action_names: A name for each column of an action, or None.
        ignore: The sorted columns to leave out of learning. They count through the state's
            entries in key order, each flattened, without the images.
        angles: The sorted columns that are angles, counted in the same way.
        costs: float32 (n_rows,), the cost of the step from each row, or None.
        failures: bool (n_rows,), whether the step from each row ended in failure, or None if none
            did. A mark on an episode's last row, which has no step, goes to the row before.
        tolerance: The env's own test of success, if `collect` could measure one, or None. Its
            `widths` say how far each value of an achieved goal may be off.
        period: The seconds that a step takes, or None if the source does not say.
        topics: How observations and actions were made from a bag's messages, as plain values
            that JSON can hold, or None.

    Example:
        >>> Dataset(np.arange(6.0), np.ones(6), episode_ends=[3, 4, 6])
        Dataset(2 episodes, 3 transitions, observations (1,), actions (1,), 1 skipped)
    """

    def __init__(
        self,
        observations: Any,
        actions: Any,
        episode_ends: Any,
        *,
        achieved_goals: Any = None,
        goal_key: str = "desired_goal",
        action_space: ActionSpace | None = None,
        n_skipped: int = 0,
        column_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        ignore: Choice = (),
        angles: Choice = (),
        costs: Any = None,
        failures: Any = None,
        tolerance: Tolerance | None = None,
        period: float | None = None,
        topics: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(goal_key, str):
            raise GASValueError(f"goal_key must be a string, not {goal_key!r}.")
        state = arrays.as_observations(observations, "observations", goal_key)
        if isinstance(state, dict) and list(state) == ["observation"]:
            state = state["observation"]
        for name, array in arrays.entries(state).items():
            arrays.check_finite(array, name)
        n_rows = len(arrays.first_entry(state))
        if n_rows == 0:
            raise GASValueError("The data is empty: 'observations' has no rows.")
        lengths = arrays.episode_lengths(episode_ends)
        if lengths.sum() != n_rows:
            raise GASValueError(f"'episode_ends' must finish at {n_rows}, the number of rows.")
        if lengths.max() == 1:
            raise GASValueError("The data holds no transition: each episode has only one row.")
        actions = arrays.as_numbers(actions, "actions")
        arrays.check_rows(actions, "actions", n_rows)
        actions = arrays.as_actions(actions, lengths.cumsum() - 1, action_space)
        if achieved_goals is not None:
            achieved_goals = arrays.as_goals(achieved_goals, "achieved_goals", n_rows)
            arrays.check_finite(achieved_goals, "achieved_goals")

        usable = lengths > 1
        kept = np.repeat(usable, lengths)
        rows = slice(None) if usable.all() else kept
        state = arrays.map_entries(state, lambda _, array: mapped.keep(array, kept))
        costs, failures = _marks(costs, failures, lengths)
        goals = None if achieved_goals is None else precision.settled(achieved_goals[rows])[0]
        self.observations = precision.settled(state)[0]
        self.actions: np.ndarray = actions[rows]
        self.episode_ends: np.ndarray = lengths[usable].cumsum()
        self.achieved_goals: np.ndarray | None = goals
        self.costs: np.ndarray | None = None if costs is None else costs[rows]
        self.failures: np.ndarray | None = None if failures is None else failures[rows]
        fits = tolerance and goals is not None and len(tolerance.widths) == goals.shape[1]
        self.tolerance = tolerance if fits else None
        self.period = columns.as_period(period)
        self.topics = columns.as_topics(topics)
        self.goal_key = goal_key
        self.action_space = action_space
        self.n_skipped = n_skipped + int((~usable).sum())

        width = None
        if column_names is not None:
            if isinstance(state, dict) or arrays.is_image(state):
                raise GASValueError("column_names is for flat observations, not a Dict or images.")
            width = state[0].size
        self.column_names = columns.as_names(column_names, "column_names", width)
        self.action_names = columns.as_names(action_names, "action_names", actions[0].size)
        self.ignore = columns.indices(ignore, "ignore", state, self.column_names)
        self.angles = columns.indices(angles, "angles", state, self.column_names)

    @property
    def observations(self) -> Observations:
        # np.asarray and torch read an array's memory without asking the array.
        mapped.check_unchanged(*arrays.entries(vars(self)["observations"]).values())
        return vars(self)["observations"]

    @observations.setter
    def observations(self, state: Observations) -> None:
        vars(self)["observations"] = state

    @property
    def n_rows(self) -> int:
        return len(self.actions)

    @property
    def n_episodes(self) -> int:
        return len(self.episode_ends)

    @property
    def n_transitions(self) -> int:
        return self.n_rows - self.n_episodes

    @cached_property
    def fingerprint(self) -> str:
        """A hex digest of the content that `==` compares."""
        content = arrays.entries(self.observations)
        names = "actions", "episode_ends", "achieved_goals", "costs"
        content |= {name: array for name in names if (array := getattr(self, name)) is not None}
        digest = hashlib.sha256()
        for name, array in content.items():
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            for block in mapped.blocks(array):
                digest.update(block.data)
        return digest.hexdigest()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Dataset):
            return NotImplemented
        return self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        parts = [
            f"{self.n_episodes:,} episodes",
            f"{self.n_transitions:,} transitions",
            f"observations {arrays.row_shapes(self.observations)}",
            f"actions {self.actions.shape[1:] or 'discrete'}",
        ]
        if self.achieved_goals is not None:
            parts.append(f"achieved goals {self.achieved_goals.shape[1:]}")
        if self.costs is not None:
            parts.append("costs")
        if self.failures is not None:
            parts.append(f"{self.failures.sum():,} failures")
        if self.n_skipped:
            parts.append(f"{self.n_skipped:,} skipped")
        return f"Dataset({', '.join(parts)})"

    def summary(self) -> dict[str, Any]:
        """Return counts, shapes and ranges as plain values that JSON can hold."""
        lengths = np.diff(self.episode_ends, prepend=0) - 1
        goals, labels = self.achieved_goals, self._labels(self.column_names).names()
        return {
            "n_episodes": self.n_episodes,
            "n_transitions": self.n_transitions,
            "n_rows": self.n_rows,
            "n_skipped": self.n_skipped,
            "episode_steps": {
                "min": int(lengths.min()),
                "median": float(np.median(lengths)),
                "max": int(lengths.max()),
            },
            "observations": arrays.map_entries(self.observations, lambda _, each: _describe(each)),
            "actions": _describe(self._rows().taken()),
            "action_space": None if self.action_space is None else str(self.action_space),
            "achieved_goals": None if goals is None else _describe(goals),
            "goal_key": self.goal_key,
            **({} if self.period is None else {"period": self.period}),
            **({} if self.costs is None else {"costs": _describe(self.costs)}),
            **({} if self.failures is None else {"n_failures": int(self.failures.sum())}),
            **{key: list(names) for key, names in labels.items() if names},
            "fingerprint": self.fingerprint,
        }

    def save(self, path: File) -> None:
        """Write an .npz, atomically or to a stream. OGBench reads it if observations are flat."""
        write_npz(self._rows(), path)

    def save_minari(self, dataset_id: str) -> None:
        """Add this data to the local Minari datasets, under an id such as "lab/walks-v0"."""
        write_minari(self._rows(), dataset_id)

    def _rows(self) -> Rows:
        data = self.observations, self.actions, self.episode_ends, self.achieved_goals
        both = {COSTS: self.costs, FAILURES: self.failures}
        marks = {mark: values for mark, values in both.items() if values is not None}
        about = self.goal_key, self.action_space, self.n_skipped, self._labels()
        return Rows(*data, *about, is_saved=True, marks=marks)

    def _labels(self, names: Sequence[str] | None = None) -> Labels:
        """Return the labels, with the marked columns under `names`, or under their default ones."""
        marked = self.ignore, self.angles
        known = names or (columns.default_names(self.observations) if any(marked) else ())
        ignore, angles = (tuple(known[index] for index in each) for each in marked)
        about = self.tolerance, self.period, self.topics
        return Labels(self.column_names, self.action_names, ignore, angles, *about)

    def _replace(self, **changes: Any) -> "Dataset":
        """Return a copy with some of the constructor's arguments changed. Arrays are shared."""
        kept = {name: getattr(self, name) for name in inspect.signature(Dataset).parameters}
        return Dataset(**kept | changes)


def _marks(costs: Any, failures: Any, lengths: np.ndarray) -> tuple[Any, Any]:
    """Return the costs and the failures as new arrays, with none on a last row."""
    lasts = lengths.cumsum() - 1
    if costs is not None:
        costs = arrays.as_mark(costs, "costs", lasts[-1] + 1)
        costs[lasts] = 0
        if len(bad := np.flatnonzero(~np.isfinite(costs))):
            raise GASValueError(f"The cost of row {bad[0]} is {costs[bad[0]]}. Give finite costs.")
    if failures is not None:
        failures = np.nan_to_num(arrays.as_mark(failures, "failures", lasts[-1] + 1)) != 0
        failures[lasts[lengths > 1] - 1] |= failures[lasts[lengths > 1]]
        failures[lasts] = False
    return costs, failures if failures is not None and failures.any() else None


def _describe(array: np.ndarray) -> dict[str, Any]:
    low = high = array.flat[0]
    for block in mapped.blocks(array):
        low, high = min(low, block.min()), max(high, block.max())
        if array.dtype == np.uint8 and (low, high) == (0, 255):
            break
    ends = {"min": low.item(), "max": high.item()}
    return {"shape": list(array.shape[1:]), "dtype": str(array.dtype), **ends}
