"""Other methods on the same data: a check of each, and success against time."""

import json
import math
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
CHECKED, CHECK_SECONDS = "pointmaze-medium-navigate", 120
TIMED = "pointmaze-large-stitch", "antmaze-medium-stitch"
EFFORTS, MULTIPLES = (0.1, 0.3, 1), (1, 5, 30)
UNIT_EFFORT = 0.3
"""The baselines get multiples of our time at this effort."""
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


def _trained(name: str, effort: float, seed: int) -> tuple[GASAgent, Result]:
    kept = name if effort == 1 else f"{name}-effort-{effort}"
    return trained(kept, datasets.ogbench(name), seed, GASConfig(effort=effort))


def _ours(name: str, effort: float, seed: int) -> Result:
    agent, result = _trained(name, effort, seed)
    return result | score(evaluate(agent, name, EPISODES_PER_TASK, seed))


def _theirs(method: str, name: str, multiple: float, seed: int) -> Result:
    return _run(method, name, multiple * _trained(name, UNIT_EFFORT, seed)[1]["cpu_seconds"], seed)


POINTS = {
    **{f"{name}-GAS-{e}": partial(_ours, name, e) for name in TIMED for e in EFFORTS},
    **{
        f"{name}-{method}-{multiple}x": partial(_theirs, method, name, multiple)
        for multiple in MULTIPLES
        for name in TIMED
        for method in METHODS
    },
}
"""Each is a whole run with its own schedule. The quick ones come first."""


def _multiple(our_seconds: float, result: Result) -> float:
    given = result["row"].rpartition("-")[2]
    return float(given[:-1]) if given.endswith("x") else result["cpu_seconds"] / our_seconds


def plot(folder: Path) -> Figure:
    """Draw the results in `folder`, each with its 95% interval.

    Time is in multiples of ours, since a baseline gets its share on the machine that runs it.
    """
    results = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    seconds = {each["row"]: each["cpu_seconds"] for each in results}
    figure = Figure((9, 3.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(TIMED), sharey=True), TIMED, strict=True):
        ours = seconds.get(f"{name}-GAS-{UNIT_EFFORT}")
        multiple = partial(_multiple, ours or math.nan)
        for index, method in enumerate(["GAS", *METHODS]):
            own = [each for each in results if each["row"].startswith(f"{name}-{method}-")]
            own.sort(key=multiple)
            times = list(map(multiple, own))
            rates = [(each["successes"] / each["episodes"], each["episodes"]) for each in own]
            bounds = [[100 * wilson_interval(*each)[side] for each in rates] for side in (0, 1)]
            colour, label = (f"C{index - 1}", method) if index else ("black", "gas_gym")
            axes.plot(times, [100 * rate for rate, _ in rates], "o-", color=colour, label=label)
            axes.vlines(times, *bounds, color=colour, alpha=0.3)
        unit = f"Processor time of training (1 is ours{f', {ours} s' if ours else ''})"
        axes.set(title=name, xscale="log", xlabel=unit, ylim=(-3, 103))
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
    figure.axes[0].set_ylabel("Success, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    return figure
