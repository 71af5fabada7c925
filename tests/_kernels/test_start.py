"""Acting in a fresh process, whatever the state of numba's cache."""

import os
import pickle
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gas_gym
from gas_gym import GASAgent

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-2"
ACT = """
import pickle, sys
from gas_gym import GASAgent
from gas_gym._kernels import jit
jit._HEAD_START = 1000
jobs = pickle.load(sys.stdin.buffer)
exec(jobs.pop())
pickle.dump([replay(*job) for job in jobs], sys.stdout.buffer)
assert "torch._dynamo" not in sys.modules
"""
REPLAY = """
def replay(path, observation, goal):
    agent, state, actions = GASAgent.load(path, device="cpu"), None, []
    for step in range(2):
        action, state = agent.predict(observation, state, step == 0, True, goal=goal)
        actions.append(action)
    # Standing still, it stalls. The side-step that it then draws depends on the last digit.
    while path.stem == "vectors" and not state.stalls.size:
        state = agent.predict(observation, state, goal=goal)[1]
    return actions
"""


@pytest.mark.filterwarnings("ignore:The goal is far")
def test_with_no_cache_every_kind_of_agent_acts_alike_without_compiling(tmp_path):
    jobs, here = [], {"GASAgent": GASAgent}
    for path in FIXTURES.glob("*.gas"):
        nodes = GASAgent.load(path).planner.graph.vs["observation"]
        goal = nodes[-1]["achieved_goal"] if path.stem == "partial-goals" else nodes[-1]
        jobs.append((path, nodes[0], goal))
    output = subprocess.check_output(
        [sys.executable, "-c", ACT],
        input=pickle.dumps([*jobs, REPLAY]),
        env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)},
    )
    assert not list(tmp_path.rglob("*.nbi"))
    exec(REPLAY, here)
    for job, actions in zip(jobs, pickle.loads(output), strict=True):
        np.testing.assert_allclose(actions, here["replay"](*job), atol=1e-4, err_msg=job[0].stem)


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_an_emptied_cache_file_is_written_again(tmp_path, monkeypatch, damaged):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    source = tmp_path / "kernel.py"
    source.write_text("from gas_gym._kernels.jit import njit\n@njit()\ndef one(): return 1")
    assert runpy.run_path(source, run_name="gas_gym")["one"]() == 1
    (file,) = tmp_path.rglob(damaged)
    file.write_bytes(b"")
    assert runpy.run_path(source, run_name="gas_gym")["one"]() == 1
    assert file.stat().st_size


def test_it_runs_where_no_cache_can_be_written(tmp_path):
    package = Path(gas_gym.__file__).parent
    copy = shutil.copytree(package, tmp_path / "gas_gym", ignore=lambda *_: ["__pycache__"])
    # A file in each folder's place stops even root.
    for folder in [each.parent for each in copy.rglob("__init__.py")]:
        (folder / "__pycache__").touch()
    nowhere = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], os.devnull)
    code = f"""
import gas_gym
assert gas_gym.__path__ == [{str(copy)!r}]
gas_gym.GASAgent.load({str(FIXTURES / "vectors.gas")!r}).predict([1, 1], goal=[2, 2])
from gas_gym.acting.recovery import _blank
_blank(1)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | nowhere, check=True)
