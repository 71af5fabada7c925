"""Where views repeat exactly, an action takes each cell to one other, and tracking is exact."""

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.encoders.learned.tracking import Moves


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

    def moves(self) -> Moves:
        return Moves(self.choices.cpu().numpy(), self.successors.cpu().numpy())
