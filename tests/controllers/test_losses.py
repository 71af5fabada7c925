"""The controllers' losses against values and gradients worked out on paper."""

from functools import partial
from math import log
from types import SimpleNamespace

import numpy as np
import torch
from pytest import approx
from torch import nn

from gas_gym.controllers.chunks.actor import ChunkActor
from gas_gym.controllers.chunks.trainer import ChunkTrainer
from gas_gym.controllers.odometry import HeadingMLP, HeadingTrainer, OdometryTrainer
from gas_gym.controllers.risk import _RiskTrainer, _SaferActorTrainer
from gas_gym.networks.fused import unfused
from gas_gym.preprocessing.actions import ActionScale
from tests.worked import Linear, losses_of, trainer_of

ONE_VALUE = ActionScale.fit(np.array([[-1.0], [1.0]]), None)
# The flow gives (2, 0) and (0, 3), so its errors are (1, -1) at weight 1 and (0, 2) at weight 5.
FLOW_BATCH = [[1.0, 0], [0, 3]], [[1.0, 1], [0, 1]], [[1.0], [5]]


def flow(**more):
    return SimpleNamespace(network=Linear([[2, 0], [0, 1]]), **more)


def test_the_flow_loss_weighs_each_rows_squared_error():
    actor = flow(samples=1)
    losses = losses_of(trainer_of(ChunkTrainer, actor=actor), *FLOW_BATCH)
    assert losses == approx({"actor_loss": (1 + 1 + 5 * 4) / 4})
    assert actor.network.slope == approx([2 / 4, 2 * (-1 + 5 * 2) / 4])


def test_the_flow_learns_on_the_line_from_noise_to_the_chunk(monkeypatch):
    # The draws pick steps 0, 2 and 4 of 5. The noise is 1, and the chunk is 6.
    drawn = {"uniform": torch.tensor([0.1, 0.5, 0.99]), "normal": torch.ones(3, 1)}
    for name, values in drawn.items():
        monkeypatch.setattr(f"gas_gym.controllers.chunks.trainer.{name}", lambda *_, v=values: v)
    actor = SimpleNamespace(flow_inputs=partial(ChunkActor.flow_inputs, None))
    given, chunks = torch.full((3, 1), 9.0), torch.full((3, 1), 6.0)
    inputs, targets, weights = trainer_of(ChunkTrainer, actor=actor).noised(given, chunks, None)
    wanted = [[9, 1, 2, 0, 0, 0, 0], [9, 3, 0, 0, 2, 0, 0], [9, 5, 0, 0, 0, 0, 2]]
    np.testing.assert_allclose(inputs, wanted, rtol=1e-6)
    assert targets.flatten().tolist() == [6, 6, 6]
    assert weights.flatten().tolist() == approx([1, 5 / 3, 5])


def test_a_chunks_critic_predicts_its_outcome_and_bootstraps_the_time_left():
    # Outcomes err by 0.02, inside the quadratic band of 0.05, and by 1, outside it.
    # Backups are 0.2 + 0.8 * 0.5 and, at the subgoal, 0.3. Values err by -0.1 and -0.2.
    critics, target = {"outcome": Linear([[1]]), "value": Linear([[1]])}, Linear([[0.5]])
    trainer = trainer_of(ChunkTrainer, actor=flow(samples=2, critics=critics), target=target)
    taken, change, here, there = [[1.02], [3]], [[1.0], [2]], [[0.5], [0.1]], [[1.0], [9]]
    losses = losses_of(trainer, *FLOW_BATCH, taken, change, here, there, [0.2, 0.3], [0.8, 0])
    wanted = {"actor_loss": 5.5, "outcome_loss": (0.004 + 0.975) / 2, "value_loss": 0.025}
    assert losses == approx(wanted)
    assert critics["outcome"].slope == approx([(0.4 + 1) / 2])
    assert critics["value"].slope == approx([-0.3]) and target.slope is None


def risk_trainer(states, critic, **parts):
    """Its networks see each state as 2 * (state - 1)."""
    actor = SimpleNamespace(tdr=SimpleNamespace(encoding=nn.Identity()), shift=1, scale=2)
    data = SimpleNamespace(states=torch.tensor(states), actions=torch.tensor([[1.0], [-1], [0]]))
    networks = {"critic": critic, "value": Linear([[1]])}
    return trainer_of(
        _RiskTrainer, actor=actor, actions=ONE_VALUE, data=data, parts=networks, **parts
    )


def test_risk_is_sure_at_a_failure_and_a_states_is_that_of_its_safer_actions():
    # As probabilities:  value  target  critic  backup        weight
    # Row 0              1/2    3/4     3/4     0.95 * 3/4    0.2, as the action is the riskier
    # Row 1, a failure   3/4    1/4     1/2     1             0.8
    odds = log(3)
    states, target = [[1.0], [1 + odds / 2], [1 - odds / 2]], Linear([[0], [odds]])
    failed = torch.tensor([0.0, 1, 0])
    trainer = risk_trainer(states, Linear([[1], [odds]]), target=target, failed=failed)
    assert losses_of(trainer, [0, 1]) == approx(
        {
            "risk_loss": (0.7125 * log(4 / 3) + 0.2875 * log(4) + log(2)) / 2,
            "value_loss": (0.2 * log(2) + 0.8 * (0.25 * log(4 / 3) + 0.75 * log(4))) / 2,
        }
    )
    assert trainer.parts["critic"].slope == approx([(0.75 - 0.7125 + 0.5 - 1) / 2])
    assert trainer.parts["value"].slope == approx([(0.2 * -0.25 + 0.8 * 0.5) / 2])
    assert target.slope is None


def test_the_safer_actor_pays_for_risk_for_drift_and_for_passing_its_limit():
    # The old actor gives 0.25 and 1.5, which is taken as 1. The new gives 0.5 and 1.75, taken as
    # 0.5 and 1, at which failure has the probabilities 1/2 and 3/4.
    odds, old, new = log(3), Linear([[1]]), Linear([[1]], 0.25)
    critic = Linear([[0], [2 * odds]], -odds)
    policy = SimpleNamespace(
        actor=SimpleNamespace(network=old), actions=ONE_VALUE, features=lambda _, moves: moves
    )
    parts = {"policy": policy, "risk": risk_trainer([[1.0], [1]], critic)}
    trainer = trainer_of(_SaferActorTrainer, actor=SimpleNamespace(network=new), **parts)
    assert losses_of(trainer, [0, 1], [[0.25], [1.5]]) == approx(
        {
            "risk_loss": 5 * (log(2) + log(4)) / 2,
            "drift_loss": (0.25**2 + 0.75**2) / 2,
            "limit_loss": 5 * 0.75**2 / 2,
        }
    )
    assert new.slope == approx([5 * odds * (1 / 2 + 3 / 4) + (0.25 + 0.75) + 5 * 0.75])
    assert old.slope is None and critic.slope is None


def test_a_step_in_psi_is_the_bodys_move_times_its_effect_at_the_place():
    # At place p, a move m goes p * (m0, m1 + m3) in ψ: (1, 2) and (0, 8). Errors: (0, 2), (-3, 4).
    odometer, effect = Linear(np.eye(4)), Linear([[1, 0, 0, 0, 0, 1, 0, 1]])
    trainer = trainer_of(OdometryTrainer, odometer=odometer, effect=effect)
    losses = losses_of(trainer, [[1.0, 2, 0, 0], [0, 1, 0, 3]], [[1.0], [2]], [[1.0, 0], [3, 4]])
    assert losses == approx({"odometry_loss": (4 + 25) / 2})
    assert odometer.slope == approx([-6, 10, 0, 10])
    assert effect.slope == approx([0, -3, 0, -9, 2, 8, 0, 12])


def test_the_gait_clones_blind_to_place_and_the_heading_network_learns_apart():
    # The gait is body + 3 * heading: 2.5 and -1, against 0.5 and 0 in rows 2 and 0.
    # The heading is its one bearing: 2 and 0, against 1 and 3.
    network = HeadingMLP(2, 2, 1, [1], torch.Generator(), layer_norm=False)
    network.heading_network = Linear([[3], [3]])
    network.body[1] = network.bearings[0] = 0
    nn.init.ones_(network.weights[0])
    data = SimpleNamespace(actions=torch.tensor([[0.0], [9], [0.5]]))
    actor = SimpleNamespace(network=network)
    trainer = trainer_of(HeadingTrainer, actor=actor, actions=ONE_VALUE, data=data)
    inputs, followed, features = [[1.0, 7], [2, 7]], [[0.5], [-1]], [[7.0, 2], [7, 0]]
    with unfused():  # It has no hidden layer to fuse.
        losses = losses_of(trainer, [2, 0], inputs, followed, features, [[1.0], [3]])
    assert losses == approx({"actor_loss": (4 + 1) / 2 / 2, "heading_loss": (1 + 9) / 2})
    assert network.biases[0].grad.item() == approx((2 - 1) / 2)
    assert network.heading_network.slope == approx([(1 - 3) / 3])
