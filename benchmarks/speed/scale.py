"""Ten times the rows, and ten times the nodes. Each size runs in a process of its own.

The two sizes cannot take turns, so these are CPU seconds, which other work disturbs least.
"""

import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from stable_baselines3.common.logger import KVWriter, Logger

from benchmarks.measure import Result
from benchmarks.speed import synthetic
from benchmarks.speed.acting import Episode
from benchmarks.speed.timing import Options, ratio, time_each
from gas_gym import GASAgent, GASConfig, GASWarning

_GB = 1e9


class _StageClock(KVWriter):
    """Times each stage, which ends as its health checks are logged."""

    def __init__(self, agent: GASAgent) -> None:
        self.agent, self.seconds, self.since = agent, {}, time.process_time()

    def write(self, key_values: dict[str, Any], *_: Any) -> None:
        if any(key.startswith("health/") for key in key_values):
            self.seconds[self.agent.health[-1].stage] = time.process_time() - self.since
            self.since = time.process_time()


def _learn(rows: int, options: Options) -> Result:
    """Run `learn()` with the defaults, but for a fixed, small number of updates."""
    updates = options.size(300, 20)
    config = GASConfig(tdr_steps=updates, policy_steps=updates // 3)
    warm_up = config.replace(tdr_steps=2, policy_steps=2)
    GASAgent(synthetic.dataset(4000), warm_up, seed=100, device=options.device).learn()
    data = synthetic.dataset(rows)
    start = time.process_time()
    agent = GASAgent(data, config, seed=100, device=options.device)
    seconds, clock = {"setting up": time.process_time() - start}, _StageClock(agent)
    agent.set_logger(Logger(None, [clock]))
    agent.learn()
    embeddings = rows * agent.planner.embed(data.observations[0]).nbytes
    return _measured(agent, seconds | clock.seconds, data, embeddings)


def _plan(nodes: int, options: Options) -> Result:
    """Build both kinds of graph over a field whose area and rows grow with the nodes."""
    config = synthetic.DEFAULT.replace(tdr_width=32, policy_width=32)
    for size in (100, nodes):  # The first warms up.
        data, seconds = synthetic.dataset(40 * size, size / 5000), {}
        agent = synthetic.with_stretched_psi(data, config, size, device=options.device)
        for edges in ("nearby", "observed"):
            start = time.process_time()
            agent.build_graph(edges=edges)
            seconds[f"graph with {edges} edges"] = time.process_time() - start
    agent.learn()
    states = data.observations
    goals = np.random.default_rng(0).choice(states, 21, replace=False)
    seconds["new goal"] = np.median(time_each(lambda goal: Episode(agent, goal)(states[0]), goals))
    seconds["predict"] = np.median(time_each(Episode(agent, goals[0]), states[:1000]))
    return _measured(agent, seconds, data, len(states) * agent.planner.embed(states[0]).nbytes)


def _measured(agent: GASAgent, seconds: dict[str, float], data: Any, embeddings: int) -> Result:
    return {
        "seconds": seconds,
        "nodes": agent.summary()["nodes"],
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "allowed": 1.5 * (data.observations.nbytes + data.actions.nbytes + embeddings) + _GB,
    }


def _compare(measure: Callable[[int, Options], Result], size: int, options: Options) -> Result:
    results = []
    for each in (size, 10 * size):
        context, quiet = multiprocessing.get_context("spawn"), ("ignore", GASWarning)
        with ProcessPoolExecutor(1, context, warnings.simplefilter, quiet) as pool:
            results.append(pool.submit(measure, each, options).result())
    small, large = results
    ratios = [
        ratio(f"{stage}: {10 * size:,} / {size:,}", large["seconds"][stage], time, "s", at_most=12)
        for stage, time in small["seconds"].items()
    ]
    for count, each in ((size, small), (10 * size, large)):
        memory = each["peak"] / _GB, each["allowed"] / _GB
        ratios.append(ratio(f"memory at {count:,}: peak / allowed", *memory, "GB", at_most=1))
    return {"ratios": ratios, "nodes": [small["nodes"], large["nodes"]]}


def rows(options: Options) -> Result:
    return _compare(_learn, options.size(1_000_000, 4000), options)


def nodes(options: Options) -> Result:
    return _compare(_plan, options.size(5000, 100), options)
