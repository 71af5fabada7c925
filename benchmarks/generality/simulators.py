"""Other people's simulators, each with its own sensor. They need the `simulators` extra."""

import json
import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.generality.mazes import cells_of
from benchmarks.generality.sensors import Sensing, Wheeled

_LEFT, _RIGHT, _FORWARD = range(3)


class IRSim(Wheeled):
    """ir-sim's two-wheeled robot and its lidar: 100 beams over the half ahead. A bump stops it."""

    cells = cells_of("""
        ###########
        #....#....#
        #.#..#..#.#
        #.#.......#
        #....##.###
        ###.##....#
        #......#..#
        #..##..#..#
        #......#..#
        ###########
    """)

    def __init__(self) -> None:
        import irsim

        walls = [
            {
                "shape": {"name": "rectangle", "length": 1, "width": len(run[0])},
                "state": [row + 0.5, (run.start() + run.end()) / 2, 0],
            }
            for row, line in enumerate(self.cells)
            for run in re.finditer("#+", "".join(line))
        ]
        posts = [
            {"shape": {"name": "circle", "radius": 0.25 + 0.03 * (sum(at) % 7)}, "state": [*at, 0]}
            for at in (np.argwhere(self.cells == "o") + 0.5).tolist()
        ]
        robot = {
            "kinematics": {"name": "diff"},
            "shape": {"name": "circle", "radius": 0.15},
            "state": [1.5, 1.5, 0],
            "vel_min": [-1, -2],
            "vel_max": [1, 2],
            "sensors": [{"name": "lidar2d", "noise": True, "std": 0.02}],
        }
        world = {"height": len(self.cells.T), "width": len(self.cells), "step_time": 0.2}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "world.yaml"
            path.write_text(
                json.dumps({"world": world, "robot": [robot], "obstacle": walls + posts})
            )
            options = {"display": False, "disable_all_plot": True, "log_level": "CRITICAL"}
            self.simulator = irsim.make(str(path), seed=0, **options)
        super().__init__()

    def _put(self, state: np.ndarray) -> None:
        robot = self.simulator.robot
        robot.set_state([*state[:2], np.radians(state[2])])
        robot.stop_flag = False
        robot.trajectory.clear()

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self._put(states[0])
        self.simulator.step(actions.clip(-1, 1).T * [[1], [2]])
        robot = self.simulator.robot
        x, y, heading = robot.state.ravel()
        return np.array([[*(states[0, :2] if robot.collision else (x, y)), np.degrees(heading)]])

    def read(self, state: np.ndarray) -> np.ndarray:
        if not np.array_equal(state[:2], self.simulator.robot.state[:2, 0]):
            self._put(state)
            self.simulator.robot.sensor_step()
        return np.float32(self.simulator.get_lidar_scan()["ranges"])


class IRSimWithPosts(IRSim):
    """Another floor, on which each "o" is a round post."""

    cells = cells_of("""
        ############
        #...#......#
        #.o.#..o...#
        #........o.#
        #...###....#
        ##.##.###.##
        #......#...#
        #..o.#...o.#
        #....#.#...#
        ############
    """)


class MiniWorld(Wheeled):
    """MiniWorld's FourRooms, from its 60 x 80 camera. The rooms and their textures are alike."""

    action_space, limit, radius = spaces.Discrete(3), 600, 1.0
    cells = np.full((16, 16), "#")
    cells[1:7, 1:7] = cells[1:7, 9:15] = cells[9:15, 1:7] = cells[9:15, 9:15] = "."
    cells[3:5, 7:9] = cells[11:13, 7:9] = cells[7:9, 3:5] = cells[7:9, 11:13] = "."
    longest_trip = 10

    def __init__(self) -> None:
        os.environ.setdefault("EGL_PLATFORM", "surfaceless")
        import pyglet

        pyglet.options["headless"] = True
        from miniworld.envs import FourRooms

        self.escape: list[int] = []
        """What the driver does after a bump, last first."""
        self.simulator = FourRooms()
        self.simulator.reset(seed=0)
        # The driver keeps a cell away from the box.
        middles = np.moveaxis(np.indices(self.cells.shape), 0, -1) + 0.5
        gaps = np.linalg.norm(middles - self.simulator.box.pos[::2] - 8, axis=-1)
        self.cells = np.where(gaps < 1.3, "#", self.cells)
        super().__init__()

    def _put(self, state: np.ndarray) -> None:
        agent = self.simulator.agent
        agent.pos, agent.dir = np.array([state[0] - 8, 0, state[1] - 8]), -np.radians(state[2])

    def spots(self) -> np.ndarray:
        while True:
            pair, agent = super().spots(), self.simulator.agent
            places = np.insert(pair - 8, 1, 0, axis=1)
            if not any(self.simulator.intersect(agent, at, agent.radius) for at in places):
                return pair

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        self._put(states[0])
        # Its `step` would draw a frame too, which `read` does.
        if actions[0] != _FORWARD:
            self.simulator.turn_agent(15 if actions[0] == _LEFT else -15)
        elif not self.simulator.move_agent(0.15, 0) and not self.escape:
            self.escape = [_FORWARD] * 3 + [int(self.np_random.integers(2))] * 6
        agent = self.simulator.agent
        return np.array([[*(agent.pos[::2] + 8), -np.degrees(agent.dir)]])

    def read(self, state: np.ndarray) -> np.ndarray:
        self._put(state)
        return self.simulator.render_obs()

    def drive(self, _: Any = None) -> Any:
        if self.np_random.random() < 0.2:
            return int(self.np_random.integers(3))
        if self.escape:
            return self.escape.pop()
        turn = self.steer()[1]
        return _FORWARD if abs(turn) < 0.3 else _RIGHT if turn > 0 else _LEFT


class MiniGrid(Sensing):
    """MiniGrid's FourRooms, from its 7 x 7 view. A goal is a view that one pose alone has."""

    action_space, limit = spaces.Discrete(3), 200

    def __init__(self) -> None:
        from minigrid.envs import FourRoomsEnv

        rooms = FourRoomsEnv()
        rooms.reset(seed=0)
        self.cells = np.where(rooms.grid.encode()[..., 0] == 1, ".", "#")
        self.poses = np.array(
            [(*at, to) for at in np.argwhere(self.cells == ".") for to in range(4)]
        )
        self.views = {}
        for pose in map(tuple, self.poses):
            rooms.agent_pos, rooms.agent_dir = pose[:2], pose[2]
            self.views[pose] = rooms.gen_obs()["image"]
        counts = Counter(view.tobytes() for view in self.views.values())
        self.unique = self.poses[[counts[view.tobytes()] == 1 for view in self.views.values()]]
        super().__init__()

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        return self.np_random.choice(self.poses), self.np_random.choice(self.unique)

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        x, y, heading = states[0]
        if actions[0] != _FORWARD:
            return np.array([(x, y, (heading + (1 if actions[0] == _RIGHT else -1)) % 4)])
        ahead = x + (1, 0, -1, 0)[heading], y + (0, 1, 0, -1)[heading]
        return np.array([(*ahead, heading)]) if self.cells[ahead] == "." else states

    def achieved(self, states: np.ndarray) -> np.ndarray:
        return states

    def read(self, state: np.ndarray) -> np.ndarray:
        return self.views[tuple(state)]

    def observe(self) -> dict[str, Any]:
        return {"observation": self.read(self.state[0]), "desired_goal": self.read(self.goal)}

    def drive(self, _: Any = None) -> Any:
        return int(self.np_random.choice(3, p=(0.2, 0.2, 0.6)))
