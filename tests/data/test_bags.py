"""ROS bags, from the file to the dataset and back to what a robot's messages give."""

import json
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from gas_gym import GASError, load_dataset
from gas_gym.cli import app
from gas_gym.data.ros import messages
from gas_gym.errors import GASWarning

pytest.importorskip("rosbags")
from benchmarks import bags

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

REAL = Path(__file__).parents[3] / "shared/real"
DRIVE = {"observation": "/odom", "action": "/cmd_vel", "rate": 10}
FORMATS = "run.bag", "run.mcap", "run.db3", "run"
FRAME = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)


def drive(seconds=2.0, x=1.0, frame="odom"):
    """Odometry at 50 Hz whose x is `x` plus the time, and one command."""
    times = np.arange(round(50 * seconds) + 1) / 50
    moves = [(t, "/odom", bags.odometry(x + t, t / 2, t / 10, 1, 0.1, frame)) for t in times]
    return [*moves, (0, "/cmd_vel", bags.twist(1, 0.1))]


def each_step(topic, make, count=21):
    return [(step / 10, topic, make(step)) for step in range(count)]


@pytest.fixture
def load(tmp_path):
    def load(items, name="run.mcap", **options):
        (tmp_path / name).unlink(missing_ok=True)
        return load_dataset(bags.write_bag(tmp_path / name, items), **DRIVE | options)

    return load


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_named_columns(tmp_path, name, compress):
    more = {"storage": "db3", "compress": compress and name != "run.db3"}
    data = load_dataset(bags.write_bag(tmp_path / name, drive(), **more), **DRIVE)
    names = "x", "y", "yaw", "linear/x", "angular/z"
    assert data.column_names == tuple(f"/odom/{name}" for name in names)
    assert data.action_names == ("/cmd_vel/linear/x", "/cmd_vel/angular/z")
    assert (data.angles, data.period, data.n_episodes) == ((2,), 0.1, 1)
    times = np.arange(21) / 10
    assert np.allclose(data.observations[:, :3].T, [1 + times, times / 2, times / 10])
    assert np.allclose(data.actions[:-1], [1, 0.1])


def test_an_observation_is_from_the_past_and_an_action_holds_until_the_next_step(load):
    late = [(0.001 + step / 10, "/scan", bags.scan([1 + step / 10])) for step in range(20)]
    changes = [(0.5, "/cmd_vel", bags.twist(3, 0)), (0.775, "/cmd_vel", bags.twist(-1, 0))]
    data = load([*drive(), *changes])
    assert np.allclose(data.actions[3:10, 0], [1, 1, 3, 3, 2, -1, -1])
    data = load([*drive(), *late], observation=["/odom/x", "/scan"])
    # Both count the time, and the ticks come just after each scan and before the next odometry.
    assert np.allclose(data.observations.T, 1 + np.arange(20) / 10)


def test_jitter_neither_repeats_nor_skips_a_reading(load):
    jitter = np.append(0, np.random.default_rng(0).uniform(-0.02, 0.02, 99))
    scans = [(k / 10 + jitter[k], "/scan", bags.scan([1 + k / 100])) for k in range(100)]
    data = load([*scans, (0, "/cmd_vel", bags.twist(1, 0))], observation="/scan")
    assert data.n_episodes == 1
    assert np.isclose(np.diff(data.observations[:, 0]), 0.01, atol=1e-5).mean() > 0.95


def test_each_step_has_the_latest_of_uneven_scans(load):
    times = np.append(0, np.random.default_rng(1).uniform(0.02, 0.19, 99).cumsum())
    scans = [(time, "/scan", bags.scan([1 + time], range_max=99)) for time in times]
    clock = [(t, "/joy", ("sensor_msgs/msg/Joy", {"axes": [0, t]})) for t in np.arange(0, 12, 0.01)]
    data = load([*scans, *clock, drive()[-1]], observation=["/scan", "/joy/axes/1"], max_gap=9)
    seen, now = data.observations[:100].T
    # The tick is within 0.01 s after the time that /joy tells.
    first, last = (1 + times[np.searchsorted(times, now + lag) - 1] for lag in (1e-5, 0.01))
    assert (np.isclose(seen, first) | np.isclose(seen, last)).all()


def test_a_silent_sensor_ends_the_episode_and_leaves_no_stale_rows(load):
    items = [item for item in drive(4) if not 1.5 < item[0] < 2.5]
    with pytest.warns(GASWarning, match=r"silence.*'/odom' 1 time.*max_gap="):
        data = load(items)
    assert data.episode_ends.tolist() == [16, 32]
    assert np.diff(data.observations[:, 0]).min() > 0.09
    assert load(items, max_gap=2, split_at_jumps=False).episode_ends.tolist() == [41]


def test_a_clock_that_leaps_by_years_costs_nothing(load):
    with pytest.warns(GASWarning, match="silence"):
        data = load([*drive(), *((t - 1e9, *rest) for t, *rest in drive())], max_bytes=10**6)
    assert data.n_episodes == 2


def test_fields_by_path_and_a_goal_that_is_not_observed(load):
    poses = each_step("/amcl_pose", lambda step: bags.pose(step, -step, 0))
    stamped = each_step("/drive", lambda step: bags.twist(step, 0, stamped=True))
    goal = ["/amcl_pose/x", "/amcl_pose/y"]
    names = ["/odom/pose/pose/position/y", "/odom/z", "/odom/pose/pose/orientation/w"]
    data = load(
        [*drive(), *poses, *stamped], observation=names, action="/drive", achieved_goal=goal
    )
    assert data.column_names == tuple(names) and data.action_names == ("/drive/linear/x",)
    assert np.allclose(data.observations[10], [0.5, 0, np.cos(0.05)])
    assert data.achieved_goals[7].tolist() == [7, -7] and data.actions[7] == 7
    assert messages.needed(data.topics) == ["/odom"]
    assert messages.command_from(data.topics, [0.5]) == {"/drive/linear/x": 0.5}
    with pytest.raises(GASError, match="finite number for each"):
        messages.command_from(data.topics, [np.nan])


def test_a_type_of_the_users_own_with_whole_number_commands(tmp_path):
    own = {"lab/msg/State": "float32 x\nfloat32 theta\nstring note", "lab/msg/Gear": "int8 gear"}
    items = each_step("/pose", lambda step: ("lab/msg/State", {"x": step, "theta": 1}))
    items += [(t, "/gear", ("lab/msg/Gear", {"gear": gear})) for t, gear in [(0, 0), (0.53, 2)]]
    path = bags.write_bag(tmp_path / "own.bag", items, definitions=own)
    data = load_dataset(path, observation="/pose", action="/gear", rate=10)
    assert (data.column_names, data.angles) == (("/pose/x", "/pose/theta"), (1,))
    assert data.actions[3:7].tolist() == [0, 0, 2, 2]


def test_beams_with_no_return_are_filled(load):
    raw = np.array([1, np.inf, np.nan, 0, 11, -np.inf, 0.1], np.float32)
    items = [*drive(), *each_step("/scan", lambda _: bags.scan(raw))]
    data = load(items, observation="/scan")
    assert np.allclose(data.observations, [1, 10, 10, 10, 10, 0.1, 0.1])
    for given in (raw, raw.tolist(), bags.as_object(bags.scan(raw))):
        row = messages.observation_from(data.topics, {"/scan": given})
        assert row.dtype == np.float32 and np.array_equal(row, data.observations[0])
    for given in ({}, {"/scan": raw[:3]}, {"/scan": "far"}):
        with pytest.raises(GASError, match="'/scan'"):
            messages.observation_from(data.topics, given)

    data = load(items, observation=["/odom/y", "/scan"])
    dirty = np.column_stack([data.observations[:, 0], np.tile(raw, (21, 1))])
    for given in (dirty, data.observations):
        assert np.array_equal(messages.cleaned(data.topics, given), data.observations)
    assert np.array_equal(messages.cleaned(data.topics, dirty[0]), data.observations[0])
    assert np.isnan(dirty).any()


def test_joints_go_by_name_and_other_publishers_are_passed_over(load):
    def arm(step):
        pairs = [("elbow", step), ("wrist", -step)][:: 1 if step % 2 else -1]
        return bags.joints(dict(pairs))

    grip = [(0.05 + k / 10, "/joint_states", bags.joints({"grip": k})) for k in range(20)]
    items = [*drive(), *each_step("/joint_states", arm), *grip]
    with pytest.warns(GASWarning, match="position/grip' come in messages of their own"):
        data = load(items, observation="/joint_states")
    assert data.column_names == ("/joint_states/position/elbow", "/joint_states/position/wrist")
    assert data.observations.tolist() == [[step, -step] for step in range(21)]
    data = load(items, observation=["/joint_states/wrist", "/joint_states/position/grip"])
    assert data.observations[3].tolist() == [-4, 3]


@pytest.mark.parametrize(
    "message",
    [
        bags.image(FRAME, padding=4),
        bags.image(FRAME[..., ::-1], "bgr8"),
        bags.image(np.dstack([FRAME, FRAME[..., 0]]), "rgba8"),
        bags.compressed_image(FRAME),
    ],
)
def test_frames_are_rgb_and_can_be_shrunk(load, message):
    items = [*drive(), *each_step("/camera/image", lambda _: message)]
    assert np.array_equal(load(items, observation="/camera/image").observations[3], FRAME)
    data = load(items, observation=["/odom", "/camera/image"], image_size=12)
    small = data.observations["/camera/image"]
    assert np.abs(small[0] - FRAME.reshape(8, 2, 12, 2, 3).mean(axis=(1, 3))).max() <= 0.5
    assert data.angles == (2,)

    given = {"/camera/image": bags.as_object(message), "/odom": bags.as_object(items[0][2])}
    row = messages.observation_from(data.topics, given)
    assert all(np.array_equal(row[key], value[0]) for key, value in data.observations.items())
    full = messages.decoded(given["/camera/image"], "")[0]
    for frames in (np.stack([full, full]), small[:2]):
        done = messages.cleaned(data.topics, {"/camera/image": frames})
        assert np.array_equal(done["/camera/image"], small[:2])


def test_many_frames_go_to_disk(load, monkeypatch):
    items = [*drive(), *each_step("/image", lambda step: bags.image(FRAME + np.uint8(step)))]
    expected = load(items, observation="/image")
    monkeypatch.setattr("gas_gym.data.mapped.LARGE_BYTES", 5 * FRAME.size)
    monkeypatch.setattr("gas_gym.data.ros.listening._BLOCK_BYTES", 1)
    data = load(items, observation="/image")
    assert isinstance(data.observations, np.memmap) and data == expected


def test_depth_and_imu(load):
    depth = np.full((32, 32), 2.5, np.float32)
    depth[:2] = np.nan
    items = [*drive(), *each_step("/depth", lambda _: bags.image(depth, "32FC1"))]
    frames = load(items, observation="/depth", image_size=(16, 16)).observations
    assert frames.shape == (21, 16, 16) and frames[0, :2, 0].tolist() == [0, 2.5]
    data = load([*drive(), *each_step("/imu", lambda k: bags.imu(k / 10, 1))], observation="/imu")
    assert data.column_names[:2] == ("/imu/yaw", "/imu/angular_velocity/z")
    assert np.allclose(data.observations[10], [1, 1, 9.81])


@pytest.mark.parametrize("name", ["run.bag", "run.mcap"])
def test_a_transform_is_composed_along_the_tree(load, name):
    fixed = bags.transforms(("base_link", "arm/tip", 1, 0, 0))
    located = bags.transforms(("map", "odom", 5, 0, np.pi / 2))
    moves = each_step("/tf", lambda step: bags.transforms(("odom", "base_link", step, 0, 0)))
    items = [*drive(), (0, "/tf_static", fixed), *each_step("/tf", lambda _: located)[3:], *moves]
    data = load(items, name, observation="/tf")
    assert data.column_names == tuple(f"/tf/map/base_link/{each}" for each in ("x", "y", "yaw"))
    assert np.allclose(data.observations[0], [5, 3, np.pi / 2])
    assert messages.needed(data.topics) == ["/tf"]
    data = load(items, name, observation=["/tf/arm/tip/map/x", "/tf/arm/tip/map/y"])
    assert np.allclose(data.observations[0], [-4, 5])
    assert messages.needed(data.topics) == ["/tf", "/tf_static"]

    tree = messages.Transforms(bags.as_object(fixed), bags.as_object(moves[3][2]))
    with pytest.raises(GASError, match="No transform leads"):
        messages.observation_from(data.topics, {"/tf": tree})
    tree.add(bags.as_object(located))
    row = messages.observation_from(data.topics, {"/tf": tree})
    assert np.array_equal(row, data.observations[0])


def test_runs_that_share_no_frame_are_named(tmp_path):
    def runs(folder, *drives):
        names = "run10.bag", "run2", "run3.db3"
        for name, items in zip(names, drives, strict=False):
            bags.write_bag(tmp_path / folder / name, items)
        return tmp_path / folder

    data = load_dataset(runs("apart", drive(x=7), drive(x=0), drive(x=5)), **DRIVE)
    assert data.observations[[0, 21, 42], 0].tolist() == [0, 5, 7]
    load_dataset(runs("docked", drive(x=0, frame="map"), drive(x=0, frame="map")), **DRIVE)
    folder = runs("reset", drive(x=0), drive(x=0))
    for source in (folder, sorted(folder.iterdir())):
        with pytest.warns(GASWarning, match="'/odom' starts at zero in 2 of 2 bags.*/amcl_pose"):
            load_dataset(source, **DRIVE)
    load_dataset(folder, **DRIVE | {"observation": "/odom/twist"})
    with pytest.warns(GASWarning, match="given in 'map', 'odom'"):
        load_dataset(runs("mixed", drive(), drive(frame="map")), **DRIVE)
    with pytest.warns(GASWarning, match="1 of 2 bags are left out.*/cmd_vel"):
        assert load_dataset(runs("idle", drive()[:-1], drive()), **DRIVE).n_episodes == 1


def test_tables_beside_a_bag_are_still_read(tmp_path):
    bags.write_bag(tmp_path / "run.bag", drive())
    np.savez(tmp_path / "run.npz", observations=np.arange(3.0), actions=np.ones(3))
    assert load_dataset(tmp_path).n_rows == 3 and load_dataset(tmp_path, **DRIVE).n_rows == 21


@pytest.mark.parametrize(
    ("name", "compress"), [*((name, False) for name in FORMATS), ("a.bag", True), ("a.mcap", True)]
)
def test_a_bag_that_was_cut_off_gives_what_it_holds(tmp_path, name, compress):
    path = bags.write_bag(tmp_path / name, drive(12), compress=compress)
    whole = load_dataset(path, **DRIVE)
    file = next(path.glob("*.mcap")) if path.is_dir() else path
    content = file.read_bytes()
    file.write_bytes(content[: len(content) * 4 // 10])
    with pytest.warns(GASWarning, match="cut off"):
        part = load_dataset(path, **DRIVE)
    assert 20 < part.n_rows < whole.n_rows
    assert np.array_equal(part.observations[:-1], whole.observations[: part.n_rows - 1])
    for length in (0, 40):
        file.write_bytes(content[:length])
        with pytest.raises(GASError, match="no message is left"):
            load_dataset(path, **DRIVE)


def test_old_bags_need_no_definitions_and_no_definition_runs_as_code(tmp_path):
    def edit(statement, *values):
        with closing(sqlite3.connect(path)) as base, base:
            base.execute(statement, values)

    path = bags.write_bag(tmp_path / "run.db3", drive())
    expected = load_dataset(path, **DRIVE)
    update = "UPDATE message_definitions SET encoded_message_definition = ? WHERE topic_type LIKE ?"
    edit(update, "float64[99999999] x", "%Twist")
    with pytest.raises(GASError, match="no plain name and no length"):
        load_dataset(path, **DRIVE)
    edit("DELETE FROM message_definitions")
    assert load_dataset(path, **DRIVE) == expected
    edit("UPDATE topics SET type = ? WHERE name = '/cmd_vel'", "a/msg/B'+str(1)+'")
    with pytest.raises(GASError, match="could run as code"):
        load_dataset(path, **DRIVE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": None}, r"needs rate=.*For example: load_dataset"),
        ({"rate": -1}, "rate must be above 0"),
        ({"rate": 1e6}, "fastest sensor"),
        ({"observation": "/odo"}, "Choose from: '/broken', '/cmd_vel', '/odom'"),
        ({"observation": "/odom/speed"}, "holds no number.*'/odom/linear/x'"),
        ({"observation": ["/odom", "/odom/x"]}, "twice"),
        ({"observation": "/broken"}, "'/broken/x' has NaN.*split_at_missing"),
        ({"time": "t"}, "time= names what a bag does not have"),
        ({"image_size": 2}, "image_size must be"),
        ({"max_bytes": 100}, "max_bytes"),
    ],
)
def test_bad_options_name_the_cause(load, options, message):
    broken = each_step("/broken", lambda step: bags.pose(np.nan if step == 5 else step, 0, 0))
    with pytest.raises(GASError, match=message):
        load([*drive(), *broken], **options)


def test_the_period_and_topics_last_but_do_not_count(load, tmp_path):
    items = [*drive(), *each_step("/camera/image", lambda _: bags.image(FRAME))]
    for observation in ("/odom", ["/odom", "/camera/image"]):
        data = load(items, observation=observation)
        data.save(tmp_path / "data.npz")
        saved = load_dataset(tmp_path / "data.npz")
        for other in (saved, load_dataset([data, saved]), load_dataset(data, ignore=[0])):
            assert (other.period, other.topics, other.angles) == (0.1, data.topics, (2,))
        assert saved == data == data._replace(period=None, topics=None)
    with pytest.warns(GASWarning, match="one rate="):
        assert load_dataset([load(items), load(items, rate=5)]).period is None


def test_memory_does_not_follow_the_bags_size(tmp_path):
    frame, peaks = bags.image(np.zeros((200, 200, 3), np.uint8)), []
    for seconds in (2, 20):
        items = [(k / 25, "/image", frame) for k in range(25 * seconds)]
        path = bags.write_bag(tmp_path / f"{seconds}.bag", [*items, drive()[-1]])
        tracemalloc.start()
        load_dataset(path, **DRIVE | {"observation": "/image", "image_size": 8})
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_inspect_lists_the_topics_and_its_suggestion_loads(tmp_path):
    path = str(bags.write_bag(tmp_path / "run.bag", drive()))
    text = CliRunner().invoke(app, ["inspect", path]).stdout
    assert "/odom nav_msgs/msg/Odometry 101 50.0" in " ".join(text.split())
    assert "--observation /odom --action /cmd_vel --rate 10" in text
    found = json.loads(CliRunner().invoke(app, ["inspect", path, "--json"]).stdout)
    assert load_dataset(path, **found["suggestion"]["options"]).n_transitions == 20
    flags = ["--observation", "/odom/x,/odom/y", "--action", "/cmd_vel", "--rate", "5", "--json"]
    found = json.loads(CliRunner().invoke(app, ["inspect", path, *flags]).stdout)
    assert (found["n_transitions"], found["period"]) == (10, 0.2)


def test_the_robots_module_needs_only_numpy():
    code = "import sys, gas_gym.data.ros.messages; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"rosbags", "PIL", "gymnasium", "torch", "gas_gym.data.arrays"} & set(loaded)


@pytest.mark.skipif(not REAL.exists(), reason="the real files are absent")
def test_real_bags():
    options = {"observation": ["/tf/map/base_link", "/amcl_pose"], "action": "/odom", "rate": 10}
    with pytest.warns(GASWarning, match="silence"):
        data = load_dataset(REAL / "nav2_turtlebot.mcap", **options)
    assert data.action_names == ("/odom/linear/x", "/odom/angular/z") and data.n_rows > 800
    # The two are separate accounts of where the robot is on the map.
    assert np.median(np.abs(data.observations[:, :2] - data.observations[:, 3:5])) < 0.2
    options = {"observation": ["/joint_states", "/imu/data"], "rate": 10}
    data = load_dataset(REAL / "arm_joints.mcap", action="/joint_states/velocity/arm*", **options)
    assert data.observations.shape[1] == 29 and data.actions.shape[1] == 3
