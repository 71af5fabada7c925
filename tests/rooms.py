"""A tiny world that can give its goal in each of the ways that real envs do."""

import io

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from gas_gym import Dataset, GASConfig
from gas_gym.acting.costs import EdgeCosts, Spots

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
# In float32, so that every machine trains nearly the same agents.
QUICK = GASConfig(tdr_steps=500, policy_steps=400, precision="float32").replace(
    tdr_width=64, policy_width=64, critic_width=32, dynamics_steps=0
)
SHARED = QUICK.replace(dynamics_steps=500, policy_steps=600)
"""The settings of the agent that most tests share."""
# For tests of plumbing, which need an agent but not a good one.
INSTANT = QUICK.replace(tdr_steps=30, policy_steps=30, batch_size=32, alpha=1.0, horizon=4.0)
# Such an agent fails health checks, as it should.
UNHEALTHY = "ignore:Health check"


def free(point):
    """A U, 12 by 12: the wall stands at 4 < x < 8, from y = 0 up to y = 8."""
    x, y = point
    return 0 <= x <= 12 and 0 <= y <= 12 and not (4 < x < 8 and y < 8)


class Room(gymnasium.Env):
    """`style` is where the goal goes: "dict", "info", "named", "partial" or "hidden"."""

    def __init__(self, style="dict", start=None, goal=None, action_space=None, terminate=True):
        self.style, self.start, self.fixed_goal, self.terminate = style, start, goal, terminate
        self.action_space = action_space or spaces.Box(-1, 1, (2,), np.float32)
        point, more = (spaces.Box(-50, 50, (size,), np.float64) for size in (2, 1))
        self.observation_space = {
            "dict": spaces.Dict(observation=point, desired_goal=point),
            "named": spaces.Dict(agent=point, target=point),
            # As in AntMaze, the position is in `achieved_goal` alone.
            "partial": spaces.Dict(observation=more, achieved_goal=point, desired_goal=point),
        }.get(style, point)

    def anywhere(self):
        while not free(point := self.np_random.uniform(0, 12, 2)):
            pass
        return point

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point = self.anywhere() if self.start is None else np.array(self.start, float)
        self.goal = self.anywhere() if self.fixed_goal is None else np.array(self.fixed_goal, float)
        self.speed = np.zeros(1)
        return self.observe(), {"goal": self.goal.copy()} if self.style == "info" else {}

    def step(self, action):
        space, before = self.action_space, self.point
        assert action in space, action
        for move in np.diag(2 * (action - space.low.astype(float)) / (space.high - space.low) - 1):
            if free(self.point + move):
                self.point = self.point + move
        self.speed = np.linalg.norm(self.point - before, keepdims=True)
        success = bool(np.linalg.norm(self.point - self.goal) < 1)
        return self.observe(), 0.0, success and self.terminate, False, {"success": success}

    def observe(self):
        point, goal = self.point.copy(), self.goal.copy()
        return {
            "dict": {"observation": point, "desired_goal": goal},
            "named": {"agent": point, "target": goal},
            "partial": {
                "observation": self.speed.copy(),
                "achieved_goal": point,
                "desired_goal": goal,
            },
        }.get(self.style, point)


gymnasium.register("Room-v0", "tests.rooms:Room", max_episode_steps=60)


def room(style="dict", steps=60, **options):
    return gymnasium.make("Room-v0", max_episode_steps=steps, style=style, **options)


def across(style="dict", **options):
    """From one foot of the U to the other, which takes about 20 steps."""
    return room(style, start=(2, 1), goal=(10, 1), **options)


def part_of(data, wanted):
    """Return the wanted rows, with each unbroken run of them as an episode."""
    last = ~np.append(wanted[1:], False)
    last[data.episode_ends - 1] = True
    return Dataset(
        data.observations[wanted], data.actions[wanted], np.flatnonzero(last[wanted]) + 1
    )


def routes_to(targets, graph, horizon, kind):
    """Return one kind of routes on a graph as it was built."""
    return kind.over(EdgeCosts.of(graph, horizon), Spots(targets, targets))


def named(data, columns=(0, 1), actions=(0, 1), **options):
    names = {
        "column_names": ["xy"[at] for at in columns],
        "action_names": ["uv"[at] for at in actions],
    }
    rows = data.observations[:, columns], data.actions[:, actions], data.episode_ends
    return Dataset(*rows, **names | options)


def saved(agent):
    agent.save(stream := io.BytesIO())
    return stream.getvalue()


def act(agent, observation=START, goal=GOAL):
    return agent.predict(observation, goal=goal, deterministic=True)[0]


def moves_known(agent):
    """Return how many recorded moves the graph's edges rest on."""
    return sum(agent.planner.graph.es["support"])


class OneLayer(BaseFeaturesExtractor):
    def __init__(self, space, features_dim=128):
        super().__init__(space, features_dim)
        self.layer = torch.nn.Linear(space.shape[0], features_dim)

    def forward(self, observations):
        return self.layer(observations).relu()
