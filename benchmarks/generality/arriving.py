"""Goals with a tolerance: whether the agent arrives, how, and whether it said so beforehand."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks import datasets
from benchmarks.generality import docking
from benchmarks.measure import Result, score, trained
from gas_gym import Dataset, collect, evaluate

ROWS, EPISODES = 60_000, 100
_METRES_A_SECOND = 5  # In a unit of parking-v0's velocity.


CASES: dict[str, Callable[[], Any]] = {
    "parking": docking.parking,
    "yard": docking.Yard,
    "truck": docking.Truck,
    "servo-arm": docking.ServoArm,
}


def data_of(name: str, seed: int) -> Dataset:
    def record() -> Dataset:
        env = CASES[name]()
        env.unwrapped.ends_at_goal = False
        driver = getattr(env, "drive", None) or docking.SmoothDriver(seed)
        return collect(env, driver, ROWS, seed)

    return datasets.kept(f"arriving-{name}-{seed}", record)


def run(name: str, seed: int) -> Result:
    agent, result = trained(name, data_of(name, seed), seed)
    env, seconds = CASES[name](), []

    def predict(observation: Any, state: Any, **options: Any) -> Any:
        start = time.thread_time()
        answer = agent.predict(observation, state, **options)
        seconds.append(time.thread_time() - start)
        return answer

    predict(env.reset(seed=0)[0], None)  # The first call compiles.
    options = {"max_steps": getattr(env, "limit", None), "keep_trajectories": True}
    evaluation = evaluate(SimpleNamespace(predict=predict), env, EPISODES, seed, **options)
    # parking-v0 has a test that the agent finds by itself.
    tolerance = getattr(env, "tolerance", getattr(env, "radius", None))
    firsts = [env.reset(seed=episode.seed)[0] for episode in evaluation.episodes]
    plans = [agent.planner.plan(first, tolerance=tolerance) for first in firsts]
    figures = {
        "crashed": evaluation.causes.get("ended by the env", 0.0),
        "forecast": round(agent.forecast(tolerance).success_rate, 3),
        "chance": round(float(np.mean([plan.chance for plan in plans])), 3),
        "predict_ms": (1e3 * np.quantile(seconds[1:], [0.5, 0.99])).round(1).tolist(),
    }
    if name == "parking":
        paths = [
            e.trajectory["observations"]["observation"] for e in evaluation.episodes if e.success
        ]
        speeds = [_METRES_A_SECOND * np.hypot(*path[-1, 2:4]) for path in paths]
        figures["arrival_speed"] = np.quantile(speeds or [0], [0.5, 0.95, 1]).round(2).tolist()
    note = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in figures.items())
    controller = agent.summary()["kinds"]["controller"]
    return result | score(evaluation) | figures | {"controller": controller, "note": note}
