"""Rolling short manoeuvres through a model of the motion, and picking the best.

A batch is the last axis of an array, and time the first. Scores and prices are in steps.
"""

import zlib
from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

Array = np.ndarray
_f = np.float32

# How many manoeuvres are tried: new ones, changes to the last plan, and changes to the best few.
_FRESH, _NUDGED, _REFINED, _ELITE = 80, 24, 48, 3
# Near the goal, this many are also corrected by Gauss-Newton, this many times.
_SHOTS, _CORRECTIONS, _DAMPING = 8, 2, 0.3
_BANK, _PARTS, _STIR = 4096, 4, 0.03
# The price of missing by e times as much, down to `_EXACT` steps.
_MISS, _EXACT = 12.0, 0.3
# Beside its best moment, a manoeuvre is judged by how soon that is, and by its mean.
_HASTE, _MEAN, _DISCOUNT = 0.15, 0.4, 0.93
# The prices of a failure, of a step that the model gets wrong, and of leaving the data.
_PRICES = np.array([60, 10, 60], _f)
# The log-odds at which each counts as likely. Any real chance of the first two is too much.
_LIKELY, _SHARPNESS = np.array([[-2], [-2], [0]], _f), 2
# In an env's tolerances: where to stop, and where the rest of the goal must already be right.
_INSIDE, _BESIDE = 0.85, 1.1
# How right that is, in steps, and the price of each step more.
_SETTLED, _ENTRY = 0.65, 6.0
# A retreat goes this many steps from the goal, for each step of a manoeuvre.
_RETREAT = 0.7


class Network(NamedTuple):
    """Two hidden layers over a state, an action and sine waves of the state.

    The last wave and the last unit of each hidden layer are always 1, and carry the biases.
    """

    waves: Array
    """Each wave's frequency in each column, then its phase."""
    first: Array
    second: Array
    last: Array

    def __call__(self, states: Array, actions: Array) -> Array:
        waves = np.sin(self.waves[:, :-1] @ states + self.waves[:, -1:])
        hidden = self.first @ np.concatenate([states, actions, waves], axis=-2)
        floor = _zeros(*hidden.shape[-2:])  # NumPy is several times slower with a bare 0.
        hidden = self.second @ np.maximum(hidden, floor, out=hidden)
        return self.last @ np.maximum(hidden, floor, out=hidden)


@lru_cache(maxsize=16)
def _zeros(*shape: int) -> Array:
    return np.zeros(shape, _f)


class Motion(NamedTuple):
    change: Network
    """Gives the state's change in a step, when nothing is in the way."""
    hazard: Network
    """Gives the log-odds that a step fails, that it is not as `change` says, and that no data
    is like it."""
    periods: Array
    """At which each column wraps, or 0."""
    units: Array
    """Each column's usual change in a step."""

    def rolled(self, states: Array, plans: Array) -> Array:
        """Return the states before and after each action of the plans."""
        path = np.empty((len(plans) + 1, len(states), plans.shape[2]), _f)
        path[0] = states
        for here, actions, following in zip(path, plans, path[1:], strict=False):
            np.add(here, self.change(here, actions), out=following)
        return path

    def hazards(self, path: Array, plans: Array) -> tuple[Array, Array]:
        """Return the chance that all has gone well by each step, and the price of each."""
        chances = 0.5 + 0.5 * np.tanh(_SHARPNESS * (self.hazard(path[:-1], plans) - _LIKELY))
        going = (1 - chances).cumprod(axis=0)
        first_times = -np.diff(going, axis=0, prepend=_f(1))
        # A path through a wall leaves the data, but the body would stop at the wall.
        first_times[:, 2] *= going[:, 1]
        return going.prod(axis=1), _PRICES @ first_times

    def offsets(self, path: Array, goal: Array) -> Array:
        offsets = path - goal[:, None]
        for column in np.flatnonzero(self.periods):
            turns = offsets[..., column, :]
            turns -= self.periods[column] * np.round(turns / self.periods[column])
        return offsets

    def slopes(self, path: Array, plans: Array) -> tuple[Array, Array]:
        """Return each step's Jacobians in the state and the action, as (time, batch, to, from)."""
        (steps, width, count), size = plans.shape, path.shape[1]
        nudges = 0.2 * np.append(self.units, np.ones(width, _f))
        points = np.concatenate([path[:-1], plans], axis=1)[..., None] + np.diag(nudges)[:, None]
        points = points.reshape(steps, size + width, -1)
        changes = self.change(points[:, :size], points[:, size:]).reshape(steps, size, count, -1)
        slopes = ((changes - np.diff(path, axis=0)[..., None]) / nudges).transpose(0, 2, 1, 3)
        return slopes[..., :size] + np.eye(size, dtype=_f), slopes[..., size:]


class Aim(NamedTuple):
    """A goal as a whole state, and the way there."""

    goal: Array
    weights: Array
    """Turn each column's offset into steps. They are 0 where the goal leaves it free."""
    widths: Array
    order: float
    """With `widths`, the tolerance."""
    to_go: Callable[[Array], Array]
    """Gives the steps that the graph's route takes from each of some rows of states."""

    def within(self, offsets: Array) -> Array:
        return np.linalg.norm(offsets / self.widths[:, None], self.order, axis=-2)


def steps_to_go(
    points: Array, nearest: Array, vertices: Array, following: Array, costs: Array
) -> Array:
    """Return the cost of each point's nearest node, less the way made towards the next."""
    ahead = vertices[following[nearest]]
    left, whole = (np.linalg.norm(each - ahead, axis=1) for each in (points, vertices[nearest]))
    # Each move against an edge adds 1e7. It must count, but not drown all else.
    reversals, steps = np.divmod(costs[nearest], 1e7)
    return (steps + 20 * reversals.clip(max=3) + left - whole).astype(_f)


@cache
def bank(steps: int, size: int) -> tuple[Array, Array]:
    """Return manoeuvres of a few constant parts, and changes of every size to add to one."""
    random, shape = np.random.RandomState(0), (_PARTS, _BANK, size)  # Its stream never changes.

    def in_parts(values: Array) -> Array:
        switches = 1.2 * steps * random.uniform(0, 1, (_PARTS - 1, _BANK)) ** 1.3
        parts = (np.arange(steps)[:, None, None] > switches).sum(axis=1)
        return np.array(values[parts, np.arange(_BANK)].swapaxes(1, 2), _f, order="C")

    scales = random.choice([1.5, 1.5, 1.5, 0.5, 0.15], (_BANK, size))
    sizes = np.exp(random.uniform(np.log(0.03), np.log(1.5), (_BANK, 1)))
    nudges = random.normal(size=shape) * sizes * (random.uniform(size=shape) < 0.6)
    values = (random.uniform(-1, 1, shape) * scales).clip(-1, 1)
    # Half end early, since a way on may be short.
    values[np.arange(_PARTS)[:, None] > random.randint(0, 2 * _PARTS - 2, _BANK)] = 0
    return in_parts(values), in_parts(nudges)


class Found(NamedTuple):
    plan: Array
    path: Array
    score: float
    """Against staying put, which scores 0. Lower is better."""


class Search:
    """One step's search. While it `retreats`, it makes room for another approach."""

    def __init__(
        self, motion: Motion, state: Array, aim: Aim, steps: int, retreats: bool = False
    ) -> None:
        self.motion, self.state, self.aim, self.retreats = motion, state[:, None], aim, retreats
        self.steps, self.left = steps, float(aim.to_go(state[None])[0])
        self.untested = (np.isinf(aim.widths) & (aim.weights > 0))[:, None]
        # Far off, a straight line to the goal may well lead into a wall.
        self.pull = _MISS * min(1, (steps / max(self.left, 1e-3)) ** 2)

    def misses(self, offsets: Array) -> Array:
        return np.sqrt(np.square(self.aim.weights) @ np.square(offsets))

    def left_to_make(self, offsets: Array) -> Array:
        """Return the offsets from where to stop.

        An env ends the episode the moment that its test is met. If the goal says more than that
        tests, such as a speed, the place to get it all right is just inside the test's edge.
        """
        if not self.untested.any():
            return offsets
        shares = (1 - _INSIDE / (self.aim.within(offsets) + 1e-9)).clip(min=0)
        return np.where(self.untested, offsets, offsets * shares[..., None, :])

    def price_of(self, misses: Array) -> Array:
        if self.retreats:
            return _MISS * np.log(1 + np.abs(misses - _RETREAT * self.steps))
        return self.pull * np.log(misses + _EXACT)

    def run(self, plan: Array, turn: int = 0) -> Found:
        """Improve on a plan. The state and the `turn` decide which manoeuvres are drawn."""
        fresh, nudges = bank(*plan.shape)
        first = zlib.crc32(self.state.tobytes(), turn) % (_BANK - _FRESH)
        fresh, nudges, plan = fresh[..., first:], nudges[..., first:], plan[..., None]
        # With no plan yet, standing still would draw the same manoeuvres at every step.
        plan = plan if plan.any() else _STIR * fresh[..., :1]
        plans = np.dstack([fresh[..., :_FRESH], plan, (plan + nudges[..., :_NUDGED]).clip(-1, 1)])
        path = self.motion.rolled(self.state, plans)
        scores, misses = self._scores(path, plans)
        best, tried = np.argsort(scores)[:_ELITE], []
        if self.left < 2 * self.steps and not self.retreats:
            tried = self._shots(plans, path, misses, best[0])
        count = _REFINED // (3 if tried else 1)
        refined = plans[..., np.resize(best, count)] + nudges[..., _NUDGED:][..., :count]
        plans = np.dstack([plans[..., best[:1]], *tried, refined.clip(-1, 1)])
        path = self.motion.rolled(self.state, plans)
        scores = self._scores(path, plans)[0]
        return Found(plans[..., (at := scores.argmin())], path[..., at], float(scores[at]))

    def _scores(self, path: Array, plans: Array) -> tuple[Array, Array]:
        """Return each plan's score, and its miss after each step."""
        aim, rows, times = self.aim, np.arange(plans.shape[2]), np.arange(self.steps, dtype=_f)
        going, prices = self.motion.hazards(path, plans)
        offsets = self.motion.offsets(path, aim.goal)
        misses = self.misses(self.left_to_make(offsets))
        gains = going * (self.price_of(misses[1:]) - self.price_of(misses[0]))
        if self.untested.any():
            rest = self.misses(offsets[1:] * self.untested) - _SETTLED
            prices = prices + _ENTRY * (aim.within(offsets[1:]) < _BESIDE) * rest.clip(min=0)
        # The route is dear to ask, so it is asked at three set times and at the closest approach.
        fixed = np.array([self.steps // 6, self.steps // 2, self.steps]) - 1
        closest = (gains + _HASTE * times[:, None]).argmin(axis=0)
        marks = np.vstack([fixed[:, None].repeat(len(rows), axis=1), closest])
        left = aim.to_go(path[marks + 1, :, rows].reshape(-1, len(aim.goal))).reshape(marks.shape)
        progress = going[marks, rows] * (left - self.left) * (not self.retreats)
        discounts = _DISCOUNT**times
        paid = (prices * discounts[:, None]).cumsum(axis=0)
        moments = progress + gains[marks, rows] + _HASTE * marks + paid[marks, rows]
        mean = discounts @ gains / discounts.sum()
        mean += discounts[fixed] @ progress[:-1] / discounts[fixed].sum()
        return moments.min(axis=0) + _MEAN * mean + paid[-1], misses[1:]

    def _shots(self, plans: Array, path: Array, misses: Array, best: int) -> list[Array]:
        """Bend the best plan, and the fresh ones that end up nearest, onto the goal."""
        late, found = self.steps // 2, []
        shots = np.append(best, np.argsort(misses[late:, :_FRESH].min(axis=0))[: _SHOTS - 1])
        times = np.append(misses[:, best].argmin(), late + misses[late:, shots[1:]].argmin(axis=0))
        plans, path = plans[..., shots], path[..., shots]
        for count in range(_CORRECTIONS):
            path = self.motion.rolled(self.state, plans) if count else path
            found.append(plans := self._corrected(plans, path, times))
        return found

    def _corrected(self, plans: Array, path: Array, times: Array) -> Array:
        """Take one damped Gauss-Newton step on each plan's miss at its own time."""
        (of_state, of_action), weights = self.motion.slopes(path, plans), self.aim.weights
        rows, named = np.arange(len(times)), np.flatnonzero(weights)
        effects = np.zeros((self.steps, len(rows), len(named), len(weights)), _f)
        effects[times, rows] = np.diag(weights)[named]
        for step in range(times.max(), 0, -1):
            effects[step - 1] += effects[step] @ of_state[step]
        slopes = (effects @ of_action).transpose(1, 2, 0, 3).reshape(len(rows), len(named), -1)
        offsets = self.motion.offsets(path[times + 1, :, rows].T, self.aim.goal)
        misses = (self.left_to_make(offsets).T * weights)[:, named, None]
        # An action at its limit has little room to give.
        given = slopes * (1.1 - np.square(plans)).reshape(-1, len(rows)).T[:, None]
        square = np.float64(given) @ slopes.swapaxes(1, 2)
        damping = _DAMPING * (0.1 + np.linalg.norm(misses, axis=1, keepdims=True))
        damping = damping + 1e-6 * np.abs(square).max(axis=(1, 2), keepdims=True)
        change = given.swapaxes(1, 2) @ np.linalg.solve(
            square + damping * np.eye(len(named)), misses
        )
        return (plans - change[..., 0].T.reshape(plans.shape)).clip(-1, 1).astype(_f)
