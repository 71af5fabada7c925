"""How closely an exported package follows `predict`, when it is the one that drives."""

import importlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import datasets
from benchmarks.measure import Result, trained
from gas_gym import GASAgent, make_env

TOLERANCE = 1e-4


def compare(agent: GASAgent, name: str, seed: int) -> Result:
    """Let the package play each task once, and ask `predict` for its action at every step."""
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(sys, "path", [*sys.path, folder]),
    ):
        agent.export(package := Path(folder, "measured_robot"))
        size = sum(path.stat().st_size for path in package.rglob("*.*"))
        exported = importlib.import_module(package.name).Agent()
    gaps, reached = [], []
    for task in range(1, 6):
        env, done, state, own = make_env(name, task), False, None, None
        observation, _ = env.reset(seed=seed)
        gaps.append([])
        while not done:
            action, own = exported.predict(observation, own, deterministic=True)
            expected, state = agent.predict(observation, state, deterministic=True)
            gaps[-1].append(np.abs(expected - action).max())
            observation, _, terminated, truncated, info = env.step(action)
            done = terminated or truncated
        reached.append(info["is_success"])
    return {
        # An episode counts if it reaches the goal and every one of its actions matches.
        "successes": sum(
            bool(ok and max(each) <= TOLERANCE) for ok, each in zip(reached, gaps, strict=True)
        ),
        "episodes": len(reached),
        "reached": sum(reached),
        "steps": sum(map(len, gaps)),
        "largest_difference": float(max(map(max, gaps))),
        "bytes": size,
    }


def exported(name: str, seed: int) -> Result:
    agent, result = trained(name, datasets.ogbench(name), seed)
    return result | compare(agent, name, seed)
