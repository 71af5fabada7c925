"""Runs rows of the paper's tables with their presets, on the official data. It needs a GPU."""

import argparse
import json
from pathlib import Path

import minari

from benchmarks.datasets import WORK
from benchmarks.measure import write_result
from gas_gym import GASAgent, GASConfig, GASError, evaluate
from gas_gym.presets import PRESETS

ROWS = [name.removeprefix("paper/") for name in PRESETS]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paper", description=__doc__)
    parser.add_argument("row", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--data", help="a file or Minari id; by default, the official dataset")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, help="for each stage, to cut the schedule short")
    parser.add_argument("--episodes", type=int, default=50, help="for each task")
    parser.add_argument("--results", type=Path, default=WORK / "results")
    given = parser.parse_args()
    row, config = given.row, GASConfig.preset(f"paper/{given.row}")
    data = given.data or f"{row}-v0"
    if row == "kitchen-partial" and not given.data:
        data = minari.load_dataset("D4RL/kitchen/partial-v2", download=True)
    name = f"{row}-{given.seed}" + (f"-{given.updates}-updates" if given.updates else "")
    folder = given.results / "paper"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        if given.updates:
            config = config.replace(tdr_steps=given.updates, policy_steps=given.updates)
        agent = GASAgent(data, config, seed=given.seed)
        agent.learn(progress_bar=True, checkpoint=folder / f"{name}.gas", resume=True)
        evaluation = evaluate(agent, row, given.episodes, given.seed, progress_bar=True)
    except GASError as error:
        parser.exit(1, f"Error: {error}\n")
    result = {"row": row, "data": given.data or "official", "seed": given.seed}
    result |= evaluation.summary()
    write_result(folder / f"{name}.json", result)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
