"""Two real processes under torchrun."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from functools import partial

import numpy as np
import pytest
import torch

from gas_gym import GASAgent, GASConfig, GASValueError, evaluate, load_dataset
from gas_gym.networks.distributed import ProcessGroup
from tests.rooms import SHARED, across
from tests.training import rank


def torchrun(folder, config, out, *more, **variables):
    settings = asdict(config).items() - asdict(GASConfig()).items()
    command = [
        *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"),
        *("--local-addr=127.0.0.1", "-m", "tests.training.rank", "train", "data.npz", "--out", out),
        *(f"--set={name}={value}" for name, value in sorted(settings)),
        *("--seed=0", "--device=cpu", *more),
    ]
    variables = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=300
    )


def finish(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def notes(folder):
    return [json.loads((folder / f"rank-{index}.json").read_text()) for index in range(2)]


@pytest.fixture(scope="module")
def folder(scraps, tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    scraps.save(folder / "data.npz")
    assert finish(torchrun(folder, SHARED, "unbroken.gas")).count("Saved") == 1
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


def test_a_restart_after_one_rank_is_killed_resumes(few, tmp_path):
    few.save(tmp_path / "data.npz")
    run = partial(
        torchrun, tmp_path, SHARED.replace(tdr_steps=60, policy_steps=50, dynamics_steps=60)
    )
    finish(run("unbroken.gas"))
    broken = run("broken.gas", BREAK_OFF="1")
    assert broken.returncode != 0 and "SIGKILL" in broken.stderr
    assert not (tmp_path / "broken.gas").exists()

    finish(run("broken.gas", "--resume"))
    assert [each["began"] for each in notes(tmp_path)] == [["policy", rank.SAVED_AT]] * 2
    assert (tmp_path / "broken.gas").read_bytes() == (tmp_path / "unbroken.gas").read_bytes()


def test_shares_hold_every_episode_once(scraps):
    shares = [ProcessGroup(index, 3).share(scraps) for index in range(3)]
    rows = [np.hstack([each.observations, each.actions]) for each in (load_dataset(shares), scraps)]
    np.testing.assert_array_equal(*(each[np.lexsort(each.T)] for each in rows))
    with pytest.raises(GASValueError, match="multiple of 3"):
        ProcessGroup(0, 3).split(256)
    with pytest.raises(GASValueError, match="Start fewer processes"):
        ProcessGroup(0, 10**6).share(scraps)
