"""Recognising kitchen data, and keeping the 30 positions that `make_env`'s kitchen gives."""

from dataclasses import replace

import numpy as np

from gas_gym.data import arrays
from gas_gym.data.columns import Labels
from gas_gym.data.rows import Rows

# The env's values are the arm's 9 positions and 9 velocities, then the objects' 21 and 20.
ENV_SIZE = 59
POSITIONS = np.r_[:9, 18:39]
SUBTASK_COLUMNS = {
    "bottom burner": slice(11, 13),
    "top burner": slice(15, 17),
    "light switch": slice(17, 19),
    "slide cabinet": slice(19, 20),
    "hinge cabinet": slice(20, 22),
    "microwave": slice(22, 23),
    "kettle": slice(23, 30),
}
KETTLE_AT_START = (-0.269, 0.35, 1.62, 1.0, 0.0, 0.0, 0.0)

_ACTION_SIZE = 9
_SIZE = len(POSITIONS)
_ACHIEVED_KEYS = {f"achieved_goal/{subtask}" for subtask in SUBTASK_COLUMNS}


def kitchen_positions(rows: Rows) -> Rows:
    """Return the kitchen's rows without their velocities or goal, and other rows as they are."""
    if rows.is_saved or rows.actions.shape[1:] != (_ACTION_SIZE,) or rows.labels != Labels():
        return rows
    entries = rows.observations
    entries = entries if isinstance(entries, dict) else {"observation": entries}
    state, others = entries.get("observation"), entries.keys() - {"observation"}
    if state is None or not others <= _ACHIEVED_KEYS:
        return rows
    if state.shape[1:] == (ENV_SIZE,):
        positions = state[:, POSITIONS]
    elif state.shape[1:] == (2 * _SIZE,) and _ends_in_a_goal(state, rows.episode_ends):
        positions = state[:, :_SIZE]
    else:
        return rows
    if not (others or _has_the_kettle_on_the_stove(positions)):
        return rows
    return replace(rows, observations=arrays.as_float32(positions))


def _has_the_kettle_on_the_stove(positions: np.ndarray) -> bool:
    gaps = np.abs(positions[:, SUBTASK_COLUMNS["kettle"]] - KETTLE_AT_START)
    return bool((gaps < 0.05).all(axis=1).any())


def _ends_in_a_goal(state: np.ndarray, episode_ends: np.ndarray) -> bool:
    """D4RL follows the positions with the goal's, which stay the same through an episode."""
    changes = (state[1:, _SIZE:] != state[:-1, _SIZE:]).any(axis=1)
    return bool(np.isin(np.flatnonzero(changes) + 1, episode_ends).all())
