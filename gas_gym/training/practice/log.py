"""The rows that practice has recorded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gas_gym.data.dataset import Dataset
from gas_gym.model import Model
from gas_gym.training_data import Stall

_ACHIEVED = "achieved_goal"


class Episode:
    """One that is under way."""

    def __init__(self, model: Model, observation: Any) -> None:
        self.encoder, self.rows = model.encoder, list[dict[str, np.ndarray]]()
        self.actions: list[np.ndarray] = []
        self.costs: list[float] = []
        self.stalls: dict[int, Stall] = {}
        self._see(observation)

    def _see(self, observation: Any) -> None:
        entries = self.encoder.entries(observation)
        for key, blank in self.encoder.blanks.items():
            entries[key] = np.where(blank, 0, entries[key])
        row = {f"state.{key}": each for key, each in entries.items()}
        if isinstance(observation, Mapping) and np.ndim(observation.get(_ACHIEVED, 0)) == 1:
            row[_ACHIEVED] = observation[_ACHIEVED]
        self.rows.append({name: np.array(value) for name, value in row.items()})

    def add(self, action: np.ndarray, observation: Any, cost: float | None) -> None:
        self.costs += [] if cost is None else [cost]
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
        if episode.costs:
            new["costs"] = np.array([*episode.costs, 0], np.float32)
        if episode.stalls:
            aims, lasted = zip(*episode.stalls.values(), strict=True)
            new |= {"aims": np.array(aims), "lasted": np.array(lasted)}
            new["stalls"] = len(self) + np.array(list(episode.stalls))
        for name, array in new.items():
            self.parts.setdefault(name, []).append(array)

    def joined(self) -> dict[str, np.ndarray]:
        self.parts = {name: [np.concatenate(parts)] for name, parts in self.parts.items()}
        return {name: parts[0] for name, parts in self.parts.items()}

    def stalls(self) -> dict[int, Stall]:
        found = self.joined()
        columns = (found.get(name, ()) for name in ("stalls", "aims", "lasted"))
        return {int(at): Stall(aim, bool(lasted)) for at, aim, lasted in zip(*columns, strict=True)}

    def dataset(self, model: Model) -> Dataset:
        found = self.joined()
        return Dataset(
            {key: found[f"state.{key}"] for key in model.encoder.shapes},
            found["actions"],
            found["lengths"].cumsum(),
            achieved_goals=found.get(_ACHIEVED),
            action_space=model.actions.space,
            ignore=model.encoder.ignored,
            costs=found.get("costs"),
            failures=found["failures"],
        )
