"""The GPU path: what a CPU can check of it, then the tests that need a GPU."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from gas_gym import Dataset, GASAgent, GASConfig, GASWarning, evaluate
from gas_gym.networks import fused
from gas_gym.networks import trainer as loop
from gas_gym.torch_utils import fastest_precision, has_bfloat16
from gas_gym.training.callbacks import CallbackRunner
from tests.fixtures.kinds import CHECKPOINTS, KINDS, answers, untrained
from tests.rooms import INSTANT, QUICK, UNHEALTHY, across
from tests.saving.test_released_agents import FIXTURES
from tests.training.test_practice import WORLDS

pytestmark = pytest.mark.filterwarnings(
    UNHEALTHY, "ignore:The goal is far|Practice left", "error:The update could not be recorded"
)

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


def assert_acts_alike_on_a_cpu(agent, kind, path):
    agent.save(path)
    ours, theirs = (answers(each, kind) for each in (agent, GASAgent.load(path, device="cpu")))
    # A GPU convolves in TF32.
    np.testing.assert_allclose(ours["actions"], theirs["actions"], atol=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_agent_learns_and_goes_on_learning_on_a_gpu(kind, tmp_path):
    data, agent = KINDS[kind].data(), untrained(kind, "auto").learn()
    assert agent.device.type == "cuda"
    assert_acts_alike_on_a_cpu(agent, kind, tmp_path / "learned.gas")
    agent, learned = GASAgent.load(tmp_path / "learned.gas", dataset=data), agent.num_timesteps
    if kind != "impala":
        agent.extend(data, fine_tune=True)
    if kind in WORLDS:
        agent.practice(WORLDS[kind](), 300)
    assert agent.num_timesteps > learned
    assert_acts_alike_on_a_cpu(agent, kind, tmp_path / "taught.gas")


@pytest.mark.cuda
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_from_a_cpu_resumes_on_a_gpu(name, tmp_path):
    kind, path = CHECKPOINTS[name][0], max(FIXTURES.glob(f"format-*/{name}.checkpoint"))
    agent = untrained(kind, "cuda")
    agent.learn(checkpoint=shutil.copy(path, tmp_path), resume=True)
    assert agent.num_timesteps == GASAgent.load(path.with_name(f"{kind}.gas")).num_timesteps


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["search", "light"])
def test_an_export_from_a_gpu_is_the_one_from_a_cpu(kind, tmp_path):
    pytest.importorskip("onnxscript")
    path = max(FIXTURES.glob(f"format-*/{kind}.gas"))
    ours, theirs = (GASAgent.load(path, device=d).export(tmp_path / d) for d in ("cuda", "cpu"))
    assert [file.read_bytes() for file in ours] == [file.read_bytes() for file in theirs]
