"""Each step's cost, and which steps end in failure."""

import h5py
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer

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


def corridor(lengths):
    """Walks to the right. The short ones fall into one pit, and the rest time out further on."""
    random = np.random.default_rng(0)
    ends = [(3, -5) if length < 10 else (9, 0) for length in lengths]
    return [
        np.linspace(random.normal(size=2), end + 0.01 * random.normal(size=2), length + 1)
        for length, end in zip(lengths, ends, strict=True)
    ]


@pytest.mark.parametrize("lengths", [[10] * 30, [10, 6, 10, 7, 10] * 6], ids=["none", "some"])
@pytest.mark.parametrize("form", ["buffer", "episodes", "d3rlpy 1", "d3rlpy 2", "flagged"])
def test_only_the_falls_are_failures(form, lengths, tmp_path):
    walks, fell = corridor(lengths), np.less(lengths, 10)
    source = [{"observations": walk, "actions": np.ones((len(walk), 1))} for walk in walks]
    if form == "buffer":
        box = spaces.Box(-1, 1, (2,))
        source = ReplayBuffer(sum(lengths) - 3, box, box, "cpu", handle_timeout_termination=False)
        for walk in walks:
            for at in range(1, len(walk)):
                source.add(walk[at - 1], walk[at], np.ones(2), 0, at == len(walk) - 1, [{}])
    elif form == "episodes":  # One flag marks every end.
        source = [
            each | {"terminals": each["actions"].cumsum() == n + 1}
            for each, n in zip(source, lengths, strict=True)
        ]
    elif form == "flagged":
        source = [
            each | {"terminated": True, "success": not f}
            for each, f in zip(source, fell, strict=True)
        ]
    else:
        lasts = np.concatenate([np.arange(n + 1) == n for n in lengths])
        flat = {"observations": np.concatenate(walks), "actions": 1.0 * lasts}
        flat |= {"episode_terminals": lasts, "terminals": lasts & fell.repeat(np.add(lengths, 1))}
        split = {"columns": ["observations", "actions", "terminated"], "num_episodes": 30}
        for at, each in enumerate(source):
            split |= {f"{key}_{at}": v for key, v in (each | {"terminated": fell[at]}).items()}
        with h5py.File(source := tmp_path / "data.h5", "w") as file:
            file.update(flat if form == "d3rlpy 1" else split)
    data = load_dataset(source)
    failed = [] if data.failures is None else np.flatnonzero(data.failures).tolist()
    assert failed == (data.episode_ends[fell] - 2).tolist()
