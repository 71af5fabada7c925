"""Which directions of some features the actions move. The others are light, or passers-by."""

import torch
from torch import Tensor

from gas_gym.encoders.learned.cells import k_means

_ROWS_PER_REGION, _MOST_REGIONS = 200, 200
NUISANCE = 0.1
"""Of the share that the actions explain in the direction that they move most."""
LEAST_STEERED = 0.2
"""With less in every direction, as behind a gait, the actions' silence is no evidence."""


def explained(features: Tensor, moves: Tensor, actions: Tensor) -> Tensor:
    """Return the part of `moves.T @ moves` that the actions explain, on rows held out of the fit.

    What an action does depends on the place, so each region has a linear fit of its own.
    """
    count = min(_MOST_REGIONS, 1 + len(features) // _ROWS_PER_REGION)
    regions, found = k_means(features, count), moves.new_zeros(moves.shape[1], moves.shape[1])
    for region in regions.unique():
        taken, made = actions[regions == region], moves[regions == region]
        taken, half = taken - taken.mean(dim=0), len(taken) // 2
        gram = taken[:half].T @ taken[:half] + torch.eye(taken.shape[1])
        found += (taken[half:] @ torch.linalg.solve(gram, taken[:half].T @ made[:half])).T @ made[
            half:
        ]
    return found + found.T


def without_nuisance(features: Tensor, moves: Tensor, actions: Tensor) -> Tensor:
    """Return the projection of the features that drops what the actions do not move."""
    total, identity = moves.T @ moves, torch.eye(moves.shape[1])
    whitening = torch.linalg.cholesky(total + (1e-4 * total.trace() + 1e-9) * identity).inverse()
    shares, axes = torch.linalg.eigh(whitening @ explained(features, moves, actions) @ whitening.T)
    if shares[-1] < LEAST_STEERED:
        return identity
    kept = torch.linalg.qr(whitening.T @ axes[:, shares > NUISANCE * shares[-1]])[0]
    return kept @ kept.T
