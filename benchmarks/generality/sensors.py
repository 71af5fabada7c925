"""Robots with no pose: they have a range scanner or a camera, and a goal is what they would see."""

from collections import deque
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from benchmarks.generality import mazes
from benchmarks.generality.mazes import cells_of

FLAT = cells_of("""
    #############
    #...#....#..#
    #...#....#..#
    #.......##..#
    ##.###......#
    #...###.##.##
    #...#....#..#
    #...#.#.....#
    #.....#..#..#
    #############
""")
OFFICE = cells_of("""
    ############
    #..#...#...#
    #......#...#
    #..##.###.##
    ##.#.......#
    #..#.####..#
    #..#...#...#
    #.###..#.#.#
    #......#.#.#
    #..##......#
    ############
""")
CLINIC = cells_of("""
    ##############
    #....#...#...#
    #....#...#...#
    #.##.....##.##
    #..#.#.......#
    ####.######..#
    #......#..#..#
    #..#......#.##
    #..#...##....#
    ##############
""")
_SIDES = np.array([(0, 1), (1, 0), (0, -1), (-1, 0)])


class Sensing(mazes.Maze):
    """The goal is a reading from the goal's place. `has_pose` makes it the place itself."""

    cells, limit, radius, has_pose = FLAT, 400, 0.5, False
    longest_trip = 5
    """In cells. No trip in the data is as long as any task."""

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            {key: self._space(value) for key, value in self.reset(seed=0)[0].items()}
        )

    @staticmethod
    def _space(value: np.ndarray) -> spaces.Box:
        bounds = (0, 255) if value.dtype == np.uint8 else (-np.inf, np.inf)
        return spaces.Box(*bounds, value.shape, value.dtype)

    @cached_property
    def hops(self) -> dict[tuple[int, ...], np.ndarray]:
        """From each free cell, the number of cells to every other."""
        found = {}
        for start in map(tuple, np.argwhere(self.cells == ".")):
            hops, queue = np.full(self.cells.shape, np.inf), deque([start])
            hops[start] = 0
            while queue:
                for cell in map(tuple, (here := queue.popleft()) + _SIDES):
                    if self.cells[cell] == "." and np.isinf(hops[cell]):
                        hops[cell] = hops[here] + 1
                        queue.append(cell)
            found[start] = hops
        return found

    def spots(self) -> np.ndarray:
        while True:
            pair = super().spots()
            start, goal = map(tuple, pair.astype(int))
            if self.hops[start][goal] > self.longest_trip:
                return pair

    def read(self, state: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.shown, self.trip = None, None
        return super().reset(seed=seed)

    def observe(self) -> dict[str, Any]:
        seen = self.read(self.state[0])
        if self.has_pose:
            return super().observe() | {"observation": seen}
        if self.shown is None:
            self.shown = self.read(self.goal_state())
        return {"observation": seen, "desired_goal": self.shown}

    def goal_state(self) -> np.ndarray:
        return self.goal

    def way_ahead(self) -> np.ndarray:
        """Return the offset to the next point of the driver's trip."""
        point = self.state[0, :2]
        free = np.argwhere(self.cells == ".")
        cell = tuple(free[np.abs(free + 0.5 - point).max(axis=1).argmin()])
        if self.trip is None or np.linalg.norm(self.trip - point) < 0.3:
            near = np.argwhere(self.hops[cell] <= self.longest_trip)
            self.trip = self.np_random.choice(near) + self.np_random.uniform(0.2, 0.8, 2)
        hops, beside = self.hops[tuple(self.trip.astype(int))], cell + _SIDES
        return (beside[hops[tuple(beside.T)].argmin()] + 0.5 if hops[cell] else self.trip) - point

    def drive(self, _: Any = None) -> Any:
        return np.float32((self.steer() + self.np_random.normal(0, 0.4, 2)).clip(-1, 1))

    def steer(self) -> np.ndarray:
        way = self.way_ahead()
        return 0.8 * way / np.linalg.norm(way)


class Wheeled(Sensing, mazes.Rover):
    def goal_state(self) -> np.ndarray:
        """Nobody photographs a bare wall: of four headings, it takes the one with most room."""
        headings = self.np_random.uniform(0, 360, 4)
        room = self.cast(np.append(self.goal, 0), headings)[0]
        return np.append(self.goal, headings[room.argmax()])

    def steer(self) -> np.ndarray:
        across, down = self.way_ahead()
        turn = (np.degrees(np.arctan2(down, across)) - self.state[0, 2] + 180) % 360 - 180
        return np.array([0.8 * max(np.cos(np.radians(turn)), 0), np.clip(turn / 40, -0.8, 0.8)])

    def cast(self, state: np.ndarray, bearings: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each ray's length, the cell that it hits, and where along that cell's side."""
        angles = np.radians(state[2] + bearings)
        rays = np.stack([np.cos(angles), np.sin(angles)], axis=1) + 1e-9
        lines = np.arange(max(self.cells.shape))[:, None]
        lengths = ((lines - state[:2]) / rays[:, None]).reshape(len(rays), -1)
        points = state[:2] + (lengths[..., None] + 1e-6) * rays[:, None]
        cells = points.clip(0, np.array(self.cells.shape) - 1).astype(int)
        lengths[(lengths < 0) | (self.cells[cells[..., 0], cells[..., 1]] != "#")] = np.inf
        hit = np.arange(len(rays)), lengths.argmin(axis=1)
        return lengths[hit], cells[hit], points[hit].sum(axis=1) % 1


class Scanning(Wheeled):
    """48 ranges all round, up to 6 m."""

    beams, noise, missing = 48, 0.01, 0.0

    def read(self, state: np.ndarray) -> np.ndarray:
        ranges = self.cast(state, np.arange(self.beams) * 360 / self.beams)[0].clip(max=6)
        ranges += self.np_random.normal(0, self.noise, self.beams)
        return np.float32(ranges * (self.np_random.random(self.beams) >= self.missing))


class ScanningInClinic(Scanning):
    cells = CLINIC


class ScanningBadly(ScanningInClinic):
    """With 3 cm of noise, and one return in twenty read as 0."""

    beams, noise, missing = 72, 0.03, 0.05


class Looking(Wheeled):
    """A camera of 36 x 48 pixels that looks ahead. Each piece of wall has one of eight colours."""

    _COLUMNS, _ROWS = np.linspace(1, -1, 48), np.linspace(-0.75, 0.75, 36)[:, None, None]

    @cached_property
    def paint(self) -> np.ndarray:
        random = np.random.default_rng(self.cells.size)
        return random.uniform(40, 255, (8, 3))[random.integers(8, size=self.cells.shape)]

    def read(self, state: np.ndarray) -> np.ndarray:
        bearings = np.arctan(self._COLUMNS)
        lengths, cells, along = self.cast(state, np.degrees(bearings))
        depths = (lengths * np.cos(bearings)).clip(min=1e-3)[:, None]
        walls = self.paint[tuple(cells.T)] * (0.8 + 0.2 * along[:, None]) / (1 + 0.1 * depths)
        frame = np.where(np.abs(self._ROWS) < 0.4 / depths, walls, 130 - 70 * np.sign(self._ROWS))
        return (frame + self.np_random.normal(0, 2, frame.shape)).clip(0, 255).astype(np.uint8)


class LookingInOffice(Looking):
    cells = OFFICE
