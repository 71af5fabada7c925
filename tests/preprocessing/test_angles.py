"""Columns that are marked as angles."""

import io

import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, load_dataset
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, QUICK, UNHEALTHY, OneLayer, act, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The .* is far")


def test_a_joint_in_degrees_that_never_wraps_reaches_its_goals():
    random, walks = np.random.default_rng(0), []
    for start in random.uniform(-85, 85, 300):
        actions, angles = random.uniform(-1, 1, (20, 1)), [start]
        for action in actions[:-1, 0]:
            angles.append(np.clip(angles[-1] + 8 * action, -85, 85))
        walks.append({"observations": np.array(angles)[:, None], "actions": actions})
    agent = GASAgent(load_dataset(walks, angles=[0]), QUICK, seed=0).learn()
    assert "degrees" in agent.columns[0].evidence
    for angle, goal in ((-80, 70), (60, -45), (0, 80)):
        for _ in range(40):
            angle = np.clip(angle + 8 * act(agent, [angle], [goal])[0], -85, 85)
        assert abs(angle - goal) < 8


def test_a_heading_in_radians_that_is_never_wrapped_is_still_in_radians():
    turns = np.random.default_rng(0).uniform(-0.5, 1, (40, 50, 1))
    yaw = turns.cumsum(axis=1) - turns
    states = np.dstack([np.cos(yaw).cumsum(axis=1), yaw])
    walks = [
        {"observations": each, "actions": own} for each, own in zip(states, turns, strict=True)
    ]
    agent = GASAgent(load_dataset(walks, angles=[1]), INSTANT, seed=0).learn_tdr()
    assert "radians" in agent.columns[1].evidence


@pytest.mark.parametrize("kind", ["extractor", "impala", "objects"])
def test_a_marked_angle_is_the_same_a_turn_later_for_every_kind_of_agent(kind):
    own = {"features_extractor_class": OneLayer} if kind == "extractor" else None
    data, config = KINDS["vectors" if own else kind]
    data = data()
    rows = data.observations
    yaw = np.float32(3 * np.sin(np.arange(data.n_rows) / 9))[:, None]

    def with_yaw(rows, yaw):
        return {"image": rows, "yaw": yaw} if kind == "impala" else np.hstack([rows, yaw])

    column = 0 if kind == "impala" else rows.shape[1]
    data = Dataset(with_yaw(rows, yaw), data.actions, data.episode_ends, angles=[column])
    agent = GASAgent(data, config, seed=0, policy_kwargs=own).learn()
    agent = GASAgent.load(io.BytesIO(saved(agent)), policy_kwargs=own)
    goal = with_yaw(rows[90:91], yaw[90:91])
    same, later, opposite = (
        act(agent, with_yaw(rows[:5], yaw[:5] + turns * 2 * np.pi), goal) for turns in (0, 1, 0.5)
    )
    assert np.abs(later - same).max() < 0.1 * np.abs(opposite - same).max()
