"""In `paper` mode, each fast path gives the answer of the plain baseline in benchmarks/."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.plain import graph as plain_graph
from benchmarks.plain import learning
from benchmarks.plain.networks import copy_weights
from benchmarks.speed import synthetic
from gas_gym import Dataset, GASAgent
from gas_gym.paper.clustering import join_nearby
from gas_gym.paper.ddpg_bc import PolicyTrainer
from gas_gym.paper.tdr import TDRTrainer
from gas_gym.paper.te_filter import subgoal_rows, temporal_efficiency
from gas_gym.routes.following import NearbyRoutes
from gas_gym.routes.places.base import graph_over
from tests.rooms import UNHEALTHY, routes_to

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

UPDATES = 5
SMALL = synthetic.PAPER.replace(
    tdr_width=32, policy_width=32, critic_width=32, tdr_steps=UPDATES, policy_steps=UPDATES
)
# Fast enough for a wrong gradient or a wrong slow copy to show within a few updates.
EAGER = SMALL.replace(batch_size=64, learning_rate=3e-3, target_rate=0.3, tdr_expectile=0.9)


@pytest.fixture(scope="module")
def data():
    data = synthetic.dataset(6000, area=0.05)
    # Large inputs would switch units off, and Adam turns such a unit's rounding into whole steps.
    return Dataset(data.observations / 5, data.actions, data.episode_ends)


@pytest.fixture(autouse=True)
def adam_that_ignores_rounding(monkeypatch):
    """With its usual epsilon, Adam turns a gradient that is only rounding into a whole step."""
    monkeypatch.setattr(torch.optim, "Adam", partial(torch.optim.Adam, eps=1e-5))


@pytest.fixture(scope="module")
def twins(data):
    agent = synthetic.with_stretched_psi(data, SMALL, 300, device="cpu").learn()
    return agent, synthetic.plain_twin(agent)


def watched(kind, learn, monkeypatch):
    """Run `learn`, and return its trainer, the weights that it began with, and its batches."""
    seen, sample = [], kind.sample

    def watch(trainer, *arguments):
        block = sample(trainer, *arguments)
        seen.append((trainer, deepcopy(trainer.state()), [each.numpy().copy() for each in block]))
        return block

    monkeypatch.setattr(kind, "sample", watch)
    learn()
    ((trainer, first_weights, block),) = seen
    return trainer, first_weights, list(zip(*block, strict=True))[:UPDATES]


def assert_same_updates(plain, stacks, trainer, first_weights, batches):
    members = [(net, name, index) for name in stacks for index, net in enumerate(stacks[name])]
    for network, name, index in members:
        copy_weights(network, first_weights, name, index)
    for batch in batches:
        losses = {name: float(loss) for name, loss in plain.update(*batch).items()}
    assert trainer.losses == pytest.approx(losses, rel=1e-3)
    for network, name, index in members:
        ours = deepcopy(network)
        copy_weights(ours, trainer.state(), name, index)
        # ψ's last shifts cancel in every distance, so Adam moves them by rounding errors alone.
        count = -3 if isinstance(plain, learning.TDR) else None
        pairs = list(zip(ours.parameters(), network.parameters(), strict=True))
        for got, wanted in pairs[:count] + pairs[-2:-1]:
            assert (got - wanted).abs().max() <= 2e-4


def test_tdr_updates(data, monkeypatch):
    agent = GASAgent(data, EAGER, seed=0, device="cpu")
    trainer, first_weights, batches = watched(TDRTrainer, agent.learn_tdr, monkeypatch)
    plain = learning.TDR(data.observations, data.episode_ends, EAGER)
    stacks = {"networks.network.": plain.encoders, "target.network.": plain.targets}
    assert_same_updates(plain, stacks, trainer, first_weights, [each[:2] for each in batches])


def test_policy_updates(data, monkeypatch):
    agent = synthetic.with_stretched_psi(data, EAGER, 300, device="cpu").build_graph()
    run = watched(PolicyTrainer, lambda: agent.learn_policy(policy_steps=UPDATES), monkeypatch)
    states, ends = data.observations, data.episode_ends
    points = agent.planner.embed(states)
    subgoals = plain_graph.subgoal_rows(points, ends, EAGER.horizon)
    plain = learning.Policy(states, data.actions, ends, points, subgoals, EAGER)
    stacks = {
        "networks.actor.": [plain.actor],
        "networks.value.": [plain.value],
        "networks.critics.": plain.critics,
        "target.": plain.targets,
    }
    assert_same_updates(plain, stacks, *run)
    assert all((cloned == rows).all() for cloned, _, rows, _ in run[2])
    # Each side's training moves end at a later row of the episode, no later than the subgoal.
    for rows, moves, *_ in (run[2][0], plain.sample()):
        for row, move in zip(rows, moves, strict=True):
            ahead = points[row + 1 : subgoals[row] + 1] - points[row]
            assert np.abs(ahead - move).max(axis=1).min() < 1e-3


@pytest.mark.parametrize("area", [0.05, 3], ids=["dense", "in pieces"])
def test_graph(area):
    points, ends = synthetic.embeddings(6000, area), synthetic.episode_ends(6000)
    wanted_rows, nodes, edges = plain_graph.build_graph(points, ends, 8.0, 0.99)
    subgoals = subgoal_rows(points, ends, 8.0)
    np.testing.assert_array_equal(subgoals, wanted_rows)
    efficiency = temporal_efficiency(points, ends, subgoals, 8)
    wanted = plain_graph.temporal_efficiency(points, ends, subgoals, 8)
    np.testing.assert_allclose(efficiency.clip(max=1), wanted, atol=1e-5)
    graph = graph_over(points, points, ends, np.flatnonzero(efficiency >= 0.99), 8.0, join_nearby)
    np.testing.assert_allclose(graph.nodes, nodes, atol=1e-4)
    weights = dict(zip(map(tuple, graph.edges.tolist()), graph.weights, strict=True))
    wanted = {(a, b): weight for a, b, weight in edges.to_directed().edges(data="weight")}
    assert weights == pytest.approx(wanted, rel=1e-4)


def test_costs_to_a_goal(data, twins):
    agent, plain = twins
    for goal in data.observations[::1500]:
        plain.set_goal(goal)
        routes = routes_to(agent.planner.embed(goal[None]), agent._model.graph, 8.0, NearbyRoutes)
        np.testing.assert_allclose(routes.costs, plain.costs[:-1], rtol=1e-4, atol=1e-3)


def test_off_the_graph_the_last_path_is_kept(data, twins):
    agent, plain = twins
    start, goal = data.observations[0], data.observations[-1]
    lost = data.observations[3000] + 30
    point = agent.planner.embed(lost[None])
    assert np.linalg.norm(agent._model.graph.nodes - point, axis=1).min() > SMALL.horizon
    plain.set_goal(goal)
    plain.predict(start)
    state = agent.predict(start, goal=goal)[1]._replace(points=point)  # As if it had walked there.
    kept, afresh = (agent.predict(lost, s, deterministic=True, goal=goal)[0] for s in (state, None))
    np.testing.assert_allclose(kept, plain.predict(lost), atol=1e-5)
    assert not np.allclose(kept, afresh, atol=1e-5)


def test_actions_alone_and_in_a_batch(data, twins):
    agent, plain = twins
    walks = data.observations.reshape(-1, synthetic.EPISODE_ROWS, synthetic.STATE_SIZE)[:6, :60]
    # Some walks pass their goals, and so hand over to them for good.
    goals = np.concatenate([walks[:3, 30] + np.float32(1e-3), data.observations[-1:-1500:-500]])
    wanted, handed_over = [], []
    for walk, goal in zip(walks, goals, strict=True):
        plain.set_goal(goal)
        wanted.append([plain.predict(observation) for observation in walk])
        handed_over.append(plain.handed_over)
    assert any(handed_over) and not all(handed_over)

    def act(observations, goal):
        state = None
        for observation in observations:
            action, state = agent.predict(observation, state, deterministic=True, goal=goal)
            yield action

    alone = [list(act(walk, goal)) for walk, goal in zip(walks, goals, strict=True)]
    np.testing.assert_allclose(alone, wanted, atol=1e-4)
    together = np.stack(list(act(walks.swapaxes(0, 1), goals)), axis=1)
    np.testing.assert_allclose(together, wanted, atol=1e-4)
