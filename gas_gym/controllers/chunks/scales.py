"""What the chunk actor reads off the data before it learns: units, absolute actions, contact."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.controllers.chunks.actor import ChunkActor
from gas_gym.data.sampling import Trajectories, evenly

_REFITS = 4


def chunk_rows(data: Trajectories, rows: Tensor, size: int) -> Tensor:
    """Return the rows of each chunk. An episode's last action fills any that it cuts short."""
    ahead = rows[:, None] + torch.arange(size, device=rows.device)
    return torch.minimum(ahead, data.last_rows[rows, None] - 1)


@torch.no_grad()
def fit_scales(actor: ChunkActor, data: Trajectories, points: Tensor, horizon: float) -> None:
    """Measure what the actor's chunks are relative to, and how large they and their effects are."""
    rows = evenly(data.rows, 50_000)
    states, later = data.states[rows], data.later(rows, actor.chunk)
    actor.relative.copy_(followed_columns(data))
    chunks = data.actions[chunk_rows(data, rows, actor.chunk)] - (states @ actor.relative)[:, None]
    actor.temperature.copy_(_smoothness(data.actions[chunk_rows(data, rows, 3)]))
    actor.offset.copy_(chunks.mean(dim=0))
    actor.width.copy_(chunks.std(dim=0, correction=0).clamp_min(1e-4))
    encode = actor.tdr.encoding
    change = torch.cat(
        [encode(data.states[later]) - encode(states), points[later] - points[rows]], 1
    )
    actor.reach.copy_(change.square().mean(dim=0).sqrt())
    actor.unit.fill_(horizon)
    tdr: Any = actor.tdr
    if hasattr(tdr, "owners"):  # Its axes are those of objects.
        actor.unit.copy_(tdr.unit)
        actor.contact.copy_(_contacts(actor, tdr, data, points, rows))


def _smoothness(actions: Tensor) -> Tensor:
    """Tell a person's choices from noise, given (rows, 3 steps, action size).

    Over two steps, a smooth action changes four times as much as over one, in the square. White
    noise changes no more. Choices are worth drawing from, and noise is not worth repeating.
    """
    one, two = (actions[:, 1:] - actions[:, :1]).square().mean(dim=0)
    return ((two / one.clamp_min(1e-12) - 1) / 2).clamp(0.25, 1)


def followed_columns(data: Trajectories) -> Tensor:
    """Find absolute actions: each is a place for one column, which then moves towards it.

    Returns (columns, actions): what one unit of its column is worth in each such action.
    """
    rows = evenly(data.rows, 50_000)
    states, steps, actions = (
        data.states[rows],
        data.states[rows + 1] - data.states[rows],
        data.actions[rows],
    )
    level, step, action = (
        each.double() - each.double().mean(dim=0) for each in (states, steps, actions)
    )
    ll, ls, ss = (
        (a * b).mean(dim=0)[:, None] for a, b in ((level, level), (level, step), (step, step))
    )
    la, sa = level.T @ action / len(action), step.T @ action / len(action)
    determinant = (ll * ss - ls * ls).clamp_min(1e-60)
    of_level, of_step = (la * ss - sa * ls) / determinant, (sa * ll - la * ls) / determinant
    variance = action.square().mean(dim=0).clamp_min(1e-30)
    by_level = (2 * of_level * la - of_level.square() * ll) / variance
    fit = (of_level * la + of_step * sa) / variance
    fit = torch.where((by_level > 0.5) & (of_level * of_step > 0) & (fit > 0.9), fit, 0)
    return (of_level * ((fit == fit.amax(dim=0)) & (fit > 0))).float()


def _ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the weights of a linear fit, with its intercept as the last row."""
    inputs = functional.pad(inputs, (0, 1), value=1).double()
    square = inputs.T @ inputs / len(inputs) + 1e-4 * torch.eye(
        inputs.shape[1], device=inputs.device
    )
    return torch.linalg.solve(square, inputs.T @ outputs.double() / len(inputs)).float()


def holding_action(actor: ChunkActor, data: Trajectories, rows: Tensor) -> Tensor:
    """Return the relative action at which, by a linear fit, nothing moves."""
    here, there = (actor.tdr.encoding(data.states[each]) for each in (rows, rows + 1))
    actions = data.actions[rows] - data.states[rows] @ actor.relative
    return _ridge((there - here) * actor.per_step, actions)[-1]


def _contacts(
    actor: ChunkActor, tdr: Any, data: Trajectories, points: Tensor, rows: Tensor
) -> Tensor:
    """While an object moves, the body holds it, so the body's pose then says where it is."""
    found = torch.zeros_like(actor.contact)
    scaled = (tdr.encoding(data.states[rows]) - actor.shift) * actor.scale
    sources, speeds = tdr.projection.abs().argmax(dim=0), (points[rows + 1] - points[rows]).abs()
    body = sources[tdr.owners < 0]
    for axis in range(tdr.contacts):
        moving = scaled[speeds[:, axis] > speeds[:, axis].mean()]
        if len(moving) > 10 * len(body):
            for _ in range(_REFITS):
                weights = _ridge(moving[:, body], moving[:, sources[axis]])
                found[body, axis], found[-1, axis] = weights[:-1], weights[-1]
                found[sources[axis], axis] = -1
                gaps = moving @ found[:-1, axis] + found[-1, axis]
                # An object also moves when it is knocked, or misread, with the body elsewhere.
                moving = moving[gaps.abs() <= 4 * gaps.abs().median() + 0.05]
            found[:, axis] /= gaps.std().clamp_min(0.05)
    return found
