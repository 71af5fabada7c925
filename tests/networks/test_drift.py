"""The loss that holds a fine-tuned network to what it did, against values worked out on paper."""

import torch
from pytest import approx
from torch import nn

from gas_gym import GASConfig
from gas_gym.networks.trainer import Held, Trainer, drift_loss
from tests.worked import Linear


def test_drift_sums_over_a_rows_values_and_averages_over_members_and_rows():
    outputs = torch.tensor([[[4.0, 5], [1, 1]], [[1, 2], [0, 2]]], requires_grad=True)
    loss = drift_loss(outputs, torch.ones(2, 2, 2))
    loss.backward()
    assert loss.item() == (25 + 0 + 1 + 2) / 4
    assert outputs.grad.flatten().tolist() == [1.5, 2, 0, 0, 0, 0.5, -0.5, 0.5]


class Shrinking(Trainer):
    def sample(self, shape, generator):
        raise NotImplementedError

    def compute_losses(self, inputs):
        return {"own_loss": self.networks[0](inputs).mean()}


def test_an_update_adds_each_held_networks_drift_at_the_drawn_rows_by_its_weight():
    # At rows 2 and 0, the first network gives 6 and 2 for 3 and 1, the second 3 and 1 for 3 and 5.
    first, second = networks = nn.ModuleList([Linear([[2]]), Linear([[1]])])
    config = GASConfig(precision="float32")
    trainer = Shrinking(networks, nn.Module(), config, steps=1, seed=0, device=torch.device("cpu"))
    inputs = torch.tensor([[1.0], [2], [3]])
    trainer.held = [
        Held(first, inputs, torch.tensor([[[1.0], [99], [3]]])),
        Held(second, inputs, torch.tensor([[[5.0], [99], [3]]]), 0.25),
    ]
    slopes = []
    trainer.optimizer.register_step_pre_hook(lambda *_: slopes.extend(first.slope + second.slope))
    losses = trainer.update(torch.tensor([[4.0], [6]]), torch.tensor([2, 0]))
    assert losses == approx({"own_loss": 10, "hold_loss": (9 + 1) / 2 + 0.25 * 16 / 2})
    assert slopes == approx([1 + (3 + 1), 0.25 * -4])
