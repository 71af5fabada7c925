import json

import numpy as np
import ogbench
import pytest
from gymnasium import spaces

from gas_gym.data.dataset import Dataset
from gas_gym.data.load import load_dataset
from gas_gym.errors import GASFileError, GASValueError

ENDS = [4, 10]


def values(*shape):
    return np.random.default_rng(shape).random(shape, dtype=np.float32)


def test_counts_and_dtypes():
    data = Dataset(np.arange(10), values(10, 2, 2).astype(float), ENDS)
    assert (data.n_rows, data.n_episodes, data.n_transitions, data.n_skipped) == (10, 2, 8, 0)
    assert (data.observations.shape, data.observations.dtype) == ((10, 1), np.float32)
    assert (data.actions.shape, data.actions.dtype) == ((10, 4), np.float32)
    assert data.episode_ends.dtype == np.int64


def test_shares_observations_and_leaves_the_callers_actions_alone():
    observations, actions = values(10, 3), np.ones((10, 2), np.float32)
    data = Dataset(observations, actions, ENDS)
    assert np.shares_memory(data.observations, observations)
    assert actions.all()
    assert np.flatnonzero(data.actions[:, 0] == 0).tolist() == [3, 9]


def test_dict_observations_are_flat_sorted_and_free_of_the_goal():
    data = Dataset(
        {
            "z": {"b": np.arange(10), "a": values(10, 2)},
            "camera": np.zeros((10, 4, 4, 3), np.uint8),
            "map": np.zeros((10, 4, 4), np.uint8),
            "desired_goal": {"x": np.full(10, np.nan)},
        },
        values(10, 1),
        ENDS,
    )
    assert [(key, array.shape[1:], array.dtype) for key, array in data.observations.items()] == [
        ("camera", (4, 4, 3), np.uint8),
        ("map", (4, 4), np.float32),
        ("z/a", (2,), np.float32),
        ("z/b", (1,), np.float32),
    ]


@pytest.mark.parametrize(
    ("actions", "space", "shape", "dtype"),
    [
        (np.ones(10, np.int32), None, (10,), np.int64),
        (np.ones((10, 1), np.uint8), None, (10,), np.int64),
        (np.ones((10, 2), int), None, (10, 2), np.float32),
        (np.ones(10), None, (10, 1), np.float32),
        (np.ones(10), spaces.Discrete(2, start=1), (10,), np.int64),
        (np.ones(10, int), spaces.Box(0, 100, (1,), np.int64), (10, 1), np.float32),
    ],
)
def test_which_actions_are_discrete(actions, space, shape, dtype):
    data = Dataset(values(10, 2), actions, ENDS, action_space=space)
    assert (data.actions.shape, data.actions.dtype) == (shape, dtype)


@pytest.mark.parametrize(("bad", "word"), [(np.nan, "NaN"), (-np.inf, "inf"), (1e300, "inf")])
@pytest.mark.parametrize("key", ["observations/b", "actions", "achieved_goals"])
def test_a_value_that_is_not_finite_is_named_with_its_row(key, bad, word):
    given = {name: np.ones((10, 2)) for name in ("observations/b", "actions", "achieved_goals")}
    given[key][6, 1] = bad
    with pytest.raises(GASValueError, match=f"'{key}' has {word}.* row 6"):
        Dataset(
            {"a": values(10), "b": given["observations/b"]},
            given["actions"],
            ENDS,
            achieved_goals=given["achieved_goals"],
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": np.ones((9, 2))}, "'actions' has 9 rows"),
        ({"observations": np.ones((0, 2))}, "empty"),
        ({"observations": np.ones((10, 0))}, "hold nothing"),
        ({"observations": ["a"] * 10}, "numbers"),
        ({"observations": [[1], [1, 2]]}, "one shape"),
        ({"observations": {"a": np.ones(10), "b": np.ones(9)}}, "number of rows"),
        ({"observations": {"desired_goal": np.ones(10)}}, "no state"),
        ({"episode_ends": [4, 9]}, "finish at 10"),
        ({"episode_ends": [4, 4, 10]}, "rise"),
        ({"episode_ends": [4.5, 10]}, "whole"),
        ({"achieved_goals": np.ones((3, 2))}, "'achieved_goals' has 3 rows"),
        ({"action_space": spaces.Box(0, 1, (3,))}, "does not fit"),
        ({"action_space": spaces.Text(2)}, "must be a Box, a Discrete"),
        ({"actions": np.arange(10), "action_space": spaces.Discrete(5)}, "5 at row 5"),
        ({"actions": np.full(10, 0.5), "action_space": spaces.Discrete(5)}, "0.5 at row 0"),
    ],
)
def test_bad_arrays_are_refused(change, message):
    good = {"observations": values(10, 2), "actions": values(10, 2), "episode_ends": ENDS}
    with pytest.raises(GASValueError, match=message):
        Dataset(**good | change)


def test_equality_follows_the_trajectories():
    observations, actions = values(10, 3), values(10, 2)
    data = Dataset(observations, actions, ENDS)
    unused_differ = actions.copy()
    unused_differ[[3, 9]] = [[np.nan], [-0.0]]
    same = Dataset(observations, unused_differ, ENDS, action_space=spaces.Box(0, 1, (2,)))
    assert data == same
    assert hash(data) == hash(same)
    others = [
        Dataset(observations + 1, actions, ENDS),
        Dataset(observations, actions + 1, ENDS),
        Dataset(observations, actions, [5, 10]),
        Dataset({"a": observations}, actions, ENDS),
        Dataset(observations, actions, ENDS, achieved_goals=observations),
    ]
    assert len({other.fingerprint for other in [data, *others]}) == 6
    assert data not in [*others, "text"]


def test_summary_is_json_and_ignores_the_unused_actions():
    data = Dataset({"a": values(10, 2)}, np.full(10, 70.0), ENDS)
    summary = json.loads(json.dumps(data.summary(), allow_nan=False))
    assert summary["episode_steps"] == {"min": 3, "median": 4, "max": 5}
    assert summary["actions"] == {"shape": [1], "dtype": "float32", "min": 70, "max": 70}
    assert summary["observations"]["a"]["shape"] == [2]


@pytest.mark.parametrize("form", ["npz", "minari"])
@pytest.mark.parametrize(
    "space",
    [None, spaces.Discrete(3, start=1), spaces.Box(0, 100, (1,), np.int16), spaces.Box(0, 9, ())],
)
@pytest.mark.parametrize("nested", [False, True])
def test_round_trip(tmp_path, monkeypatch, form, space, nested):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    state = {"arm": {"q": values(10, 3)}, "eye": np.ones((10, 32, 32, 3), np.uint8)}
    data = Dataset(
        state if nested else values(10, 3),
        np.arange(10) % 3 + 1,
        ENDS,
        achieved_goals=values(10, 2),
        goal_key="target",
        action_space=space,
    )
    name = tmp_path / "data.npz" if form == "npz" else "lab/walks-v0"
    (data.save if form == "npz" else data.save_minari)(name)
    loaded = load_dataset(name)
    assert loaded == data
    assert loaded.goal_key == "target"
    needs_a_space = form == "minari" and space is None
    assert loaded.action_space == (spaces.Discrete(3, start=1) if needs_a_space else space)


def test_ogbench_and_minari_read_what_is_saved(tmp_path, monkeypatch):
    import minari

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = Dataset(values(10, 3), values(10, 2), ENDS)
    data.save(tmp_path / "data.npz")
    following = ogbench.load_dataset(str(tmp_path / "data.npz"))["next_observations"]
    np.testing.assert_array_equal(following, np.delete(data.observations, [0, 4], axis=0))
    data.save_minari("walks-v0")
    np.testing.assert_array_equal(minari.load_dataset("walks-v0")[1].actions, data.actions[4:9])
    with pytest.raises(GASFileError, match="exists"):
        data.save_minari("walks-v0")
    with pytest.raises(GASValueError, match="not a Minari id"):
        data.save_minari("no version")


def test_a_failed_save_leaves_nothing_half_written(tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    first, second = (Dataset(values(10, width), values(10, 2), ENDS) for width in (1, 2))
    first.save(tmp_path / "data.npz")
    monkeypatch.setattr("numpy.savez", full_disk)
    monkeypatch.setattr("h5py.Group.create_dataset", full_disk)
    for save, name in [(second.save, tmp_path / "data.npz"), (second.save_minari, "walks-v0")]:
        with pytest.raises(GASFileError, match="No space"):
            save(name)
    assert [path.name for path in tmp_path.iterdir()] == ["data.npz"]
    assert load_dataset(tmp_path / "data.npz") == first


@pytest.mark.parametrize(
    ("keys", "refused_by"),
    [
        ([f"k{at}" for at in range(1024)], ()),
        ([f"k{at}" for at in range(1025)], ("npz", "minari")),
        (["/".join("abcdefgh"), "z"], ()),
        (["/".join("abcdefghi")], ("npz", "minari")),
        (["a\0b"], ("npz", "minari")),
        (["a", "a/b"], ("minari",)),
        (["/odom", "", "z"], ("minari",)),
        (["eye0", "eye1", "eye2"], ("minari",)),
    ],
    ids=["1024", "1025", "8 levels", "9 levels", "null", "clash", "empty parts", "cameras"],
)
@pytest.mark.parametrize("form", ["npz", "minari"])
def test_what_is_saved_loads(tmp_path, monkeypatch, form, keys, refused_by):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr("gas_gym.data.formats.limits.MAX_METADATA_BYTES", 2**18)
    entry = np.zeros((2, 64, 64, 3), np.uint8) if "eye0" in keys else values(2, 1)
    data = Dataset(dict.fromkeys(keys, entry), values(2, 1), [2])
    name, save = (tmp_path / "a.npz", data.save) if form == "npz" else ("a-v0", data.save_minari)
    if form in refused_by:
        with pytest.raises(GASValueError, match=r"limit|Rename"):
            save(name)
        assert not list(tmp_path.iterdir())
    else:
        save(name)
        assert load_dataset(name) == data


def test_a_saved_dataset_is_not_taken_for_another_layout(tmp_path):
    matrices = np.arange(10.0)[:, None, None] + 0.01 * values(10, 2, 3)
    (data := Dataset(matrices, values(10, 2), ENDS)).save(tmp_path / "data.npz")
    assert load_dataset(tmp_path / "data.npz") == data
