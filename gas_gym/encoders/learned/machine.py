"""Where views repeat exactly, an action takes each cell to one other, and tracking is exact."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.utils.types import Floats, Indices


class Machine(nn.Module):
    choices: Tensor
    """The actions of the data, each in a row."""
    successors: Tensor
    """For each choice and cell. One past the last cell, if the data never tries it."""

    def __init__(self, choices: int, size: int, cells: int) -> None:
        super().__init__()
        self.register_buffer("choices", torch.zeros(choices, size))
        self.register_buffer("successors", torch.full((choices, cells), cells))

    @classmethod
    def fit(cls, cells: Tensor, actions: np.ndarray, last_rows: Tensor) -> "Machine":
        rows = (torch.arange(len(cells)) < last_rows).nonzero()[:, 0]
        taken = torch.tensor(actions.reshape(len(cells), -1)).float()[rows]
        choices, chosen = taken.unique(dim=0, return_inverse=True)
        machine = cls(len(choices), choices.shape[1], int(cells.max()) + 1)
        machine.choices, machine.successors[chosen, cells[rows]] = choices, cells[rows + 1]
        return machine

    def _following(self, actions: Any) -> Indices:
        choices = self.choices.cpu().numpy()
        gaps = np.abs(np.reshape(actions, (-1, 1, choices.shape[1])) - choices).sum(axis=2)
        return self.successors.cpu().numpy()[gaps.argmin(axis=1)]

    def moved(self, beliefs: Floats, actions: Any) -> Floats:
        """Return the beliefs after these actions."""
        after = np.zeros((len(beliefs), beliefs.shape[1] + 1), np.float32)
        np.add.at(after, (np.arange(len(beliefs))[:, None], self._following(actions)), beliefs)
        return np.ascontiguousarray(after[:, :-1])

    def origin(self, features: Floats, actions: Any, looks: Floats) -> Floats:
        """Return a belief in the cell from which `actions` show these `features` for longest."""
        cells, agreed = np.arange(len(looks)), np.zeros(len(looks), int)
        going = np.arange(len(looks))
        for seen, following in zip(features, self._following(actions), strict=True):
            gaps = np.linalg.norm(looks[cells[going]] - seen, axis=1)
            going = going[gaps < 1]
            agreed[going] += 1
            cells[going] = following[cells[going]]
            going = going[cells[going] < len(looks)]
        return (agreed == agreed.max())[None].astype(np.float32)
