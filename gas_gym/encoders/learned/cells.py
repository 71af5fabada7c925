"""Cutting the data into cells, each one small place, and laying those out on a map.

Rows share a cell if they look alike and the rows before and after them lie in the same part of
the map. So places that look alike come apart a little more each time that the map is redrawn.
"""

import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.data.sampling import evenly
from gas_gym.encoders.learned.tracking import AXES
from gas_gym.torch_utils import seeded

MOST_CELLS, _FEWEST_CELLS, _ROWS_PER_CELL = 3000, 500, 20
# In cells passed: how far the context reaches. Then its weight against looks, in each round.
_CONTEXT, _CONTEXT_WEIGHTS, _CONTEXT_AXES = 3.5, (0.7, 1.3, 1.3), 24
# A move counts once in this many rows, so that jiggling on the spot does not make a strong link.
_VISIT = 256
_RIDGE = 1e-3


def means(values: Tensor, cells: Tensor) -> Tensor:
    counts = torch.bincount(cells)
    return (
        values.new_zeros(len(counts), values.shape[1]).index_add_(0, cells, values)
        / counts[:, None]
    )


def k_means(points: Tensor, count: int) -> Tensor:
    """Return each point's cluster. Every number up to the largest is used."""
    centres = points[evenly(torch.arange(len(points)), count)]
    for _ in range(3):
        halves = centres.square().sum(dim=1) / 2
        # NumPy finds a row's least value several times sooner than torch.
        blocks = (torch.addmm(halves, b, centres.T, alpha=-1).numpy() for b in points.split(256))
        nearest = torch.cat([torch.from_numpy(block.argmin(axis=1)) for block in blocks])
        cells = nearest.unique(return_inverse=True)[1]
        centres = means(points, cells)
    return cells


def links(cells: Tensor, last_rows: Tensor, lags: tuple[int, ...]) -> Tensor:
    """Return how often the data goes between each two cells, either way, in so many steps."""
    rows, count = torch.arange(len(cells)), int(cells.max()) + 1
    visits = (last_rows + rows // _VISIT) * count**2 + cells * count
    keys = torch.cat([visits + cells[torch.minimum(rows + lag, last_rows)] for lag in lags])
    found = torch.bincount(keys.unique() % count**2, minlength=count**2).view(count, count).float()
    return (found + found.T).fill_diagonal_(0)


def eigenmap(weights: Tensor, axes: int) -> Tensor:
    """Return each cell's point: the graph's smoothest functions, the smoothest drawn widest."""
    count = len(weights)
    weights = weights + (_RIDGE * weights.mean() + 1e-9)  # Joins any parts, faintly.
    roots = weights.sum(dim=1).sqrt()
    shifted = torch.eye(count).mul_(1 + _RIDGE).sub_(weights.div_(roots).div_(roots[:, None]))
    constant, factor = functional.normalize(roots, dim=0), torch.linalg.cholesky(shifted)
    basis = torch.randn(count, min(axes + 8, count - 1), generator=seeded(0))
    for _ in range(6):
        basis = torch.cholesky_solve(basis, factor)
        basis = torch.linalg.qr(basis - constant.outer(constant @ basis))[0]
    roughness, mixes = torch.linalg.eigh(basis.T @ shifted @ basis)
    points = (basis @ mixes / roughness.sqrt() / roots[:, None])[:, :axes]
    return functional.pad(points, (0, axes - points.shape[1]))


def _context(values: Tensor, last_rows: Tensor, reach: float) -> Tensor:
    """Return each row's mean of `values` over the rows around it, with a spread of 1."""
    rows, total = torch.arange(len(values)), torch.zeros_like(values)
    first_rows = torch.searchsorted(last_rows, last_rows)
    for offset in torch.linspace(-4, 4, 33):
        around = (rows + round(float(offset) * reach)).clamp(first_rows, last_rows)
        total.add_(values[around], alpha=float((-offset.abs()).exp()))
    total -= total.mean(dim=0)
    return total / total.norm(dim=1).median().clamp_min(1e-9)


def step_length(values: Tensor, last_rows: Tensor) -> Tensor:
    """Return the mean length of a step in `values`."""
    following = torch.minimum(torch.arange(len(values)) + 1, last_rows)
    return (values[following] - values).norm(dim=1).mean().clamp_min(1e-9)


def find_cells(
    features: Tensor, last_rows: Tensor, poses: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's cell, the links between cells that can be trusted, and their points.

    Logged `poses` say outright what the rows around a row only hint at.
    """
    # A short log gets smaller cells, or each would swallow an episode and link to no other.
    count = max(len(features) // _ROWS_PER_CELL, min(2 + len(features) // 4, _FEWEST_CELLS))
    count = min(count, MOST_CELLS)
    spread, points, reach = features.std(dim=0).norm(), features, _CONTEXT
    for weight in _CONTEXT_WEIGHTS if poses is None else (1.0,):
        if poses is None:
            context = weight * spread * _context(points, last_rows, reach)
        else:
            scale = step_length(features, last_rows) / step_length(poses, last_rows)
            context = scale * (poses - poses.mean(dim=0))
        cells = k_means(torch.cat([features, context], dim=1), count)
        counts = links(cells, last_rows, (1, 2))
        places = eigenmap(counts.sqrt(), _CONTEXT_AXES)
        stay = len(cells) / (1 + int(cells.diff().count_nonzero()))
        points, reach = places[cells], _CONTEXT * stay
    # A link that the map cannot make short joins two places that only look alike.
    lengths = torch.cdist(places, places)
    usual = lengths[counts > 0].quantile(0.9) if counts.any() else 1.0
    trust = lengths.div_(2 * usual + 1e-9).pow_(4).add_(1).reciprocal_()
    return cells, counts.mul_(trust), eigenmap(counts.sqrt().mul_(trust), AXES)
