import pytest
import torch

from gas_gym.networks import fused
from gas_gym.networks.mlp import StackedMLP


def outputs_and_gradients(network, inputs, dtype):
    inputs = inputs.clone().requires_grad_()
    outputs = network(inputs, dtype)
    return [outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *network.parameters()])]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 4e-2)])
@pytest.mark.parametrize(("members", "hidden", "norm"), [(2, [40, 33], True), (1, [24], False)])
def test_the_fused_network_is_torchs_own(members, hidden, norm, dtype, tolerance, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    network = StackedMLP(members, [5, *hidden, 3], generator, layer_norm=norm, spread=3.0)
    for each in (*network.norm_gains, *network.norm_shifts):
        each.data += 0.3 * torch.randn(each.shape, generator=generator)
    inputs = 2 * torch.randn(64, 5, generator=generator)
    assert fused.suits(inputs)
    quick = outputs_and_gradients(network, inputs, dtype)
    monkeypatch.setattr(fused, "suits", lambda _: False)
    for ours, torchs in zip(
        quick, outputs_and_gradients(network, inputs, torch.float32), strict=True
    ):
        assert (ours - torchs).norm() < tolerance * torchs.norm()


def test_a_nan_is_not_lost_in_the_fused_network():
    network = StackedMLP(1, [2, 16, 16, 1], torch.Generator().manual_seed(0), layer_norm=True)
    assert network(torch.tensor([[float("nan"), 0.0]])).isnan().all()
