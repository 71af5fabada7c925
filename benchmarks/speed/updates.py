"""An update at paper size, against the baseline's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.measure import Result
from benchmarks.plain import graph, learning
from benchmarks.speed import synthetic
from benchmarks.speed.timing import Options, now, ratio
from gas_gym import GASAgent

_ROUNDS = 10


def _race(learn: Callable[..., Any], plain: Any, options: Options) -> tuple[float, float]:
    """Return the milliseconds that an update takes in the baseline, and in `learn`.

    A callback pauses `learn` after each round of updates, and runs the baseline's round.
    """
    device, on_cpu = options.device, options.device == "cpu"
    # The rounds add up to whole blocks of 100 updates, so they pay their share of sampling.
    updates = options.size(10 if on_cpu else 200, 2)
    ours, theirs, calls, resumed = [], [], 0, now(device)

    def take_turn(*_: Any) -> bool:
        nonlocal calls, resumed
        calls += 1
        if calls % updates == 0:
            paused = now(device)
            ours.append(paused - resumed)
            for _ in range(updates):
                plain.update(*plain.sample())
            resumed = now(device)
            theirs.append(resumed - paused)
        return len(ours) <= _ROUNDS

    learn(callback=take_turn)
    # The first round warms up.
    return 1000 * np.mean(theirs[1:]) / updates, 1000 * np.mean(ours[1:]) / updates


def updates(precision: str, options: Options) -> Result:
    device, config = options.device, synthetic.PAPER.replace(precision=precision)
    if options.small:
        config = config.replace(tdr_width=64, policy_width=64, critic_width=64)
    data = synthetic.dataset(options.size(50_000 if device == "cpu" else 1_000_000, 4000))
    states, ends = data.observations, data.episode_ends
    agent = GASAgent(data, config, seed=100, device=device)
    tdr = _race(agent.learn_tdr, learning.TDR(states, ends, config, device), options)

    agent.learn_tdr(tdr_steps=1)
    points = synthetic.embeddings(len(states))
    subgoals = graph.subgoal_rows(points, ends, config.horizon)
    plain = learning.Policy(states, data.actions, ends, points, subgoals, config, device)
    policy = _race(agent.learn_policy, plain, options)

    target = 5.0 if device != "cpu" else {"float32": 1.3, "bfloat16": 2.5}[precision]
    ratios = [
        ratio("TDR update: baseline / ours", *tdr, "ms", at_least=target),
        ratio("Policy update: baseline / ours", *policy, "ms", at_least=target),
    ]
    if device != "cpu":
        minutes = (config.tdr_steps * tdr[1] + config.policy_steps * policy[1]) / 60_000
        ratios.append(ratio("2M updates, projected / allowed", minutes, 20, "min", at_most=1))
    return {"ratios": ratios}
