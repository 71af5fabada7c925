"""What a Dataset keeps about its columns: names, marks, precision and kinds of action."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from gas_gym import Dataset, GASError, collect, load_dataset

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

WALK = 0.1 * np.random.default_rng(0).normal(size=(60, 3)).cumsum(axis=0)
ACTIONS, ENDS = np.ones((60, 2)), [30, 60]


@pytest.fixture(params=["npz", "minari"])
def reloaded(request, tmp_path, monkeypatch):
    def reloaded(data):
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
        name = tmp_path / "data.npz" if request.param == "npz" else "lab/walks-v0"
        (data.save if request.param == "npz" else data.save_minari)(name)
        return load_dataset(name)

    return reloaded


def labels(data):
    return data.column_names, data.action_names, data.ignore, data.angles


def test_names_and_marks_survive_and_do_not_count(reloaded):
    plain = Dataset(WALK, ACTIONS, ENDS)
    named = Dataset(WALK, ACTIONS, ENDS, column_names=["x", "y", "yaw"], action_names=["v", "w"])
    data = load_dataset(named, ignore=["y", 0], angles="yaw")
    assert data == plain
    for copy in (data, reloaded(data), load_dataset([plain, data]), data._replace(n_skipped=1)):
        assert labels(copy) == (("x", "y", "yaw"), ("v", "w"), (0, 1), (2,))
    assert load_dataset(data, ignore=[]).ignore == ()
    assert data.summary()["angles"] == ["yaw"]
    with pytest.raises(GASError, match=r"'z'.*below 3.*'x', 'y', 'yaw'"):
        load_dataset(data, angles="z")
    with pytest.raises(GASError, match="same columns"):
        load_dataset([data, data._replace(column_names=["y", "x", "yaw"])])


def test_marks_count_through_a_dict_without_its_images():
    state = {"b": WALK, "a": np.zeros((60, 8, 8), np.uint8), "c": {"d": WALK[:, :2]}}
    data = load_dataset(Dataset(state, ACTIONS, ENDS), ignore="c", angles=["b[1]", "c/d[0]"])
    assert (data.ignore, data.angles) == ((3, 4), (1, 3))
    without = load_dataset(data, goal_key="b")
    assert (without.ignore, without.angles) == ((0, 1), (0,))


@pytest.mark.parametrize(
    "change", [{"ignore": 3}, {"angles": True}, {"column_names": ["x"]}, {"action_names": [1, 2]}]
)
def test_bad_labels_are_refused(change):
    with pytest.raises(GASError, match=next(iter(change))):
        Dataset(WALK, ACTIONS, ENDS, **change)


@pytest.mark.parametrize(
    "far",
    [
        WALK + np.array([4e5, 5.3e6, 0]),
        WALK * 1e-5 + np.array([47.37, 8.54, 0]),
        np.c_[WALK, 1.7e9 + 0.02 * np.arange(60)],
        1_700_000_000_000 + 20 * np.arange(60)[:, None],
    ],
    ids=["utm", "degrees", "seconds", "milliseconds"],
)
def test_motion_that_float32_would_lose_is_kept(far, reloaded):
    episodes = [{"observations": part, "actions": ACTIONS[:29]} for part in np.split(far, 2)]
    data = load_dataset(episodes, achieved_goal=lambda rows: rows)
    for copy in (data, reloaded(data)):
        assert copy.observations.dtype == copy.achieved_goals.dtype == np.float64
        np.testing.assert_array_equal(copy.observations, far)


def test_a_part_at_rest_is_not_rounded():
    moving, resting = WALK + 5.3e6, np.full((60, 3), 5.3e6 + 0.1)
    parts = [[{"observations": each, "actions": ACTIONS}] for each in (resting, moving)]
    np.testing.assert_array_equal(load_dataset(parts).observations, [*resting, *moving])


def test_ordinary_data_is_float32():
    wild = WALK.copy()
    wild[7, 0] = 1e12
    for state in (WALK + 100, wild, 1.62 + 1e-7 * WALK, 10**6 + np.arange(60)):
        assert Dataset(state, ACTIONS, ENDS).observations.dtype == np.float32


class Switches(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        self.place = np.array([5.3e6])
        return self.place, {}

    def step(self, action):
        assert action in self.action_space
        self.place = self.place + 0.01 * (1 + action.sum())
        return self.place, 0.0, False, False, {}


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([3, 2], start=[1, 0]),
        spaces.MultiDiscrete([4]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
    ],
)
def test_several_choices_at_once(space, reloaded):
    data = collect(Switches(space), steps=20)
    assert (data.actions.shape, data.actions.dtype) == ((21, np.prod(space.shape)), np.int64)
    steps = 0.01 * (1 + data.actions[:-1].sum(axis=1))
    np.testing.assert_allclose(np.diff(data.observations[:, 0]), steps, atol=1e-8)
    copy = reloaded(data)
    assert (copy, copy.action_space) == (data, space)
    with pytest.raises(GASError, match="at row 0, outside"):
        data._replace(actions=data.actions + 4)
    with pytest.raises(GASError, match="outside"):
        collect(Switches(space), lambda _: np.full(space.shape, 4), steps=2)
