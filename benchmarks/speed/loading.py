"""Loading a log, against the bare read of the library beneath."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import Result
from benchmarks.speed.timing import Options, ratio, time_each
from gas_gym import load_dataset

_EPISODE_ROWS = 200
_NAMES = {"observation": "s*", "action": "u*", "episode": "run", "time": "t"}


def _log(n_rows: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    steps = random.uniform(-1, 1, (n_rows // _EPISODE_ROWS, _EPISODE_ROWS, 4))
    states = random.uniform(0, 20, (len(steps), 1, 4)) + 0.1 * steps.cumsum(axis=1)
    run, tick = np.divmod(np.arange(n_rows), _EPISODE_ROWS)
    columns = {f"s{at}": states[..., at].ravel() for at in range(4)}
    return (
        {"run": run, "t": tick / 50} | columns | {f"u{at}": steps[..., at].ravel() for at in (0, 1)}
    )


def csv_log(options: Options) -> Result:
    import pyarrow.csv

    many = options.size(1_000_000, 10_000)
    load = partial(load_dataset, **_NAMES)
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder) / "short.csv", Path(folder) / "long.csv"
        pyarrow.csv.write_csv(pyarrow.table(_log(many // 10)), short)
        pyarrow.csv.write_csv(pyarrow.table(_log(many)), long)
        calls = [partial(load, short), partial(load, long), partial(pyarrow.csv.read_csv, long)]
        # They take turns, so that a busy spell slows them alike.
        rounds = [time_each(lambda call: call(), calls) for _ in range(5)]
    tenth, whole, bare = np.min(rounds, axis=0)
    return {
        "ratios": [
            ratio("load_dataset / pyarrow's read_csv", whole, bare, "s", at_most=2),
            ratio("ten times the rows", whole, tenth, "s", at_most=12),
        ],
        "rows": many,
    }
