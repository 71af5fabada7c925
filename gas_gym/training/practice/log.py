"""The rows that practice has recorded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.dataset import Dataset
from gas_gym.data.rows import FAILURES, Rows, concatenate
from gas_gym.model import Model
from gas_gym.training.data import Stall

_ACHIEVED = "achieved_goal"


class Episode:
    """One that is under way."""

    def __init__(self, model: Model, observation: Any) -> None:
        self.layout, self.rows = model.layout, list[dict[str, np.ndarray]]()
        self.actions: list[np.ndarray] = []
        self.stalls: dict[int, Stall] = {}
        self._see(observation)

    def _see(self, observation: Any) -> None:
        row = {f"state.{key}": each for key, each in self.layout.entries(observation).items()}
        if isinstance(observation, Mapping) and np.ndim(observation.get(_ACHIEVED, 0)) == 1:
            row[_ACHIEVED] = observation[_ACHIEVED]
        self.rows.append({name: np.array(value) for name, value in row.items()})

    def add(self, action: np.ndarray, observation: Any) -> None:
        self.actions.append(np.array(action))
        self._see(observation)


class Log:
    """It is kept as named arrays, which a checkpoint can hold."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        self.parts = {name: [tensor.numpy()] for name, tensor in saved.items()}

    def __len__(self) -> int:
        return sum(map(len, self.parts.get("actions", ())))

    def add(self, episode: Episode, *, failed: bool = False) -> None:
        if not episode.actions:
            return
        count, rows = len(episode.rows), episode.rows
        new = {name: np.array([row[name] for row in rows]) for name in rows[0]}
        new["actions"] = np.array([*episode.actions, episode.actions[-1]])
        new["lengths"], new["failures"] = np.array([count]), np.arange(count) == count - failed
        if episode.stalls:
            aims, lasted = zip(*episode.stalls.values(), strict=True)
            new |= {"aims": np.array(aims), "lasted": np.array(lasted)}
            new["stalls"] = len(self) + np.array(list(episode.stalls))
        for name, array in new.items():
            self.parts.setdefault(name, []).append(array)

    def joined(self) -> dict[str, np.ndarray]:
        self.parts = {name: [np.concatenate(parts)] for name, parts in self.parts.items()}
        return {name: parts[0] for name, parts in self.parts.items()}

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in self.joined().items()}

    def stalls(self) -> dict[int, Stall]:
        found = self.joined()
        columns = (found.get(name, ()) for name in ("stalls", "aims", "lasted"))
        return {
            int(row): Stall(aim, bool(lasted)) for row, aim, lasted in zip(*columns, strict=True)
        }

    def dataset(self, model: Model) -> Dataset:
        found = self.joined()
        return Dataset(
            {key: found[f"state.{key}"] for key in model.layout.shapes},
            found["actions"],
            found["lengths"].cumsum(),
            achieved_goals=found.get(_ACHIEVED),
            action_space=model.actions.space,
            failures=found["failures"],
        )


def with_original(new: Dataset, original: Dataset | None) -> Dataset:
    """Return the episodes of both. Practice records no costs, so it has none."""
    if original is None:
        return new
    old, more = original._rows(), new._rows()
    has_goals = old.achieved_goals is not None and more.achieved_goals is not None
    both = concatenate(
        Rows(
            each.observations,
            each.actions.reshape(-1, *old.actions.shape[1:]),
            each.episode_ends,
            each.achieved_goals if has_goals else None,
            marks={mark: each.marks[mark] for mark in each.marks.keys() & {FAILURES}},
        )
        for each in (old, more)
    )
    return original._replace(
        observations=both.observations,
        actions=both.actions,
        episode_ends=both.episode_ends,
        achieved_goals=both.achieved_goals,
        costs=None,
        failures=both.marks.get(FAILURES),
    )
