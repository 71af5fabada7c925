"""Logs with named columns: as spreadsheets save them, with clocks, and with holes."""

import json
import re
import warnings
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, GASError, GASWarning, load_dataset

pytest.importorskip("pyarrow")
pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

CLEAN = """\
run,t,x,y,v,note
a,0.0,0.5,1.25,1.5,go
a,0.1,0.75,1.5,-0.5,"left, then right"
a,0.2,1.0,1.75,0.5,go
b,0.0,2.5,1.0,0.25,go
b,0.1,2.75,0.5,1.0,go
"""
NAMES = {"observation": ["x", "y"], "action": ["v"], "episode": "run"}
STATES = [[0.5, 1.25], [0.75, 1.5], [1, 1.75], [2.5, 1], [2.75, 0.5]]
EXPECTED = Dataset(STATES, [1.5, -0.5, 0, 0.25, 0], [3, 5])
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace("left, then right", "stop").replace(",", " ")
WALK = 0.1 * np.random.default_rng(0).normal(size=(40, 2)).cumsum(axis=0)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **options):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return load_dataset(tmp_path / "log.csv", **NAMES | options)

    return load


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        GERMAN,
        "sep=;\n" + GERMAN,
        re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', CLEAN),
        "Robot log, May,,,,\n\n,,,,,\n" + CLEAN,
        CLEAN.replace("\nb,0.0", "\n\n,,,,,\n  \nb,0.0") + ",,,,,\n",
        "# " + CLEAN,
        "# " + SPACED,
        "# A log of each run with its x and y\n# "
        + SPACED.replace(" ", " \t  ").replace("\n", " \n  "),
        CLEAN.replace("note\n", "note\n,s,m,m,1/s,\n"),
        GERMAN.replace("note\n", "note\n-;[s];[m];[m];[m/s];-\n"),
        CLEAN.replace("run,t,x,y,v", "RUN,T,X,Y,V"),
        CLEAN.replace('"left, then right"', "go").replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("left, then right", "1,2"),
        CLEAN.replace("left, then", "left,\nthen"),
        re.sub(r"(?m)^(.),0", r"\1,12:00:00", CLEAN),
        CLEAN.replace("0.5,1.0,go", "0.5,,go").replace("-", "\N{MINUS SIGN}"),
    ],
)
def test_a_spreadsheets_file_reads_like_a_clean_one(load, text):
    data = load(text, time="t")
    assert (data, data.column_names, data.action_names) == (EXPECTED, ("x", "y"), ("v",))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN, {"encoding": "utf-16"}, "not UTF-8"),
        (CLEAN, {"observation": ["x", "yaw"]}, "'yaw', which the data lacks.*'run', 't', 'x'"),
        (CLEAN, {"observation": ["note"]}, "'note' must hold numbers"),
        (CLEAN.replace("2.75", "2.75 m"), {"observation": "?"}, "'2.75 m' at row 4"),
        (CLEAN.replace("2.75", '"1,234"'), {}, "'1,234' at row 4"),
        (GERMAN.replace("2,75", "1.234"), {}, r"'1\.234 \(among decimal commas\)' at row 4"),
        (CLEAN.replace("t,x,y", "XY,Xy,y"), {"observation": "xy"}, "'xy' could be 'XY', 'Xy'"),
        (CLEAN.replace("a,0.0,0.5,1.25,1.5", "a,,,NA,"), {}, "'x' has an empty cell.*row 0"),
        (
            re.sub(r"(?m)^(.),0.", r"\1,04/03/2024 12:00:0", CLEAN),
            {"time": "t"},
            "day or the month",
        ),
        (CLEAN.replace("note", "x"), {}, "2 columns are called 'x'"),
        (CLEAN + "b,0.2,2", {}, "'b,0.2,2' has 3 cell"),
        (CLEAN.replace("0.75", ""), {}, "'x' has an empty cell.*row 1.*split_at_missing=True"),
        (CLEAN.replace("a,0.1", ",0.1"), {}, "'run' is empty.*row 1.*split_at_missing=True"),
        ("1,2\n3,4\n", {}, "No header row"),
        ("", {}, "No header row"),
        (CLEAN.partition("\n")[0] + "\n", {}, "empty|Empty"),
    ],
)
def test_a_bad_file_names_its_cause(load, text, options, message):
    with pytest.raises(GASError, match=message):
        load(text, **options)


def test_a_pattern_skips_text_and_columns_with_another_use(load):
    with pytest.warns(GASWarning, match="set aside: 'note'"):
        data = load(CLEAN, observation="*", time="t", achieved_goal=["y", "x"])
    assert data == EXPECTED._replace(achieved_goals=np.fliplr(STATES))


def test_whole_numbers_stay_choices_beside_an_empty_cell(load):
    data = load("run,x,y,v\n0,1,1,2\n0,2,1,0\n0,3,1,\n")
    assert (data.actions.tolist(), data.actions.dtype) == ([2, 0, 0], np.int64)


def test_dates_and_far_coordinates(load):
    rows = [
        f"0,2024-01-31 12:00:{s:04.1f},5300000.{s * 10:03.0f},0,1.0" for s in (0.1, 0, 0.2, 9, 9.1)
    ]
    data = load("\n".join(["run,t,x,y,v", *rows]), time="t")
    assert data.episode_ends.tolist() == [3, 5]
    assert data.observations[:3, 0].tolist() == [5300000.0, 5300000.001, 5300000.002]


@pytest.mark.parametrize(
    "form",
    ["%Y/%m/%d", "%d %b %Y", "%b %d, %Y %H:%M", "%d.%m.%Y", "%m/%d/%Y", "%Y-%m-%dT%H:%M:%S%z"],
)
@pytest.mark.parametrize("separator", [",", ";"])
def test_dates_order_the_rows(load, form, separator):
    days, start = [2, 0, 1, 40, 41], datetime(2024, 5, 30, tzinfo=UTC)
    zones = [timezone(timedelta(hours=day % 3 if "z" in form else 0)) for day in days]
    times = [(start + timedelta(day)).astimezone(at) for day, at in zip(days, zones, strict=True)]
    rows = [f'0;"{time:{form}}";{day};0;1,5' for time, day in zip(times, days, strict=True)]
    text = "\n".join(["run;t;x;y;v", *rows])
    text = text if separator == ";" else text.replace(";", ",").replace("1,5", "1.5")
    data = load(text, time="t", split_at_jumps=False)
    assert (data.observations[:, 0].tolist(), data.episode_ends.tolist()) == (sorted(days), [3, 5])


def log(**more):
    return {"observations": WALK.copy(), "actions": np.ones((40, 1))} | more


@pytest.mark.parametrize(
    ("times", "ends"),
    [
        (np.r_[:25, 90:105], [25, 40]),
        (np.r_[:25, 26:41], [40]),
        (np.r_[:25, :15], [25, 40]),
        (np.r_[:25, 0.4:15], [25, 40]),
    ],
    ids=["gap", "dropped row", "restart", "restart between ticks"],
)
def test_a_clock_ends_episodes(times, ends):
    assert load_dataset(log(t=times), time="t") == Dataset(WALK, np.ones((40, 1)), ends)


def test_a_clock_orders_rows():
    order = np.r_[20:40, :5, 6, 5, 7:20]
    data = load_dataset(log(observations=WALK[order], t=order), time="t")
    assert data == Dataset(WALK, np.ones((40, 1)), [40])
    with pytest.raises(GASError, match=r"same 't'.*episode="):
        load_dataset(log(t=order // 2), time="t")


def test_a_label_that_returns():
    reused = np.repeat([0, 1, 0, 1], 10)
    assert load_dataset(log(run=reused), episode="run").episode_ends.tolist() == [10, 20, 30, 40]
    turns = log(run=np.arange(40) % 2, t=np.arange(40) // 2)
    with pytest.raises(GASError, match=r"interleaved.*time="):
        load_dataset(turns, episode="run")
    expected = Dataset([*WALK[::2], *WALK[1::2]], np.ones((40, 1)), [20, 40])
    assert load_dataset(turns, episode="run", time="t") == expected


@pytest.mark.parametrize(
    ("key", "ends"), [("observations", [17, 39]), ("t", [17, 39]), ("actions", [18, 40])]
)
def test_a_missing_value_cuts_the_episode(key, ends):
    holed = log(t=np.arange(40.0))
    holed[key][17] = np.nan
    with pytest.raises(GASError, match=r"row 17.*split_at_missing=True"):
        load_dataset(holed, time="t")
    states = WALK if key == "actions" else np.delete(WALK, 17, axis=0)
    expected = Dataset(states, np.ones((len(states), 1)), ends)
    with nullcontext() if key == "actions" else pytest.warns(GASWarning, match="left out.*row 17"):
        assert load_dataset(holed, time="t", split_at_missing=True) == expected


def test_a_missing_value_in_transitions_and_in_a_list():
    holed = WALK.copy()
    holed[17] = np.nan
    expected = Dataset(np.delete(WALK, 17, axis=0), np.ones((39, 1)), [17, 39])
    pairs = {"observations": holed[:-1], "next_observations": holed[1:], "actions": np.ones(39)}
    for source in (pairs, [log(observations=holed)]):
        with pytest.warns(GASWarning, match="left out.*row 17"):
            assert load_dataset(source, split_at_missing=True) == expected


@pytest.mark.parametrize("form", ["array", "rows", "episode", "columns", "images"])
def test_a_masked_cell_is_missing(form):
    plain = np.zeros((40, 8, 8), np.uint8) if form == "images" else WALK
    masked = np.ma.array(plain, mask=False)
    masked[17, 1] = np.ma.masked
    source, options = log(observations=list(masked) if form == "rows" else masked), {}
    if form == "columns":
        source, options = log(x=masked[:, 0], y=masked[:, 1]), {"observation": ["x", "y"]}
    source = [source] if form == "episode" else source | {"timeouts": np.zeros(40)}
    with pytest.raises(GASError, match="empty cell or NaN at row 17"):
        load_dataset(source, **options)
    with pytest.warns(GASWarning, match="left out.*row 17"):
        data = load_dataset(source, **options, split_at_missing=True)
    assert data.episode_ends.tolist() == [17, 39]
    with pytest.raises(GASError, match="NaN at row 17"):
        Dataset(masked, np.ones(40), [40])


def test_a_mask_that_hides_nothing_changes_nothing():
    plain = log(actions=np.arange(40) % 3, timeouts=np.zeros(40))
    assert load_dataset({k: np.ma.array(v) for k, v in plain.items()}) == load_dataset(plain)


def test_a_label_in_another_unicode_form_is_the_same_label(load, run, tmp_path):
    text = CLEAN.replace("a,", "\u00e9,").replace("\u00e9,0.1", "e\u0301,0.1")
    assert load(text) == load(text, time="t") == EXPECTED
    with pytest.warns(GASWarning, match=r"^1 row\(s\) are left out.*row 2\."):
        load(CLEAN.replace("a,0.2", "A,0.2"))
    report = run("inspect", tmp_path / "log.csv", "--observation=x", "--action=v", "--episode=run")
    assert "1 row(s) are left out" in report[1] and "health: ok" not in report[1]


def test_the_advice_on_runs_of_terminals_gives_the_episodes():
    states = WALK + 50 * (np.arange(40) >= 20)[:, None]
    runs = log(observations=states, terminals=np.arange(40) % 20 >= 17)
    with (
        pytest.warns(GASWarning, match="^4 row"),
        pytest.warns(GASWarning, match="ignore_terminals=True and split_at_jumps=True"),
    ):
        load_dataset(runs)
    data = load_dataset(runs, ignore_terminals=True, split_at_jumps=True)
    assert data.episode_ends.tolist() == [20, 40]


def test_from_a_csv_to_an_agent_in_one_command(run, scraps, tmp_path):
    runs = np.searchsorted(scraps.episode_ends, np.arange(2700), side="right")
    values = np.c_[runs, np.arange(2700), scraps.observations[:2700], scraps.actions[:2700]]
    path, out = tmp_path / "log.csv", tmp_path / "a.gas"
    np.savetxt(path, values, delimiter=",", header="run,t,X,Y,u0,u1")
    flags = ["--observation", "X,Y", "--action", "u*", "--episode", "run", "--time", "t"]
    summary = json.loads(run("inspect", path, *flags, "--ignore=0", "--angles=Y", "--json")[1])
    assert (summary["n_episodes"], summary["ignore"], summary["angles"]) == (300, ["X"], ["Y"])
    assert "'run', 't', 'X'" in (message := run("inspect", path)[0]) and "--observation" in message
    small = [f"--set={key}=8" for key in ("tdr_steps", "policy_steps", "tdr_width", "policy_width")]
    with warnings.catch_warnings(action="ignore"):  # It is barely trained.
        assert run("train", path, "--out", out, *flags, *small)[0] == 0
        assert GASAgent.load(out).predict(np.zeros(2), goal=np.ones(2))[0].shape == (2,)


@pytest.mark.parametrize("name", ["[/bold].csv", "\x1b[2J.csv", "x" * 300])
def test_an_odd_name_stays_text_on_the_command_line(run, name, tmp_path):
    for arguments in (["inspect", name], ["train", name, "--out", tmp_path / f"{name}.gas"]):
        message = run(*arguments)[0]
        assert message.startswith("Error:") and ascii(name)[1:-1] in message
