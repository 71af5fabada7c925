"""Noticing runs whose positions are not in one frame. Stitching would join unrelated places."""

import re
from collections.abc import Sequence

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.ros.messages import Part

_POSITION = re.compile(r"((.*/)?(position|translation)/)?[xy]")
_SHARED = "map", "world", "earth", "utm"  # By REP 105, these outlast a run.
_NEAR = 0.01  # Of the farthest that any run gets.
_FIX = (
    "The same numbers then mean different places, and routes between runs are nonsense. Use a "
    "pose that the runs share, such as '/amcl_pose' or '/tf/map/base_link'."
)


def check_frames(part: Part, values: np.ndarray, starts: Sequence[int], frames: set[str]) -> None:
    """Warn unless the runs, which begin at `starts` in a part's values, can share a frame."""
    places = [at for at, field in enumerate(part.get("fields", ())) if _POSITION.fullmatch(field)]
    if not places or part["kind"] == "joints" or len(starts) < 2:
        return
    if len(frames) > 1:
        arrays.warn(
            f"The runs do not share a frame: {part['name']!r} is given in "
            f"{columns.listing(sorted(frames))}. {_FIX}"
        )
        return
    distances = np.abs(values[:, places]).max(axis=1)
    n_zero = np.sum(distances[list(starts)] < _NEAR * distances.max())
    if n_zero > max(len(starts) / 4, 1) and part["frame"].rpartition("/")[2] not in _SHARED:
        arrays.warn(
            f"The runs may not share a frame: {part['name']!r} starts at zero in {n_zero} of "
            f"{len(starts)} bags, as odometry does wherever the robot is switched on. {_FIX} If "
            "each run did start from one spot and heading, only drift sets them apart."
        )
