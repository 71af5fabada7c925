"""Actions that are places to go."""

import io

import numpy as np
import pytest
import torch

from benchmarks.generality.machines import wrapped
from gas_gym import Dataset, GASAgent
from tests.rooms import INSTANT, QUICK, UNHEALTHY, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

# How each shows its joints, and what one unit of its action is in radians.
FORMS = {
    "radians": (lambda joints: joints, 1.0),
    "degrees from 0": (lambda joints: np.degrees(joints) % 360, np.pi / 180),
    "pairs": (lambda joints: np.concatenate([np.cos(joints), np.sin(joints)], axis=-1), np.pi),
}


def turned(joints, targets):
    return wrapped(joints + (0.5 * wrapped(targets - joints)).clip(-0.15, 0.15))


def servo_log(show, unit, far):
    """Two endless joints. Their targets are either far off and held, or just ahead."""
    random, rows = np.random.default_rng(0), []
    joints, lead = random.uniform(-np.pi, np.pi, (100, 2)), np.zeros((100, 2))
    for step in range(60):
        lead = 0.9 * lead + random.normal(0, 0.1, lead.shape)
        if not far or step % 10 == 0:
            targets = wrapped(joints + (random.uniform(-3, 3, lead.shape) if far else lead))
        rows.append((show(joints), targets / unit))
        joints = turned(joints, targets)
    states, actions = (np.stack(each, axis=1).reshape(6000, -1) for each in zip(*rows, strict=True))
    return Dataset(states, actions, np.arange(60, 6001, 60))


def reason(agent):
    return agent.summary()["kinds"]["controller"]["reason"]


@pytest.mark.parametrize(
    ("form", "far", "settings"),
    [("radians", True, {}), ("degrees from 0", False, {}), ("pairs", False, {"chunk": 4})],
)
def test_a_joint_turns_the_short_way_across_its_seam(form, far, settings):
    show, unit = FORMS[form]
    config = QUICK.replace(objective="bc", **settings)
    agent = GASAgent(servo_log(show, unit, far), config, seed=0).learn()
    agent = GASAgent.load(io.BytesIO(saved(agent)))
    assert "2 of its values are absolute targets" in reason(agent)
    joints, goal, state = np.array([2.5, -2.6]), np.array([-2.5, 2.6]), None
    for _ in range(25):
        action, state = agent.predict(show(joints), state, deterministic=True, goal=show(goal))
        joints = turned(joints, action * unit)
        assert np.abs(joints).min() > 2
    assert np.abs(joints - goal).max() < 0.3


def test_the_policy_in_torch_and_the_export_give_the_same_targets(tmp_path):
    from tests.export.packages import exported  # It skips without the export extra.

    show, unit = FORMS["pairs"]
    data = servo_log(show, unit, False)
    agent = GASAgent(data, INSTANT, seed=0).learn()
    robot = exported(agent, tmp_path, traced=False)
    for seen, goal in data.observations[[[0, 30], [900, 2000], [77, 5000]]]:
        action = agent.predict(seen, deterministic=True, goal=goal)[0]
        np.testing.assert_allclose(
            robot.predict(seen, deterministic=True, goal=goal)[0], action, atol=1e-4
        )
    steered = {"observation": seen[None], "direction": np.eye(32, dtype=np.float32)[:1]}
    found = agent.policy({key: torch.tensor(each) for key, each in steered.items()}, True)
    expected = agent.policy.predict(steered, deterministic=True)[0]
    np.testing.assert_allclose(found.detach(), expected, atol=1e-4)


def test_a_position_that_does_not_wrap_is_found_and_speeds_are_left_alone(few):
    assert "absolute" not in reason(GASAgent(few, INSTANT, seed=0).learn())
    places = few._replace(actions=few.observations + few.actions, action_space=None)
    agent = GASAgent(places, INSTANT, seed=0).learn()
    assert "2 of its values are absolute targets" in reason(agent)
    action = agent.predict(np.array([2.0, 9.0]), deterministic=True, goal=[2, 3])[0]
    np.testing.assert_allclose(action, [2, 9], atol=1.1)
