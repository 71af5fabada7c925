"""Measures the missing rows, keeping each result as it comes, then prints ratios and targets."""

import argparse
import json
import os
import platform
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.datasets import WORK
from benchmarks.measure import Result, write_result
from benchmarks.speed import (
    acting,
    bag_reading,
    graphs,
    images,
    imports,
    loading,
    plumbing,
    scale,
    start,
    updates,
)
from benchmarks.speed.timing import Options
from gas_gym import GASError, GASWarning
from gas_gym.torch_utils import choose_device, has_bfloat16


def _rows(device: torch.device) -> dict[str, Callable[[Options], Result]]:
    precisions = ["float32", "bfloat16"] if has_bfloat16(device) else ["float32"]
    return {f"updates-{each}": partial(updates.updates, each) for each in precisions} | {
        "graph": graphs.graph,
        "predict-one": acting.one_observation,
        "predict-many": acting.many_envs,
        "predict-new-goal": acting.new_goal,
        "kernels": plumbing.kernels,
        "scale-nodes": scale.nodes,
        "scale-rows": scale.rows,
        "image-memory": images.private_memory,
        "load-csv": loading.csv_log,
        "load-bags": bag_reading.bags,
        "first-action": start.first_action,
        "export": start.exported,
        "help": imports.help_text,
    }


def _hardware(device: torch.device) -> Result:
    return {
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }


def _lines(name: str, result: Result) -> Iterator[str]:
    for each in result["ratios"]:
        value, target, met = each["over"] / each["under"], "", ""
        if "at_least" in each:
            target, met = f"≥ {each['at_least']:g}", "yes" if value >= each["at_least"] else "no"
        elif "at_most" in each:
            target, met = f"≤ {each['at_most']:g}", "yes" if value <= each["at_most"] else "no"
        figures = f"{each['over']:g} / {each['under']:g} {each['unit']}"
        yield f"| {name} | {each['what']} | {figures} | {value:.2f} | {target} | {met} |"
    for key, value in result.items():
        if key not in ("ratios", "hardware", "commit", "recorded_by_commit"):
            yield f"| {name} | {key.replace('_', ' ')} | {value} | | | |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", default="", help="run only the rows whose name holds this text")
    parser.add_argument("--results", type=Path, default=WORK / "results")
    parser.add_argument("--device", default="auto", help="where training runs")
    parser.add_argument("--again", action="store_true", help="measure rows that have a result, too")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that it runs")
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except GASError as error:
        parser.error(str(error))
    rows, options = _rows(device), Options(str(device), arguments.small)
    if not any(arguments.only in name for name in rows):
        parser.error(f"No row's name holds {arguments.only!r}. The rows are: {', '.join(rows)}.")
    folder = arguments.results / ("speed-small" if arguments.small else "speed")
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # The agents here are barely trained, and fail their health checks.
    warnings.simplefilter("ignore", GASWarning)

    lines = ["| Row | Measure | Figures | Ratio | Target | Met |", "|---" * 6 + "|"]
    for name, measure in rows.items():
        path = folder / f"{name}-{device.type}.json"
        if arguments.only in name and (arguments.again or not path.exists()):
            write_result(path, measure(options) | {"hardware": _hardware(device)})
            print(name, path.read_text(), end="", file=sys.stderr, flush=True)
        if path.exists():
            lines += _lines(name, json.loads(path.read_text()))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
