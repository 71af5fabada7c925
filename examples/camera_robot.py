"""A two-wheeled robot in a flat with painted walls. It has a camera that looks ahead."""

import gymnasium
import numpy as np
from gymnasium import spaces

FLAT = """
############
#....#.....#
#....#..#..#
#.......#..#
###.###.#..#
#.....#....#
#..#..#....#
############
"""
WALLS = np.array([[cell == "#" for cell in row] for row in FLAT.split()])[::-1].T
PAINT = np.random.default_rng(0).uniform(40, 255, (*WALLS.shape, 3))
BEARINGS, RANGES = np.arctan(np.linspace(1, -1, 48)), np.arange(0.02, 12, 0.02)


def photograph(place, heading):
    rays = place + RANGES[:, None, None] * direction(heading + BEARINGS)
    cells = rays.clip(0, np.array(WALLS.shape) - 1).astype(int)
    first = WALLS[cells[..., 0], cells[..., 1]].argmax(axis=0)
    depths = (RANGES[first] * np.cos(BEARINGS))[:, None]
    walls = PAINT[tuple(cells[first, np.arange(len(first))].T)] / (1 + 0.1 * depths)
    heights = np.linspace(0.75, -0.75, 36)[:, None, None]
    return np.where(abs(heights) < 0.4 / depths, walls, 130 + 70 * np.sign(heights)).astype("uint8")


def direction(heading):
    return np.stack([np.cos(heading), np.sin(heading)], axis=-1)


class CameraRobot(gymnasium.Env):
    """An action is a speed and a turn. The goal is a position."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    observation_space = spaces.Dict(
        observation=spaces.Box(0, 255, (36, 48, 3), np.uint8),
        desired_goal=spaces.Box(0, 12, (2,), np.float32),
    )

    def __init__(self, start=None, goal=None):
        self.ends = start, goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        anywhere = self.np_random.choice(np.argwhere(~WALLS), 2, replace=False) + 0.5
        self.place, self.goal = np.float32([self.ends[at] or anywhere[at] for at in (0, 1)])
        self.heading = self.np_random.uniform(-np.pi, np.pi)
        return self.observe(), {}

    def step(self, action):
        speed, turn = np.clip(action, -1, 1)
        self.heading += 0.4 * turn
        for move in np.diag(0.2 * speed * direction(self.heading)):
            if not WALLS[tuple((self.place + move + 0.15 * np.sign(move)).astype(int))]:
                self.place = self.place + move
        arrived = bool(np.linalg.norm(self.place - self.goal) < 0.6)
        return self.observe(), float(arrived), arrived, False, {"is_success": arrived}

    def observe(self):
        return {"observation": photograph(self.place, self.heading), "desired_goal": self.goal}


def camera_robot(start=None, goal=None, steps=300):
    return gymnasium.wrappers.TimeLimit(CameraRobot(start, goal), steps)


def motion_capture(steps=200):
    """Return the robot with a goal that it never meets, and its position as the achieved one."""
    robot = camera_robot(goal=(0, 0), steps=steps)
    given = robot.observation_space
    return gymnasium.wrappers.TransformObservation(
        robot,
        lambda seen: seen | {"achieved_goal": np.float32(robot.unwrapped.place)},
        spaces.Dict({**given, "achieved_goal": given["desired_goal"]}),
    )


def driver(seed=0):
    """Return a policy that drives about aimlessly, mostly forwards."""
    random, command = np.random.default_rng(seed), np.zeros(2)

    def act(observation):
        command[:] = np.clip(0.8 * command + random.normal([0.15, 0], [0.2, 0.35]), -1, 1)
        return np.float32(command)

    return act
