"""The table of robots that have no pose, and what is measured of each."""

import time
import warnings

import numpy as np

from benchmarks import datasets
from benchmarks.generality import sensors, simulators
from benchmarks.measure import Result, agent_path, describe, score, timed
from gas_gym import Dataset, GASAgent, GASWarning, collect, evaluate

ROWS, EPISODE_ROWS, EPISODES = 60_000, 200, 50
CASES: dict[str, type[sensors.Sensing]] = {
    "scan": sensors.ScanningInClinic,
    "scan-with-gaps": sensors.ScanningBadly,
    "camera": sensors.LookingInOffice,
    "ir-sim": simulators.IRSimWithPosts,
    "minigrid": simulators.MiniGrid,
    "miniworld": simulators.MiniWorld,
}


def data_of(world: type[sensors.Sensing]) -> Dataset:
    """Every seed learns from one recording of short trips."""

    def record() -> Dataset:
        env = world()
        env.ends_at_goal, env.limit = False, EPISODE_ROWS
        return collect(env, env.drive, ROWS, seed=10)

    return datasets.kept(world.__name__, record)


def _milliseconds(agent: GASAgent, env: sensors.Sensing) -> float:
    """Return the median time of a `predict` in an episode."""
    (observation, _), state, times = env.reset(seed=0), None, []
    for step in range(min(100, env.limit)):
        began = time.perf_counter()
        action, state = agent.predict(observation, state, not step, True)
        times.append(time.perf_counter() - began)
        observation = env.step(action)[0]
    return round(1000 * float(np.median(times)), 2)


def run(name: str, seed: int) -> Result:
    data, env, result = data_of(CASES[name]), CASES[name](), {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GASWarning)
        with timed(result):
            agent = GASAgent(data, seed=seed).learn()
        result["said"] = [str(each.message) for each in caught if each.category is GASWarning]
        agent.save(agent_path(name, seed))
        result |= describe(agent) | score(evaluate(agent, env, EPISODES, seed, max_steps=env.limit))
        result["predict_ms"] = _milliseconds(agent, env)
    result |= {"forecast": agent.forecast().success_rate, "failures": agent.forecast().failures}
    return result | {"note": f"forecast {result['forecast']}, predict {result['predict_ms']} ms"}
