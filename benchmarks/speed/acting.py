"""`predict` on 5,000 nodes: one observation, 256 envs, and a new goal."""

from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
import torch

from benchmarks.measure import Result
from benchmarks.speed import synthetic
from benchmarks.speed.timing import Options, ratio, time_each
from gas_gym import GASAgent

_ENVS = 256


class Episode:
    """Calls `predict` as a control loop does, passing its state back."""

    def __init__(self, agent: GASAgent, goal: np.ndarray) -> None:
        self.agent, self.goal, self.state = agent, goal, None

    def __call__(self, observation: np.ndarray) -> None:
        _, self.state = self.agent.predict(observation, self.state, None, True, goal=self.goal)


@cache
def _setting(options: Options) -> tuple[dict[str, GASAgent], Any, np.ndarray]:
    """Return an agent of each size, the baseline, and walks of shape (episodes, rows, state)."""
    data, nodes = synthetic.dataset(options.size(60_000, 4000)), options.size(5000, 300)
    agents = {
        size: synthetic.with_stretched_psi(data, config, nodes, device=options.device).learn()
        for size, config in {"paper": synthetic.PAPER, "default": synthetic.DEFAULT}.items()
    }
    walks = data.observations.reshape(data.n_episodes, synthetic.EPISODE_ROWS, -1)
    return agents, synthetic.plain_twin(agents["paper"]), walks


def _goals(walks: np.ndarray, count: int, seed: int) -> np.ndarray:
    states = walks.reshape(-1, walks.shape[-1])
    return np.random.default_rng(seed).choice(states, count, replace=False)


def _result(agents: dict[str, GASAgent], ratios: list[Result]) -> Result:
    nodes = {size: agent.summary()["nodes"] for size, agent in agents.items()}
    return {"ratios": ratios, "nodes": nodes}


def one_observation(options: Options) -> Result:
    agents, plain, walks = _setting(options)
    seconds, episodes = defaultdict(list), options.size(15, 2)
    for walk, goal in zip(walks, _goals(walks, episodes, 0), strict=False):
        plain.set_goal(goal)
        calls = {size: Episode(agent, goal) for size, agent in agents.items()}
        for name, call in (calls | {"plain": plain.predict}).items():
            # An episode's first calls plan for its goal and warm the caches.
            seconds[name] += time_each(call, walk)[10:]
        with torch.no_grad():
            rows = torch.tensor(walk)[:, None]
            seconds["passes"] += time_each(lambda row: (plain.psi(row), plain.psi(row)), rows)[10:]
    median = {name: 1e6 * np.median(each) for name, each in seconds.items()}
    ratios = []
    for size in agents:
        ours, slow = median[size], 1e6 * np.quantile(seconds[size], 0.99)
        ratios += [
            ratio(f"{size} size: baseline / ours", median["plain"], ours, "µs", at_least=10),
            ratio(f"{size} size: ours / two bare passes", ours, median["passes"], "µs", at_most=1),
            ratio(f"{size} size: 99th percentile / median", slow, ours, "µs", at_most=3),
        ]
    return _result(agents, ratios)


def many_envs(options: Options) -> Result:
    agents, _, walks = _setting(options)
    goals, ratios = _goals(walks, _ENVS, 1), []
    batches = walks[np.arange(_ENVS) % len(walks)].swapaxes(0, 1).copy()
    for size, agent in agents.items():
        together, alone, batched = Episode(agent, goals), [], []
        together(batches[0])
        for env, part in enumerate(np.split(batches[: options.size(100, 10)], 5)):
            alone += time_each(Episode(agent, goals[env]), walks[env])[10:]
            batched += time_each(together, part)
        each = 1e6 * np.median(alone), 1e6 * np.median(batched) / _ENVS
        ratios.append(ratio(f"{size} size: alone / each of {_ENVS}", *each, "µs", at_least=5))
    return _result(agents, ratios)


def new_goal(options: Options) -> Result:
    """Each side plans for a goal and gives its first action."""
    agents, plain, walks = _setting(options)
    seconds, start = defaultdict(list), walks[0, 0]
    for goals in np.split(_goals(walks, options.size(60, 6), 2), 6):
        seconds["plain"] += time_each(lambda g: (plain.set_goal(g), plain.predict(start)), goals)
        for size, agent in agents.items():
            for name in (size, f"{size} again"):
                seconds[name] += time_each(lambda g, a=agent: Episode(a, g)(start), goals)
    median = {name: 1000 * np.median(each) for name, each in seconds.items()}
    ratios = []
    for size in agents:
        ratios += [
            ratio(f"{size} size: baseline / ours", median["plain"], median[size], "ms", at_least=3),
            ratio(f"{size} size: new / seen", median[size], median[f"{size} again"], "ms"),
        ]
    return _result(agents, ratios)
