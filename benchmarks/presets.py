"""The paper's presets with smaller networks and batches: success against updates, and ablations."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from benchmarks import datasets
from benchmarks.ablations import farthest_points_graph, fixed_step_subgoals
from benchmarks.measure import Result, describe, score, steps_of
from gas_gym import GASAgent, GASConfig, evaluate
from gas_gym.networks.trainer import Trainer
from gas_gym.utils.files import atomic_write

SIZES = {"tdr_width": 128, "policy_width": 128, "critic_width": 128, "batch_size": 256}
EPISODES_PER_TASK = 20
_KEPT_EVERY = 10_000

GRAPHS: dict[str, Callable[[GASAgent], Any]] = {
    "no-te-filter": lambda agent: agent.build_graph(te_threshold=-1),
    "farthest-points": farthest_points_graph,
}
POLICIES: dict[str, Callable[[GASAgent], Any]] = {
    "fixed-step-subgoals": fixed_step_subgoals,
    "cloning": lambda agent: agent.learn_policy(objective="bc"),
}


@contextmanager
def _carrying_on(name: str, spent: list[float]) -> Iterator[None]:
    """Have a trainer start from the longest run kept under `name`, and add its whole time.

    A preset's learning rate is constant, so a short run is exactly the start of a longer one.
    """
    folder, run = datasets.WORK / "presets" / name, Trainer.run
    folder.mkdir(parents=True, exist_ok=True)

    def carry_on(trainer: Trainer) -> Iterator[bool]:
        start, kept = time.process_time(), (int(path.stem) for path in folder.glob("*.pt"))
        if done := max((count for count in kept if count <= trainer.steps), default=0):
            state = torch.load(folder / f"{done}.pt", weights_only=True)
            trainer.restore(done, state)
            start -= state["seconds"]
        for checked in run(trainer):
            if trainer.done % _KEPT_EVERY == 0:
                with atomic_write(folder / f"{trainer.done}.pt") as file:
                    torch.save(trainer.state() | {"seconds": time.process_time() - start}, file)
            yield checked
        spent.append(time.process_time() - start)

    with mock.patch.object(Trainer, "run", carry_on):
        yield


def learned(task: str, tdr: int, policy: int, change: str, seed: int) -> tuple[GASAgent, Result]:
    updates = {"tdr_steps": tdr, "policy_steps": policy, "dynamics_steps": 0}
    config = GASConfig.preset(f"paper/{task}", **SIZES | updates)
    agent, spent = GASAgent(datasets.ogbench(task), config, seed=seed), []
    with _carrying_on(f"{task}-{seed}-tdr", spent):
        agent.learn_tdr().build_graph()
    if change in GRAPHS:
        GRAPHS[change](agent)
    suffix = f"-{change}" if change in POLICIES else ""
    with _carrying_on(f"{task}-{seed}-policy-on-{tdr}{suffix}", spent):
        POLICIES.get(change, GASAgent.learn_policy)(agent)
    return agent, updates | {"seconds": round(sum(spent)), "cpu_seconds": round(sum(spent))}


def run(task: str, tdr: int, policy: int, change: str, seed: int) -> Result:
    agent, result = learned(task, tdr, policy, change, seed)
    evaluation = evaluate(agent, task, EPISODES_PER_TASK, seed)
    return result | describe(agent) | score(evaluation) | steps_of(evaluation)


_STITCH, _EXPLORE = "antmaze-medium-stitch", "antmaze-large-explore"
# A task, then the updates of ψ and of the policy in thousands, then any ablation.
_RUNS = [
    *((_STITCH, 200, policy, "") for policy in (30, 100)),
    *((_EXPLORE, 200, policy, "") for policy in (100, 200, 300, 400, 500)),
    *((_EXPLORE, 600, policy, "") for policy in (100, 200, 300, 400)),
    *((_STITCH, 200, policy, change) for policy in (30, 100) for change in GRAPHS | POLICIES),
]
POINTS = {
    f"{task}-{tdr}k-{policy}k-{change}".rstrip("-"): partial(
        run, task, 1000 * tdr, 1000 * policy, change
    )
    for task, tdr, policy, change in _RUNS
}
