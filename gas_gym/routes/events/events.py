"""Data in which a body, such as an arm, moves objects that otherwise lie still.

Every pose of the body with every arrangement of the objects is more than a graph can cover. So ψ
sees the objects alone, a node is an arrangement at rest, and an edge is an event: all that happens
between one rest and the next. Bringing the body to an object is left to the policy.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch

from gas_gym._kernels.distance import distances
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.errors import TooLittleDataError
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.utils.types import Floats, Indices, Mask

# A rest lasts at least this many steps.
_REST = 8
# A rest this short beside the usual one is a pause within an event.
_PAUSE = 0.5
# A change this small beside the usual event is a nudge.
_NUDGE = 0.15
# An input drifts if events change it by under this share of what drawing it afresh would.
_DRIFT = 0.5
_AFFORDABLE_BODY_INPUTS = 4
_MOST_SETTINGS = 32
_FEWEST_EVENTS = 20
_FEWEST_ARRANGEMENTS = 6
_LONGEST_MEAN_EVENT = 400
# The actions drive an input directly if they explain this share of its steps.
_DRIVEN = 0.9
_FIRST_STEPS = 3


def _changes(data: Trajectories, inputs: InputStatistics, lag: int) -> Floats:
    rows = evenly(data.rows, 50_000)
    change = data.states[data.later(rows, lag)] - data.states[rows]
    return (change * inputs.standardise).cpu().numpy()


def often_still(data: Trajectories, inputs: InputStatistics) -> Mask:
    change = _changes(data, inputs, _REST)
    return (np.abs(change) < 0.02 * np.sqrt(np.square(change).mean(axis=0))).mean(axis=0) > 0.25


def _wait_to_be_moved(data: Trajectories, inputs: InputStatistics) -> Mask:
    """Return which inputs lie still as an episode begins, and often end it elsewhere.

    A short demonstration may end as soon as its object has moved, or hold it nearly throughout.
    """
    firsts = torch.from_numpy(np.append(0, data.episode_ends[:-1])).to(data.states.device)
    early, whole = (
        ((data.states[rows] - data.states[firsts]).abs() * inputs.standardise).cpu().numpy()
        for rows in (data.later(firsts, _FIRST_STEPS), data.last_rows[firsts])
    )
    usual = np.sqrt(np.square(_changes(data, inputs, _FIRST_STEPS)).mean(axis=0))
    waits = (early < 0.02 * usual).mean(axis=0) > 0.8
    # A robot that waits for its driver is another matter.
    is_busy = np.median(early.sum(axis=1)) > 0.25 * usual.sum()
    return waits & (np.quantile(whole, 0.75, axis=0) > 0.5) & is_busy


def _stays_put(data: Trajectories, inputs: InputStatistics) -> Mask:
    lasts = 1 - np.square(_changes(data, inputs, 2 * _REST)).mean(axis=0) / 2
    return lasts > np.where(inputs.two_valued.cpu().numpy(), 0.2, 0.4)


def _explained(data: Trajectories, inputs: InputStatistics, among: Mask) -> Floats:
    """Return the share of each input's steps that the actions explain, then that of their speed."""
    rows, columns = evenly(data.rows, 10_000), np.flatnonzero(among)
    if not data.actions.is_floating_point():
        return np.zeros(len(columns) + 1, np.float32)
    here, there = (
        ((data.states[each] - inputs.mean) * inputs.standardise).cpu().numpy()
        for each in (rows, rows + 1)
    )
    actions, steps = data.actions[rows].cpu().numpy(), there - here
    fits = [(steps[:, column], here[:, column]) for column in columns]
    fits.append((np.linalg.norm(steps[:, columns], axis=1), np.abs(actions)))
    shares = []
    for step, more in fits:
        terms = np.column_stack([actions, more, np.ones(len(rows))])
        errors = step - terms @ np.linalg.lstsq(terms, step)[0]
        shares.append(1 - errors.var() / max(step.var(), 1e-30))
    return np.array(shares, np.float32)


def body_of(data: Trajectories, inputs: InputStatistics) -> Mask:
    """Return the inputs that keep moving, and say where the body is."""
    return inputs.slow().cpu().numpy() & ~often_still(data, inputs)


@dataclass(frozen=True)
class Events:
    """The objects' rests, in order. An event leads from each to the next of its episode."""

    objects: Mask
    """Which inputs."""
    positions: Floats
    """Those inputs in every row, standardised."""
    stops: Indices
    """The first row of each rest."""
    departures: Indices
    """The last row of each rest."""
    episode_ends: Indices
    """Counted in rests."""
    candidates: Mask
    """The objects' inputs with those that only drift."""

    @classmethod
    def find(cls, data: Trajectories, inputs: InputStatistics, goal_columns: Mask) -> "Events":
        """Find the objects and their rests. What a partial goal holds is never a by-product."""
        candidates = often_still(data, inputs) & _stays_put(data, inputs)
        # A contact sensor waits too, so ask this only of a goal's columns, or as a last resort.
        asked = goal_columns.any(axis=0) | ~candidates.any()
        candidates |= asked & _wait_to_be_moved(data, inputs)
        candidates[candidates] = _explained(data, inputs, candidates)[:-1] <= _DRIVEN
        objects, wanted = candidates.copy(), goal_columns[:, candidates].any(axis=0)
        objects[candidates] = wanted | ~cls.of(candidates, data, inputs)._by_products()
        return replace(cls.of(objects, data, inputs), candidates=candidates)

    def _by_products(self) -> Mask:
        """Return which inputs only drift while others are being set, as a carried cube turns."""
        before, after = (self.positions[self.stops[self.origins + ahead]].T for ahead in (0, 1))
        moved, random = np.abs(after - before) > 0.1, np.random.default_rng(0)
        drifts = np.zeros(len(moved), bool)
        for column in np.flatnonzero(moved.any(axis=1)):
            start, end = before[column, moved[column]], after[column, moved[column]]
            afresh = np.abs(end - random.permutation(start)).mean()
            drifts[column] = np.median(np.abs(end - start)) < _DRIFT * afresh
        return drifts & (moved[:, moved[~drifts].any(axis=0)].sum(axis=1) > moved.sum(axis=1) / 2)

    @classmethod
    def of(cls, objects: Mask, data: Trajectories, inputs: InputStatistics) -> "Events":
        columns = np.flatnonzero(objects).tolist()
        positions = data.states[:, columns].mul_(inputs.standardise[columns]).cpu().numpy()
        last_rows = data.last_rows.cpu().numpy()
        rows = np.flatnonzero(np.arange(len(positions)) + _REST <= last_rows)
        change = distances(positions, rows, rows + _REST)
        still = rows[change < 0.1 * np.sqrt(np.square(change).sum() / max(len(rows), 1))]
        stops = still[np.diff(still, prepend=-2) > 1]
        departures = still[np.diff(still, append=len(positions) + 1) > 1] + _REST
        if len(stops):
            lasting = departures - stops >= _PAUSE * np.median(departures - stops)
            stops, departures = stops[lasting], departures[lasting]
        sizes = np.linalg.norm(np.diff(positions[stops], axis=0), axis=1)
        within = np.diff(last_rows[stops]) == 0
        new = np.ones(len(stops), bool)
        if within.any():
            new[1:] = ~within | (sizes > _NUDGE * np.median(sizes[within]))
        stops, departures = stops[new], departures[np.roll(new, -1)]
        ends = np.unique(np.searchsorted(stops, data.episode_ends))
        return cls(objects, positions, stops, departures, ends[ends > 0], objects)

    @property
    def origins(self) -> Indices:
        """The rests that an event follows."""
        return np.delete(np.arange(len(self.stops)), self.episode_ends - 1)

    @property
    def steps(self) -> int:
        """The usual time from one rest to the next."""
        return round(float(np.median(np.diff(self.stops)[self.origins])))

    def outweigh_body(
        self, data: Trajectories, inputs: InputStatistics, goal_columns: Mask, *, chunks: bool
    ) -> bool:
        """Return whether the data is about its objects, and they and the body too much to map."""
        # Things that slide have more places than a graph can hold, even beside a small body.
        slides = chunks and any(len(np.unique(each)) > _MOST_SETTINGS for each in self.positions.T)
        named, ends = (goal_columns & self.objects).any(axis=1), data.episode_ends - 1
        body = body_of(data, inputs) & ~self.candidates
        # A robot also lies still while it waits or turns on the spot, or along a wall in one axis.
        slides = slides and _explained(data, inputs, self.candidates)[-1] <= _DRIVEN
        slides = slides and not (goal_columns & body).any()
        events = len(self.origins) + np.sum(~np.isin(ends, self.departures))
        arrangements = np.unique(self.positions[np.append(self.stops, ends)].round(), axis=0)
        return bool(
            body.sum() > (0 if slides else _AFFORDABLE_BODY_INPUTS)
            and events >= max(_FEWEST_EVENTS, len(data.states) / _LONGEST_MEAN_EVENT)
            # A gripper that is open or shut also rests, but the data is not about that.
            and len(arrangements) >= (2 if slides and named.any() else _FEWEST_ARRANGEMENTS)
            and (named.all() or (chunks and named.any()))
        )

    def required(self, *, finished: bool = True) -> "Events":
        """Raise if there is no event. One that its episode cuts short will do unless `finished`."""
        if not len(self.origins if finished else self.stops):
            raise TooLittleDataError(
                "inputs='objects' needs inputs that lie still for at least "
                f"{_REST} steps between moves, and the data has none. Leave inputs unset."
            )
        return self

    def retimed(self, data: Trajectories, held_out: float) -> Trajectories:
        """Return the trajectories with no rests, and each event spread evenly over `steps` rows.

        A button flips in one step, after many spent reaching for it. This charges those to it.
        """
        steps = np.arange(len(self.positions))
        moves = distances(self.positions, steps[:-1], steps[1:]).astype(np.float64)
        walked = np.concatenate([[0], np.cumsum(moves + 1e-9)])
        counts = np.ones(len(self.stops), np.int64)
        counts[self.origins] = self.steps
        rests = np.repeat(np.arange(len(self.stops)), counts)
        shares = (np.arange(len(rests)) - (counts.cumsum() - counts)[rests]) / self.steps
        wanted = np.interp(rests + shares, np.arange(len(self.stops)), walked[self.stops])
        times = torch.from_numpy(np.interp(wanted, walked, steps))
        rows = times.long().to(data.states.device)
        states, between = data.states[rows], times.frac().to(data.states)[:, None]
        for block, own, share in zip(
            *(x.split(8192) for x in (states, rows, between)), strict=True
        ):
            block.lerp_(data.states[data.later(own, 1)], share)
        return Trajectories.split(
            states.cpu().numpy(),
            data.actions[rows].cpu().numpy(),
            counts.cumsum()[self.episode_ends - 1],
            held_out,
            data.states.device,
        )
