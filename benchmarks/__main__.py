"""Runs a table's missing rows, keeping each result as it comes, then prints the table."""

import argparse
import json
import multiprocessing
import os
import platform
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.datasets import WORK
from benchmarks.measure import Result, pooled, write_result
from benchmarks.small import run_small
from benchmarks.tables import TABLES, Row
from gas_gym.torch_utils import choose_device


def _machine() -> Result:
    return {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "device": str(choose_device("auto")),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def _line(row: Row, results: list[Result]) -> str:
    if not results:
        return f"| {row.name} | not run | | | | | |"
    warned = ", ".join(sorted({name for each in results for name in each.get("warnings", ())}))
    rate, low, high = pooled(results)
    by_seed = ", ".join(f"{100 * each['successes'] / each['episodes']:.1f}" for each in results)
    seconds = max(each["seconds"] for each in results)
    # A preset's run may be spread over several processes, so it has no peak.
    memory = max((each["peak_mb"] for each in results if "peak_mb" in each), default="")
    interval = f"{100 * low:.1f}-{100 * high:.1f}"
    notes = "; ".join(filter(None, [warned, *(each.get("note") for each in results)]))
    cells = row.name, f"{100 * rate:.1f}", interval, by_seed, seconds, memory, notes
    return f"| {' | '.join(map(str, cells))} |"


def _run(row: Row, seed: int, small: bool) -> Result:
    if small:
        with tempfile.TemporaryDirectory() as work:
            return run_small(row, seed, Path(work))
    # A process for each run, so that its peak memory is its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(row.run, seed).result()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("table", choices=list(TABLES))
    parser.add_argument("--only", default="", help="run only the rows whose name holds this text")
    parser.add_argument("--results", type=Path, default=WORK / "results")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    folder = arguments.results / (arguments.table + ("-small" if arguments.small else ""))
    folder.mkdir(parents=True, exist_ok=True)

    lines = [
        "| Row | Success, % | 95% interval | By seed | Longest learn, s | Peak MB | Notes |",
        "|---" * 7 + "|",
    ]
    for row in TABLES[arguments.table]:
        paths = {seed: folder / f"{row.name}-{seed}.json" for seed in row.seeds}
        for seed, path in paths.items():
            if arguments.only in row.name and not path.exists():
                result = {"row": row.name, "seed": seed} | _run(row, seed, arguments.small)
                write_result(path, result | _machine())
                print(path.read_text(), end="", file=sys.stderr, flush=True)
        lines.append(_line(row, [json.loads(p.read_text()) for p in paths.values() if p.exists()]))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
