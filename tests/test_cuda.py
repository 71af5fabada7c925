"""The GPU path: what a CPU can check of it, then the tests that need a GPU."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gas_gym import Dataset, GASAgent, GASConfig, GASWarning, evaluate
from gas_gym.torch_layers import fused
from gas_gym.torch_utils import fastest_precision, has_bfloat16
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.trainers import base as loop
from tests.rooms import INSTANT, QUICK, UNHEALTHY, across

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

SMALL = {"tdr_width": 16, "policy_width": 16, "critic_width": 16, "batch_size": 32, "depth": 2}
SMALL |= {"tdr_steps": 1, "policy_steps": 1}
PAPER = GASConfig.preset("paper/antmaze-giant-stitch", **SMALL)
DEFAULT = INSTANT.replace(precision="bfloat16", **SMALL)
# Operations whose result or shape depends on values: each would make a GPU stop and wait.
SYNCS = "_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "lift_fresh"


def trainers_of(agent, monkeypatch):
    found, train = [], CallbackRunner.train
    monkeypatch.setattr(
        CallbackRunner, "train", lambda *given: found.append(given[2]) or train(*given)
    )
    agent.learn_tdr().learn_policy()
    return found


def with_choices_and_a_quaternion(data):
    turn = np.random.default_rng(0).normal(size=(data.n_rows, 4))
    states = np.hstack([data.observations, turn / np.linalg.norm(turn, axis=1, keepdims=True)])
    return Dataset(states, (data.actions > 0) @ [1, 2], data.episode_ends)


@pytest.mark.parametrize(
    ("config", "change"),
    [(PAPER, None), (DEFAULT, None), (DEFAULT, with_choices_and_a_quaternion)],
    ids=["paper", "default", "discrete"],
)
def test_an_update_replays_from_one_trace_with_no_sync(config, change, scraps, monkeypatch):
    monkeypatch.setattr(fused, "suits", lambda _: False)
    agent = GASAgent(change(scraps) if change else scraps, config, seed=0, device="cpu")
    trainers = trainers_of(agent, monkeypatch)
    assert len(trainers) == 2
    for trainer in trainers:
        trainer.networks.requires_grad_(True)
        first, second, *_ = zip(*trainer.draw_block(0), strict=True)
        traced = make_fx(lambda *batch, trainer=trainer: trainer.update(*batch))(*first)
        assert not [each for each in SYNCS if each in traced.code]

        start, ends = {name: each.clone() for name, each in trainer.state().items()}, []
        trainer.rate.fill_(0.02)
        for update in (trainer.update, traced):
            trainer.restore(0, start)
            with torch.no_grad():
                losses = update(*second)
            ends.append(losses | {name: each.clone() for name, each in trainer.state().items()})
        torch.testing.assert_close(*ends, rtol=0, atol=0)
        assert not ends[0]["adam.0.exp_avg"].equal(start["adam.0.exp_avg"])


@pytest.mark.parametrize("failing", [1, 4], ids=["warming up", "recording"])
def test_a_failed_capture_leaves_the_weights_and_the_optimiser(failing, scraps, monkeypatch):
    trainer = trainers_of(GASAgent(scraps, PAPER, seed=0, device="cpu"), monkeypatch)[1]
    trainer.networks.requires_grad_(True)
    before, updates = {name: each.clone() for name, each in trainer.state().items()}, []
    for name in ("device", "CUDAGraph", "Stream", "current_stream", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())

    def update(*batch):
        updates.append(trainer.update(*batch))
        if len(updates) == failing:
            assert not trainer.state()["adam.0.step"].equal(before["adam.0.step"])
            raise RuntimeError("operation not permitted when stream is capturing")

    batch = [each[0] for each in trainer.draw_block(0)]
    with pytest.warns(GASWarning, match="could not be recorded"):
        assert loop.captured(update, batch, trainer.state().values()) is update
    torch.testing.assert_close(trainer.state(), before, rtol=0, atol=0)


def test_a_gpu_trains_in_float32_unless_told_otherwise(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    assert has_bfloat16(torch.device("cuda"))
    assert fastest_precision(torch.device("cuda")) == "float32"


def learned(scraps, config):
    agent = GASAgent(scraps, config, seed=0, device="cuda").learn()
    goals = scraps.observations[100:200]
    return agent.predict(scraps.observations[:100], deterministic=True, goal=goals)[0]


@pytest.mark.cuda
@pytest.mark.filterwarnings("error:The update could not be recorded", UNHEALTHY)
@pytest.mark.parametrize("config", [INSTANT, PAPER.replace(tdr_steps=30, policy_steps=30)])
def test_a_cuda_graph_gives_the_eager_result(config, scraps, monkeypatch):
    replayed = learned(scraps, config)
    monkeypatch.setattr(loop, "captured", lambda update, *_: update)
    np.testing.assert_allclose(replayed, learned(scraps, config), atol=1e-4)


@pytest.mark.cuda
def test_data_that_does_not_fit_stays_on_the_host(scraps, monkeypatch):
    resident = learned(scraps, INSTANT)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 0))
    np.testing.assert_allclose(learned(scraps, INSTANT), resident, atol=1e-4)


@pytest.mark.cuda
def test_an_agent_from_a_gpu_acts_on_a_cpu(scraps, tmp_path):
    GASAgent(scraps, QUICK, seed=0, device="cuda").learn().save(tmp_path / "agent.gas")
    agent = GASAgent.load(tmp_path / "agent.gas", device="cpu")
    assert evaluate(agent, across(), 5).success_rate == 1
