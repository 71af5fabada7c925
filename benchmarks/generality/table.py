"""The cases, and what is measured of each."""

import warnings
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from benchmarks import datasets
from benchmarks.generality import flaws, late, machines, mazes
from benchmarks.generality.world import World
from benchmarks.measure import Result, describe, forgetful, score, timed
from gas_gym import Dataset, GASAgent, GASWarning, collect, evaluate

ROWS, EPISODES, REFERENCE_EPISODES = 100_000, 100, 20


class Case(NamedTuple):
    world: type[World]
    flaw: flaws.Flaw | None = None


TUNED_ON = {
    "maze": Case(mazes.Maze),
    "spiral": Case(mazes.Spiral),
    "thin-walls": Case(mazes.ThinWalls),
    "crowded": Case(mazes.Crowded),
    "instrumented": Case(mazes.Instrumented),
    "car": Case(machines.Car),
    "pendulum": Case(machines.Pendulum),
    "taxi": Case(machines.Taxi),
}
HELD_OUT = {
    "puck": Case(mazes.Puck),
    "rover": Case(mazes.Rover),
    "key-and-door": Case(mazes.KeyAndDoor),
    "arm": Case(machines.Arm),
}
LATE = {
    "hovercraft-6-late": Case(late.HovercraftSixLate),
    "rover-4-late": Case(late.RoverFourLate),
    "pendulum-angle": Case(late.PendulumAngle),
}
BROKEN = {
    "shuffled-actions": Case(mazes.Maze, flaws.shuffled_actions),
    "dead-action": Case(mazes.Maze, flaws.one_dead_action),
    "unflagged-resets": Case(mazes.Maze, flaws.unflagged_resets),
    "noisy-sensor": Case(mazes.Maze, flaws.noisy_sensor),
    "places-look-alike": Case(flaws.Blinkered),
    "car-ten-episodes": Case(machines.Car, flaws.first_episodes(10)),
    "taxi-ten-episodes": Case(machines.Taxi, flaws.first_episodes(10)),
}
WORKING = TUNED_ON | HELD_OUT | LATE
CASES = WORKING | BROKEN


def data_of(case: Case, seed: int) -> Dataset:
    def record() -> Dataset:
        env = case.world()
        env.ends_at_goal = False
        return collect(env, env.drive, ROWS, seed)

    data = datasets.kept(f"{case.world.__name__}-{seed}", record)
    return case.flaw(data, np.random.default_rng(seed)) if case.flaw else data


def _reference(world: type[World], seed: int) -> float:
    env = world()
    expert = SimpleNamespace(predict=lambda *_, **__: ([env.reference()], None))
    return evaluate(expert, env, REFERENCE_EPISODES, seed, max_steps=env.limit).success_rate


def _step_errors(agent: GASAgent, world: type[World], episodes: Any) -> Iterator[float]:
    """Yield the plan's error in each success, against the step at which the agent first arrives."""
    env = world()
    env.ends_at_goal = True
    for episode in filter(lambda each: each.success, episodes):
        planned = agent.planner.plan(env.reset(seed=episode.seed)[0]).steps
        taken = episode.length
        if not world.ends_at_goal:
            (observation, _), state, ended, taken = env.reset(seed=episode.seed), None, False, 0
            while not ended and taken < env.limit:
                action, state = agent.predict(observation, state, not taken, True)
                (observation, _, ended, _, _), taken = env.step(action), taken + 1
        yield min(planned / taken - 1, 1e3)


def measure(agent: GASAgent, world: type[World], seed: int) -> Result:
    play = partial(evaluate, env=world, episodes=EPISODES, seed=seed, max_steps=world.limit)
    evaluation, forecast = play(agent), agent.forecast()
    errors = list(_step_errors(agent, world, evaluation.episodes))
    return score(evaluation) | {
        "history": agent.config.history,
        "without_state": None if agent.config.history else play(forgetful(agent)).success_rate,
        "forecast": forecast.success_rate,
        "steps_error": round(float(np.median(np.abs(errors))), 3) if errors else None,
        "roles": [column.role for column in agent.columns],
    }


def run(name: str, seed: int) -> Result:
    case, result = CASES[name], {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        data = data_of(case, seed)
        warnings.simplefilter("always", GASWarning)
        with timed(result):
            agent = GASAgent(data, seed=seed).learn()
        result["said"] = [str(each.message) for each in caught if each.category is GASWarning]
        result |= describe(agent) | measure(agent, case.world, seed)
    if name in TUNED_ON | HELD_OUT:
        result["reference"] = _reference(case.world, seed)
    shown = ("without_state", "forecast", "steps_error")
    result["note"] = ", ".join(f"{key.replace('_', ' ')} {result[key]}" for key in shown)
    return result
