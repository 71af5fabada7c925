"""Which directions of some features the actions move. The others are light, or passers-by."""

import torch
from torch import Tensor

from gas_gym.encoders.learned.cells import k_means

_ROWS_PER_REGION, _MOST_REGIONS = 200, 200
NUISANCE = 0.1
"""Of the share that the actions explain in the direction that they move most."""
LEAST_STEERED = 0.2
"""With less in every direction, as behind a gait, the actions' silence is no evidence."""
# Noise hides what the actions do too, but unlike a drift it undoes this much of its last move.
_UNDONE = -0.1


def regions_of(features: Tensor) -> Tensor:
    return k_means(features, min(_MOST_REGIONS, 1 + len(features) // _ROWS_PER_REGION))


def explained(regions: Tensor, moves: Tensor, actions: Tensor) -> Tensor:
    """Return the part of `moves.T @ moves` that the actions explain, on rows held out of the fit.

    What an action does depends on the place, so each region has a linear fit of its own.
    """
    found = moves.new_zeros(moves.shape[1], moves.shape[1])
    for region in regions.unique():
        taken, made = actions[regions == region], moves[regions == region]
        taken, half = taken - taken.mean(dim=0), len(taken) // 2
        gram = taken[:half].T @ taken[:half] + torch.eye(taken.shape[1])
        weights = torch.linalg.solve(gram, taken[:half].T @ made[:half])
        found += (taken[half:] @ weights).T @ made[half:]
    return found + found.T


def steered_directions(regions: Tensor, moves: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the shares that the actions explain, least first, and their directions, in columns."""
    total, identity = moves.T @ moves, torch.eye(moves.shape[1])
    whitening = torch.linalg.cholesky(total + (1e-4 * total.trace() + 1e-9) * identity).inverse()
    shares, axes = torch.linalg.eigh(whitening @ explained(regions, moves, actions) @ whitening.T)
    return shares, whitening.T @ axes


def without_nuisance(features: Tensor, moves: Tensor, actions: Tensor) -> Tensor:
    """Return the projection that drops what drifts, whatever the actions do. Rows are in order."""
    shares, directions = steered_directions(regions_of(features), moves, actions)
    if shares[-1] < LEAST_STEERED:
        return torch.eye(moves.shape[1])
    along = moves @ directions
    persists = (along[1:] * along[:-1]).sum(dim=0) > _UNDONE * along.square().sum(dim=0)
    kept = torch.linalg.qr(directions[:, (shares > NUISANCE * shares[-1]) | ~persists])[0]
    return kept @ kept.T
