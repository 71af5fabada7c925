import mujoco
import numpy as np
import pytest
import torch

from gas_gym import GASAgent
from gas_gym.preprocessing.encoding import Encoding
from tests.rooms import INSTANT, QUICK, UNHEALTHY

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def quaternion(angles):
    """A turn about a tilted axis, after one input that is only noise."""
    half = np.asarray(angles)[..., None] / 2
    noise = np.random.default_rng(0).normal(size=half.shape)
    return np.concatenate([noise, np.cos(half), np.sin(half) * [2 / 3, 1 / 3, 2 / 3]], axis=-1)


def dial(observe):
    """Short random turns, which together wind from -200 degrees to 200."""
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (600, 12, 1))
    angles = random.uniform(-3.3, 3.3, (600, 1)) + 0.15 * (actions.cumsum(axis=1) - actions)[..., 0]
    return [
        {"observations": o, "actions": a} for o, a in zip(observe(angles), actions, strict=True)
    ]


def test_the_matrix_is_mujocos():
    state, expected = np.array([7, 0.1, -0.7, 0.5, 0.5, 8]), np.empty(9)
    mujoco.mju_quat2Mat(expected, state[1:5])
    found = Encoding(6, [1])(torch.tensor(state[None]))[0]
    np.testing.assert_allclose(found, [7, 0, 0, 0, 0, 8, *expected], atol=1e-12)


def test_a_quaternion_and_its_negative_are_one_state(tmp_path):
    GASAgent(dial(quaternion), QUICK, seed=0).learn().save(tmp_path / "dial.gas")
    agent = GASAgent.load(tmp_path / "dial.gas")
    assert len(agent.summary()["ignored_by_tdr"]) == 1
    start, goal, flip = quaternion(2.5), quaternion(-2.5), np.array([1, -1, -1, -1, -1])
    assert agent.planner.distance(start, start * flip) == 0
    action = agent.predict(start, goal=goal, deterministic=True)[0]
    assert action == agent.predict(start * flip, goal=goal, deterministic=True)[0]
    # The short way is on through the half turn, not back through zero.
    assert action > 0.3 and agent.planner.plan(start, goal).steps < 15


def sine_and_cosine(angles):
    return np.stack([np.cos(angles), np.sin(angles), 0 * angles, 0 * angles], axis=-1)


def one_hot(angles):
    return np.eye(4)[(3 * angles % 4).astype(int)]


@pytest.mark.parametrize(
    ("observe", "inputs"),
    [(sine_and_cosine, None), (one_hot, None), (quaternion, "scaled"), (quaternion, "raw")],
)
def test_other_unit_vectors_and_other_modes_keep_the_sign(observe, inputs):
    agent = GASAgent(dial(observe), INSTANT.replace(inputs=inputs), seed=0)
    state = observe(np.array(1.0))
    flipped = np.append(state[:-4], -state[-4:])
    assert agent.learn_tdr().build_graph().planner.distance(state, flipped) > 0.01
