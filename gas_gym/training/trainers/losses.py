"""The losses of GAS (Baek et al., 2025), as pure functions."""

import torch
from torch import Tensor


def latent_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return ‖a - b‖ over the last axis, with a finite gradient where a equals b."""
    return (a - b).square().sum(dim=-1).clamp_min(1e-6).sqrt()


def expectile_loss(error: Tensor, sign: Tensor, expectile: float) -> Tensor:
    """Return error², weighted by `expectile` where sign ≥ 0 and by 1 - `expectile` elsewhere."""
    return torch.where(sign < 0, 1 - expectile, expectile) * error.square()


def tdr_loss(
    distance: Tensor,
    target_distance: Tensor,
    target_next_distance: Tensor,
    at_goal: Tensor,
    *,
    discount: float,
    expectile: float,
) -> Tensor:
    """Return the expectile TD loss on V(s, g) = -‖ψ(s) - ψ(g)‖, summed over the encoders.

    Args:
        distance: From s to g by each encoder, shape (encoders, batch).
        target_distance: The same by the target networks.
        target_next_distance: From s' to g by those networks.
        at_goal: Whether s and g are the same row, shape (batch,).
    """
    backup = (-1 - discount * target_next_distance.detach()) * ~at_goal
    advantage = backup.amin(dim=0) + target_distance.detach().mean(dim=0)
    return expectile_loss(backup + distance, advantage, expectile).mean(dim=1).sum()


def stretch_loss(step_distance: Tensor) -> Tensor:
    """Penalise single steps longer than 1. `step_distance` has shape (encoders, batch)."""
    return (step_distance - 1).relu().square().mean(dim=1).sum()


def value_loss(value: Tensor, target_q: Tensor, *, expectile: float) -> Tensor:
    """Return IQL's loss: V (batch,) tracks an expectile of the lowest Q (critics, batch)."""
    error = target_q.detach().amin(dim=0) - value
    return expectile_loss(error, error, expectile).mean()


def critic_loss(q: Tensor, reward: Tensor, next_value: Tensor, *, discount: float) -> Tensor:
    """Return the TD loss of Q, shape (critics, batch). No state is terminal."""
    return (q - (reward + discount * next_value.detach())).square().mean(dim=1).sum()


def ddpg_bc_loss(
    q: Tensor, cloning: Tensor, *, alpha: float, scale: Tensor | None = None
) -> Tensor:
    """Return the actor's loss: raise Q while staying near the data.

    Args:
        q: Each critic's value of the actor's action, shape (critics, batch).
        cloning: -log π of the recorded action, shape (batch,).
        scale: What Q is divided by, to keep `alpha` independent of the reward's size. The
            paper's is mean|Q|.
    """
    lowest = q.amin(dim=0)
    scale = lowest.abs().mean() if scale is None else scale
    return (alpha * cloning - lowest / scale.detach().clamp_min(1e-6)).mean()
