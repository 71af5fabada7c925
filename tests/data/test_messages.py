"""No message advises an option that was passed, blames one that was not, or invents a name."""

import itertools
import re
import warnings

import numpy as np
import pytest

from gas_gym import Dataset, GASError, load_dataset
from tests.data.test_formats import lerobot, replay_buffer, robomimic, zarr_store

ROW = np.arange(40)
WALK = 0.1 * np.random.default_rng(0).normal(size=(40, 2)).cumsum(axis=0)
LOG = {"east": WALK[:, 0], "north": WALK[:, 1], "gas": ROW / 40, "trip": ROW // 20, "clock": ROW}
NAMES = {"observation": ["east", "north"], "action": "gas"}
ARRAYS = {"obs": WALK, "action": WALK, "trip": ROW // 20, "clock": ROW}
ALTERNATE = LOG | {
    key: np.where((key == "gas") == ROW % 2, LOG[key], np.nan) for key in ("east", "north", "gas")
}
SOURCES = {
    "alternate rows": (ALTERNATE, NAMES),
    "alternate rows at one time": (ALTERNATE | {"clock": ROW // 2}, NAMES),
    "no names": (LOG, {}),
    "no action": (LOG, {"observation": "east"}),
    "wrong name": (LOG, NAMES | {"cost": "watts"}),
    "interleaved": (LOG | {"trip": ROW % 2}, NAMES),
    "a label each": (LOG | {"trip": ROW}, NAMES),
    "no labels": (LOG | {"trip": ROW * np.nan}, NAMES),
    "short clock": (LOG | {"clock": ROW[:7]}, NAMES),
    "hole": (ARRAYS | {"obs": np.where(ROW[:, None] == 7, np.nan, WALK), "done": ROW < 0}, {}),
    "short actions": (ARRAYS | {"action": WALK[:7], "done": ROW < 0}, {}),
    "all flagged": (ARRAYS | {"done": ROW >= 0}, {}),
    "runs of flags": (ARRAYS | {"done": ROW % 20 > 16}, {}),
    "bad flag": (ARRAYS | {"Done": ROW}, {}),
    "jump": (ARRAYS | {"obs": WALK + 50 * (ROW[:, None] > 9), "done": ROW < 0}, {}),
    "next": (ARRAYS | {"next_obs": WALK[:, :1]}, {}),
    "shuffled": (ARRAYS | {"next_obs": WALK[::-1]}, {}),
    "batch": (
        {
            "obs": WALK.reshape(4, 10, 2),
            "action": WALK.reshape(4, 10, 2)[:, :9],
            "done": np.zeros((4, 5)),
        },
        {},
    ),
    "some goals": ([ARRAYS, ARRAYS | {"achieved_goals": WALK}], {"achieved_goal": [0]}),
    "dataset": (Dataset(WALK, WALK, [40]), {}),
}
OPTIONS = {
    "episode": "trip",
    "time": "clock",
    "n_envs": 1,
    "split_at_missing": True,
    "split_at_jumps": True,
    "one_trajectory": True,
    "ignore_terminals": True,
}


def messages(source, options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            load_dataset(source, **options)
        except GASError as error:
            yield str(error)
    yield from (str(each.message) for each in caught)


def check(source, given, names, most):
    for count in range(most + 1):
        for more in itertools.combinations(OPTIONS, count):
            options = given | {name: OPTIONS[name] for name in more}
            for message in messages(source, options):
                # A message's first sentence says what is wrong, and the others what to do.
                fault, _, advice = message.partition(". ")
                assert set(re.findall(r"(\w+)=", fault)) <= options.keys(), message
                assert not set(re.findall(r"(\w+)=", advice)) & options.keys(), message
                quoted = re.findall(
                    r"(?<!\w)['\"]([\w*./]+)['\"]", re.sub("(lacks|needs) '[^;]*;", "", message)
                )
                assert set(quoted) <= {*names, "trip", "clock", "watts", "gas"}, message


@pytest.mark.parametrize("name", SOURCES)
def test_logs_and_arrays(name):
    source, given = SOURCES[name]
    check(source, given, source if isinstance(source, dict) else ARRAYS, most=3)


def test_other_formats(tmp_path):
    check(robomimic(tmp_path)[0], {}, ["eef_pos", "object", "task"], most=1)
    check(
        zarr_store(tmp_path)[0], {"observation": "state"}, ["action", "keypoint", "state"], most=1
    )
    buffer = replay_buffer(scale=2)
    buffer.actions /= 2
    keys = "observations", "actions", "rewards", "next_observations"
    check(buffer, {"action_space": buffer.action_space}, keys, most=1)
    folder = lerobot(tmp_path / "lerobot", "v3.0", "video")[0]
    next(folder.rglob("*.mp4")).unlink()
    keys = "observation.state observation.images.top action timestamp frame_index episode_index"
    check(folder, {"observation": "observation.*"}, [*keys.split(), "next.done"], most=1)


@pytest.mark.parametrize("options", [{}, {"split_at_missing": True}, {"time": "clock"}])
@pytest.mark.parametrize("name", ["alternate rows", "alternate rows at one time"])
def test_alternate_rows_are_called_that(name, options):
    with pytest.raises(GASError, match="on separate rows") as caught:
        load_dataset(SOURCES[name][0], **NAMES, episode="trip", **options)
    assert "split_at_missing" not in str(caught.value)


def test_the_command_line_translates_only_the_advice(run, tmp_path):
    (path := tmp_path / "log.csv").write_text("east,gas\n1,0.5\n2,0.5\n,0.5\n4,0.5\n")
    message = run("inspect", path, "--observation=east", "--action=gas")[0]
    assert re.findall(r"--\w+ ?\w*", message) == ["--load split_at_missing"]
