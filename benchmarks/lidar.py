"""A two-wheeled robot with a lidar. Each of its topics keeps its own rate, with jitter.

`python -m benchmarks.lidar FOLDER` writes bags of its short trips.
"""

import heapq
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import bags
from benchmarks.generality.mazes import cells_of
from benchmarks.generality.sensors import Scanning

RATES = {"/scan": 15, "/amcl_pose": 12, "/cmd_vel": 10}
RUNS, SECONDS = 6, 200
_JITTER, _RANGE = 0.1, 4.0
# What an action of 1 is in metres and radians a second. The world's own step is a tenth of one.
_FULL = np.array([2.0, np.radians(250)])

Controller = Callable[[float], tuple[float, float]]
"""From the time to a speed and a rate of turn."""


class Robot(Scanning):
    """Its goals lie further off than any trip of its driver."""

    longest_trip, has_pose = 3, True
    cells = cells_of("""
        ########
        #..#...#
        #..#.#.#
        #....#.#
        ##.###.#
        ########
    """)

    def messages(
        self, control: Controller, seconds: float
    ) -> Iterator[tuple[float, str, bags.Message]]:
        """Yield what is published, while the robot follows the latest command."""
        due = sorted((self.np_random.random() / rate, topic) for topic, rate in RATES.items())
        now, command = 0.0, (0.0, 0.0)
        while due[0][0] < seconds:
            time, topic = due[0]
            wait = self.np_random.uniform(1 - _JITTER, 1 + _JITTER) / RATES[topic]
            heapq.heapreplace(due, (time + wait, topic))
            self.state = self.advance(self.state, 10 * (time - now) * np.array([command]) / _FULL)
            now, (x, y, heading) = time, self.state[0]
            if topic == "/cmd_vel":
                yield now, topic, bags.twist(*(command := control(now)))
            elif topic == "/scan":
                ranges = self.read(self.state[0])
                yield now, topic, bags.scan(np.where(ranges < _RANGE, ranges, np.inf), 0.01, _RANGE)
            else:
                yield now, topic, bags.pose(x, y, np.radians(heading))


def record(folder: Path) -> None:
    for run in range(RUNS):
        (robot := Robot()).reset(seed=run)
        driven = robot.messages(lambda _, robot=robot: tuple(_FULL * robot.drive()), SECONDS)
        bags.write_bag(folder / f"run{run}", driven)


def reaches(driver: Any, seed: int) -> bool:
    """Give a new `Driver`, as in examples/ros_node.py, 20 seconds to reach a goal."""
    (robot := Robot()).reset(seed=seed)
    driver = driver(robot.goal)

    def control(now: float) -> tuple[float, float]:
        command = driver.command(now)
        return command.get("/cmd_vel/linear/x", 0), command.get("/cmd_vel/angular/z", 0)

    for now, topic, message in robot.messages(control, 20):
        if topic in driver.agent.topics:
            driver.receive(topic, bags.as_object(message), now)
        if robot.met(robot.state)[0]:
            return True
    return False


if __name__ == "__main__":
    record(Path(sys.argv[1]))
