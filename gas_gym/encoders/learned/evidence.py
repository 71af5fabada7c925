"""Whether the observation, as it stands or through linear slow features, is a map of the world."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.arrays import vector_tables
from gas_gym.data.sampling import evenly
from gas_gym.encoders.learned.cells import MOST_CELLS
from gas_gym.encoders.learned.exact import exact_states
from gas_gym.encoders.learned.steered import (
    LEAST_STEERED,
    NUISANCE,
    explained,
    regions_of,
    steered_directions,
)
from gas_gym.utils.types import Floats, Indices

if TYPE_CHECKING:
    from gas_gym.training_data import TrainingData

_ROWS, _FEWEST_ROWS, _MOST_VALUES = 20_000, 5000, 2**22
# On a map, two quantities each spread over this many steps or more.
_MAP = 6.0
# A sensor has edges: the largest steps, this share of all, carry over this share of the motion.
_LARGEST, _EDGES = 0.05, 0.5
# Angles that wrap have edges too, but a robot has few of them.
_FEWEST_EDGED = 8
# Of the root mean square step. The median step of what drifts is more, and of an object less.
_STEADY = 0.3
# Of what all the actions explain: the most for the present one, and enough for the latest few.
_PRESENT, _ENOUGH = 0.6, 0.85
# The past must explain this much more of the moves, in at most this many steps.
_LEAST_GAIN, _MOST_STEPS = 0.1, 12


def _moves(data: "TrainingData", count: int) -> Indices:
    rows = np.delete(np.arange(data.dataset.n_rows), data.dataset.episode_ends - 1)
    return evenly(torch.from_numpy(rows), count).numpy()


def _extents(values: Tensor, moves: Tensor) -> Tensor:
    """Return over how many steps each column spreads. One that only counts up spreads over none."""
    extents = (values.std(dim=0) / moves.square().mean(dim=0).sqrt()).nan_to_num(0, 0)
    return extents * (moves.sign().mean(dim=0).abs() < 0.95)


def hidden_states(data: "TrainingData") -> Tensor | None:
    """Return each row's state, if views repeat exactly and only the past tells some apart."""
    dataset, encoder = data.dataset, data.model.encoder
    if data.model.actions.is_continuous:
        return None
    if "hidden states" not in data.sensed:
        entries, views = list(encoder.entries(dataset.observations).values()), dict[int, int]()
        codes, found = np.empty(dataset.n_rows, np.int64), None
        for row in range(dataset.n_rows):
            view = hash(b"".join(np.asarray(entry[row]).tobytes() for entry in entries))
            codes[row] = views.setdefault(view, len(views))
            if len(views) > MOST_CELLS:
                break
        else:
            taken = dataset.actions.reshape(dataset.n_rows, -1)
            ends, actions = dataset.episode_ends, np.unique(taken, axis=0, return_inverse=True)[1]
            found = exact_states(codes, actions, np.repeat(ends - 1, np.diff(ends, prepend=0)))
        data.sensed["hidden states"] = None if found is None else torch.from_numpy(found)
    return data.sensed["hidden states"]


def why_not_columns(data: "TrainingData") -> str | None:
    """Return the evidence that the columns are a sensor's, and no place can be read from them."""
    if data.dataset.n_rows < _FEWEST_ROWS:
        return None
    if (states := hidden_states(data)) is not None:
        return f"views repeat exactly, and only the past tells {states.max() + 1:,} states apart"
    tables = vector_tables(data.dataset.observations)
    if (width := sum(table.shape[1] for table in tables)) < _FEWEST_EDGED:
        return None
    rows = _moves(data, min(_ROWS, _MOST_VALUES // width))
    values, after = (
        torch.from_numpy(np.hstack([table[at] for table in tables], dtype=float))
        for at in (rows, rows + 1)
    )
    energy = (after - values).square()
    largest = energy.topk(max(1, int(_LARGEST * len(rows))), dim=0).values.sum(dim=0)
    edged = int((largest > _EDGES * energy.sum(dim=0)).sum())
    repeats = len(values.unique(dim=0)) < len(values) / 5
    if edged < _FEWEST_EDGED or repeats:
        return None
    if (extent := float(_extents(values, after - values).topk(2).values[1])) >= _MAP:
        return None
    return f"{edged} columns move by jumps, and no two spread over more than {extent:.1f} steps"


def why_not_slow_features(data: "TrainingData", states: Floats) -> str | None:
    """Return the evidence that `states`, slow features and any vectors, are no map of the robot."""
    if data.dataset.n_rows < _FEWEST_ROWS:
        return None
    rows, scale = _moves(data, _ROWS), data.model.actions
    values, moves = (
        torch.from_numpy(states[rows]),
        torch.from_numpy(states[rows + 1] - states[rows]),
    )
    extents = _extents(values, moves)
    taken = scale.encode(torch.from_numpy(scale.normalise(data.dataset.actions[rows])))
    steps = moves.square().mean(dim=0).sqrt().clamp_min(1e-9)
    shares = explained(regions_of(values / steps), moves / steps, taken).diagonal() / len(rows)
    drifts = (shares < NUISANCE * shares.max()) & (
        moves.abs().median(dim=0).values > _STEADY * steps
    )
    if shares.max() > LEAST_STEERED and (count := int((drifts & (extents >= _MAP)).sum())):
        return f"{count} of the frames' slow features drift, whatever the actions do"
    if (extent := float(extents.topk(2).values[1])) < _MAP and shares.max() < 2 * LEAST_STEERED:
        return f"no two of the frames' linear features spread over more than {extent:.1f} steps"
    return None


def _steps_and_actions(
    data: "TrainingData", rows: Tensor, used: Tensor, past: int
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Return the rows' regions, their moves in the `used` columns, and their actions by age."""
    held = data.trajectories
    values, after = (held.states[at].cpu()[:, used] for at in (rows, rows + 1))
    steps = (after - values).square().mean(dim=0).sqrt().clamp_min(1e-9)
    lagged = [data.model.actions.encode(held.actions[rows - age]).cpu() for age in range(1 + past)]
    return regions_of(values / steps), (after - values) / steps, lagged


def steered_share(data: "TrainingData", past: int) -> float:
    """Return the most that the latest actions explain of a step, along any of the slow columns."""
    used = data.model.encoder.for_tdr(data.statistics().slow().cpu())[0]
    rows = evenly(data.trajectories.rows_with_a_past(past), 2 * _ROWS)
    if not (used.any() and len(rows)):
        return 0.0
    regions, moves, lagged = _steps_and_actions(data, rows, used, past)
    # A few leaps, as when an angle wraps, would outweigh all of the steps.
    moves = moves.clamp(*moves.quantile(moves.new_tensor([0.02, 0.98]), dim=0))
    for region in regions.unique():  # What the place alone decides, such as gravity, is no noise.
        moves[regions == region] -= moves[regions == region].mean(dim=0)
    return float(steered_directions(regions, moves, torch.cat(lagged, 1))[0][-1].clamp(0, 1))


def steps_that_show(data: "TrainingData", least: float) -> tuple[int, str]:
    """Return how many past actions a state of features needs, and the evidence.

    No model can step such a state, so linear fits say how much of its moves the actions explain.
    All of the actions together must explain the `least` share.
    """
    encoder = data.model.encoder
    rows = evenly(data.trajectories.rows_with_a_past(_MOST_STEPS), 2 * _ROWS)
    if len(rows) < _FEWEST_ROWS or hidden_states(data) is not None:
        return 0, ""
    used = encoder.for_tdr(torch.ones(encoder.size, dtype=torch.bool))[0]
    regions, moves, lagged = _steps_and_actions(data, rows, used, _MOST_STEPS)
    taken = (torch.cat(lagged[:count], 1) for count in range(1, 1 + len(lagged)))
    shares = torch.stack([steered_directions(regions, moves, e)[0][-2:].mean() for e in taken])
    if shares[-1] < least or shares[0] > min(_PRESENT * shares[-1], shares[-1] - _LEAST_GAIN):
        return 0, ""
    count = int((shares >= _ENOUGH * shares.max()).nonzero()[0])
    return count, (
        f"the last {count} action(s) explain {shares[count]:.0%} of the features' moves, and the "
        f"present one {shares[0]:.0%}"
    )
