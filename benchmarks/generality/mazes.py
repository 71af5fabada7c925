"""Robots in mazes of 1 m cells."""

from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.generality.world import World
from benchmarks.worlds import Step


def cells_of(picture: str) -> np.ndarray:
    return np.array([list(row) for row in picture.split()])


class Maze(World):
    """A point that moves up to 0.2 m along each axis, and slides along walls."""

    cells = cells_of("""
        #########
        #.....#.#
        #.###.#.#
        #...#...#
        ###.###.#
        #...#...#
        #.#.#.###
        #.#.....#
        #########
    """)

    def spots(self) -> np.ndarray:
        free = np.argwhere(self.cells == ".")
        pair = self.np_random.choice(free, 2, replace=False)
        return pair + self.np_random.uniform(0.3, 0.7, (2, 2))

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        return tuple(self.spots())

    def passable(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.cells[tuple(ends.astype(int).T)] != "#"

    def slide(self, points: np.ndarray, moves: np.ndarray) -> np.ndarray:
        for axis in np.eye(2):
            ends = points + moves * axis
            points = np.where(self.passable(points, ends)[:, None], ends, points)
        return points

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return self.slide(states, 0.2 * actions.clip(-1, 1))


class Spiral(Maze):
    """One corridor, one cell wide, that winds inwards."""

    limit = 400
    cells = cells_of("""
        ###########
        #.........#
        #########.#
        #.......#.#
        #.#####.#.#
        #.#...#.#.#
        #.#.###.#.#
        #.#.....#.#
        #.#######.#
        #.........#
        ###########
    """)


class ThinWalls(Maze):
    """Walls of no thickness, between cells. Cell (i, j) is drawn at (2i + 1, 2j + 1)."""

    drawing = cells_of("""
        ###########
        #.....#...#
        #####.#.#.#
        #...#...#.#
        #.#.#####.#
        #.#.....#.#
        #.#####.#.#
        #.#...#...#
        #.#.#.###.#
        #...#.....#
        ###########
    """)
    cells = drawing[1::2, 1::2]

    def passable(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        between = (np.floor(starts) + np.floor(ends) + 1).astype(int)
        return self.drawing[tuple(between.T)] != "#"


class Crowded(Maze):
    """The observation also holds someone else, who walks about and never gets in the way."""

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        self.walker, self.stride = self.np_random.uniform(1, 8, 2), np.zeros(2)
        return super().draw()

    def step(self, action: Any) -> Step:
        self.stride = 0.9 * self.stride + self.np_random.normal(0, 0.05, 2)
        ahead = self.walker + self.stride
        self.stride[(ahead < 1) | (ahead > 8)] *= -1
        self.walker = self.walker + self.stride
        return super().step(action)

    def sensed(self) -> np.ndarray:
        return np.append(self.state[0], self.walker)


class Instrumented(Crowded):
    """And a battery that drains with effort, and a clock that runs on across episodes."""

    clock = 0.0

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        self.battery = self.np_random.uniform(40, 100)
        return super().draw()

    def step(self, action: Any) -> Step:
        self.battery -= 0.05 * (1 + np.linalg.norm(action))
        self.clock += 0.1
        return super().step(action)

    def sensed(self) -> np.ndarray:
        return np.append(super().sensed(), [self.battery, self.clock])


class Puck(Maze):
    """Actions are forces, so they reach the position only through the velocity."""

    grain = np.array([0.15, 0.15, 0.05, 0.05])

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        start, goal = self.spots()
        return np.append(start, [0, 0]), goal

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        points = self.slide(states[:, :2], states[:, 2:])
        return np.hstack([points, 0.8 * (points - states[:, :2]) + 0.05 * actions.clip(-1, 1)])


class Rover(Maze):
    """Two wheels: it drives along its heading, which a compass gives in degrees."""

    limit, grain = 300, np.array([0.15, 0.15, 15])

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        start, goal = self.spots()
        return np.append(start, self.np_random.uniform(0, 360)), goal

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        speed, turn = actions.clip(-1, 1).T
        heading = (states[:, 2] + 25 * turn) % 360
        way = np.stack([np.cos(np.radians(heading)), np.sin(np.radians(heading))], axis=1)
        return np.column_stack([self.slide(states[:, :2], 0.2 * speed[:, None] * way), heading])


class KeyAndDoor(World):
    """A grid whose door opens only to one who holds the key. The state is (row, column, key)."""

    action_space, moves, grain, radius = spaces.Discrete(4), np.arange(4), 1, 0.5
    cells = cells_of("""
        ###########
        #....#....#
        #.##.#.##.#
        #.#k.D....#
        #.####.#..#
        #....#.#..#
        ###########
    """)

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        free = np.argwhere(self.cells == ".")
        start = self.np_random.choice(free[free[:, 1] < 5])
        return np.append(start, 0), self.np_random.choice(free[(free != start).any(axis=1)])

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        ends = states[:, :2] + np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])[actions]
        ahead, has_key = self.cells[tuple(ends.T)], states[:, 2] == 1
        blocked = (ahead == "#") | ((ahead == "D") & ~has_key)
        return np.column_stack(
            [np.where(blocked[:, None], states[:, :2], ends), has_key | (ahead == "k")]
        )
