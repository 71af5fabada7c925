"""Coordinates that lie too far from 0 for float32."""

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.precision import needs_float64


def origin_of(rows: np.ndarray | None) -> np.ndarray | None:
    """Return what to take from each row so that float32 keeps its motion, if anything."""
    if rows is None or rows.dtype != np.float64:
        return None
    columns = rows.reshape(len(rows), -1).T
    origin = np.array([np.median(each) if needs_float64(each) else 0.0 for each in columns])
    return origin.reshape(rows.shape[1:]) if origin.any() else None


def centred(values: Tensor, origin: np.ndarray | None) -> Tensor:
    """`as_numbers`, in torch."""
    if origin is not None:
        values = values.double() - torch.tensor(origin, device=values.device)
    return values.float()
