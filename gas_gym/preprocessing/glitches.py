"""Mending what would spoil learning: wild values, and actions in the wrong rows."""

import warnings

import numpy as np

from gas_gym.config import GASConfig
from gas_gym.data.arrays import vector_tables
from gas_gym.data.columns import first_few
from gas_gym.data.dataset import Dataset
from gas_gym.errors import GASWarning
from gas_gym.utils.types import Indices, Mask

# A glitch is this many times further out than the rest of its column goes, or steps.
_TIMES = 10
_RARE = 0.001
_SAMPLE_ROWS = 20_000
_LAGS = (0, 1, -1, 2, -2)


def mended(dataset: Dataset, config: GASConfig) -> Dataset:
    """Return the data without its glitches and with its actions in step, and say what changed."""
    if not config.mend or config.inputs == "raw":
        return dataset
    return _with_actions_in_step(_without_glitches(dataset))


def _vectors(dataset: Dataset) -> list[np.ndarray]:
    """Return each column of the state that is not a pixel, nor ignored."""
    columns = [column for table in vector_tables(dataset.observations) for column in table.T]
    return [column for index, column in enumerate(columns) if index not in dataset.ignore]


def _spread(rows: Indices) -> Indices:
    return np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE_ROWS), replace=False)


def _without_glitches(dataset: Dataset) -> Dataset:
    moves = np.delete(np.arange(dataset.n_rows), dataset.episode_ends - 1)
    sample = _spread(moves)
    readings, actions = np.zeros((2, dataset.n_rows), bool)
    for column in map(np.ascontiguousarray, _vectors(dataset)):
        readings[_wild(column, sample)] = readings[_spikes(column, sample, dataset)] = True
    for column in dataset.actions.T if dataset.actions.dtype.kind == "f" else ():
        actions[_wild(column, sample)] = True
    actions[dataset.episode_ends - 1] = False  # A last row's action is never taken.
    if not (readings.any() or actions.any()):
        return dataset
    for what, found in (("observation", readings), ("action", actions)):
        if len(rows := np.flatnonzero(found)):
            warnings.warn(
                f"The {what} in {len(rows):,} row(s) is far from all the others, so it is set "
                f"aside as a glitch and its episode is cut there: row {first_few(rows, 8)}. "
                "If it is real, pass mend=False in GASConfig.",
                GASWarning,
                stacklevel=5,
            )
    # A row between two cuts is an episode of its own, which a Dataset drops.
    cuts = np.concatenate([np.flatnonzero(readings), np.flatnonzero(readings | actions) + 1])
    return dataset._replace(episode_ends=np.union1d(dataset.episode_ends, cuts[cuts > 0]))


def _wild(column: np.ndarray, sample: Indices) -> Indices:
    """Return the rows beyond a gap that is far wider than all the values before it."""
    low, high = np.quantile(column[sample], [0.05, 0.95])
    found = []
    for sign, edge in ((1, high), (-1, low)) if high > low else ():
        rows = np.flatnonzero(sign * (column - edge) > 0)
        beyond = sign * (column[rows] - edge)
        if len(rows) and beyond.max() > _TIMES * (high - low):
            ordered = np.append(0, np.sort(beyond))
            gaps = np.flatnonzero(np.diff(ordered) > _TIMES * (high - low + ordered[:-1]))
            rows = rows[beyond > ordered[gaps[0] if len(gaps) else -1]]
            # Real events, such as a button's, are more than a few rows and differ in size.
            runs = 1 + int(np.sum(np.diff(rows) > 1))
            is_rare = len(rows) <= min(2 * runs, 3 + _RARE * len(column))
            if is_rare or (len(rows) and not np.ptp(column[rows])):
                found.append(rows)
    return np.concatenate([sample[:0], *found])


def _spikes(column: np.ndarray, sample: Indices, dataset: Dataset) -> Indices:
    """Return the rows that leap away from both their neighbours, which lie a usual step apart."""
    steps = np.abs(column[sample + 1] - column[sample])
    if not steps.any():
        return sample[:0]
    usual = np.quantile(steps[steps > 0], 0.99)
    leaps: Mask = np.abs(np.diff(column)) > _TIMES * usual
    leaps[dataset.episode_ends[:-1] - 1] = False
    rows = np.flatnonzero(leaps[:-1] & leaps[1:]) + 1
    # An angle that wraps and wraps back also leaps twice, but from one end to the other.
    rows = rows[np.abs(column[rows + 1] - column[rows - 1]) <= 2 * usual]
    return rows[np.abs(column[rows] - column[rows - 1]) < np.ptp(column[sample]) - 2 * usual]


def _with_actions_in_step(dataset: Dataset) -> Dataset:
    """Move the actions to the rows whose steps they explain, if those are clearly not their own."""
    ends, columns = dataset.episode_ends, _vectors(dataset)
    reach = max(_LAGS)
    near_ends = np.append(0, ends)[:, None] + np.arange(-reach - 1, reach)
    inner = np.ones(dataset.n_rows, bool)
    inner[near_ends.clip(0, len(inner) - 1)] = False
    rows = _spread(np.flatnonzero(inner))
    if dataset.actions.dtype.kind != "f" or not 0 < 20 * len(columns) < len(rows):
        return dataset
    states, after = (np.array([each[at] for each in columns], float).T for at in (rows, rows + 1))
    # Whatever the state explains by itself is no evidence about the actions.
    basis = np.linalg.qr(np.column_stack([np.ones(len(rows)), states - states.mean(axis=0)]))[0]

    def unexplained(values: np.ndarray) -> np.ndarray:
        left = values - basis @ (basis.T @ values)
        return left / (np.linalg.norm(left, axis=0) + 1e-6 * np.linalg.norm(values, axis=0) + 1e-30)

    steps = after - states
    steps = unexplained(steps.clip(*np.quantile(steps, [0.01, 0.99], axis=0)))
    actions = unexplained(np.hstack([dataset.actions[rows + lag] for lag in _LAGS]))
    # Fitted together, a neighbouring row's action gets no credit for resembling the right one.
    weights = np.linalg.solve(
        actions.T @ actions + 1e-3 * np.eye(actions.shape[1]), actions.T @ steps
    )
    credit = np.square(weights).reshape(len(_LAGS), -1).sum(axis=1)
    lag = _LAGS[credit.argmax()]
    # The furthest back stands for any longer lag too. That is a late motor, and needs a history.
    if lag in (0, min(_LAGS)) or credit.max() < 0.1 + 4 * (credit.sum() - credit.max()):
        return dataset
    warnings.warn(
        f"Each step is explained by the action {abs(lag)} row(s) {'later' if lag > 0 else 'back'}, "
        "not by its own, so the actions are moved to match. Each row should hold the action "
        "taken from its observation. To leave them, pass mend=False in GASConfig.",
        GASWarning,
        stacklevel=5,
    )
    # The rows whose actions lie outside their episode become episodes of one row.
    starts = np.append(0, ends[:-1])
    cuts = ends[:, None] - np.arange(lag + 1) if lag > 0 else starts[:, None] + np.arange(1 - lag)
    cuts = np.union1d(ends, cuts.clip(1, ends[-1]))
    return dataset._replace(actions=np.roll(dataset.actions, -lag, axis=0), episode_ends=cuts)
