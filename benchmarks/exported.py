"""How closely the example that acts from an export follows `predict`."""

import tempfile

import numpy as np

from benchmarks import datasets
from benchmarks.measure import Result, trained
from gas_gym import GASAgent, make_env

TOLERANCE = 1e-4


def compare(agent: GASAgent, name: str, seed: int) -> Result:
    """Let the example play each task once, and ask `predict` for its action at every step."""
    from examples.act_from_export import ExportedAgent  # It needs the export extra.

    with tempfile.TemporaryDirectory() as folder:
        size = sum(path.stat().st_size for path in agent.export(folder))
        exported = ExportedAgent(folder)
    gaps, reached = [], []
    for task in range(1, 6):
        env, done, state = make_env(name, task), False, None
        observation, _ = env.reset(seed=seed)
        gaps.append([])
        while not done:
            action = exported.act(observation)
            afresh, _ = agent.predict(observation, deterministic=True)
            remembering, state = agent.predict(observation, state, deterministic=True)
            gaps[-1].append(np.abs(np.array([afresh, remembering]) - action).max(axis=1))
            observation, _, terminated, truncated, info = env.step(action)
            done = terminated or truncated
        reached.append(info["is_success"])
    steps = np.concatenate(gaps)
    return {
        # An episode counts if it reaches the goal and every one of its actions matches.
        "successes": sum(
            bool(ok and np.max(each, axis=0)[0] <= TOLERANCE)
            for ok, each in zip(reached, gaps, strict=True)
        ),
        "episodes": len(reached),
        "reached": sum(reached),
        "steps": len(steps),
        "largest_difference": float(steps[:, 0].max()),
        "largest_difference_with_state": float(steps[:, 1].max()),
        "bytes": size,
    }


def exported(name: str, seed: int) -> Result:
    agent, result = trained(name, datasets.ogbench(name), seed)
    return result | compare(agent, name, seed)
