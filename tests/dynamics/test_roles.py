"""What each column of a stranger's log is taken for."""

import json

import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, GASError, load_dataset
from tests.rooms import INSTANT, UNHEALTHY

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

SURVEYED = INSTANT.replace(dynamics_steps=500)
EPISODES, STEPS = 60, 150


class Log:
    """Makes columns of shape (episodes, steps, width)."""

    def __init__(self, width):
        self.random = np.random.default_rng(0)
        self.actions = self.random.uniform(-1, 1, (EPISODES, STEPS, width))
        self.clock = 0.1 * np.arange(EPISODES * STEPS).reshape(EPISODES, STEPS, 1)

    def filtered(self, pushes, memory):
        values = self.random.normal(size=pushes.shape)
        for step in range(1, STEPS):
            values[:, step] = memory * values[:, step - 1] + pushes[:, step - 1]
        return values

    def wandering(self, width):
        return self.filtered(self.random.normal(0, 0.3, (EPISODES, STEPS, width)), 0.98)

    def status(self):
        runs = (self.random.random((EPISODES * STEPS, 1)) < 0.03).cumsum(axis=0)
        return self.random.integers(0, 4, runs.max() + 1)[runs].reshape(EPISODES, STEPS, 1)

    def data(self, *columns, **options):
        states = np.concatenate(columns, axis=-1).reshape(EPISODES * STEPS, -1)
        ends = STEPS * np.arange(1, EPISODES + 1)
        return Dataset(states, self.actions.reshape(len(states), -1), ends, **options)


def roles(data, config=SURVEYED):
    return [each.role for each in GASAgent(data, config, seed=0).learn_tdr().columns]


def test_six_quick_joints_and_a_clock():
    log = Log(6)
    assert roles(log.data(log.filtered(log.actions, 0.7), log.clock)) == ["state"] * 6 + ["counter"]


def test_the_command_line_gives_the_roles_before_any_training(run, tmp_path, monkeypatch):
    monkeypatch.setattr("gas_gym.dynamics.model._UPDATES", 500)
    log = Log(1)
    log.data(log.filtered(log.actions, 0.9), log.clock).save(tmp_path / "log.npz")
    assert (
        "observation[1]: counter (only rises"
        in run("inspect", tmp_path / "log.npz", "--columns")[1]
    )


def test_a_pose_and_two_status_codes():
    log = Log(6)
    data = log.data(log.filtered(0.2 * log.actions, 0.99), log.status(), log.status())
    assert roles(data) == ["state"] * 6 + ["independent"] * 2


def test_what_is_moved_later_or_bears_on_the_robot_is_kept_and_the_rest_dropped():
    log = Log(1)
    wind = log.wandering(1)
    speed = log.filtered(log.actions + wind, 0.8)
    battery = 90 - (0.05 + 0.05 * abs(log.actions)).cumsum(axis=1)
    columns = log.filtered(0.1 * speed, 1), speed, wind, log.wandering(1), battery, 0 * wind
    agent = GASAgent(log.data(*columns), SURVEYED, seed=0).learn()
    expected = ["state", "state", "state", "independent", "counter", "constant"]
    assert [each.role for each in agent.columns] == expected
    assert "later, through observation[1]" in agent.columns[0].evidence
    goal = np.array([2, 0, 0, 0, 80, 0])
    here, noisy = np.array([[0, 1, 0, 0, 85, 0], [0, 1, 0, 50, -7, 0]])
    first, second = (
        agent.predict(each, goal=goal, deterministic=True)[0] for each in (here, noisy)
    )
    np.testing.assert_array_equal(first, second)


def test_a_gravity_vector_beside_a_gripper_is_no_quaternion():
    log = Log(4)
    moved = log.filtered(0.2 * log.actions, 0.98)
    gravity = moved[..., :3] / np.linalg.norm(moved[..., :3], axis=-1, keepdims=True)
    assert roles(log.data(gravity, 0.02 + 0.02 * np.tanh(moved[..., 3:])), INSTANT) == ["state"] * 4
    turn = moved / np.linalg.norm(moved, axis=-1, keepdims=True)
    assert roles(log.data(turn), INSTANT) == ["quaternion"] * 4


@pytest.mark.parametrize(("low", "period"), [(-np.pi, 2 * np.pi), (0, 360), (0, 1)])
def test_an_angles_two_ends_are_one_place(low, period, tmp_path):
    log = Log(2)
    moved = log.filtered(0.05 * log.actions, 1)
    data = log.data(low + period * (moved[..., :1] % 1), moved[..., 1:])
    GASAgent(data, INSTANT, seed=0).learn().save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    assert [each.role for each in agent.columns] == ["angle", "state"]
    ends, half_way = (
        agent.planner.distance([low, 0], [low + period * at, 0]) for at in (0.9999, 0.5)
    )
    assert ends < 0.02 * half_way


def test_codes_are_categories_and_counts_are_numbers():
    random = np.random.default_rng(0)
    moves, codes = random.integers(0, 2, 3000), random.permutation(40)[:12]
    places = (2 * moves - 1).cumsum() - (2 * moves - 1)
    cells = abs(places % 22 - 11)
    assert roles(Dataset(cells, moves, [3000]), INSTANT) == ["state"]
    config = INSTANT.replace(horizon=None, tdr_steps=200, policy_steps=200)
    agent = GASAgent(Dataset(codes[places % 12], moves, [3000]), config, seed=0).learn()
    assert agent.columns[0].role == "category" and agent.config.horizon == 1
    for goal, action in ((3, 1), (9, 0)):
        assert agent.predict(codes[0], goal=codes[goal], deterministic=True)[0] == action
    unknown = np.setdiff1d(np.arange(codes.min(), 40), codes)[0]
    assert "far from all" in agent.planner.plan(codes[0], unknown).problem


def test_the_user_overrules_by_name_and_the_names_stay(run, tmp_path):
    log = Log(3)
    table = log.data(log.filtered(0.1 * log.actions, 1))
    columns = dict(zip("xyzuvw", np.hstack([table.observations, table.actions]).T, strict=True))
    data = load_dataset(
        columns | {"run": np.arange(EPISODES).repeat(STEPS)},
        observation=["x", "y", "z"],
        action=["u", "v", "w"],
        episode="run",
        achieved_goal=["x"],
        ignore=["y"],
        angles=[2],
    )
    with pytest.raises(GASError, match="part of the achieved goal"):
        GASAgent(load_dataset(data, ignore="*"), INSTANT)
    with pytest.raises(GASError, match="Leave some"):
        GASAgent(data._replace(ignore="*", achieved_goals=None), INSTANT).learn()
    with pytest.raises(GASError, match="no roles yet"):
        GASAgent(data).columns  # noqa: B018
    GASAgent(data, INSTANT, seed=0).learn().save(tmp_path / "a.gas")
    assert "y: ignored (given in ignore=)" in run("inspect", tmp_path / "a.gas")[1]
    shown = json.loads(run("inspect", tmp_path / "a.gas", "--json")[1])["columns"]
    assert {each["name"]: each["role"] for each in shown} == dict(x="state", y="ignored", z="angle")

    agent = GASAgent.load(tmp_path / "a.gas")
    named = {"z": 0.3 + 2 * np.pi, "y": 1e3, "x": 0.1, "note": "spare"}
    by_name = agent.predict(named, goal={"x": 0.5}, deterministic=True)[0]
    by_place = agent.predict([0.1, 0, 0.3], goal=[0.5], deterministic=True)[0]
    np.testing.assert_allclose(by_name, by_place, atol=1e-4)
    with pytest.raises(GASError, match=r"lacks \['z'\]"):
        agent.predict({"x": 0, "y": 0}, goal=[0.5])
