"""Slow feature analysis (Wiskott and Sejnowski, 2002) of a dataset's frames.

The slowest features of a walk approximate the eigenvectors of its transitions. They are a map of
the places, with no trace of a gait or of flicker, and one eigenproblem gives them.
"""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.encoders.images.cnns import LightCNN
from gas_gym.encoders.images.frame_buffer import FrameBuffer

_PAIRS = 40_000
_ROWS_FOR_SCALING = 4096
_SMOOTHING, _RIDGE = 0.02, 1e-4
# A steered feature explains this share of an action, and spreads over this many steps or more.
_EXPLAINED, _SPREAD = 0.3, 3.0
_MOST_STEERED = 4
_UNEXPLAINED = 0.1
_MOST_CHOICES = 64


@torch.no_grad()
def fit_light(cnn: LightCNN, frame_buffer: FrameBuffer, image: int, data: Trajectories) -> None:
    """Set a light CNN's input scaling and its slow features. Each changes by about 1 in a step."""
    step = frame_buffer.rows_at_once(image)
    blocks = evenly(data.rows, _ROWS_FOR_SCALING).split(step)
    count = sum(map(len, blocks))
    cnn.mean.copy_(_total(frame_buffer.frames(image, rows).sum(dim=0) for rows in blocks) / count)
    squares = _total(
        (frame_buffer.frames(image, rows) - cnn.mean).square().sum() for rows in blocks
    )
    cnn.gain.copy_((squares / count / cnn.mean.numel()).clamp_min(1).rsqrt())
    cnn.slow_shift.copy_(cnn.coarse(cnn.mean[None])[0])

    pairs, size = evenly(data.rows, _PAIRS), len(cnn.slow_shift)
    actions = _whitened(data.actions[pairs])
    spread, change = torch.zeros(2, size, size, device=pairs.device)
    effect, total = spread.new_zeros(size, actions.shape[1]), spread.new_zeros(size)
    for rows, taken in zip(pairs.split(step), actions.split(step), strict=True):
        before, after = (cnn.coarse(frame_buffer.frames(image, each)) for each in (rows, rows + 1))
        moves, centred = after - before, before - cnn.slow_shift
        total += centred.sum(dim=0)
        spread.addmm_(centred.T, centred)
        change.addmm_(moves.T, moves)
        effect.addmm_(moves.T, taken)
    spread.addr_(total, total, alpha=-1 / len(pairs))

    cnn.slow_weights.zero_()
    if change.any():
        spread, change, effect = (each.double() / len(pairs) for each in (spread, change, effect))
        _regularise(change, cnn.coarse_shape, len(pairs))
        weights, steered = _solve(spread, change, effect, cnn.places)
        cnn.slow_weights[:, : weights.shape[1]] = weights.float()
        features = torch.cat([cnn.slow(frame_buffer.frames(image, rows)) for rows in blocks])
        cnn.slow_weights[:, steered:] *= ~_determined(features, steered)


def _total(parts: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, parts)


def _whitened(actions: Tensor) -> Tensor:
    """Return the actions as uncorrelated columns with a spread of 1."""
    if not actions.is_floating_point():
        actions = functional.one_hot(actions % _MOST_CHOICES).flatten(1).float()
    axes, sizes, _ = torch.linalg.svd(actions - actions.mean(dim=0), full_matrices=False)
    return axes[:, sizes > 1e-3 * sizes[0]] * len(actions) ** 0.5


def _regularise(change: Tensor, shape: tuple[int, int, int], pairs: int) -> None:
    """Make a pixel that seldom changes weigh as its neighbours do, for the sake of rare views."""
    moving = change.diagonal()[change.diagonal() > 0]
    # With few frames for each pixel, some mix of pixels would look slow by chance.
    weight = max(_SMOOTHING, len(moving) / pairs) * moving.mean() / 4
    change.diagonal().add_(_RIDGE * moving.mean())
    grid = torch.arange(len(change), device=change.device).view(shape)
    for one, other in ((grid[:, 1:], grid[:, :-1]), (grid[..., 1:], grid[..., :-1])):
        for rows, columns in ((one, other), (other, one)):
            change[rows, rows] += weight
            change[rows, columns] -= weight


def _solve(spread: Tensor, change: Tensor, effect: Tensor, count: int) -> tuple[Tensor, int]:
    """Return the weights of some features that the actions steer, then of the slowest ones.

    The slowest features are flat wherever the data lingers, which is where goals lie. A position
    that the actions steer tells those places apart.
    """
    lower = torch.linalg.cholesky(change)
    half = torch.linalg.solve_triangular(lower, spread, upper=False)
    spread, effect = (
        torch.linalg.solve_triangular(lower, each, upper=False).float() for each in (half.T, effect)
    )
    steered, fits, _ = torch.linalg.svd(effect, full_matrices=False)
    lasting = (steered * (spread @ steered)).sum(dim=0) > _SPREAD**2
    steered = steered[:, lasting & (fits**2 > _EXPLAINED)][:, :_MOST_STEERED]
    variances, axes = (each.flip(-1) for each in torch.linalg.eigh(spread))
    # An image with few distinct views has fewer features than there is room for.
    axes = torch.cat([steered, axes[:, variances > 0.05]], dim=1)[:, :count]
    return torch.linalg.solve_triangular(lower.T, axes.double(), upper=True), steered.shape[1]


def _determined(features: Tensor, steered: int) -> Tensor:
    """Return which slow features follow from the steered ones, and would only blur their skill."""
    if not steered or len(features) < 4:
        return torch.zeros_like(features[0, steered:], dtype=torch.bool)
    early, late = features.chunk(2)
    errors = early - late[torch.cdist(early[:, :steered], late[:, :steered]).argmin(dim=1)]
    return (errors.square().mean(dim=0) < _UNEXPLAINED * features.var(dim=0))[steered:]
