"""Faults that the health checks must warn of, each made on pointmaze-giant-stitch."""

import numpy as np

from benchmarks import datasets
from benchmarks.measure import Result, agent_path, describe, trained
from gas_gym import Dataset, GASAgent

NAME = "pointmaze-giant-stitch"


def _collapsed_tdr(data: Dataset, seed: int) -> GASAgent:
    return GASAgent(data, seed=seed).learn_tdr(tdr_expectile=0.999, inputs="raw").build_graph()


def _two_halves(data: Dataset, seed: int) -> GASAgent:
    """Drop every episode that comes near the middle of the maze's length."""
    x, lengths = data.observations[:, 0], np.diff(data.episode_ends, prepend=0)
    crosses = np.logical_or.reduceat(np.abs(x - np.median(x)) < 2, data.episode_ends - lengths)
    rows = np.repeat(~crosses, lengths)
    halves = Dataset(data.observations[rows], data.actions[rows], lengths[~crosses].cumsum())
    return GASAgent(halves, seed=seed).learn_tdr().build_graph()


def _shuffled_actions(data: Dataset, seed: int) -> GASAgent:
    trained(NAME, data, seed)
    actions = np.random.default_rng(seed).permutation(data.actions)
    shuffled = Dataset(data.observations, actions, data.episode_ends)
    return GASAgent.load(agent_path(NAME, seed), dataset=shuffled).learn_policy()


FAULTS = {
    "collapsed-tdr": _collapsed_tdr,
    "two-halves": _two_halves,
    "shuffled-actions": _shuffled_actions,
}


def fault(name: str, seed: int) -> Result:
    return describe(FAULTS[name](datasets.ogbench(NAME), seed))
