"""What `gas-gym --help` imports."""

import subprocess
import sys
import time

from benchmarks.measure import Result
from benchmarks.speed.timing import Options, ratio


def _run(*arguments: str) -> tuple[float, set[str]]:
    """Return the seconds that Python takes with these arguments, and the modules that it loads."""
    start = time.perf_counter()
    command = [sys.executable, "-X", "importtime", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return time.perf_counter() - start, {
        line.rpartition("|")[2].strip() for line in log.splitlines()
    }


def help_text(options: Options) -> Result:
    seconds, modules = _run("-m", "gas_gym", "--help")
    return {
        "ratios": [ratio("import torch / --help", _run("-c", "import torch")[0], seconds, "s")],
        "imports_torch": "torch" in modules,
        "imports_mujoco": "mujoco" in modules,
    }
