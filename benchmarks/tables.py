"""What each table's rows are."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks import datasets, manipulation, presets
from benchmarks.baselines import table as baselines
from benchmarks.chance import table as chance
from benchmarks.chance.worlds import Cliff, WindyCliff
from benchmarks.generality import arriving, sensing
from benchmarks.generality import table as generality
from benchmarks.measure import Result, score, trained
from benchmarks.things import table as things
from gas_gym import evaluate, make_env

_IN_OGBENCH, _ELSEWHERE = (20, 21), (10, 11)


class Row(NamedTuple):
    name: str
    run: Callable[[int], Result]
    """Takes the seed."""
    seeds: tuple[int, ...] = _ELSEWHERE


def _defaults(name: str, seed: int) -> Result:
    agent, result = trained(name, datasets.ogbench(name), seed)
    episodes = 10 if name.startswith("visual") else 20  # For each task. Rendering is slow.
    return result | score(evaluate(agent, name, episodes, seed))


def _ogbench(name: str) -> Row:
    return Row(name, partial(_defaults, name), _IN_OGBENCH)


def _kitchen(seed: int) -> Result:
    """An episode counts as the share of its subtasks done, so the table's rate is the score.

    Shares vary less than all-or-nothing outcomes, so Wilson's interval is on the wide side.
    """
    agent, result = trained("kitchen-partial", datasets.ogbench("kitchen-partial"), seed)
    evaluation = evaluate(agent, make_env("kitchen-partial"), 20, seed)
    shares = [episode.score or 0.0 for episode in evaluation.episodes]
    by_count = [shares.count(count / 4) for count in range(5)]
    return result | score(evaluation) | {"successes": sum(shares), "by_subtasks_done": by_count}


_SIZES = "medium", "large", "giant"
_ANTS = [
    *(f"antmaze-{size}-{kind}" for kind in ("navigate", "stitch") for size in _SIZES),
    *(f"antmaze-{size}-explore" for size in _SIZES[:2]),
    "visual-antmaze-giant-stitch",
    "visual-antmaze-large-explore",
]

TABLES = {
    "paper-tasks": [
        *map(_ogbench, _ANTS),
        Row("scene-play", partial(manipulation.play, "scene-play"), _IN_OGBENCH),
        Row("kitchen-partial", _kitchen, _IN_OGBENCH),
    ],
    "presets": [Row(name, run, _IN_OGBENCH[:1]) for name, run in presets.POINTS.items()],
    "baselines": [Row(name, partial(baselines.check, name), (20,)) for name in baselines.METHODS],
    "against-time": [Row(name, run, _IN_OGBENCH[:1]) for name, run in baselines.POINTS.items()],
    "generality": [Row(name, partial(generality.run, name)) for name in generality.WORKING],
    "broken": [Row(name, partial(generality.run, name), (10,)) for name in generality.BROKEN],
    "arriving": [Row(name, partial(arriving.run, name)) for name in arriving.CASES],
    "sensors": [Row(name, partial(sensing.run, name)) for name in sensing.CASES],
    "manipulation": [
        Row("push-t", manipulation.push_t),
        Row("door", manipulation.door),
        Row("fetch-push", partial(manipulation.fetch, "FetchPush-v4")),
        Row("fetch-pick-and-place", partial(manipulation.fetch, "FetchPickAndPlace-v4")),
        Row("cube-double-play", partial(manipulation.play, "cube-double-play")),
        Row("puzzle-4x5-play", partial(manipulation.play, "puzzle-4x5-play")),
    ],
    "things": [
        *(Row(name, partial(things.tabletop, name), things.SEEDS) for name in things.TABLES),
        Row("push-t-pixels", things.push_t, things.SEEDS),
        *(Row(f"visual-{n}", partial(things.rendered, n), things.SEEDS) for n in things.TRUTHS),
    ],
    "chance": [
        _ogbench("pointmaze-teleport-stitch"),
        Row("cliff", partial(chance.cliff, Cliff)),
        Row("windy-cliff", partial(chance.cliff, WindyCliff)),
        Row("two-routes-by-time", partial(chance.two_routes, 0)),
        Row("two-routes-by-cost", partial(chance.two_routes, 1)),
    ],
    "practice": [Row("half-maze", chance.half_maze), Row("small-car", chance.small_car)],
}
