"""From a fresh process's start to its first action."""

import compileall
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import gas_gym
from benchmarks.measure import Result
from benchmarks.speed import synthetic
from benchmarks.speed.timing import Options, ratio

_IMPORT = "import torch, stable_baselines3"
_ACT = """
import numpy as np
from gas_gym import GASAgent
observation, goal = np.load("ends.npy")
GASAgent.load("agent.gas", device="cpu").predict(observation, goal=goal)
"""
_EXPORTED = """
import json, time
import numpy as np
from robot import Agent
agent, (observation, *goals), seconds = Agent(), np.load("ends.npy"), []
agent.predict(observation, goal=goals[0])
first = time.process_time()
for goal in [*goals[1:], *goals[-1:] * len(goals[1:])]:
    began = time.process_time()
    agent.predict(observation, goal=goal)
    seconds.append(time.process_time() - began)
# getrusage would count the memory of the process that started this one.
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
print(json.dumps([first, *np.median(np.reshape(seconds, (2, -1)), axis=1), int(peak) / 1024]))
"""
_FILL_CACHE = "from gas_gym._kernels.jit import wait_for_compiler; wait_for_compiler()"


def _seconds(code: str, folder: str, **variables: str) -> float:
    """Return the processor time of all threads, from the process's start to the end of `code`."""
    path = {"PYTHONPATH": str(Path(gas_gym.__file__).parents[1])}
    command = [sys.executable, "-c", f"{code}\nimport time; print(time.process_time())"]
    return float(subprocess.check_output(command, cwd=folder, env=os.environ | path | variables))


def first_action(options: Options) -> Result:
    data = synthetic.dataset(options.size(100_000, 2_000))
    agent = synthetic.with_stretched_psi(data, synthetic.DEFAULT, options.size(5_000, 50)).learn()
    # As installing does.
    compileall.compile_dir(Path(gas_gym.__file__).parent, quiet=2)
    with tempfile.TemporaryDirectory() as folder:
        agent.save(Path(folder, "agent.gas"))
        np.save(Path(folder, "ends.npy"), data.observations[[0, -1]])
        _seconds(_FILL_CACHE + _ACT, folder)
        # They take turns, so that a busy spell slows them alike.
        rounds = [
            [
                _seconds(_IMPORT, folder),
                _seconds(_ACT, folder),
                _seconds(_ACT, folder, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder)),
            ]
            for _ in range(options.size(5, 1))
        ]
    bare, cached, uncached = np.min(rounds, axis=0)
    return {
        "ratios": [
            ratio(f"the first action / {_IMPORT}", cached, bare, "s", at_most=1.5),
            ratio("the same, with no compile cache", uncached, bare, "s", at_most=3),
        ],
        "nodes": agent.planner.graph.vcount(),
    }


def exported(options: Options) -> Result:
    """The same for an exported package, with its memory and the time for a new goal."""
    data = synthetic.dataset(options.size(100_000, 2_000))
    agent = synthetic.with_stretched_psi(data, synthetic.DEFAULT, options.size(5_000, 50)).learn()
    with tempfile.TemporaryDirectory() as folder:
        agent.export(Path(folder, "robot"))
        np.save(Path(folder, "ends.npy"), data.observations[:: data.n_rows // 21])
        command, one = [sys.executable, "-c", _EXPORTED], {"OPENBLAS_NUM_THREADS": "1"}
        runs = [
            subprocess.check_output(command, cwd=folder, env=os.environ | one)
            for _ in range(options.size(3, 1))
        ]
        bare = _seconds(_IMPORT, folder)
    first, new_goal, action, megabytes = np.min(list(map(json.loads, runs)), axis=0)
    return {
        "ratios": [
            ratio(f"an export's first action / {_IMPORT}", first, bare, "s", at_most=1),
            ratio("its action for a new goal / for the same", new_goal, action, "s"),
        ],
        "peak_mb": round(megabytes),
        "nodes": agent.planner.graph.vcount(),
        "edges": agent.planner.graph.ecount(),
    }
