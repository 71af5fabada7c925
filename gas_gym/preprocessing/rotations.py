"""Finding quaternions in a state, and showing them to the networks as rotation matrices.

q and -q are one orientation. Left as they are, they split each heading's data into two lanes that
lie a full turn apart.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

MATRIX_SIZE = 9
_TOLERANCE = 0.01
# A simulator may leave an episode's first quaternion unnormalised.
_UNIT_SHARE = 0.8


def find_quaternions(states: Tensor) -> tuple[int, ...]:
    """Return the first column of each run of four continuous inputs that has a length of 1."""
    low, high = states.aminmax(dim=0)
    continuous = ((states > low) & (states < high)).any(dim=0)
    starts: list[int] = []
    for start in range(states.shape[1] - 3):
        columns = slice(start, start + 4)
        unit = (states[:, columns].norm(dim=1) - 1).abs() < _TOLERANCE
        overlaps = starts and start < starts[-1] + 4
        if unit.float().mean() >= _UNIT_SHARE and continuous[columns].all() and not overlaps:
            starts.append(start)
    return tuple(starts)


def with_matrices(states: Tensor, quaternions: Sequence[int]) -> Tensor:
    """Zero each quaternion, and append its matrix. Any order of its four parts will do."""
    if not quaternions:
        return states
    parts = [states.clone()]
    for start in quaternions:
        parts[0][:, start : start + 4].zero_()
        w, x, y, z = torch.nn.functional.normalize(states[:, start : start + 4], dim=1).unbind(1)
        halves = [
            *(0.5 - y * y - z * z, x * y - w * z, x * z + w * y),
            *(x * y + w * z, 0.5 - x * x - z * z, y * z - w * x),
            *(x * z - w * y, y * z + w * x, 0.5 - x * x - y * y),
        ]
        parts.append(2 * torch.stack(halves, dim=1))
    return torch.cat(parts, dim=1)
