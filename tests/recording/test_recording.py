import dataclasses
import errno
import io
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import numpy as np
import ogbench
import pytest

from gas_gym.errors import GASError, GASFileError, GASValueError
from gas_gym.recording.recorder import record
from gas_gym.recording.simulation import arms
from gas_gym.recording.simulation.recipes import RECIPES
from gas_gym.recording.simulation.simulator import Simulator
from gas_gym.utils.workers import Worker

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")

POINT = "pointmaze-medium-stitch"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "data.npz"


def record_episodes(name, out, episodes, **options):
    """Return observations and actions, each of shape (episodes, rows, size)."""
    record(name, out, episodes=episodes, **{"workers": 1, "validation": False, **options})
    with np.load(out) as data:
        return [
            data[key].reshape(episodes, -1, data[key].shape[1])
            for key in ("observations", "actions")
        ]


def shorten(monkeypatch, name, rows):
    monkeypatch.setitem(RECIPES, name, dataclasses.replace(RECIPES[name], rows=rows))


def test_ogbench_loads_both_files(out):
    assert record(f"{POINT}-v0", str(out), episodes=20, workers=1) == out
    _, train, validation = ogbench.make_env_and_datasets(f"{POINT}-v0", dataset_path=str(out))
    assert train["observations"].shape == train["actions"].shape == (20 * 200, 2)
    assert np.flatnonzero(validation["terminals"]).tolist() == [199, 399]
    assert not np.isin(validation["observations"][0], train["observations"]).any()
    assert np.abs(train["actions"]).max() == 1
    assert sorted(path.name for path in out.parent.iterdir()) == ["data-val.npz", "data.npz"]


def test_no_file_that_was_not_named_is_lost(out):
    sibling, notes = out.with_name("data-val.npz"), Path(f"{out}.chunks/notes.npy")
    notes.parent.mkdir()
    notes.write_text("mine")
    for make in (
        lambda: sibling.write_text("mine"),
        lambda: record(POINT, sibling, episodes=1, workers=1, validation=False),
    ):
        make()
        before = sibling.read_bytes()
        with pytest.raises(GASFileError, match=r"would replace .*data-val\.npz"):
            record(POINT, out, episodes=1, workers=1)
        assert sibling.read_bytes() == before and not out.exists()
    sibling.unlink()
    record(POINT, out, episodes=1, workers=1)
    before = sibling.read_bytes()
    record(POINT, out, episodes=1, workers=1, seed=1)  # The pair is replaced together.
    assert sibling.read_bytes() != before
    assert list(notes.parent.iterdir()) == [notes]


def test_a_pipe_that_is_closed_as_on_windows():
    class Closed(io.BufferedWriter):
        def flush(self):
            raise OSError(errno.EINVAL, "Invalid argument")

    worker = Worker(iter, "ended with {status}")
    worker._process.kill()
    worker._process.stdin = Closed(worker._process.stdin.detach())
    worker.send("a message")
    with pytest.raises(GASError, match="ended with"):
        worker.receive()
    worker.kill()


def test_only_the_dataset_is_left_behind(out, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(out.parent))
    record(POINT, out, episodes=1, workers=1, validation=False)
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("name", ["pointmaze-giant-navigate", "pointmaze-teleport-navigate"])
def test_point_steps_are_those_of_the_real_env(name, out):
    observations, actions = record_episodes(name, out, 3)
    env = gymnasium.make(name.replace("navigate", "v0")).unwrapped
    env.reset(seed=0)
    exits = np.array([env.ij_to_xy(cell) for cell in [(1, 7), (6, 1), (6, 10)]])
    bumps = teleports = 0
    for episode, moves in zip(observations, actions, strict=True):
        teleported = False
        for before, action, after in zip(episode, moves, episode[1:], strict=False):
            # A teleport shows one step late, and its exit is random.
            start = exits[np.abs(exits - after).sum(axis=1).argmin()] if teleported else before
            env.set_xy(start)
            real = env.step(action)[0]
            assert np.abs(real - after).max() < 1e-4
            teleported = np.linalg.norm(env.get_xy() - real) > 1
            teleports += teleported
            bumps += np.abs(real - start - 0.2 * action).max() > 1e-3
    assert bumps > 0
    assert (teleports > 0) == ("teleport" in name)


@pytest.mark.parametrize(
    "name", ["antmaze-large-stitch", "scene-play", "cube-single-play", "puzzle-3x3-play"]
)
def test_replaying_the_actions_in_the_real_env_gives_the_observations(name, out, monkeypatch):
    shorten(monkeypatch, name, 200)
    resets = []
    make = gymnasium.make

    def make_and_watch(*args, **kwargs):
        env = make(*args, **kwargs)
        reset = env.unwrapped.reset

        def watched_reset(**arguments):
            resets.append((arguments, np.random.get_state()))  # noqa: NPY002
            return reset(**arguments)

        env.unwrapped.reset = watched_reset
        return env

    monkeypatch.setattr(gymnasium, "make", make_and_watch)
    observations, actions = record_episodes(name, out, 2, seed=1)

    options = {"mode": "data_collection"} if name.endswith("play") else {}
    env = make(f"{RECIPES[name].env}-v0", **options).unwrapped
    arguments, global_state = resets[-1]
    np.random.set_state(global_state)  # noqa: NPY002
    replayed = [env.reset(**arguments)[0], *(env.step(action)[0] for action in actions[-1, :-1])]
    np.testing.assert_array_equal(np.float32(replayed), observations[-1])
    if name == "scene-play":
        assert np.ptp(observations[-1][:, [28, 32]], axis=0).any(), "no button was pressed"
    if name == "cube-single-play":
        assert observations[-1][:, 21].max() > 1, "the cube was never lifted"
    if name == "puzzle-3x3-play":
        assert len(np.unique(observations[-1][:, 19::4], axis=0)) > 3, "too few presses"


@pytest.mark.parametrize("body", ["point", "ant"])
def test_stitch_episodes_end_four_cells_away(body, out):
    observations, _ = record_episodes(f"{body}maze-large-stitch", out, 4)
    env = gymnasium.make("pointmaze-large-v0").unwrapped
    for episode in observations[..., :2]:
        cells_away = env.get_oracle_subgoal(episode[0], episode[0])[1]
        assert cells_away[env.xy_to_ij(episode[-1])] == 4


def test_navigate_episodes_keep_travelling(out):
    observations, _ = record_episodes("pointmaze-medium-navigate", out, 5)
    assert observations.shape == (5, 1001, 2)
    assert (np.ptp(observations[:, -300:], axis=1).max(axis=1) > 3).all()


def test_explore_episodes_wander_with_noisy_actions(out):
    observations, actions = record_episodes("antmaze-medium-explore", out, 1)
    assert observations.shape == (1, 501, 29)
    assert np.ptp(observations[0, :, :2], axis=0).max() > 2
    assert (np.abs(actions) == 1).mean() > 0.3


def test_a_scene_episode_that_loses_the_cube_is_redone(out, monkeypatch):
    shorten(monkeypatch, "scene-play", 5)
    first_try, _ = record_episodes("scene-play", out, 1)
    verdicts = iter([False, False, True])
    monkeypatch.setattr(arms, "_is_out_of_view", lambda cube: next(verdicts, False))
    second_try, _ = record_episodes("scene-play", out, 1)
    assert (first_try[..., :3] != second_try[..., :3]).all()


def test_the_seed_alone_fixes_the_data(out):
    name = "pointmaze-teleport-navigate"
    alone = record_episodes(name, out, 21, seed=3)
    np.testing.assert_array_equal(record_episodes(name, out, 21, seed=3, workers=2), alone)
    np.testing.assert_array_equal(record_episodes(name, out, 2, seed=3)[0], alone[0][:2])
    assert not np.isin(record_episodes(name, out, 1, seed=4)[0][0, 0], alone[0][:, 0]).any()


def test_the_global_generator_is_left_alone(out):
    before = np.random.get_state()  # noqa: NPY002
    record(POINT, out, episodes=1, workers=1)
    np.testing.assert_equal(np.random.get_state(), before)  # noqa: NPY002


@pytest.mark.parametrize(
    ("seed", "damaged", "replayed"), [(0, False, [99]), (0, True, [0, 99]), (1, False, [0, 99])]
)
def test_a_rerun_reuses_only_whole_chunks_of_the_same_recording(
    seed, damaged, replayed, out, monkeypatch
):
    unbroken = record_episodes(POINT, out.with_name("unbroken.npz"), 100, seed=seed)
    play, starts = Simulator.play, []

    def play_with_one_interruption(self, chunk):
        starts.append(chunk.start)
        if len(starts) == 2:
            raise KeyboardInterrupt
        return play(self, chunk)

    monkeypatch.setattr(Simulator, "play", play_with_one_interruption)
    with pytest.raises(KeyboardInterrupt):
        record_episodes(POINT, out, 100)
    assert not out.exists()
    (kept,) = Path(f"{out}.chunks").iterdir()
    if damaged:
        kept.write_bytes(kept.read_bytes()[:1000])

    np.testing.assert_array_equal(record_episodes(POINT, out, 100, seed=seed), unbroken)
    assert starts[2:] == replayed
    assert not kept.parent.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "pointmaze-giant-explore"}, "no recipe for 'pointmaze-giant-explore'"),
        ({"episodes": 0}, "episodes must be"),
        ({"episodes": 2.5}, "episodes must be"),
        ({"episodes": 10**18}, "do not fit in .* GB is free"),
        ({"seed": -1}, "seed must be"),
        ({"seed": None}, "seed must be"),
        ({"workers": 0}, "workers must be"),
        ({"out": "data.hdf5"}, "ends in .npz"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, out, monkeypatch):
    monkeypatch.chdir(out.parent)
    with pytest.raises(GASValueError, match=message):
        record(**{"name": POINT, "out": out, **arguments})
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("obstacle", ["data.npz", "data-val.npz"])
def test_an_unwritable_file_is_refused_before_any_work(obstacle, out):
    out.with_name(obstacle).mkdir()
    with pytest.raises(GASFileError, match=obstacle):
        record(POINT, out)
    assert [path.name for path in out.parent.iterdir()] == [obstacle]


def test_a_worker_that_dies_is_reported(out, monkeypatch):
    monkeypatch.setitem(RECIPES, "known-only-to-the-parent", RECIPES[POINT])
    with pytest.raises(GASError, match="ended with status 1"):
        record("known-only-to-the-parent", out, workers=2)


@needs_proc
def test_ctrl_c_in_an_unguarded_script_ends_its_torch_free_workers(out):
    script = out.with_name("script.py")
    script.write_text(
        "import signal\n"
        "from gas_gym.recording.recorder import record\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"record({POINT!r}, {str(out)!r}, episodes=100_000, workers=2)\n"
    )
    parent = subprocess.Popen([sys.executable, script], start_new_session=True)
    try:
        while not list(out.parent.glob("*.chunks/*.npy")):
            assert parent.poll() is None
            time.sleep(0.05)
        workers = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        assert len(workers) == 2
        assert not any("libtorch" in Path(f"/proc/{pid}/maps").read_text() for pid in workers)
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.wait() != 0
    finally:
        parent.kill()
    assert not any(Path(f"/proc/{pid}").exists() for pid in workers)
    assert list(out.parent.glob("*.chunks/*.npy"))
