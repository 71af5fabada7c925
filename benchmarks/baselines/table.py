"""Other methods on the same data: a check of each, and success against time."""

import json
from functools import partial
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks import datasets
from benchmarks.baselines.base import Baseline, Settings
from benchmarks.baselines.crl import CRL
from benchmarks.baselines.gcbc import GCBC
from benchmarks.baselines.gciql import GCIQL
from benchmarks.baselines.hgcbc import HGCBC
from benchmarks.baselines.hhilp import HHILP
from benchmarks.baselines.hiql import HIQL
from benchmarks.baselines.qrl import QRL
from benchmarks.measure import Result, score, timed, trained
from gas_gym import GASAgent, GASConfig, evaluate
from gas_gym.utils.intervals import wilson_interval

METHODS: dict[str, type[Baseline]] = {
    each.__name__: each for each in (GCBC, GCIQL, QRL, CRL, HGCBC, HHILP, HIQL)
}
CHECKED, CHECK_SECONDS = "pointmaze-medium-navigate", 60
# The others fall short in their check.
VOUCHED_FOR = "GCBC", "QRL", "CRL", "HHILP", "HIQL"
# A point mass repeats itself in every episode of a task, so its five tasks are five coin tosses.
TIMED = "antmaze-medium-stitch"
EFFORTS, MULTIPLES = (0.1, 0.3, 1), (1, 10)
"""Ours, and the baselines' multiples of the time that our defaults take."""
EPISODES_PER_TASK = 20

# OGBench's own choices. The methods that are not named weight advantages at its temperature.
_ALPHAS = {
    "pointmaze": {"GCIQL": 0.003, "QRL": 0.0003, "CRL": 0.03},
    "antmaze": {"GCIQL": 0.3, "QRL": 0.003, "CRL": 0.1},
}


def _run(method: str, name: str, seconds: float, seed: int) -> Result:
    body, _, kind = name.split("-")
    alpha = _ALPHAS[body].get(method, Settings().alpha)
    settings = Settings(alpha, random_actor_goals=0.5 if kind == "stitch" else 0)
    agent, result = METHODS[method](datasets.ogbench(name), seed, settings), {}
    with timed(result):
        result["updates"] = agent.learn(seconds)
    return result | score(evaluate(agent, name, EPISODES_PER_TASK, seed))


def check(method: str, seed: int) -> Result:
    """Run a baseline on a small task that OGBench has figures for."""
    return _run(method, CHECKED, CHECK_SECONDS, seed)


def _trained(effort: float, seed: int) -> tuple[GASAgent, Result]:
    kept = TIMED if effort == 1 else f"{TIMED}-effort-{effort}"
    return trained(kept, datasets.ogbench(TIMED), seed, GASConfig(effort=effort))


def _ours(effort: float, seed: int) -> Result:
    agent, result = _trained(effort, seed)
    return result | score(evaluate(agent, TIMED, EPISODES_PER_TASK, seed))


def _theirs(method: str, multiple: float, seed: int) -> Result:
    return _run(method, TIMED, multiple * _trained(1, seed)[1]["cpu_seconds"], seed)


POINTS = {
    **{f"GAS-{effort}": partial(_ours, effort) for effort in EFFORTS},
    **{
        f"{method}-{multiple}x": partial(_theirs, method, multiple)
        for multiple in MULTIPLES
        for method in VOUCHED_FOR
    },
}
"""Each is a whole run with its own schedule. The quick ones come first."""


def plot(folder: Path) -> Figure:
    """Draw the results in `folder`, each with its 95% interval."""
    results = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    results.sort(key=lambda each: each["cpu_seconds"])
    axes = (figure := Figure((6.5, 3.4), layout="constrained")).subplots()
    for index, method in enumerate(["GAS", *VOUCHED_FOR]):
        own = [each for each in results if each["row"].startswith(f"{method}-")]
        times = [each["cpu_seconds"] for each in own]
        rates = [(each["successes"] / each["episodes"], each["episodes"]) for each in own]
        bounds = [[100 * wilson_interval(*each)[side] for each in rates] for side in (0, 1)]
        colour, label = (f"C{index - 1}", method) if index else ("black", "gas_gym")
        axes.plot(times, [100 * rate for rate, _ in rates], "o-", color=colour, label=label)
        axes.vlines(times, *bounds, color=colour, alpha=0.3)
    axes.set(title=TIMED, xscale="log", xlabel="Processor time of training, s", ylim=(-3, 103))
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_ylabel("Success, %")
    figure.legend(loc="outside right center")
    return figure
