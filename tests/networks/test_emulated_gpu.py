"""Every kind of each slot on an emulated GPU. `test_cuda.py` has the tests for a real one."""

import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from gas_gym import GASAgent
from gas_gym.dynamics import forecast
from gas_gym.networks import distributed
from tests.fixtures.kinds import KINDS, answers
from tests.networks.emulation import DeviceError, device_tensors_in, emulated_gpu
from tests.rooms import saved
from tests.test_policy import OWN
from tests.training.test_practice import WORLDS

pytestmark = pytest.mark.filterwarnings("ignore::gas_gym.GASWarning")

BRIEF = {"tdr_steps": 30, "policy_steps": 4, "dynamics_steps": 4}
CASES = {kind: (kind, {}, None) for kind in KINDS if kind != "window"} | {
    "extractor": ("vectors", {}, OWN),
    "image-extractor": ("odometry", {"odometry": None, "tdr_steps": 2, "horizon": 1}, OWN),
    "chunks": ("vectors", {"chunk": 4, "samples": 2, "goal_frame": False}, None),
}


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(forecast, "EPISODES", 4)
    monkeypatch.setattr(forecast, "_RETRYING", 0)
    with emulated_gpu() as mode:
        yield mode


@pytest.mark.parametrize("case", CASES)
def test_every_kind_keeps_to_the_rules_of_a_gpu(case, gpu):
    kind, changes, networks = CASES[case]
    data, config = KINDS[kind].data(), KINDS[kind].config
    brief = {name: min(count, getattr(config, name) or count) for name, count in BRIEF.items()}
    config = config.replace(**brief | changes)
    agent = GASAgent(data, config, seed=0, policy_kwargs=networks).learn()
    is_end_to_end = agent.summary()["kinds"]["encoder"]["kind"] == "end to end"
    assert agent.device.type == "cuda" and (gpu.captures or is_end_to_end)
    # A forked env's process cannot open the device.
    assert not device_tensors_in(agent.planner)
    if kind != "things":
        on_host = GASAgent.load(io.BytesIO(saved(agent)), device="cpu", policy_kwargs=networks)
        ours, theirs = (answers(each, kind)["actions"] for each in (agent, on_host))
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    agent = GASAgent.load(io.BytesIO(saved(agent)), dataset=data, policy_kwargs=networks)
    learned = agent.num_timesteps
    agent.extend(data, fine_tune=not is_end_to_end)
    if case in WORLDS:
        agent.practice(WORLDS[case](), 120)
    assert agent.num_timesteps > learned or is_end_to_end


@pytest.mark.parametrize(
    ("fault", "only_in_a_capture"),
    [
        (lambda x: x + torch.ones(3), False),
        (lambda x: x * np.ones(3), False),
        (lambda x: x.numpy(), False),
        (lambda x: torch.ones(3)[x.long()], False),
        (lambda x: torch.rand(3, generator=torch.Generator(), device=x.device), False),
        (lambda x: x.new_tensor([1.0]), True),
        (lambda x: torch.ones(3).to(x), True),
        (lambda x: x[[0, 1]], True),
        (lambda x: x[x > 0], True),
        (lambda x: bool(x.sum()), True),
        (lambda x: x.cpu(), True),
    ],
)
def test_the_emulation_refuses_what_a_gpu_would(fault, only_in_a_capture, gpu):
    values = torch.ones(3, device="cuda")
    if only_in_a_capture:
        fault(values)
    with pytest.raises(DeviceError):
        (gpu.captured(fault, [values], []) if only_in_a_capture else fault)(values)


def test_a_broadcast_names_no_device_and_arrives_on_each_ranks_own(gpu, monkeypatch):
    sent, group = [], distributed.ProcessGroup(0, 2)

    def broadcast(box, src):
        sent.append(sent[0] if sent else box[0])
        box[0] = pickle.loads(pickle.dumps(sent[0]))

    monkeypatch.setattr(torch.distributed, "broadcast_object_list", broadcast)
    value = {"layer": torch.nn.Linear(2, 3).to("cuda"), "host": torch.arange(3)}
    assert device_tensors_in(value) and group.broadcast(value) is value
    assert not device_tensors_in(sent)
    arrived = replace(group, rank=1).broadcast(None)
    assert arrived["layer"].weight.is_cuda and not arrived["host"].is_cuda
    assert arrived["layer"].weight.equal(value["layer"].weight)
