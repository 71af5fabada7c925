"""Loading a bag, against a bare pass with rosbags, and its memory at ten times the size."""

import math
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import Result
from benchmarks.speed.timing import Options, ratio, time_each
from gas_gym import load_dataset

_LIDAR = {"observation": ["/scan", "/odom"], "action": "/cmd_vel", "rate": 10}
_CAMERA = {"observation": "/image", "action": "/cmd_vel", "rate": 10, "image_size": 64}


def _drive(seconds: int, has_camera: bool, every: int = 1) -> Iterator[tuple[float, str, Any]]:
    """Odometry at 50 Hz, commands at 25 Hz, and a scan of 360 beams or a frame at 10 Hz.

    With `every` at 5, the sensors come at 10 Hz alike, and so each message has to be decoded.
    """
    from benchmarks import bags

    random = np.random.default_rng(0)
    frame = bags.image(random.integers(0, 256, (240, 320, 3), np.uint8))
    for tick in range(0, 50 * seconds * every, every):
        time = tick / 50 + random.uniform(0, 0.004)
        yield time, "/odom", bags.odometry(math.cos(time), math.sin(time), time, 1, 1)
        if tick % 2 == 0:
            yield time, "/cmd_vel", bags.twist(*random.uniform(-1, 1, 2))
        if tick % 5 == 0 and has_camera:
            yield time, "/image", frame
        elif tick % 5 == 0:
            yield time, "/scan", bags.scan(random.uniform(0, 11, 360))


def _bare(path: Path) -> None:
    from rosbags.highlevel import AnyReader

    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)


def _megabytes(load: Callable[[], Any]) -> tuple[float, float]:
    """Return the most that Python and NumPy held while loading, and the dataset's own size."""
    tracemalloc.start()
    data = load()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6, (data.observations.nbytes + data.actions.nbytes) / 1e6


def bags(options: Options) -> Result:
    from benchmarks.bags import write_bag

    seconds, ratios, sizes = options.size(200, 10), [], {}
    with tempfile.TemporaryDirectory() as folder:
        cases = [(f"lidar.{form}", _LIDAR) for form in ("bag", "db3", "mcap")]
        for name, chosen in [*cases, ("lidar-10-Hz.mcap", _LIDAR), ("camera.mcap", _CAMERA)]:
            items = _drive(seconds, chosen is _CAMERA, 5 if "10-Hz" in name else 1)
            path = write_bag(Path(folder) / name, items)
            calls = [partial(load_dataset, path, **chosen), partial(_bare, path)]
            # They take turns, so that a busy spell slows them alike.
            rounds = [time_each(lambda call: call(), calls) for _ in range(3)]
            ours, bare = np.min(rounds, axis=0)
            ratios.append(ratio(f"{name}: load_dataset / rosbags", ours, bare, "s", at_most=1.5))
        short = write_bag(Path(folder) / "short.mcap", _drive(seconds // 10, has_camera=True))
        peaks = []
        for size, each in {"short": short, "long": path}.items():
            peak, kept = _megabytes(partial(load_dataset, each, **_CAMERA))
            peaks.append(peak - kept)
            megabytes = each.stat().st_size / 1e6, kept, peak
            sizes[f"{size}_bag,_dataset_and_peak_MB"] = [round(each, 1) for each in megabytes]
    what = "peak memory beyond the dataset, at ten times the size"
    ratios.append(ratio(what, peaks[1], peaks[0], "MB", at_most=1.5))
    return {"ratios": ratios, "seconds_recorded": seconds} | sizes
