"""Draws success against time from the results of the table `against-time`."""

import argparse
from pathlib import Path

from benchmarks.baselines.table import plot
from benchmarks.datasets import WORK

parser = argparse.ArgumentParser(prog="python -m benchmarks.baselines", description=__doc__)
parser.add_argument("out", type=Path, help="the picture to write")
parser.add_argument("--results", type=Path, default=WORK / "results")
given = parser.parse_args()
plot(given.results / "against-time").savefig(given.out, dpi=110)
