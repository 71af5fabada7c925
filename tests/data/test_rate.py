"""Tables whose columns come on different rows."""

import numpy as np
import pytest

from gas_gym import GASError, load_dataset
from gas_gym.errors import GASWarning

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

NAMES = {"observation": ["x", "yaw"], "action": "v", "time": "t", "rate": 10}
STEPS = np.arange(21) / 10


def log(start=0.0):
    """x at 50 Hz and yaw at 10 Hz both count the time, and v changes twice."""
    rows = [{"t": k / 50, "x": k / 50} for k in range(101)] + [{"t": t, "yaw": -t} for t in STEPS]
    rows += [{"t": t, "v": v} for t, v in [(0, 0.5), (0.5, 1.5), (0.725, -0.5)]]
    frame = pd.DataFrame(rows).sort_values("t", kind="stable", ignore_index=True)
    return frame.assign(t=frame.t + start)


@pytest.mark.parametrize("form", ["csv", "shuffled", "dates", "mapping"])
def test_streams_are_put_on_one_clock(tmp_path, form):
    log(1.7e9).to_csv(tmp_path / "log.csv", index=False)
    source = {
        "csv": tmp_path / "log.csv",
        "shuffled": log().sample(frac=1, random_state=0),
        "dates": log().assign(t=pd.to_datetime(log().t + 1.7e9, unit="s")),
        "mapping": {name: column.to_numpy() for name, column in log().items()},
    }[form]
    data = load_dataset(source, **NAMES)
    assert np.allclose(data.observations.T, [STEPS, -STEPS])
    assert np.allclose(data.actions[3:9, 0], [0.5, 0.5, 1.5, 1.5, 0, -0.5], atol=1e-5)
    assert (data.period, data.column_names) == (0.1, ("x", "yaw"))


def test_labels_restarts_and_silences_end_episodes():
    both = pd.concat([log().assign(run="a"), log().assign(run="b")], ignore_index=True)
    assert load_dataset(both, **NAMES).episode_ends.tolist() == [21, 42]
    mixed = both.sort_values("t", kind="stable")
    assert load_dataset(mixed, episode="run", **NAMES).episode_ends.tolist() == [21, 42]
    frame = log()
    with pytest.warns(GASWarning, match="'yaw' 1 time"):
        data = load_dataset(frame[~frame.yaw.between(-1.45, -0.95)], **NAMES)
    assert data.episode_ends.tolist() == [10, 16]
    assert np.allclose(data.observations.sum(axis=1), 0)


def test_choices_are_not_averaged_and_costs_add_up():
    frame = log().assign(v=lambda f: (f.v + 0.5).astype("Int64"), watts=lambda f: f.x * 0 + 1)
    data = load_dataset(frame, cost="watts", **NAMES)
    assert data.actions[3:9].tolist() == [1, 1, 2, 2, 0, 0]
    assert data.costs[:-1].tolist() == [5] * 20


def test_the_period_is_known_only_for_times_in_seconds():
    frame = pd.DataFrame({"x": STEPS, "v": 0.5, "t": STEPS, "time_s": STEPS})
    frame["date"] = pd.to_datetime(STEPS + 1.7e9, unit="s")
    names = {"observation": "x", "action": "v"}
    periods = [load_dataset(frame, time=time, **names).period for time in ("t", "time_s", "date")]
    assert periods == [None, 0.1, 0.1]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"time": None}, "rate= needs time="),
        ({}, {"rate": None}, "join them with rate="),
        ({"t": lambda frame: 1000 * frame.t}, {}, "times in seconds"),
        ({"yaw": np.nan}, {}, "'yaw' is empty in every row"),
        ({}, {"rate": 0.1}, "No step has every sensor"),
        ({}, {"image_size": 64}, "ROS bag"),
    ],
)
def test_bad_input_names_the_cause(changes, options, message):
    frame = log().assign(**changes)
    if options == {"rate": None}:
        frame = frame.assign(t=frame.t.round(1))
    with pytest.raises(GASError, match=message):
        load_dataset(frame, **NAMES | options)
