import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from gas_gym import GASAgent, GASConfig, GASError, GASPlannerWrapper, GASPolicy, collect
from gas_gym.saving.container import FORMAT_VERSION, read_container, write_container
from tests.rooms import UNHEALTHY, across, room

FIXTURES = Path(__file__).parents[1] / "fixtures"
FIXTURE = FIXTURES / "format-2.gas"
quick = settings(max_examples=150, deadline=None, derandomize=True)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("format") / "changed.gas"


@pytest.mark.parametrize("version", [1, 2])
def test_the_first_format_versions_still_act_as_they_did(version):
    agent = GASAgent.load(FIXTURES / f"format-{version}.gas")
    expected = json.loads((FIXTURES / f"format-{version}.json").read_text())
    actions, _ = agent.predict(expected["observations"], deterministic=True)
    np.testing.assert_allclose(actions, expected["actions"], atol=1e-3)


@pytest.mark.filterwarnings(UNHEALTHY)
def test_a_checkpoint_of_format_1_resumes(tmp_path):
    """It was stopped after 10 of the policy's updates."""
    path, seen = shutil.copy(FIXTURES / "format-1.checkpoint", tmp_path), []
    widths = {"tdr_width": 8, "policy_width": 8, "critic_width": 8, "latent_size": 4}
    config = GASConfig(tdr_steps=20, policy_steps=20, alpha=1.0, horizon=4.0, **widths)
    data = collect(room(steps=8, terminate=False), steps=400, seed=0)
    agent = GASAgent(data, config.replace(precision="float32"), seed=0, device="cpu")
    agent.learn(
        checkpoint=path, resume=True, callback=lambda *_: not seen.append(agent.num_timesteps)
    )
    assert seen == list(range(31, 41))


def test_the_file_alone_acts_in_a_new_process_without_mujoco(agent, agent_file):
    script = (
        "import sys; sys.modules['mujoco'] = None; from gas_gym import GASAgent;"
        "agent = GASAgent.load(sys.argv[1], device='cpu');"
        "print(agent.predict([2, 1], goal=[10, 1], deterministic=True)[0].tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", script, agent_file])
    expected, _ = agent.predict([2, 1], goal=[10, 1], deterministic=True)
    np.testing.assert_allclose(json.loads(output), expected, atol=1e-6)


def test_the_policy_saves_without_pickle(agent, tmp_path):
    agent.policy.save(tmp_path / "policy")
    assert safetensors.numpy.load_file(tmp_path / "policy")
    observation, _ = GASPlannerWrapper(across(), agent.planner).reset()
    loaded = GASPolicy.load(tmp_path / "policy", device="cpu")
    expected = agent.policy.predict(observation, deterministic=True)[0]
    np.testing.assert_array_equal(loaded.predict(observation, deterministic=True)[0], expected)
    actions = loaded(loaded.obs_to_tensor(observation)[0], True).detach()
    np.testing.assert_allclose(actions[0], expected, atol=1e-5)


def test_a_full_disk_leaves_the_previous_file_whole(agent, tmp_path, monkeypatch):
    path = tmp_path / "a.gas"
    path.write_bytes(b"previous")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(GASError, match="No space left"):
        agent.save(path)
    assert path.read_bytes() == b"previous" and list(tmp_path.iterdir()) == [path]


def test_missing_and_foreign_files(tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(OSError, match="No such file"):
        GASAgent.load(tmp_path / "missing.gas")
    for content in (b"", pickle.dumps(Trap()), safetensors.numpy.save({"w": np.ones(2)})):
        (tmp_path / "a.gas").write_bytes(content)
        with pytest.raises(GASError, match="not a gas_gym agent"):
            GASAgent.load(tmp_path / "a.gas")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("envelope", "message"),
    [
        (json.dumps({"format": FORMAT_VERSION + 1}), "Upgrade gas_gym"),
        ("[" * 20 + "]" * 20, "nests deeper"),
        ("[" * 100_000, "corrupted"),
        (json.dumps("x" * 5_000_000), "limits"),
    ],
    ids=["newer", "nested", "bottomless", "huge"],
)
def test_newer_and_oversized_files(scratch, envelope, message):
    scratch.write_bytes(safetensors.numpy.save({}, {"gas_gym": envelope}))
    with pytest.raises(GASError, match=message):
        GASAgent.load(scratch)


@quick
@given(where=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7), cut=st.booleans())
def test_any_truncation_or_flipped_bit_is_refused(scratch, where, bit, cut):
    content = bytearray(FIXTURE.read_bytes())
    place = int(where**3 * len(content))  # Favours the header.
    content[place] ^= 1 << bit
    scratch.write_bytes(content[:place] if cut else content)
    with pytest.raises(GASError):
        GASAgent.load(scratch)


@quick
@given(data=st.data())
@pytest.mark.filterwarnings("ignore:The goal is far")
def test_a_wrong_file_with_a_right_checksum_is_refused_or_usable(scratch, data):
    manifest, arrays = read_container(FIXTURE)
    values = st.sampled_from([None, -1, 0, 4096, 10**12, "x", [], {}, [["a", [10**9] * 3]], [{}]])
    place = data.draw(st.sampled_from([manifest, manifest["config"], arrays]))
    key = data.draw(st.sampled_from(sorted(place)))
    if place is arrays:
        old = arrays[key]
        changes = [old.ravel()[:0], old[None], old.astype(np.float16), old + 10**6, -old]
        arrays[key] = np.asarray(data.draw(st.sampled_from(changes)))
    else:
        place[key] = data.draw(values)
    write_container(scratch, manifest, arrays)
    observations = json.loads(FIXTURE.with_suffix(".json").read_text())["observations"]
    try:
        agent = GASAgent.load(scratch)
        json.dumps(agent.summary())
        actions, _ = agent.predict(observations)
    except GASError:
        return
    assert np.isfinite(actions).all()
