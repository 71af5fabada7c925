"""Real observations for the graph's nodes, where a state cannot be turned back into one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gas_gym._kernels.neighbours import nearest
from gas_gym.utils.types import Floats, Shape

if TYPE_CHECKING:
    from gas_gym.saving.reader import Reader


class Album(NamedTuple):
    states: Floats
    entries: Mapping[str, np.ndarray]
    """Laid out as in the data, with a row for each of `states`."""

    @classmethod
    def of(
        cls, wanted: Floats, states: Floats, entries: Mapping[str, Any], earlier: "Album | None"
    ) -> "Album":
        """Pick the rows of the data that have the `wanted` states."""
        alike = np.flatnonzero(np.isin(states[:, 0], wanted[:, 0]))
        rows = alike[nearest(wanted, states[alike, : wanted.shape[1]])[0]]
        picked = {key: np.asarray(entry[rows]) for key, entry in entries.items()}
        if earlier is None:
            return cls(wanted, picked)
        joined = {key: np.concatenate([earlier.entries[key], picked[key]]) for key in picked}
        return cls(np.concatenate([earlier.states, wanted]), joined)

    @classmethod
    def read(cls, reader: "Reader", size: int, shapes: Mapping[str, Shape], dtype: Any) -> "Album":
        states = reader.take("album.states", (None, size))
        entries = {
            key: reader.take(f"album.{index}", (max(len(states), 1), *shape), dtype)
            for index, (key, shape) in enumerate(shapes.items())
        }
        return cls(states, entries)

    def arrays(self) -> dict[str, np.ndarray]:
        numbered = enumerate(self.entries.values())
        return {"album.states": self.states} | {f"album.{n}": entry for n, entry in numbered}

    def nearest(self, states: Floats) -> dict[str, np.ndarray]:
        """Return a copy of the entries whose states are nearest to `states`, shape (..., size)."""
        rows = np.array(states, np.float32).reshape(-1, self.states.shape[1])
        found = nearest(rows, self.states)[0].reshape(states.shape[:-1])
        return {key: np.array(entry[found]) for key, entry in self.entries.items()}
