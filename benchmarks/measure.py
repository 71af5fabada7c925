"""Training an agent with the defaults and measuring it."""

import resource
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.datasets import WORK
from gas_gym import Evaluation, GASAgent, evaluate

Result = dict[str, Any]

EPISODES = 250


@contextmanager
def timed(result: Result) -> Iterator[None]:
    """Add the block's time, and the process's peak memory by its end, to `result`."""
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    result["seconds"] = round(time.perf_counter() - wall)
    result["cpu_seconds"] = round(time.process_time() - cpu)
    result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def agent_path(name: str, seed: int) -> Path:
    return WORK / "agents" / f"{name}-{seed}.gas"


def train(name: str, data: Any, seed: int) -> tuple[GASAgent, Result]:
    """Learn with `GASConfig()`. A run that is cut short starts again, so that its time is whole."""
    agent, result = GASAgent(data, seed=seed), {}
    with timed(result):
        agent.learn()
    agent.save(agent_path(name, seed))
    return agent, result | describe(agent)


def describe(agent: GASAgent) -> Result:
    summary = agent.summary()
    return {
        "nodes": summary["nodes"],
        "derived": summary["derived"],
        "health": {check.name: round(check.value, 3) for check in agent.health},
        "warnings": [check.name for check in agent.health if not check.ok],
    }


def score(evaluation: Evaluation) -> Result:
    return {
        "successes": sum(episode.success for episode in evaluation.episodes),
        "episodes": len(evaluation.episodes),
        "tasks": [task.success_rate for task in evaluation.tasks.values()],
        "mean_length": round(evaluation.mean_length, 1),
    }


def defaults(name: str, data: Callable[[], Any], env: Any, tasks: int, seed: int) -> Result:
    """Train on `data`, then play 250 episodes, split over the env's tasks."""
    agent, result = train(name, data(), seed)
    return result | score(evaluate(agent, env, -(-EPISODES // tasks), seed))
