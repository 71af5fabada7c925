"""Clocks, gauges, and the form of a result."""

import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Result


@dataclass(frozen=True)
class Options:
    device: str
    small: bool
    """Tiny sizes, to see that everything runs. The ratios then mean nothing."""

    def size(self, full: int, small: int) -> int:
        return small if self.small else full


def now(device: str = "cpu") -> float:
    """Return CPU seconds, which other work disturbs least; on a GPU, the time once it is idle."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize(device)
    return time.perf_counter()


def time_each(call: Callable[[Any], Any], arguments: Iterable[Any]) -> list[float]:
    seconds = []
    for argument in arguments:
        start = now()
        call(argument)
        seconds.append(now() - start)
    return seconds


def gigabytes(field: str, process: int | str = "self") -> float:
    """Return one of the sizes that Linux keeps for a process; 0 if it has ended."""
    found = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e9 if found else 0.0


def ratio(what: str, over: float, under: float, unit: str, **target: float) -> Result:
    """Describe `over` / `under`. The target, if there is one, is `at_least=` or `at_most=`."""
    over, under = float(f"{over:.4g}"), float(f"{under:.4g}")
    return {"what": what, "over": over, "under": under, "unit": unit} | target
