"""One change at a time, where the defaults leave room. Only the stages it touches are redone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks import datasets
from benchmarks.generality import table as generality
from benchmarks.generality.flaws import first_episodes
from benchmarks.measure import Result, describe, forgetful, score, steps_of, timed, trained
from gas_gym import GASAgent, GASConfig, evaluate, training_data
from gas_gym.dynamics import roles
from gas_gym.graph import goal_index
from gas_gym.paper.subgoal_sampling import HorizonSubgoals
from gas_gym.routes.events import preconditions, templates
from gas_gym.routes.places import base as places
from gas_gym.routes.places import edges, observed

Change = Callable[[GASAgent], Any]
"""Changes an agent, and returns what is to be evaluated."""


def _tdr(**settings: Any) -> Change:
    return lambda agent: agent.learn_tdr(**settings).learn()


def _graph(**settings: Any) -> Change:
    return lambda agent: agent.build_graph(**settings)


def _policy(**settings: Any) -> Change:
    return lambda agent: agent.learn_policy(**settings)


def farthest_points(
    count: int, points: np.ndarray, horizon: float, rows: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Stand in for `cluster`: choose `count` of `rows`, each the farthest from those so far."""
    rows = np.arange(len(points)) if rows is None else rows
    points = points[rows]
    chosen, gaps = [0], np.full(len(points), np.inf, np.float32)
    norms = np.square(points).sum(axis=1)
    while len(chosen) < count:
        latest = chosen[-1]
        gaps = np.minimum(gaps, norms + norms[latest] - 2 * (points @ points[latest]))
        chosen.append(int(gaps.argmax()))
    return points[chosen], rows[chosen]


def farthest_points_graph(agent: GASAgent) -> GASAgent:
    """Choose as many nodes, from the same states."""
    cluster = partial(farthest_points, agent.summary()["nodes"])
    return _graph_with(places, "cluster", cluster)(agent)


def fixed_step_subgoals(agent: GASAgent) -> GASAgent:
    """Train towards the state `H` steps later, however near or far it is."""

    class FixedSteps(HorizonSubgoals):
        def __init__(self, data: Any, embeddings: np.ndarray, config: Any) -> None:
            super().__init__(data, embeddings, config)
            self.rows = data.later(
                torch.arange(len(embeddings)).to(self.rows), round(config.horizon)
            )
            self.gaps = (self.embeddings[self.rows] - self.embeddings).norm(dim=-1)

    with mock.patch.object(places, "HorizonSubgoals", FixedSteps):
        return agent.learn_policy()


def _plain_quaternions(agent: GASAgent) -> GASAgent:
    with mock.patch.object(roles, "find_quaternions", return_value=()):
        return agent.learn_tdr().learn()


def _graph_with(owner: Any, name: str, stand_in: Any) -> Change:
    def change(agent: GASAgent) -> GASAgent:
        with mock.patch.object(owner, name, stand_in):
            return agent.build_graph()

    return change


# Whether the outcomes of edges can stand in for each of the graph's own rules.
RULES: dict[str, Change] = {
    "all-rules": _graph(),
    "no-barriers": _graph_with(observed, "crosses_backwards", lambda e, *_: np.zeros(len(e), bool)),
    "no-tolls": _graph_with(edges, "_SURPRISE", 0),
}


def _every_input_a_place(agent: GASAgent) -> GASAgent:
    with ExitStack() as patches:
        for owner in (training_data, goal_index, observed):
            patches.enter_context(mock.patch.object(owner, "place_of", lambda each: each > 0))
        return agent.learn_tdr().learn()


def _no_parity(flips: np.ndarray) -> dict[str, np.ndarray]:
    """Stand in for the solver modulo 2, with checks that no flips pass."""
    events, size = flips.shape
    blank = {"presses": np.zeros((size, events)), "idle": np.zeros((1, events))}
    return blank | {"checks": np.eye(size)}


def _no_twins(agent: GASAgent) -> GASAgent:
    with mock.patch.object(preconditions, "twin_columns", lambda *_: []):
        return _graph_with(templates, "twin_columns", lambda *_: [])(agent)


# Each rule of the search, with the task that it is there for.
IN_THE_SEARCH: dict[str, tuple[str, Change]] = {
    "no-parity": ("puzzle-4x5-play", _graph_with(templates, "_parity", _no_parity)),
    "no-twins": ("cube-double-play", _no_twins),
}
_ON_BOTH: dict[str, Change] = {
    "unchanged": lambda agent: agent,
    "no-te-filter": _graph(te_threshold=-1),
    "farthest-points": farthest_points_graph,
    "fixed-step-subgoals": fixed_step_subgoals,
    "nearby-edges": _graph(edges="nearby"),
    "no-pull-back": _policy(pull_back=False),
    "no-briskness": _policy(briskness=0),
    "long-policy-discount": _policy(policy_discount=0.995),
    "no-recovery": forgetful,
    "q-over-value": _policy(q_scale="value"),
}
ON_THE_ANT = _ON_BOTH | {
    "with-critics": _policy(objective="ddpg+bc"),
    "all-inputs": _tdr(inputs="scaled"),
    "plain-quaternions": _plain_quaternions,
}
ON_THE_CAR = _ON_BOTH | {
    "cloning-alone": _policy(objective="bc"),
    "hand-over": _graph(hand_over=2),
    "raw-inputs": _tdr(inputs="raw"),
    "high-expectile": _tdr(tdr_expectile=0.999),
    "no-near-goals": _tdr(near_goals=0),
    "no-stretch-penalty": _tdr(stretch_penalty=0),
    "no-arrival": _tdr(arrival=0),
    "every-input-a-place": _every_input_a_place,
}
_ONE_TASK_RULES = "q-over-value", "long-policy-discount", "every-input-a-place"
IN_WORLDS = {
    "car": list(ON_THE_CAR),
    # For the defaults that gain nothing clear on the car.
    "thin-walls": ["unchanged", "no-recovery", "cloning-alone", *_ONE_TASK_RULES],
    **{name: ["unchanged", *_ONE_TASK_RULES] for name in ("rover", "puck", "arm")},
}
FROM_AN_EXPERT: dict[str, Change] = {
    **{name: _ON_BOTH[name] for name in ("unchanged", "q-over-value")},
    # As many updates as effort=0.3 gives.
    "brief": _policy(policy_steps=750),
    "brief-q-over-value": _policy(policy_steps=750, q_scale="value"),
}
# On all of the data nearly every change scores 100.
_ANT, _ANT_EPISODES = "antmaze-large-explore", 200


def _changed(change: Change, name: str, data: Any, seed: int, **playing: Any) -> Result:
    # The search would hide what a change does to the actor and to the edges.
    agent, result = trained(f"{name}-actor", data, seed, GASConfig(manoeuvres=False))
    with timed(result):
        changed = change(agent)
    evaluation = evaluate(changed, seed=seed, **playing)
    return result | describe(agent) | score(evaluation) | steps_of(evaluation)


def on_the_ant(change: str, seed: int) -> Result:
    few = first_episodes(_ANT_EPISODES)(datasets.ogbench(_ANT), np.random.default_rng(seed))
    return _changed(ON_THE_ANT[change], f"{_ANT}-few", few, seed, env=_ANT, episodes=30)


def in_a_world(name: str, change: str, seed: int) -> Result:
    case = generality.CASES[name]
    playing = {"env": case.world, "episodes": 1000, "max_steps": case.world.limit}
    return _changed(ON_THE_CAR[change], name, generality.data_of(case, seed), seed, **playing)


def from_an_expert(change: str, seed: int) -> Result:
    name = "pointmaze-large-navigate"
    data = datasets.steady_expert(name)
    return _changed(FROM_AN_EXPERT[change], f"{name}-steady", data, seed, env=name, episodes=60)


def without_a_rule(
    change: str, name: str, data: Callable[[], Any], env: str, episodes: int, seed: int
) -> Result:
    return _changed(RULES[change], name, data(), seed, env=env, episodes=episodes)


def in_the_search(name: str, change: str | None, seed: int) -> Result:
    remedy = IN_THE_SEARCH[change][1] if change else _ON_BOTH["unchanged"]
    return _changed(remedy, name, datasets.ogbench(name), seed, env=name, episodes=10)
