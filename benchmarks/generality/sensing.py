"""The table of robots that have no pose, and what is measured of each."""

import time
import warnings
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.generality import flaws, sensors, simulators
from benchmarks.measure import Result, agent_path, describe, score, timed
from gas_gym import Dataset, GASAgent, GASConfig, GASWarning, collect, evaluate

ROWS, EPISODE_ROWS, EPISODES = 60_000, 200, 50
SEEDS = 10, 11, 12


class Case(NamedTuple):
    world: type[sensors.Sensing]
    flaw: flaws.Flaw | None = None
    settings: dict[str, Any] | None = None


WORKING = {
    "scan": Case(sensors.ScanningInClinic),
    "scan-with-gaps": Case(sensors.ScanningBadly),
    "scan-late": Case(sensors.ScanningLate),
    "camera": Case(sensors.LookingInOffice),
    "camera-to-pose": Case(sensors.LookingWithPose),
    "sunlit": Case(sensors.SunlitOffice),
    "ir-sim": Case(simulators.IRSimWithPosts),
    "ir-sim-bare": Case(simulators.IRSim),
    "miniworld": Case(simulators.MiniWorld),
    "minigrid": Case(simulators.MiniGrid),
}
BROKEN = {
    "scan-shuffled-actions": Case(sensors.ScanningInClinic, flaws.shuffled_actions),
    "scan-untrained-policy": Case(sensors.ScanningInClinic, settings={"policy_steps": 3}),
    "scan-untrained-encoder": Case(sensors.ScanningInClinic, settings={"encoder_steps": 3}),
    "scan-as-columns": Case(sensors.ScanningInClinic, settings={"learned_encoder": False}),
}


def data_of(case: Case) -> Dataset:
    """Every seed learns from one recording of short trips."""

    def record() -> Dataset:
        env = case.world()
        env.ends_at_goal, env.limit = False, EPISODE_ROWS
        return collect(env, env.drive, ROWS, seed=10)

    data = datasets.kept(case.world.__name__, record)
    if case.world.has_pose:  # The pose is in the log, but is no part of what the robot observes.
        rows = data.observations["observation"], data.actions, data.episode_ends
        data = Dataset(*rows, achieved_goals=data.achieved_goals)
    return case.flaw(data, np.random.default_rng(0)) if case.flaw else data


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
    case, result = (WORKING | BROKEN)[name], {}
    data, env = data_of(case), case.world()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GASWarning)
        with timed(result):
            agent = GASAgent(data, GASConfig(**case.settings or {}), seed=seed).learn()
        result["said"] = [str(each.message) for each in caught if each.category is GASWarning]
        agent.save(agent_path(name, seed))
        result |= describe(agent) | score(evaluate(agent, env, EPISODES, seed, max_steps=env.limit))
        result["predict_ms"] = _milliseconds(agent, env)
    result |= {"forecast": agent.forecast().success_rate, "failures": agent.forecast().failures}
    return result | {"note": f"forecast {result['forecast']}, predict {result['predict_ms']} ms"}
