"""Training an agent with the defaults and measuring it."""

import json
import resource
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from scipy import stats

from benchmarks import datasets
from gas_gym import Evaluation, GASAgent, GASConfig
from gas_gym.utils.files import atomic_write
from gas_gym.utils.intervals import wilson_interval

Result = dict[str, Any]


def commit_of(folder: Path) -> str:
    """Return the checked-out commit, with "-dirty" if a tracked file differs from it."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=folder, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


# Read as the code is loaded, since the tree may change during a long run.
COMMIT = commit_of(Path(__file__).parent)


@contextmanager
def timed(result: Result) -> Iterator[None]:
    """Add the block's time, and the process's peak memory by its end, to `result`."""
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    result["seconds"] = round(time.perf_counter() - wall)
    result["cpu_seconds"] = round(time.process_time() - cpu)
    result["peak_mb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def agent_path(name: str, seed: int) -> Path:
    return datasets.WORK / "agents" / f"{name}-{seed}.gas"


def trained(
    name: str, data: Any, seed: int, config: GASConfig | None = None
) -> tuple[GASAgent, Result]:
    """Learn an agent, or read the one kept under this name, and give what learning it took.

    A run that is cut short starts again, so that its time is whole.
    """
    path = agent_path(name, seed)
    cost = path.with_suffix(".json")
    if not cost.exists():
        agent, result = GASAgent(data, config, seed=seed), {}
        with timed(result):
            agent.learn()
        agent.save(path)
        write_result(cost, result)
    agent = GASAgent.load(path, dataset=data)
    result = json.loads(cost.read_text())
    # A kept agent may be older than the row that uses it.
    result["agent_commit"] = result.pop("commit", "unknown")
    return agent, result | describe(agent)


def write_result(path: Path, result: Result) -> None:
    """Keep a result, with the commit that made it."""
    with atomic_write(path) as file:
        file.write(json.dumps(result | {"commit": COMMIT}).encode() + b"\n")


def describe(agent: GASAgent) -> Result:
    summary = agent.summary()
    return {
        "nodes": summary["nodes"],
        "derived": summary["derived"],
        "health": {check.name: round(check.value, 3) for check in agent.health},
        "warnings": [check.name for check in agent.health if not check.ok],
    }


def forgetful(agent: GASAgent) -> Any:
    """Return the agent as a caller who drops `state` has it."""
    return SimpleNamespace(predict=lambda seen, state, **rest: agent.predict(seen, **rest))


def score(evaluation: Evaluation) -> Result:
    return {
        "successes": sum(episode.success for episode in evaluation.episodes),
        "episodes": len(evaluation.episodes),
        "tasks": [task.success_rate for task in evaluation.tasks.values()],
        "mean_length": round(evaluation.mean_length, 1),
    }


def steps_of(evaluation: Evaluation) -> Result:
    """Return the successes' mean length, and its standard error."""
    steps = [episode.length for episode in evaluation.episodes if episode.success]
    error = stats.sem(steps) if len(steps) > 1 else 0
    return {"steps": round(sum(steps) / max(len(steps), 1), 1), "steps_error": round(error, 1)}


def pooled(results: list[Result]) -> tuple[float, float, float]:
    """Return the rate over some seeds' episodes, and the ends of its 95% Wilson interval."""
    episodes = sum(each["episodes"] for each in results)
    rate = sum(each["successes"] for each in results) / episodes
    return rate, *wilson_interval(rate, episodes)
