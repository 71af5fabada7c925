"""The private memory that `gas-gym train` takes on a file the size of OGBench's visual ones."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.datasets import WORK
from benchmarks.measure import Result
from benchmarks.speed import synthetic
from benchmarks.speed.timing import Options, gigabytes, ratio

_ALLOWED_GB = 4
_SECONDS_BETWEEN_LOOKS = 0.02


def private_memory(options: Options) -> Result:
    """Pages of a mapped file are not private: the system takes them back when it needs them."""
    rows, peak = options.size(1_000_000, 8000), 0.0
    WORK.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=WORK) as folder:
        data, agent = Path(folder, "frames.npz"), Path(folder, "agent.gas")
        synthetic.write_frames(data, rows)
        command = [sys.executable, "-m", "gas_gym", "train", data, "--out", agent]
        command += ["--seed=100", f"--device={options.device}"]
        command += [
            f"--set={stage}_steps={options.size(100, 5)}" for stage in ("image", "tdr", "policy")
        ]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=sys.stderr) as training:
            while training.poll() is None:
                peak = max(peak, sum(gigabytes(f, training.pid) for f in ("RssAnon", "RssShmem")))
                time.sleep(_SECONDS_BETWEEN_LOOKS)
    if training.returncode:
        raise subprocess.CalledProcessError(training.returncode, command)
    return {
        "ratios": [ratio("private memory: peak / allowed", peak, _ALLOWED_GB, "GB", at_most=1)],
        "frames": rows,
        "seconds": round(time.perf_counter() - start),
    }
