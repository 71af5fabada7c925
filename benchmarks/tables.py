"""What each table's rows are."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from benchmarks import datasets, live, manipulation, pixels
from benchmarks.ablations import (
    FROM_AN_EXPERT,
    IN_THE_SEARCH,
    IN_WORLDS,
    ON_THE_ANT,
    RULES,
    from_an_expert,
    in_a_world,
    in_the_search,
    on_the_ant,
    without_a_rule,
)
from benchmarks.baselines import table as baselines
from benchmarks.chance import table as chance
from benchmarks.chance.worlds import Cliff, WindyCliff
from benchmarks.exported import exported
from benchmarks.faults import FAULTS, fault
from benchmarks.generality import arriving, sensing
from benchmarks.generality import table as generality
from benchmarks.measure import (
    EPISODES,
    Result,
    agent_path,
    defaults,
    describe,
    forgetful,
    score,
    timed,
    trained,
)
from benchmarks.ppo import ppo
from benchmarks.things import table as things
from benchmarks.worlds import GridMaze
from gas_gym import GASAgent, evaluate, make_env


class Row(NamedTuple):
    name: str
    run: Callable[[int], Result]
    """Takes the seed."""
    seeds: tuple[int, ...] = (0,)


def _ogbench(name: str, seeds: tuple[int, ...] = (0,)) -> Row:
    return Row(name, partial(defaults, name, partial(datasets.ogbench, name), name, 5), seeds)


def _visual(name: str, episodes: int) -> Row:
    return Row(name, partial(pixels.visual, name, episodes), _UNSEEN_IN_PIXELS)


def _own(name: str, data: Callable[[], object], env: str, tasks: int = 1) -> Row:
    return Row(name, partial(defaults, name, data, env, tasks))


def _grid(seed: int) -> Result:
    agent, result = trained("grid", datasets.grid_walks(), seed)
    evaluation, maze, ratios = evaluate(agent, "GridMaze-v0", EPISODES, seed), GridMaze(), []
    for episode in evaluation.episodes:
        maze.reset(seed=episode.seed)
        ratios.append(episode.length / maze.fewest_steps())
    detours = {"mean_over_shortest": sum(ratios) / len(ratios), "worst_over_shortest": max(ratios)}
    return result | score(evaluation) | detours


def _one_way(keep_state: bool, seed: int) -> Result:
    agent, result = trained("one-way-rooms", datasets.one_way_scraps(), seed)
    actor = agent if keep_state else forgetful(agent)
    return result | score(evaluate(actor, "OneWayRooms-v0", 63, seed))


class _Extractor(BaseFeaturesExtractor):
    def __init__(self, space: Any, features_dim: int = 128) -> None:
        super().__init__(space, features_dim)
        self.layer = torch.nn.Linear(space.shape[0], features_dim)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.layer(observations).relu()


def _own_extractor(seed: int) -> Result:
    """Learn the giant point maze through a user's extractor, then save, load and play."""
    name, own = "pointmaze-giant-stitch", {"features_extractor_class": _Extractor}
    agent, result = GASAgent(datasets.ogbench(name), seed=seed, policy_kwargs=own), {}
    with timed(result):
        agent.learn()
    agent.save(path := agent_path("own-extractor", seed))
    agent = GASAgent.load(path, policy_kwargs=own)
    return result | describe(agent) | score(evaluate(agent, name, 10, seed))


def _kitchen(seed: int) -> Result:
    """An episode counts as the share of its subtasks done, so the table's rate is the score.

    Shares vary less than all-or-nothing outcomes, so Wilson's interval is on the wide side.
    """
    agent, result = trained("kitchen-partial", datasets.ogbench("kitchen-partial"), seed)
    evaluation = evaluate(agent, make_env("kitchen-partial"), 20, seed)
    shares = [episode.score or 0.0 for episode in evaluation.episodes]
    by_count = [shares.count(count / 4) for count in range(5)]
    return result | score(evaluation) | {"successes": sum(shares), "by_subtasks_done": by_count}


_ONLY_SEED_3 = (3,)
_REPORTED = 10, 11, 12
_PLAY = "cube-single", "cube-double", "puzzle-3x3", "puzzle-4x4", "puzzle-4x5"
_SEEN_ANT = "visual-antmaze-medium-stitch"
_UNSEEN, _SIZES = (20, 21, 22), ("medium", "large", "giant")
_UNSEEN_IN_PIXELS = (21,)
_ANTS = [
    *(f"antmaze-{size}-{kind}" for kind in ("navigate", "stitch") for size in _SIZES),
    *(f"antmaze-{size}-explore" for size in _SIZES[:2]),
]

TABLES = {
    "paper-tasks": [
        *(_ogbench(name, _UNSEEN) for name in _ANTS),
        Row("scene-play", partial(manipulation.play, "scene-play"), _UNSEEN),
        Row("kitchen-partial", _kitchen, _UNSEEN),
        *(_visual(f"visual-{name}", pixels.EPISODES_PER_TASK) for name in _ANTS),
    ],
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
        Row("one-way-rooms", partial(_one_way, True), (1, 2)),
        Row("one-way-rooms-no-state", partial(_one_way, False), (1, 2)),
        Row("own-extractor", _own_extractor),
        Row("ppo-steered", partial(ppo, True)),
        Row("ppo-bare", partial(ppo, False)),
    ],
    "pixels": [
        _own("pixel-maze", datasets.pixel_maze, "PixelMaze-v0", tasks=5),
        Row(f"{_SEEN_ANT}-gcbc", partial(pixels.visual_gcbc, _SEEN_ANT), _UNSEEN_IN_PIXELS),
    ],
    "manipulation": [
        Row(name, run, _REPORTED)
        for name, run in {
            "push-t": manipulation.push_t,
            "push-t-midway": partial(manipulation.push_t, midway=True),
            "push-t-midway-no-graph": partial(manipulation.push_t, midway=True, graph=False),
            "door": manipulation.door,
            "door-cloning": partial(manipulation.door, cloning=True),
            "fetch-push": partial(manipulation.fetch, "FetchPush-v4"),
            "fetch-pick-and-place": partial(manipulation.fetch, "FetchPickAndPlace-v4"),
            **{f"{name}-play": partial(manipulation.play, f"{name}-play") for name in _PLAY},
        }.items()
    ],
    "things": [
        *(Row(name, partial(things.tabletop, name), things.SEEDS) for name in things.TABLES),
        Row("push-t-pixels", things.push_t, things.SEEDS),
        *(Row(f"visual-{n}", partial(things.rendered, n), things.SEEDS) for n in things.TRUTHS),
    ],
    "chance": [
        _ogbench("pointmaze-teleport-stitch", _REPORTED),
        _ogbench("pointmaze-teleport-navigate", (13, 14, 15)),  # Seed 10 served to find a fault.
        _ogbench("antmaze-teleport-stitch", _REPORTED),
        _ogbench("antmaze-teleport-navigate", _REPORTED),
        Row("cliff", partial(chance.cliff, Cliff), _REPORTED),
        Row("windy-cliff", partial(chance.cliff, WindyCliff), _REPORTED),
        Row("two-routes-by-time", partial(chance.two_routes, 0), _REPORTED),
        Row("two-routes-by-cost", partial(chance.two_routes, 1), _REPORTED),
    ],
    "practice": [
        Row("half-maze", chance.half_maze, _REPORTED),
        Row("sac-with-her", chance.sac_with_her, _REPORTED),
        Row("small-car", chance.small_car, _REPORTED),
        Row("weak-ant", chance.weak_ant, (11, 12, 13)),  # Seed 10 served to find a fault.
    ],
    "rules": [
        Row(f"{name}-{change}", partial(without_a_rule, change, name, *world), _REPORTED[:1])
        for name, *world in (
            ("one-way-rooms", datasets.one_way_scraps, "OneWayRooms-v0", 63),
            (chance.ANT, partial(datasets.ogbench, chance.ANT), chance.ANT, 10),
        )
        for change in RULES
    ],
    "baselines": [Row(name, partial(baselines.check, name)) for name in baselines.METHODS],
    "against-time": [Row(name, run, _UNSEEN[:1]) for name, run in baselines.POINTS.items()],
    "ablations": [
        *(Row(f"ant-{name}", partial(on_the_ant, name), _UNSEEN[:1]) for name in ON_THE_ANT),
        *(
            Row(f"{world}-{name}", partial(in_a_world, world, name), _UNSEEN[:1])
            for world, names in IN_WORLDS.items()
            for name in names
        ),
        *(
            Row(
                f"{task}-{change or 'unchanged'}", partial(in_the_search, task, change), _UNSEEN[:1]
            )
            for rule, (task, _) in IN_THE_SEARCH.items()
            for change in (None, rule)
        ),
        *(Row(f"expert-{n}", partial(from_an_expert, n), _UNSEEN[:1]) for n in FROM_AN_EXPERT),
    ],
    "export": [Row("pointmaze-giant-stitch", partial(exported, "pointmaze-giant-stitch"))],
    "live": [
        *(Row(f"walled-off-{how}", partial(live.walled_off, how)) for how in live.REMEDIES),
        Row("held-out-then-extended", live.held_out),
        Row(f"steps-{live.POINT}", partial(live.plan_steps, live.POINT)),
        Row(f"steps-{live.ANT}", partial(live.plan_steps, live.ANT), _ONLY_SEED_3),
    ],
    **{
        table: [Row(name, partial(generality.run, name), seeds) for name in cases]
        for table, cases, seeds in (
            ("generality", generality.TUNED_ON | generality.HELD_OUT, generality.SEEDS),
            ("late", generality.LATE, generality.SEEDS),
            ("flawed", generality.FLAWED, generality.SEEDS),
            ("broken", generality.BROKEN, generality.SEEDS[:1]),
        )
    },
    "arriving": [Row(name, partial(arriving.run, name), arriving.SEEDS) for name in arriving.CASES],
    "sensors": [Row(name, partial(sensing.run, name), sensing.SEEDS) for name in sensing.WORKING],
    "broken-sensors": [
        Row(name, partial(sensing.run, name), sensing.SEEDS[:1]) for name in sensing.BROKEN
    ],
    "health": [Row(name, partial(fault, name)) for name in FAULTS],
}
