"""Parts with known weights, for checking a loss against numbers that were worked out on paper."""

import torch
from torch import nn


class Linear(nn.Module):
    """Stands in for a `StackedMLP` of one member. `weight` has a row for each input."""

    def __init__(self, weight, bias=0.0):
        super().__init__()
        self.weight = torch.as_tensor(weight, dtype=torch.float32)
        self.bias = nn.Parameter(torch.full(self.weight.shape[1:], float(bias)))

    def forward(self, inputs, hidden_dtype=None, *, frozen=False):
        return (inputs @ self.weight + (self.bias.detach() if frozen else self.bias))[None]

    @property
    def slope(self):
        """The gradient of the bias, which is that of the outputs summed over the rows."""
        return None if self.bias.grad is None else self.bias.grad.tolist()


def trainer_of(kind, **parts):
    """Return a trainer that has only the parts that its losses read."""
    trainer = object.__new__(kind)
    vars(trainer).update(parts, hidden_dtype=torch.float32)
    return trainer


def losses_of(trainer, *batch):
    """Return each loss as a number, and leave the gradient of their sum in the networks."""
    losses = trainer.compute_losses(*map(torch.tensor, batch))
    sum(losses.values()).backward()
    return {name: loss.item() for name, loss in losses.items()}
