"""Each loss against values and gradients worked out on paper."""

import numpy as np
import pytest
import torch
from pytest import approx

from gas_gym.paper import ddpg_bc as losses
from gas_gym.paper.tdr import latent_distance, stretch_loss, tdr_loss
from gas_gym.preprocessing.actions import ActionScale


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def flat_gradient(tensor):
    return tensor.grad.flatten().tolist()


def test_distance_is_euclidean_and_its_gradient_is_the_unit_vector():
    a = leaf([3.0, 4.0])
    distance = latent_distance(a, torch.zeros(2))
    distance.backward()
    assert distance.item() == 5
    assert flat_gradient(a) == approx([0.6, 0.8])


def test_distance_to_itself_is_held_above_zero_with_no_gradient():
    a = leaf([1.0, 2.0])
    distance = latent_distance(a, a.detach())
    distance.backward()
    assert distance.item() == approx(1e-3)
    assert flat_gradient(a) == [0, 0]


def test_tdr_loss_shares_its_sign_between_encoders_and_stops_at_the_goal():
    # Row 0: backups are -2 and -4; the lower, less the mean V of -3.5, is negative. So both get
    #        weight 0.1, although the first encoder's own error (+1) is positive. Errors: 1, -2.
    # Row 1: backups are -2 and -2, against a mean V of -5: weight 0.9. Errors: 2, 3.
    # Row 2: at the goal, so the backup is 0: weight 0.9. Errors: 1, 2.
    distance = leaf([[3.0, 4.0, 1.0], [2.0, 5.0, 2.0]])
    target = leaf([[3.0, 5.0, 1.0], [4.0, 5.0, 1.0]])
    target_next = leaf([[2.0, 2.0, 9.0], [6.0, 2.0, 9.0]])
    at_goal = torch.tensor([False, False, True])
    loss = tdr_loss(distance, target, target_next, at_goal, discount=0.5, expectile=0.9)
    loss.backward()
    assert loss.item() == approx((0.1 * (1 + 4) + 0.9 * (4 + 9) + 0.9 * (1 + 4)) / 3)
    assert flat_gradient(distance) == approx([2 * g / 3 for g in (0.1, 1.8, 0.9, -0.2, 2.7, 1.8)])
    assert target.grad is None and target_next.grad is None


def test_stretch_loss_charges_only_for_the_length_beyond_one():
    steps = leaf([[0.5, 3.0]])
    loss = stretch_loss(steps)
    loss.backward()
    assert loss.item() == 2
    assert flat_gradient(steps) == [0, 2]


def test_value_loss_tracks_the_lower_critic():
    value, q = leaf([1.0, 4.0]), leaf([[3.0, 9.0], [5.0, 3.0]])
    loss = losses.value_loss(value, q, expectile=0.7)  # Errors: 2 and -1.
    loss.backward()
    assert loss.item() == approx((0.7 * 4 + 0.3 * 1) / 2)
    assert flat_gradient(value) == approx([-1.4, 0.3])
    assert q.grad is None


def test_critic_loss_bootstraps_from_the_next_value():
    q, next_value = leaf([[1.0, 2.0], [3.0, 0.0]]), leaf([2.0, 4.0])
    loss = losses.critic_loss(q, torch.tensor([1.0, -1.0]), next_value, discount=0.5)  # To 2, 1.
    loss.backward()
    assert loss.item() == approx(2)
    assert flat_gradient(q) == approx([-1, 1, 1, -1])
    assert next_value.grad is None


@pytest.mark.parametrize(("scale", "divisor"), [(None, 3.0), (torch.tensor(0.5), 0.5)])
def test_ddpg_bc_loss_holds_its_scale_constant(scale, divisor):
    q, mean = leaf([[2.0, -1.0], [3.0, -4.0]]), leaf([[1.0, 1.0], [0.0, 2.0]])
    cloning = ActionScale.fit(np.eye(2), None).cloning_loss(mean, torch.zeros(2, 2))
    loss = losses.ddpg_bc_loss(q, cloning, alpha=0.5, scale=scale)  # Lowest Q: 2, -4.
    loss.backward()
    assert cloning.tolist() == [1, 2]
    assert loss.item() == approx(0.75 + 1 / divisor)
    assert flat_gradient(q) == approx([-0.5 / divisor, 0, 0, -0.5 / divisor])
    assert flat_gradient(mean) == approx([0.25, 0.25, 0, 0.5])
