"""Times `learn()` and `predict` against an earlier commit's, one after the other, on every core."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import datasets
from benchmarks.measure import Result, write_result

_ROOT = Path(__file__).parents[1]
# It runs against either commit, so it keeps to the public interface.
_PROGRAM = """
import json, sys, time
import torch
from gas_gym import GASAgent, GASConfig, evaluate, load_dataset

path, name, effort, seed, episodes = json.loads(sys.argv[1])
data = load_dataset(path)
GASAgent(data, GASConfig(effort=0.01), seed=seed).learn()  # Compiles the kernels.
start = time.perf_counter()
agent = GASAgent(data, GASConfig(effort=effort), seed=seed).learn()
result = {"seconds": round(time.perf_counter() - start, 1), "threads": torch.get_num_threads()}
played = evaluate(agent, name, episodes, seed, workers=torch.get_num_threads()).episodes
result |= {"successes": sum(each.success for each in played), "episodes": len(played)}
rows, medians = data.observations, []
for first in range(0, min(20_000, len(rows) - 200), 200):
    state, seconds = None, []
    for row in rows[first : first + 200]:
        start = time.perf_counter()
        _, state = agent.predict(row, state, None, True, goal=rows[-1 - first])
        seconds.append(time.perf_counter() - start)
    medians.append(sorted(seconds)[100])
# Other work on the machine only ever adds time.
result["predict_us"] = round(1e6 * sorted(medians)[len(medians) // 10], 1)
print(json.dumps(result))
"""


def _learn(source: Path, name: str, effort: float, seed: int, episodes: int) -> Result:
    path = (datasets.WORK / f"{name}-v0.npz").resolve()
    command = [
        sys.executable,
        "-c",
        _PROGRAM,
        json.dumps([str(path), name, effort, seed, episodes]),
    ]
    variables = os.environ | {"PYTHONPATH": str(source)}
    return json.loads(subprocess.check_output(command, cwd=source, env=variables))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.earlier", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--name", default="antmaze-giant-stitch")
    parser.add_argument("--efforts", type=float, nargs="+", default=[1.0], help="of this commit")
    parser.add_argument("--seed", type=int, default=10)
    parser.add_argument("--episodes", type=int, default=20, help="of each task")
    given = parser.parse_args()
    datasets.ogbench(given.name)
    out = datasets.WORK / "results" / "speed" / f"earlier-{given.seed}.json"
    result = vars(given).copy()
    result["earlier"] = result.pop("commit")
    with tempfile.TemporaryDirectory() as folder:
        files = subprocess.check_output(["git", "archive", given.commit, "gas_gym"], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=files, check=True)
        runs = {"before": (Path(folder), 1.0)} | {
            f"effort {e:g}": (_ROOT, e) for e in given.efforts
        }
        for label, (source, effort) in runs.items():
            run = result[label] = _learn(source, given.name, effort, given.seed, given.episodes)
            run["ratio"] = round(run["seconds"] / result["before"]["seconds"], 2)
            run["predict_ratio"] = round(run["predict_us"] / result["before"]["predict_us"], 2)
            write_result(out, result)
            print(label, run, flush=True)


if __name__ == "__main__":
    main()
