"""Two real processes under torchrun."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from gas_gym import GASAgent, GASValueError, evaluate, load_dataset
from gas_gym.networks.distributed import ProcessGroup
from tests.rooms import SHARED, across
from tests.training import rank


def torchrun(folder, out, *more):
    settings = (
        "precision",
        "dynamics_steps",
        "tdr_steps",
        "policy_steps",
        "tdr_width",
        "policy_width",
        "critic_width",
    )
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"),
        *("--local-addr=127.0.0.1", "-m", "tests.training.rank", "train", "data.npz", "--out", out),
        *(f"--set={name}={getattr(SHARED, name)}" for name in settings),
        *("--seed=0", "--device=cpu", *more),
    ]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=os.environ | paths, **pipes)


def finish(process):
    out, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return out


def notes(folder):
    return [json.loads((folder / f"rank-{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def folder(scraps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    scraps.save(folder / "data.npz")
    assert finish(torchrun(folder, "unbroken.gas")).count("Saved") == 1
    return folder


def test_two_processes_match_one(folder, agent, scraps):
    together = GASAgent.load(folder / "unbroken.gas")
    assert [each["episodes"] for each in notes(folder)] == [scraps.n_episodes // 2] * 2
    assert [each["batch"] for each in notes(folder)] == [SHARED.batch_size // 2] * 2
    assert together.num_timesteps == agent.num_timesteps
    assert all(check.ok for check in together.health)
    pairs = scraps.observations[:2000], scraps.observations[2000:4000]
    ours, alone = (each.planner.distance(*pairs) for each in (together, agent))
    assert np.median(np.abs(ours / alone - 1)) < 0.1
    assert evaluate(together, across(), 5).success_rate == 1


def test_updates_on_halves_of_a_batch_are_those_on_the_whole(folder):
    for index in range(2):
        halves = torch.load(folder / f"halves-{index}.pt")
        torch.testing.assert_close(halves, rank.updated(ProcessGroup()), atol=1e-5, rtol=1e-3)


def test_a_restart_after_one_rank_is_killed_resumes(folder):
    process, checkpoint = torchrun(folder, "broken.gas"), folder / "broken.gas.checkpoint"
    while process.poll() is None and not (
        checkpoint.exists() and GASAgent.load(checkpoint).num_timesteps > SHARED.tdr_steps
    ):
        time.sleep(0.5)
    os.kill(notes(folder)[1]["pid"], signal.SIGKILL)
    process.communicate(timeout=120)
    assert process.returncode != 0 and not (folder / "broken.gas").exists()

    finish(torchrun(folder, "broken.gas", "--resume"))
    assert all(each["began"][0] == "policy" and each["began"][1] > 0 for each in notes(folder))
    assert (folder / "broken.gas").read_bytes() == (folder / "unbroken.gas").read_bytes()


def test_shares_hold_every_episode_once(scraps):
    shares = [ProcessGroup(index, 3).share(scraps) for index in range(3)]
    rows = [np.hstack([each.observations, each.actions]) for each in (load_dataset(shares), scraps)]
    np.testing.assert_array_equal(*(each[np.lexsort(each.T)] for each in rows))
    with pytest.raises(GASValueError, match="multiple of 3"):
        ProcessGroup(0, 3).split(256)
    with pytest.raises(GASValueError, match="Start fewer processes"):
        ProcessGroup(0, 10**6).share(scraps)
