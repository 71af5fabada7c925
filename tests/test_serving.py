"""An agent in someone's service: threads, copies, odd files and odd inputs."""

import copy
import io
import json
import os
import pickle
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from gas_gym import GASAgent, GASError, GASPlannerWrapper, GASPolicy, evaluate, load_dataset
from gas_gym.utils.progress import progress
from tests.rooms import INSTANT, UNHEALTHY, part_of, room

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

START, GOAL = np.array([2.0, 1]), np.array([10.0, 1])


def act(agent, observation=START, goal=GOAL):
    return agent.predict(observation, goal=goal, deterministic=True)[0]


def test_a_deep_copy_has_its_own_edits_and_weights(agent_file):
    agent = GASAgent.load(agent_file, env=room())
    first, usual = agent.planner.avoid([0.0, 12], radius=1), act(agent)
    twin = copy.deepcopy(agent)
    np.testing.assert_array_equal(act(twin), usual)
    twin.planner.edits[0].undo()
    twin.planner.avoid(lambda point: point[1] > 7)
    with torch.no_grad():
        twin.policy.actor.network.biases[-1].fill_(-99)
    assert not twin.planner.plan(START, GOAL).reachable and act(twin).max() < -0.99
    assert agent.planner.edits == (first,) and agent.planner.plan(START, GOAL).reachable
    np.testing.assert_array_equal(act(agent), usual)
    wrapped = GASPlannerWrapper(room(), twin.planner)
    assert copy.deepcopy(wrapped.spec).additional_wrappers[-1].kwargs["planner"] is twin.planner
    np.testing.assert_array_equal(act(pickle.loads(pickle.dumps(agent))), usual)


def test_threads_may_act_and_edit_at_once(agent_file, monkeypatch):
    monkeypatch.setattr("gas_gym.acting.router.CACHE_BYTES", 1)
    agent = GASAgent.load(agent_file)

    def work(number):
        kept = agent.planner.avoid([number, 12.0], radius=1)
        for step in range(15):
            with agent.planner.avoid([0.0, 12], radius=1):
                act(agent, goal=GOAL + step % 2)
            agent.planner.plan(START, agent.planner.tour([GOAL, GOAL + 1]))
        return kept

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(6) as pool:
            edits = set(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    alone = GASAgent.load(agent_file)
    for number in range(6):
        alone.planner.avoid([number, 12.0], radius=1)
    assert set(agent.planner.edits) == edits
    assert agent.planner.plan(START, GOAL).steps == alone.planner.plan(START, GOAL).steps


def test_saving_respects_what_is_there(agent, scraps, tmp_path):
    path, pipe = tmp_path / "file", tmp_path / "pipe"
    path.touch()
    os.mkfifo(pipe)
    for save in (agent.save, scraps.save):
        for mode in (0o600, 0o664):
            path.chmod(mode)
            save(path)
            assert stat.S_IMODE(path.stat().st_mode) == mode
        path.write_bytes(b"kept")
        path.chmod(0o444)
        refused = {path: "read-only", pipe: "a pipe", tmp_path / ("x" * 300): "shorter", 3: "path"}
        for target, cause in refused.items():
            with pytest.raises(GASError, match=cause):
                save(target)
        assert path.read_bytes() == b"kept" and pipe.is_fifo()
    assert set(tmp_path.iterdir()) == {path, pipe}


@pytest.mark.parametrize("name", ["x" * 300, "x" * 300 + ".npz", "a\0b"], ids=len)
def test_names_that_no_file_can_have(name, agent):
    for use in (GASAgent.load, load_dataset, agent.export):
        with pytest.raises(GASError):
            use(name)


def test_streams_stand_in_for_files(agent, scraps, tmp_path):
    agent.save(stream := io.BytesIO())
    np.testing.assert_array_equal(act(GASAgent.load(stream)), act(agent))
    assert GASPolicy.load(io.BytesIO(stream.getvalue())).action_space == agent.policy.action_space
    with pytest.raises(GASError, match="The stream is truncated"):
        GASAgent.load(io.BytesIO(stream.getvalue()[:-9]))
    with pytest.raises(GASError, match="binary"):
        agent.save(io.StringIO())
    scraps.save(stream := io.BytesIO())
    (tmp_path / "data.npz").write_bytes(stream.getvalue())
    assert load_dataset(tmp_path / "data.npz", split_at_jumps=False) == scraps


@pytest.mark.parametrize("dtype", ["BF16", "F8_E4M3", "C64", "Q7"])
def test_an_unknown_dtype_in_the_header(agent_file, dtype):
    content = agent_file.read_bytes()
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    width = {"BF16": 2, "C64": 8}.get(dtype, 1)
    header["actions.low"] |= {"dtype": dtype, "shape": [8 // width]}
    text = json.dumps(header).encode()
    with pytest.raises(GASError, match="corrupted"):
        GASAgent.load(io.BytesIO(len(text).to_bytes(8, "little") + text + content[8 + size :]))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("size", [1e20, 3e38])
def test_a_huge_goal_is_an_error(agent, size):
    huge, planner = np.full(2, size), agent.planner
    for use in (
        lambda: act(agent, goal=huge),
        lambda: planner.plan(START, planner.tour([GOAL, huge])),
        lambda: planner.distance(START, huge),
        lambda: planner.avoid(huge),
    ):
        with pytest.raises(GASError, match="too large"):
            use()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_that_require_grad(agent, dtype):
    start, goal = (1 * torch.tensor(x, dtype=dtype, requires_grad=True) for x in (START, GOAL))
    np.testing.assert_array_equal(act(agent, start, goal), act(agent))
    np.testing.assert_array_equal(act(agent, [start], [goal]), [act(agent)])
    assert GASPlannerWrapper(room(), agent.planner, goal_fn=lambda *_: goal).reset()[1]["reachable"]


def test_a_name_in_a_progress_bar_stays_text(capsys):
    with progress("[/bold]\x1b[2J", 1, show=True):
        pass
    assert r"[/bold]\x1b[2J" in capsys.readouterr().err


def test_an_evaluation_names_its_env(agent, agent_file, run):
    for env, name in (("Room-v0",) * 2, (room(), "Room-v0"), (type(room().unwrapped), "Room")):
        result = evaluate(agent, env, 1, max_steps=200)
        assert result.env == result.summary()["env"] == name and name in repr(result)
    assert "Env: Room-v0" in run("eval", agent_file, "--env", "Room-v0", "--episodes", 1)[1]


@pytest.mark.filterwarnings("ignore::gas_gym.GASWarning")
@pytest.mark.parametrize("asked", ["auto", "bfloat16"])
def test_precision_follows_the_present_device(scraps, asked, monkeypatch):
    data = part_of(scraps, np.arange(scraps.n_rows) < 900)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    config = INSTANT.replace(precision=asked, tdr_steps=3, policy_steps=3)
    agent = GASAgent(data, config, seed=0, device="cpu").learn()
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert agent.config.precision == "bfloat16"
    assert copy.deepcopy(agent).extend(data, fine_tune=True).config.precision == "float32"
    assert copy.deepcopy(agent).learn_policy().config.precision == "float32"
    assert copy.deepcopy(agent).learn_tdr().learn().config.precision == "float32"
    assert agent.learn_policy(precision="bfloat16").config.precision == "bfloat16"
