"""Each step's cost, and which steps end in failure."""

import numpy as np
import pytest

from benchmarks.chance.worlds import Cliff
from gas_gym import GASError, collect, load_dataset
from tests.rooms import room

COSTS = [1, 2, 0, 4, 5, 0]


@pytest.fixture
def table():
    spent = np.arange(1.0, 7)
    return {
        "observations": np.column_stack([np.arange(6) / 2, spent]),
        "actions": np.ones((6, 1)),
        "timeouts": np.arange(6) % 3 == 2,
        "rewards": -spent,
        "infos": {"energy": spent, "crashed": np.arange(6) == 1},
    }


@pytest.mark.parametrize("cost", ["-rewards", "infos/energy", 1, lambda seen, _: seen[:, 1]])
def test_a_cost_is_a_key_a_column_or_a_function(table, cost):
    assert load_dataset(table, cost=cost).costs.tolist() == COSTS
    assert load_dataset(table).costs is None


def test_a_csv_names_its_cost_column(tmp_path):
    lines = [f"{row // 3},{row / 2},0.5,{row + 1}" for row in range(6)]
    (path := tmp_path / "log.csv").write_text("\n".join(["run,x,u,watts", *lines]))
    data = load_dataset(path, observation=["x"], action=["u"], episode="run", cost="watts")
    assert data.costs.tolist() == COSTS


def test_marks_are_saved(table, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = load_dataset(table, cost="-rewards", failure="infos/crashed")
    data.save(tmp_path / "data.npz")
    data.save_minari("lab/marks-v0")
    for source in (tmp_path / "data.npz", "lab/marks-v0"):
        loaded = load_dataset(source)
        assert loaded.costs.tolist() == COSTS and np.flatnonzero(loaded.failures).tolist() == [1]


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ("energy", "which the data lacks"),
        (lambda seen: seen, "called once"),
        (lambda seen, _: seen, "one number for each step"),
        (lambda seen, _: seen[:, 0] * np.nan, "finite costs"),
        (1.5, "a key, a column or a function"),
    ],
)
def test_a_bad_cost_is_explained(table, cost, message):
    with pytest.raises(GASError, match=message):
        load_dataset(table, cost=cost)


def as_a_log(data, terminated):
    lasts = np.isin(np.arange(data.n_rows), data.episode_ends - 1)
    ended = lasts & terminated
    both = {"terminals": ended, "timeouts": lasts & ~ended}
    return {"observations": data.observations, "actions": data.actions, **both}


def test_terminations_are_failures_if_they_lie_apart_and_not_if_they_are_arrivals():
    falls = collect(Cliff(roams=True), steps=3000)
    fallen = Cliff().crashed(falls.observations)
    np.testing.assert_array_equal(falls.failures[:-1], fallen[1:])
    np.testing.assert_array_equal(load_dataset(as_a_log(falls, fallen)).failures, falls.failures)
    arrivals = collect(room(), steps=6000)
    assert arrivals.failures is None and load_dataset(as_a_log(arrivals, True)).failures is None
