"""Ten times the rows, and ten times the nodes. Each size runs in a process of its own."""

import multiprocessing
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.datasets import WORK
from benchmarks.measure import Result
from benchmarks.speed import synthetic
from benchmarks.speed.acting import Episode
from benchmarks.speed.timing import Options, gigabytes, now, ratio, time_each
from gas_gym import Dataset, GASAgent, GASConfig, GASWarning, load_dataset
from gas_gym.networks.tdr import TDR
from gas_gym.training import pipeline, stages
from gas_gym.training.callbacks import CallbackRunner


class _Stopwatch:
    """Charges each moment to the innermost of the timed calls."""

    def __init__(self, device: str, outermost: str) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.device, self.names, self.since = device, [outermost], now(device)

    def timing(self, owner: Any, attribute: str, name: Callable[..., str]) -> Any:
        """Return a context in which a function is timed, under a name made from its arguments."""
        function = getattr(owner, attribute)

        def timed(*arguments: Any) -> Any:
            self._charge()
            self.names.append(name(*arguments))
            result = function(*arguments)
            self._charge()
            self.names.pop()
            return result

        return patch.object(owner, attribute, timed)

    def _charge(self) -> None:
        before, self.since = self.since, now(self.device)
        self.seconds[self.names[-1]] += self.since - before


def _learn(path: Path, options: Options) -> Result:
    """Load a file and run `learn()` with the defaults, but for few updates, which do not count."""
    config = GASConfig(tdr_steps=options.size(300, 20), policy_steps=1)
    warm_up = config.replace(tdr_steps=20)
    GASAgent(synthetic.dataset(4000, 0.01), warm_up, seed=100, device=options.device).learn()
    watch = _Stopwatch(options.device, "load")
    with (
        watch.timing(stages, "learn_tdr", lambda *_: "TDR set-up"),
        watch.timing(stages, "build_graph", lambda *_: "graph"),
        watch.timing(stages, "learn_policy", lambda *_: "policy set-up"),
        watch.timing(CallbackRunner, "train", lambda *_: "updates"),
        watch.timing(TDR, "embed", lambda *_: "embedding"),
        watch.timing(pipeline, "_checks", lambda *_: "health checks"),
    ):
        data = load_dataset(path)
        agent = GASAgent(data, config, seed=100, device=options.device).learn()
    del watch.seconds["updates"]
    return _measured(agent, dict(watch.seconds), data)


def _plan(nodes: int, options: Options) -> Result:
    """Build both kinds of graph over a field whose area and rows grow with the nodes."""
    config = synthetic.DEFAULT.replace(tdr_width=32, policy_width=32)
    for size in (100, nodes):  # The first warms up.
        data, seconds = synthetic.dataset(40 * size, size / 5000), {}
        agent = synthetic.with_stretched_psi(data, config, size, device=options.device)
        for edges in ("nearby", "observed"):
            start = now(options.device)
            agent.build_graph(edges=edges)
            seconds[f"graph with {edges} edges"] = now(options.device) - start
    agent.learn()
    states = data.observations
    goals = np.random.default_rng(0).choice(states, 21, replace=False)
    seconds["new goal"] = np.median(time_each(lambda goal: Episode(agent, goal)(states[0]), goals))
    seconds["predict"] = np.median(time_each(Episode(agent, goals[0]), states[:1000]))
    return _measured(agent, seconds, data)


def _measured(agent: GASAgent, seconds: dict[str, float], data: Dataset) -> Result:
    embeddings = data.n_rows * agent.planner.embed(data.observations[0]).nbytes
    return {
        "seconds": seconds,
        "nodes": agent.summary()["nodes"],
        "peak": gigabytes("VmHWM"),
        "allowed": 1.5 * (data.observations.nbytes + data.actions.nbytes + embeddings) / 1e9 + 1,
    }


def _prepare() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", GASWarning)


def _alone(measure: Callable[..., Result], *arguments: Any) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare) as pool:
        return pool.submit(measure, *arguments).result()


def _compare(measure: Callable[[int], Result], size: int) -> Result:
    small, large = measure(size), measure(10 * size)
    ratios = [
        ratio(f"{stage}: {10 * size:,} / {size:,}", large["seconds"][stage], time, "s", at_most=12)
        for stage, time in small["seconds"].items()
    ]
    for count, each in ((size, small), (10 * size, large)):
        memory = each["peak"], each["allowed"]
        ratios.append(ratio(f"memory at {count:,}: peak / allowed", *memory, "GB", at_most=1))
    return {"ratios": ratios, "nodes": [small["nodes"], large["nodes"]]}


def rows(options: Options) -> Result:
    def measure(count: int) -> Result:
        WORK.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            path = Path(folder, "states.npz")
            synthetic.write_states(path, count)
            return _alone(_learn, path, options)

    return _compare(measure, options.size(1_000_000, 4000))


def nodes(options: Options) -> Result:
    return _compare(lambda count: _alone(_plan, count, options), options.size(5000, 100))
