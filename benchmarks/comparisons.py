"""Other methods on the same data, each given the time that a brief run of the defaults took."""

import time
from collections.abc import Callable

from benchmarks import datasets
from benchmarks.baselines import GCBC, HIQL, HIQLSettings
from benchmarks.measure import (
    BRIEF_EPISODES_PER_TASK,
    Result,
    briefly_trained,
    describe,
    score,
    timed,
)
from gas_gym import Dataset, GASAgent, GASConfig, evaluate

CHECK_SECONDS = {"gcbc": 60, "hiql": 180}
_PROBE_UPDATES = 10

# OGBench's own choices for each kind of data.
_HIQL = {
    "antmaze-giant-stitch": HIQLSettings(discount=0.995, random_actor_goals=0.5),
    "antmaze-large-explore": HIQLSettings(temperature=10, random_actor_goals=1),
}


def reference(name: str, seed: int) -> Result:
    agent, result = briefly_trained(name, datasets.ogbench(name), seed)
    return result | score(evaluate(agent, name, BRIEF_EPISODES_PER_TASK, seed))


def _baseline(method: str, name: str, data: Dataset, seconds: float, seed: int) -> Result:
    agent = (
        GCBC(data, seed) if method == "gcbc" else HIQL(data, seed, _HIQL.get(name, HIQLSettings()))
    )
    result: Result = {}
    with timed(result):
        result["updates"] = agent.learn(seconds)
    tasks = 1 if data.achieved_goals is not None else 5
    return result | score(evaluate(agent, name, 5 * BRIEF_EPISODES_PER_TASK // tasks, seed))


def baseline(method: str, name: str, seed: int) -> Result:
    data = datasets.ogbench(name)
    return _baseline(method, name, data, briefly_trained(name, data, seed)[1]["seconds"], seed)


def known_task(method: str, env: str, data: Callable[[], Dataset], seed: int) -> Result:
    """Run a baseline where it is known to do well, to show that it is written rightly."""
    return _baseline(method, env, data(), CHECK_SECONDS[method], seed)


def truncated(name: str, seed: int) -> Result:
    """Run the paper's preset, with as many updates in each stage as fit the time."""
    data, preset = datasets.ogbench(name), GASConfig.preset(f"paper/{name}")
    seconds, times = briefly_trained(name, data, seed)[1]["seconds"], []

    def note_time(*_: object) -> bool:
        times.append(time.perf_counter())
        return len(times) <= _PROBE_UPDATES

    GASAgent(data, preset, seed=seed).learn_tdr(callback=note_time)
    # An update of the policy takes about as long as one of ψ.
    updates = max(1, round(seconds / 2 / ((times[-1] - times[0]) / _PROBE_UPDATES)))
    agent = GASAgent(data, preset.replace(tdr_steps=updates, policy_steps=updates), seed=seed)
    result: Result = {"updates": 2 * updates}
    with timed(result):
        agent.learn()
    return result | describe(agent) | score(evaluate(agent, name, BRIEF_EPISODES_PER_TASK, seed))
