"""The small world of the notebooks: a robot on a warehouse floor, between shelves."""

import gymnasium
import numpy as np
from gymnasium import spaces

FLOOR = """
....................
....................
..######....######..
..######....######..
..######....######..
......##............
......##............
####..##..########..
####..##..########..
..........##........
..........##........
"""
SHELVES = np.array([[cell == "#" for cell in row] for row in FLOOR.split()])[::-1]
HEIGHT, WIDTH = SHELVES.shape
SPEED = 0.5


def is_free(point):
    x, y = point
    return 0 <= x < WIDTH and 0 <= y < HEIGHT and not SHELVES[int(y), int(x)]


class Warehouse(gymnasium.Env):
    """The state is the robot's (x, y). A `start` or a `goal` that is not given is random."""

    def __init__(self, start=None, goal=None):
        self.ends = start, goal
        place = spaces.Box(0, WIDTH, (2,), np.float32)
        self.observation_space = spaces.Dict(observation=place, desired_goal=place)
        self.action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = (np.float32(end or self.anywhere()) for end in self.ends)
        return self.observe(), {}

    def step(self, action):
        for move in np.diag(SPEED * np.clip(np.float32(action), -1, 1)):
            if is_free(self.place + move):
                self.place = self.place + move
        arrived = bool(np.linalg.norm(self.place - self.goal) < 0.7)
        return self.observe(), float(arrived), arrived, False, {"is_success": arrived}

    def anywhere(self):
        while not is_free(point := self.np_random.uniform(0, (WIDTH, HEIGHT))):
            pass
        return point

    def observe(self):
        return {"observation": self.place.copy(), "desired_goal": self.goal.copy()}


def warehouse(start=None, goal=None, steps=150):
    return gymnasium.wrappers.TimeLimit(Warehouse(start, goal), steps)


def wanderer(seed=0):
    """Return a policy that drifts about, and knows nothing of the shelves or the goal."""
    random, heading = np.random.default_rng(seed), np.zeros(2)

    def act(observation):
        heading[:] = np.clip(0.9 * heading + random.normal(0, 0.45, 2), -1, 1)
        return np.float32(heading)

    return act


def draw_shelves(axes):
    axes.imshow(SHELVES, "Greys", vmax=3.5, origin="lower", extent=(0, WIDTH, 0, HEIGHT), zorder=0)
