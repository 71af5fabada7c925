"""The uncertainty of a success rate."""

import math


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    pull = 1.959964**2 / count
    half = math.sqrt(pull * (rate * (1 - rate) + pull / 4))
    low, high = ((rate + pull / 2 + sign * half) / (1 + pull) for sign in (-1, 1))
    return min(max(low, 0.0), rate), max(min(high, 1.0), rate)
