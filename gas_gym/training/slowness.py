"""Slow feature analysis (Wiskott and Sejnowski, 2002) of a dataset's frames.

The slowest features of a walk approximate the eigenvectors of its transitions. They are a map of
the places, with no trace of a gait or of flicker, and one eigenproblem gives them.
"""

import torch

from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.vision.footage import Footage
from gas_gym.vision.lenses import Light

_PAIRS = 40_000
_ROWS_FOR_SCALING = 2048
_RIDGE = 0.01


@torch.no_grad()
def fit_light(lens: Light, footage: Footage, image: int, data: Trajectories) -> None:
    """Set a lens's input scaling and its slow features. Each changes by about 1 in a step."""
    step = footage.rows_at_once(image)
    blocks = evenly(data.rows, _ROWS_FOR_SCALING).split(step)
    count = sum(map(len, blocks))
    lens.mean.copy_(sum(footage.frames(image, rows).sum(dim=0) for rows in blocks) / count)
    squares = sum((footage.frames(image, rows) - lens.mean).square().sum() for rows in blocks)
    lens.gain.copy_((squares / count / lens.mean.numel()).clamp_min(1).rsqrt())
    lens.slow_shift.copy_(lens.coarse(lens.mean[None])[0])

    pairs, size = evenly(data.rows, _PAIRS), len(lens.slow_shift)
    spread, change = torch.zeros(2, size, size, device=pairs.device)
    total = torch.zeros(size, device=pairs.device)
    for rows in pairs.split(step):
        before, after = (lens.coarse(footage.frames(image, each)) for each in (rows, rows + 1))
        moves, centred = after - before, before - lens.slow_shift
        total += centred.sum(dim=0)
        spread.addmm_(centred.T, centred)
        change.addmm_(moves.T, moves)
    spread.addr_(total, total, alpha=-1 / len(pairs))

    moving = change.diagonal().nonzero()[:, 0]
    spread, change = (each[moving][:, moving].double() / len(pairs) for each in (spread, change))
    # With few frames for each pixel, some mix of pixels would look slow by chance.
    change.diagonal().add_(max(_RIDGE, len(moving) / len(pairs)) * change.diagonal().mean())
    lower = torch.linalg.cholesky(change)
    half = torch.linalg.solve_triangular(lower, spread, upper=False)
    whitened = torch.linalg.solve_triangular(lower, half.T, upper=False).float()
    variances, axes = (each[..., -lens.places :].flip(-1) for each in torch.linalg.eigh(whitened))
    # An image with few distinct views has fewer features than there is room for.
    axes = axes[:, variances > 0.05].double()
    lens.slow_weights.zero_()
    weights = torch.linalg.solve_triangular(lower.T, axes, upper=True)
    lens.slow_weights[moving, : axes.shape[1]] = weights.float()
