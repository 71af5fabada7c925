"""What is measured of each world."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks import datasets
from benchmarks.chance.worlds import Cliff, TwoRoutes
from benchmarks.generality.machines import Car
from benchmarks.generality.world import World
from benchmarks.measure import Result, score, timed, trained
from gas_gym import Dataset, GASAgent, collect, evaluate, make_env

ROWS, EPISODES, EPISODES_PER_TASK = 50_000, 200, 20
LONG_PRACTICE, SHORT_PRACTICE = 200_000, 50_000
MAZE, _CAR_ROWS = "pointmaze-large-stitch", 10_000


def _driven(env: World, rows: int, seed: int, **options: Any) -> Dataset:
    env.ends_at_goal = False
    name = f"{type(env).__name__}-{rows}-{seed}"
    return datasets.kept(name, lambda: collect(env, env.drive, rows, seed, **options))


def cliff(world: type[Cliff], seed: int) -> Result:
    agent, result = trained(world.__name__, _driven(world(roams=True), ROWS, seed), seed)
    evaluation = evaluate(agent, world, EPISODES, seed, max_steps=world.limit)
    chance = agent.planner.plan(world().reset(seed=seed)[0]).chance
    best = {"optimal": round(Cliff().best_chance(), 4)} if world is Cliff else {}
    told = {"chance": round(chance, 3), "note": f"chance {chance:.0%}"}
    return result | score(evaluation) | best | told


def two_routes(weight: float, seed: int) -> Result:
    data = _driven(TwoRoutes(roams=True), ROWS, seed, cost="cost")
    agent, result = trained("two-routes", data, seed)
    agent.planner.cost_weight, planned, paid, muddy = weight, [], [], []
    options: Any = {"max_steps": TwoRoutes.limit, "keep_trajectories": True}
    evaluation = evaluate(agent, TwoRoutes, EPISODES // 4, seed, **options)
    for episode in evaluation.episodes:
        seen = episode.trajectory["observations"]
        planned.append(agent.planner.plan({key: rows[0] for key, rows in seen.items()}).cost)
        costs = TwoRoutes.cost(seen["observation"][:-1])
        paid.append(costs.sum())
        muddy.append(costs.max() > 1)
    means = {"planned": np.mean(planned), "paid": np.mean(paid), "short_way": np.mean(muddy)}
    note = ", ".join(f"{key.replace('_', ' ')} {value:.3g}" for key, value in means.items())
    return result | score(evaluation) | means | {"note": note}


def _practised(
    agent: GASAgent, make: Callable[[], Any], steps: int, episodes: int, seed: int
) -> Result:
    before, result = evaluate(agent, make, episodes, seed).success_rate, {}
    with timed(result):
        agent.practice(make(), steps)
    after = evaluate(agent, make, episodes, seed)
    told = {"before": before, "causes": after.causes, "note": f"{before:.0%} before"}
    return result | score(after) | told


def half_maze(seed: int) -> Result:
    """The data is the part of each episode that lies in the maze's left half."""
    whole = datasets.ogbench(MAZE)
    left = whole.observations[:, 0] < np.mean(np.quantile(whole.observations[:, 0], [0, 1]))
    last = ~np.append(left[1:], False)
    last[whole.episode_ends - 1] = True
    half = Dataset(whole.observations[left], whole.actions[left], np.flatnonzero(last[left]) + 1)
    agent = trained("half-maze", half, seed)[0]
    return _practised(agent, partial(make_env, MAZE), LONG_PRACTICE, EPISODES_PER_TASK, seed)


def small_car(seed: int) -> Result:
    agent = trained("small-car", _driven(Car(), _CAR_ROWS, seed), seed)[0]
    return _practised(agent, Car, SHORT_PRACTICE, EPISODES // 2, seed)
