"""Finding different places that give the same columns, which no model of those columns can see.

The evidence is a wall that is both there and not there: from one state and under like actions,
some visits are held still and others pass through.
"""

import numpy as np
import torch
from scipy.spatial.distance import cdist

from gas_gym._kernels.lookup import Lookup
from gas_gym.data.sampling import evenly
from gas_gym.graph.graph import unit
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Indices, Mask

_ROWS, _MOST_SPOTS = 100_000, 2000
# Chance may cancel a step, but seldom this many in a row.
_STEPS = 3
# In steps: how near two rows are alike, and the move of one that is held and of one that passes.
_ALIKE, _HELD, _PASSING = 0.5, 0.15, 0.5
# Rows this many apart are taken for separate visits.
_VISIT = 200
# At a wall's end, too, rows that are alike fare differently. A wall has length: this many visits
# must show it between these numbers of steps away.
_FEWEST_VISITS, _ALONG = 2, (2.0, 6.0)
# In steps: how far round such a spot the places are taken to look alike.
_REACH = 8.0


def are_ambiguous(data: TrainingData, states: Floats) -> Mask:
    """Return whether each state lies where the data shows that places look alike."""
    if "aliased" not in data.kept:
        data.kept["aliased"] = _spots(data) if data.model.actions.is_continuous else ()
    if not len(spots := data.kept["aliased"]):
        return np.zeros(len(states), bool)
    return Lookup.over(spots).nearest(data.places(states), _REACH)[0] >= 0


def _spots(data: TrainingData) -> Floats:
    rows = _held_where_others_pass(data)
    spots, visits = data.places(data.states[rows]), rows // _VISIT
    gaps = cdist(spots, spots)
    beside = (gaps > _ALONG[0]) & (gaps < _ALONG[1]) & (visits != visits[:, None])
    return spots[np.array([len({*visits[each]}) for each in beside]) >= _FEWEST_VISITS]


def _twins(data: TrainingData) -> Indices:
    """Return pairs of rows from separate visits, alike in state and in the actions that follow."""
    held, encoding = data.trajectories, data.tdr.encoding
    rows = evenly(held.rows, _ROWS)
    rows = rows[rows + _STEPS <= held.last_rows[rows]]
    # Rows at rest show nothing, and a parked robot's would all be compared with each other.
    moves = data.in_steps(held.states[rows + _STEPS]) - data.in_steps(held.states[rows])
    rows = rows[moves.norm(dim=1) > _PASSING]
    numbers = rows.cpu().numpy()
    is_site = numbers // _VISIT % 2 == 0
    if is_site.all() or not is_site.any():
        return np.zeros((2, 0), int)
    taken = torch.stack([held.actions[rows + step] for step in range(_STEPS)]).mean(dim=0)
    inputs = encoding(held.states[rows]) * data.statistics(encoding).per_step
    keys = torch.hstack([inputs, taken / taken.std(dim=0).clamp_min(1e-6)]).cpu().numpy()
    found = Lookup.over(keys[is_site]).nearest(keys[~is_site], _ALIKE)[0]
    return np.stack([numbers[is_site][found], numbers[~is_site]])[:, found >= 0]


def _held_where_others_pass(data: TrainingData) -> Indices:
    rows = _twins(data).ravel()
    own = np.stack([data.places(data.states[rows + step]) for step in range(1 + _STEPS)])
    theirs = np.roll(own, len(rows) // 2, axis=1)  # Each row's twin is in the other half.
    way = unit((theirs[-1] - theirs[0]) - (own[-1] - own[0]))
    # A robot that is switched off stops every way, where a wall lets it slide.
    slides = np.linalg.norm(own[-1] - own[0], axis=1) > _PASSING
    own, theirs = (np.einsum("srp,rp->sr", each, way) for each in (own, theirs))
    is_held = (np.abs(np.diff(own, axis=0)) < _HELD).all(axis=0)
    # One that starts further on may be beyond a thin wall.
    passes = (np.diff(theirs, axis=0) > _PASSING).all(axis=0) & (theirs[0] <= own[0])
    return np.unique(rows[is_held & slides & passes])[:_MOST_SPOTS]
