"""The manual's way from bags to a robot, and the logic of the ROS node."""

import re
import shlex
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from examples.ros_node import Driver
from gas_gym.cli import app
from tests.rooms import UNHEALTHY

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)
packages = pytest.importorskip("tests.export.packages")
highlevel = pytest.importorskip("rosbags.highlevel")
bags, lidar = (pytest.importorskip(f"benchmarks.{name}") for name in ("bags", "lidar"))

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "robot.md").read_text(encoding="utf-8")
FEWER = "encoder_steps=1500", "tdr_steps=2000", "policy_steps=2000", "dynamics_steps=0"
GOAL = [4.5, 6.5]
# The simulator gets the library. The robot's own code then finds none of these.
DRIVE = """
import sys
from functools import partial
from benchmarks.lidar import reaches

banned = "torch", "numba", "igraph", "gas_gym", "gymnasium", "onnx"
sys.modules |= dict.fromkeys([*banned, *(name for name in sys.modules if "gas_gym" in name)])
sys.path.insert(0, sys.argv[1])
import robot
from examples.ros_node import Driver

print(sum(reaches(partial(Driver, robot), seed) for seed in range(100, 140)) / 40)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("robot")):
        lidar.record(Path("bags"))
        for line in re.findall(r"^gas-gym (.*)", PAGE.replace("\\\n", ""), re.MULTILINE):
            fewer = [f"--set={each}" for each in FEWER] + ["--seed=0"]
            result = CliRunner().invoke(app, shlex.split(line) + fewer * line.startswith("train"))
            assert result.exit_code == 0, result.exception
    return folder


@pytest.fixture(scope="module")
def robot(folder):
    return packages.imported(folder / "robot")


@pytest.fixture(scope="module")
def scans(folder):
    """The first of a bag's scans, each with its time."""
    with highlevel.AnyReader([folder / "bags" / "run0"]) as reader:
        found = reader.messages([each for each in reader.connections if each.topic == "/scan"])
        return [
            (time / 1e9, reader.deserialize(raw, own.msgtype))
            for (own, time, raw), _ in zip(found, range(30), strict=False)
        ]


def test_the_package_alone_reaches_the_goals(folder):
    result = subprocess.run(
        [sys.executable, "-c", DRIVE, folder], cwd=ROOT, capture_output=True, text=True
    )
    assert float(result.stdout or 0) >= 0.85, result.stderr


def test_the_pages_sample_acts_on_a_message_as_on_its_raw_ranges(robot, scans, monkeypatch):
    monkeypatch.setitem(sys.modules, "robot", robot)
    scan = replace(scan := scans[0][1], ranges=np.where(scan.ranges < 2, scan.ranges, np.inf))
    assert np.isinf(scan.ranges).any()
    names, sample = {"scan": scan}, re.search(r"```py\n(.*?)```", PAGE, re.DOTALL)[1]
    exec(sample, names)
    agent = names["agent"]
    assert (agent.period, agent.topics) == (0.1, {"/scan": "sensor_msgs/msg/LaserScan"})
    np.testing.assert_array_equal(
        agent.predict(scan.ranges, None, True, True, goal=GOAL)[0], names["action"]
    )
    assert sample in (ROOT / "README.md").read_text(encoding="utf-8")


def test_a_replayed_bag_gets_predicts_commands(robot, scans):
    driver, agent, state = Driver(robot, GOAL), robot.Agent(), None
    for time, scan in scans[:10]:
        driver.receive("/scan", scan, time)
        action, state = agent.predict(scan.ranges, state, state is None, True, goal=GOAL)
        expected = dict(zip(["/cmd_vel/linear/x", "/cmd_vel/angular/z"], action, strict=True))
        assert (driver.command(time + 0.02), driver.status) == (expected, "driving")


def test_it_stops_on_stale_or_bad_input_and_then_goes_on(robot, scans):
    driver, (time, scan) = Driver(robot, GOAL), scans[0]

    def outcome(now):
        return bool(driver.command(now)), driver.status.partition(":")[0]

    assert outcome(time) == (False, "/scan is silent")
    driver.receive("/scan", scan, time)
    assert outcome(time + 0.2) == (True, "driving")
    assert outcome(time + 0.4) == outcome(time - 1) == (False, "/scan is silent")
    for bad in (bags.scan(np.ones(7)), bags.scan(np.full(48, np.nan)), bags.twist(1, 0)):
        driver.receive("/scan", bags.as_object(bad), time)
        assert not outcome(time)[0]
    driver.receive("/scan", scan, time)
    assert outcome(time) == (True, "driving")


def test_it_stops_at_its_goal_and_where_there_is_no_route(robot, scans):
    (world := lidar.Robot()).reset(seed=0)
    for goal, why in ((world.state[0, :2], "arrived"), ([500, 500], "no route")):
        (driver := Driver(robot, goal)).receive("/scan", scans[0][1], 0)
        assert driver.command(0) == {} and driver.status.startswith(why)
