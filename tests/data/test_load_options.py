"""Untidy logs: where episodes end, where the goals are, and what is refused."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from gas_gym.data.load import load_dataset
from gas_gym.errors import GASFileError, GASValueError, GASWarning

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

D4RL_FILE = Path(__file__).parents[3] / "shared/d4rl/maze2d-umaze-20k.hdf5"
WALK = np.random.default_rng(0).normal(size=(60, 4)).cumsum(axis=0).astype(np.float32)


def table(observations=WALK, **flags):
    marks = {key: np.isin(np.arange(60), rows) for key, rows in (flags or {"timeouts": 29}).items()}
    return {"observations": observations, "actions": np.ones((60, 2)), **marks}


def test_one_smooth_run_with_timeouts():
    run = table(timeouts=[9, 10, 35])
    with pytest.warns(GASWarning, match=r"^1 row\(s\) are left out.*: row 10\."):
        data = load_dataset(run)
    assert (data.episode_ends.tolist(), data.n_skipped) == ([10, 35, 59], 1)
    whole = load_dataset(run, one_trajectory=True)
    assert (whole.n_episodes, whole.n_transitions, whole.n_skipped) == (1, 59, 0)


@pytest.mark.skipif(not D4RL_FILE.exists(), reason="the D4RL sample is absent")
def test_real_d4rl_file():
    with pytest.warns(GASWarning, match="^36 row"):
        data = load_dataset(D4RL_FILE)
    assert data.n_episodes + data.n_skipped == 251
    whole = load_dataset(D4RL_FILE, one_trajectory=True)
    assert (whole.n_episodes, whole.n_transitions) == (1, 19_999)


def test_terminals_in_runs():
    logs = table(timeouts=[29, 59], terminals=range(20, 26))
    with (
        pytest.warns(GASWarning, match="^5 row"),
        pytest.warns(GASWarning, match="row 20.*ignore_terminals=True"),
    ):
        assert load_dataset(logs).n_episodes == 3
    assert load_dataset(logs, ignore_terminals=True).episode_ends.tolist() == [30, 60]


def test_either_flag_ends_an_episode():
    for flags in ({"terminals": 9, "timeouts": 29}, {"terminations": 9, "truncations": 29}):
        assert load_dataset(table(**flags)).episode_ends.tolist() == [10, 30, 60]


def test_one_row_episodes_are_skipped_and_counted():
    lone = [{"observations": WALK[:1], "actions": actions} for actions in ([], [[1.0]])]
    walk = {"observations": WALK, "actions": np.ones(59, int)}
    with pytest.warns(GASWarning, match="^2 row"):
        data = load_dataset([lone[0], walk, lone[1]])
    assert data == load_dataset([walk])
    assert data.n_skipped == 2
    assert load_dataset([data, data]).n_skipped == 4


@pytest.mark.parametrize("flag", ["terminals", "timeouts"])
def test_nothing_but_one_row_episodes(tmp_path, flag):
    np.savez(tmp_path / "data.npz", **table(**{flag: range(60)}))
    with pytest.raises(GASValueError, match=r"only one row.*one_trajectory=True"):
        load_dataset(tmp_path / "data.npz")


def test_next_observations_show_ends_that_no_flag_marks():
    kept = np.delete(np.arange(59), 19)
    logs = {"observations": WALK[kept], "next_observations": WALK[kept + 1], "actions": kept * 1.0}
    data = load_dataset(logs)
    assert data.episode_ends.tolist() == [20, 60]
    np.testing.assert_array_equal(data.observations, WALK)
    goals = {"achieved_goals": WALK[kept, :2], "next_achieved_goals": WALK[kept + 1, :2]}
    np.testing.assert_array_equal(load_dataset(logs | goals).achieved_goals, WALK[:, :2])
    with pytest.warns(GASWarning, match="recorded order"):
        assert load_dataset({key: array[::-1] for key, array in logs.items()}).n_episodes == 58


def test_achieved_goal_leaves_the_state_when_it_only_copies_it():
    observed = {"observation": WALK, "achieved_goal": WALK[:, [2, 0]], "desired_goal": WALK[:, :2]}
    data = load_dataset(table(observed))
    np.testing.assert_array_equal(data.observations, WALK)
    for columns in ([2, 0], slice(2, None, -2), lambda rows: rows[:, [2, 0]]):
        assert load_dataset(table(), achieved_goal=columns) == data
    assert load_dataset(table() | {"achieved_goals": WALK[:, [2, 0]]}) == data
    assert load_dataset(data, achieved_key="achieved_goal") == data


def test_achieved_goal_stays_when_the_observation_lacks_it():
    data = load_dataset(table({"observation": WALK[:, 2:], "achieved_goal": WALK[:, 1:3]}))
    assert list(data.observations) == ["achieved_goal", "observation"]
    np.testing.assert_array_equal(data.achieved_goals, WALK[:, 1:3])


def test_nested_goals_are_joined_in_key_order():
    nested = {"kettle": WALK[:, 1], "door": WALK[:, 0]}
    data = load_dataset(
        table({"observation": WALK, "achieved_goal": nested, "desired_goal": nested})
    )
    assert data == load_dataset(table(), achieved_goal=[0, 1])


def test_keys_that_the_user_names():
    logs = table([{"agent": row[:2], "target": row[2:]} for row in WALK])
    data = load_dataset(logs, goal_key="target", achieved_key="agent")
    assert (list(data.observations), data.goal_key) == (["agent"], "target")
    np.testing.assert_array_equal(data.achieved_goals, WALK[:, :2])
    assert load_dataset(load_dataset(logs), goal_key="target", achieved_key="agent") == data
    with pytest.raises(GASValueError, match=r"'robot'.*\['agent', 'target'\]"):
        load_dataset(logs, achieved_key="robot")
    with pytest.warns(GASWarning, match=r"goal_key='targte'.*\['agent', 'target'\]"):
        load_dataset(logs, goal_key="targte")


def test_a_dataset_is_returned_as_it_is():
    data = load_dataset(table())
    assert load_dataset(data) is data
    space = spaces.Box(0, 100, (2,))
    assert load_dataset(data, action_space=space).action_space == space
    assert data.action_space is None


def with_space(high):
    return load_dataset(table(), action_space=spaces.Box(0, high, (2,)))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (table(), {"split": True}, "no option 'split'.*split_at_jumps"),
        (table(), {"one_trajectory": "no"}, "True or False"),
        (table(), {"dataset_dir": 3}, "dataset_dir"),
        (table(), {"achieved_goal": [4]}, "below 4"),
        (table(), {"achieved_goal": "xy"}, "column indices"),
        (table(), {"achieved_goal": lambda rows: rows[0]}, "has 4 rows"),
        (table(), {"achieved_goal": [0], "achieved_key": "a"}, "not both"),
        (table({"a": WALK}), {"achieved_goal": [0]}, "achieved_key="),
        ({"x": WALK, "actions": WALK}, {}, "lacks 'observations'.*'x'"),
        ({"observations": WALK, "actions": WALK}, {}, "'terminals' or 'timeouts'"),
        (table() | {"actions": np.ones((59, 2))}, {}, "'actions' has 59 rows"),
        (table() | {"timeouts": np.zeros(7)}, {}, "'timeouts' has 7 rows"),
        (table() | {"timeouts": np.zeros((60, 2))}, {}, "one flag per row"),
        (table() | {"timeouts": np.full(60, np.nan)}, {}, "'timeouts' has nan at row 0"),
        (table() | {"next_observations": WALK[:, :2]}, {}, "'next_observations' have shape"),
        ([], {}, "empty"),
        (WALK, {}, "ndarray"),
        ([table(), None], {}, "Item 1.*NoneType"),
        ([{"observations": [0, np.nan], "actions": [1]}], {}, "Episode 0.*NaN at row 1"),
        ([table(), table(WALK[:, :2])], {}, r"\(4,\) in part 0 and \(2,\) in part 1"),
        ([table(), table() | {"achieved_goals": WALK}], {}, "some have none"),
        ([with_space(1), with_space(2)], {}, "action_space="),
        ([table(timeouts=59)] * 2, {"one_trajectory": True}, "already cut"),
        (with_space(1), {"one_trajectory": True}, "already cut"),
    ],
)
def test_bad_input_names_its_cause(source, options, message):
    with pytest.raises(GASValueError, match=message):
        load_dataset(source, **options)


def test_a_folder_that_is_no_dataset(tmp_path):
    with pytest.raises(GASFileError, match="no Minari dataset"):
        load_dataset(tmp_path)
