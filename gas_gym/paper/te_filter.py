"""The TE filter. Temporal efficiency is how straight a state goes to where it is `H` away in ψ."""

import numpy as np

from gas_gym._kernels.distance import squared_distance
from gas_gym._kernels.jit import njit
from gas_gym.utils.types import Floats, Indices

# Bounds the search from a state that idles, which would otherwise be quadratic in the episode.
MAX_LOOKAHEAD = 4096
_EFFICIENT_SHARE = 0.1
_FEWEST_KEPT_ROWS = 30_000


@njit(fastmath=True)
def subgoal_rows(embeddings: Floats, episode_ends: Indices, horizon: float) -> Indices:
    """Return each row's first later row at distance `horizon` or more, else its episode's last."""
    found = np.empty(len(embeddings), np.int64)
    start = 0
    for end in episode_ends:
        walked = np.zeros(end - start)
        for row in range(start + 1, end):
            step = np.sqrt(squared_distance(embeddings, row, embeddings, row - 1))
            walked[row - start] = walked[row - start - 1] + step
        for row in range(start, end):
            last, later = min(end - 1, row + MAX_LOOKAHEAD), row
            while later < last:
                missing = horizon - np.sqrt(squared_distance(embeddings, row, embeddings, later))
                if missing <= 0:
                    break
                # No row can be far enough before the trajectory has walked what is missing.
                enough = walked[later - start] + missing - 1e-3
                later += 1
                while later < last and walked[later - start] < enough:
                    later += 1
            found[row] = later
        start = end
    return found


@njit(fastmath=True)
def temporal_efficiency(
    embeddings: Floats, episode_ends: Indices, subgoals: Indices, steps: int
) -> Floats:
    """Return the cosine between each row's move over `steps` steps and its move to its subgoal.

    An episode's last `steps` rows have none, and get 2, which passes every threshold.
    """
    cosines = np.full(len(embeddings), 2, np.float32)
    start = 0
    for end in episode_ends:
        for row in range(start, end - steps):
            dot = timed = aimed = 0.0
            for axis in range(embeddings.shape[1]):
                here = np.float64(embeddings[row, axis])
                by_time = embeddings[row + steps, axis] - here
                by_distance = embeddings[subgoals[row], axis] - here
                dot += by_time * by_distance
                timed += by_time * by_time
                aimed += by_distance * by_distance
            cosines[row] = dot / max(np.sqrt(timed * aimed), 1e-12)
        start = end
    return cosines


def derive_te_threshold(efficiency: Floats) -> float:
    """Keep the most efficient tenth of the states, or more where that would be too few."""
    known = efficiency[efficiency <= 1.5]
    share = max(_EFFICIENT_SHARE, _FEWEST_KEPT_ROWS / max(len(known), 1))
    # Above 0.99, straighter is no better, and corners would lose all their states.
    threshold = min(float(np.quantile(known, 1 - share)), 0.99) if share < 1 else -1.0
    return max(round(threshold, 4), -1.0)
