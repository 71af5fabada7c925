"""What each table's rows are. Seeds 0 to 2 are for reporting; tuning uses 100 and up."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium

from benchmarks import datasets
from benchmarks.measure import EPISODES, Result, defaults, score, train
from benchmarks.ppo import ppo
from benchmarks.worlds import Distorted, GridMaze
from gas_gym import evaluate


class Row(NamedTuple):
    name: str
    run: Callable[[int], Result]
    """Takes the seed."""
    seeds: tuple[int, ...] = (0,)


def _ogbench(name: str, seeds: tuple[int, ...] = (0,)) -> Row:
    return Row(name, partial(defaults, name, partial(datasets.ogbench, name), name, 5), seeds)


def _own(name: str, data: Callable[[], object], env: str, tasks: int = 1) -> Row:
    return Row(name, partial(defaults, name, data, env, tasks))


def _grid(seed: int) -> Result:
    agent, result = train("grid", datasets.grid_walks(), seed)
    evaluation, maze, ratios = evaluate(agent, "GridMaze-v0", EPISODES, seed), GridMaze(), []
    for episode in evaluation.episodes:
        maze.reset(seed=episode.seed)
        ratios.append(episode.length / maze.fewest_steps())
    detours = {"mean_over_shortest": sum(ratios) / len(ratios), "worst_over_shortest": max(ratios)}
    return result | score(evaluation) | detours


def _distorted_maze() -> gymnasium.Env:
    return Distorted(gymnasium.make("ogbench:pointmaze-giant-v0").unwrapped)


gymnasium.register("DistortedMaze-v0", "benchmarks.tables:_distorted_maze", max_episode_steps=1000)

TABLES = {
    "pointmaze": [
        _ogbench("pointmaze-giant-stitch", (0, 1, 2)),
        _ogbench("pointmaze-giant-navigate", (0, 1, 2)),
    ],
    "any-env": [
        _own("point-maze-large-minari", datasets.point_maze_minari, "PointMaze_Large-v3"),
        _own("fetch-reach-random", datasets.fetch_reach_random, "FetchReach-v4"),
        Row("grid-random-walks", _grid),
        _own(
            "pointmaze-giant-stitch-distorted",
            partial(datasets.distorted, "pointmaze-giant-stitch"),
            "DistortedMaze-v0",
            tasks=5,
        ),
        _own("one-way-rooms", datasets.one_way_scraps, "OneWayRooms-v0", tasks=4),
        Row("ppo-steered", partial(ppo, True)),
        Row("ppo-bare", partial(ppo, False)),
    ],
    "hard-tasks": [
        _ogbench("antmaze-giant-stitch", (0, 1, 2)),
        _ogbench("antmaze-large-stitch"),
        _ogbench("antmaze-medium-stitch"),
        _ogbench("antmaze-giant-navigate"),
        _ogbench("antmaze-large-navigate"),
        _ogbench("antmaze-medium-navigate"),
        _ogbench("antmaze-large-explore"),
        _ogbench("antmaze-medium-explore"),
        _ogbench("scene-play"),
        _ogbench("cube-single-play"),
        _ogbench("pointmaze-teleport-stitch"),
    ],
}
