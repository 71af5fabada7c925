"""The compiled networks that act, against the torch networks that define them."""

import numpy as np
import pytest
import torch

from gas_gym import GASAgent, GASConfig
from gas_gym._kernels.lookup import Lookup
from gas_gym.acting.subgoals import directions_to
from gas_gym.networks.actor import Actor
from gas_gym.networks.inference import CompiledActor
from gas_gym.networks.tdr import TDR, to_direction
from gas_gym.preprocessing.encoding import Encoding


@pytest.mark.parametrize(
    ("encoding", "settings"),
    [
        (Encoding(2), {"tdr_width": 64, "policy_width": 32}),
        (
            Encoding(29, [3], [(8, 6.3), (1, 2.0)], [(0, [0, 2, -1])], [9]),
            {"tdr_width": 50, "policy_width": 77, "latent_size": 13},
        ),
        (Encoding(5), {"tdr_width": 33, "policy_width": 16, "depth": 1, "pull_back": False}),
    ],
)
def test_they_give_torchs_answer_whatever_the_batch(encoding, settings):
    config, generator = GASConfig(inputs="slow", arrival=2, **settings), torch.Generator()
    actor = Actor(TDR(encoding, config, generator), 3, config, generator)
    for tensor in actor.state_dict().values():
        tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
    states = torch.randn(75, encoding.size, generator=generator)
    states[:, 0].round_()
    directions = to_direction(torch.randn(75, actor.tdr.size, generator=generator), 2.0)
    fast = CompiledActor(actor)
    embedded = fast.tdr.run(states.numpy())
    outputs = fast.run(states.numpy(), directions.numpy(), embedded)
    np.testing.assert_allclose(embedded.points, actor.tdr.embed(states.numpy()), atol=2e-4)
    np.testing.assert_allclose(outputs, actor(states, directions).detach(), atol=5e-5)
    for rows in (slice(3, 4), slice(60, 73)):
        alone = fast.run(states[rows].numpy(), directions[rows].numpy())
        np.testing.assert_array_equal(alone, outputs[rows])


def test_the_policy_follows_changes_to_its_weights(agent_file):
    agent = GASAgent.load(agent_file)

    def action():
        return agent.predict([2.0, 1], goal=[2.0, 6], deterministic=True)[0]

    usual, weights = action(), agent.policy.parameters_to_vector()
    with torch.no_grad():
        agent.policy.actor.network.biases[-1].fill_(-99)
    assert action().max() < -0.99
    agent.policy.load_from_vector(weights)
    np.testing.assert_array_equal(action(), usual)


@pytest.mark.parametrize("arrival", [0.0, 2.0])
def test_directions(arrival):
    aims, points = np.random.default_rng(0).normal(size=(2, 5, 7)).astype(np.float32)
    aims[0] = points[0]
    wanted = to_direction(torch.from_numpy(aims - points), arrival)
    np.testing.assert_allclose(directions_to(aims, points, arrival), wanted, atol=1e-6)


@pytest.mark.parametrize("size", [2, 31])
def test_the_lookup_is_exact(size):
    sites, points = np.random.default_rng(0).normal(size=(2, 300, size)).astype(np.float32)
    gaps = np.linalg.norm(points[:, None] - sites, axis=-1)
    radius = np.median(gaps.min(axis=1))
    wanted = np.where(gaps.min(axis=1) <= radius, gaps.argmin(axis=1), -1)
    np.testing.assert_array_equal(Lookup.over(sites).nearest(points, radius)[0], wanted)
