"""From recorded events to what each kind of event changes."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.neighbours import leader_labels
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.routes.events.arrangements import by_object
from gas_gym.routes.events.events import Events
from gas_gym.routes.events.grouping import LinearTDR
from gas_gym.routes.events.segments import NUDGE, EventTargets
from gas_gym.routes.events.successors import Successors
from gas_gym.torch_utils import seeded
from gas_gym.utils.types import Floats, Indices, Mask

_SAMPLED_EVENTS = 16_384
_POSES = 16
_PER_EVENT = "before", "after", "durations"
# A kind with under this share of each of its objects' events is an accident, such as a bump.
_RARE = 0.1
# In an object's usual moves: how far apart the places lie at which a plan may leave it.
_PLACES_APART = 0.35
# For play, and for demonstrations.
_MOST_PLACES = 10, 64
_MOST_IDLE_EVENTS = 8


class Sample(NamedTuple):
    """Recorded events, each from some row on its way."""

    before: Floats
    after: Floats
    durations: Floats
    poses: Floats
    patience: Floats
    nearly: Floats
    demonstrations: Floats

    @classmethod
    def of(
        cls, data: Trajectories, targets: EventTargets, events: Events, owners: Indices
    ) -> "Sample":
        segments, columns = targets.segments, np.flatnonzero(owners >= 0)
        drawn = evenly(data.rows[targets.is_event[targets.own[data.rows]]], _SAMPLED_EVENTS)
        rows, ends, own = (
            each.cpu().numpy()
            for each in (drawn, *targets.draw_events(drawn, seeded(0, device=drawn.device)))
        )
        before, after = (data.states[each][:, columns].cpu().numpy() for each in (rows, ends))
        after = np.where(segments.moved[own][:, owners[columns]], after, before)
        durations = ends - (rows if segments.are_demonstrations else segments.starts[own])
        middles = evenly(torch.from_numpy((events.stops + events.departures) // 2), _POSES)
        patience = 1.25 * np.quantile((segments.ends - segments.starts)[segments.is_event], 0.9)
        nearly = np.full(segments.sizes.shape[1], NUDGE)
        for owner, sizes in enumerate(segments.sizes.T):
            if sizes.any() and not segments.are_demonstrations:
                nearly[owner] = max(NUDGE, np.quantile(sizes[sizes > 0], 0.1) / 2)
        parts = (
            before,
            after,
            durations,
            data.states[middles].cpu(),
            patience,
            nearly,
            segments.are_demonstrations,
        )
        return cls._make(np.asarray(part, np.float32) for part in parts)

    @classmethod
    def kept_in(cls, successors: Successors) -> "Sample":
        return cls(*(getattr(successors, name).cpu().numpy() for name in cls._fields))

    def joined(self, other: "Sample") -> "Sample":
        """Add another's events, thinning them all once there are very many."""
        both = {
            name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in _PER_EVENT
        }
        whole = self._replace(**both)
        return whole.take(slice(None, None, 1 + len(whole.before) // (4 * _SAMPLED_EVENTS)))

    def take(self, events: Mask | slice) -> "Sample":
        return self._replace(**{name: getattr(self, name)[events] for name in _PER_EVENT})


def as_states(values: Floats, poses: Floats, owners: Indices) -> Floats:
    """Return whole states, given the objects' columns."""
    states = poses[:1].repeat(len(values), axis=0)
    states[:, owners >= 0] = values
    return states


def derive_arrays(sample: Sample, tdr: LinearTDR) -> dict[str, Tensor]:
    """Return the arrays of `Successors`."""
    owners, axes = tdr.column_owners(), tdr.owners.cpu().numpy()
    before, after = (
        as_states(each, sample.poses, owners) for each in (sample.before, sample.after)
    )
    start, end = (tdr.embed(each) / float(tdr.unit) for each in (before, after))
    sizes = by_object(end - start, axes)
    switches = ~np.isin(np.arange(axes.max() + 1), axes[: tdr.contacts])
    kinds, labels, counts = np.unique(sizes > 0, axis=0, return_inverse=True, return_counts=True)
    labels = labels.ravel()
    common = (kinds & (counts[:, None] >= _RARE * (counts @ kinds))).sum(axis=1) > 0
    low, high = np.minimum(before, after).min(axis=0), np.maximum(before, after).max(axis=0)
    angles = list(tdr.encoding.angles)

    # The first template changes nothing.
    nothing = np.zeros(len(owners))
    templates: list[tuple[Any, ...]] = [
        (nothing + 1, nothing, nothing, np.zeros(len(switches)), np.zeros(2))
    ]
    usual = common[labels]
    for kind in np.flatnonzero(common):
        rows, columns = np.flatnonzero(labels == kind), kinds[kind][owners] & (owners >= 0)
        flipped = columns & switches[owners]
        placed, keeps = columns & ~flipped, 1 - columns - 1.0 * flipped
        pace = np.array([np.median(sample.durations[rows]), 0])
        if sample.demonstrations:
            terms = np.column_stack([np.ones(len(rows)), sizes[rows].max(axis=1)])
            pace = np.linalg.lstsq(terms, sample.durations[rows])[0]
        templates.append((keeps, placed, flipped * (low + high), kinds[kind], pace))
        if placed.any():
            places = end[rows][:, (kinds[kind] & ~switches)[axes] & (axes >= 0)]
            groups = _common_places(places)
            if np.sum(kinds[kind] & ~switches) > 1:
                # Objects that go together do so in a few ways. Otherwise, one has been knocked.
                usual[np.delete(rows, np.concatenate(groups))] = False
            for row in rows[_far_apart(places, groups, _MOST_PLACES[bool(sample.demonstrations)])]:
                adds = np.where(placed, after[row], flipped * (low + high))
                templates.append((keeps, nothing, adds, kinds[kind], pace))
    # An angle may be given in any turn.
    low[angles], high[angles] = -1e30, 1e30
    arrays: dict[str, Any] = dict(
        zip(("keeps", "takes", "adds", "moved", "pace"), zip(*templates, strict=True), strict=True)
    )
    arrays |= sample.take(usual)._asdict()
    arrays |= {"low": low, "high": high, "switches": switches}
    arrays |= {"twins": _twins(owners, switches, (after - before).std(axis=0))}
    arrays |= _parity(np.unique(kinds[common] & switches, axis=0))
    return {name: torch.tensor(np.array(array, np.float32)) for name, array in arrays.items()}


def _common_places(places: Floats) -> list[Indices]:
    """Group the places, and return each group that is no rarity, the largest first."""
    labels = leader_labels(np.ascontiguousarray(places), _PLACES_APART, len(places))
    counts = np.bincount(labels)
    common = np.argsort(-counts, kind="stable")[: np.sum(counts >= counts.mean() / 2)]
    return [np.flatnonzero(labels == group) for group in common]


def _far_apart(places: Floats, groups: list[Indices], most: int) -> Indices:
    """Return the middle one of each of some groups, which lie as far apart as can be."""
    rows = np.array(
        [
            own[np.square(places[own] - np.median(places[own], axis=0)).sum(axis=1).argmin()]
            for own in groups
        ]
    )
    chosen, gaps = [], np.full(len(rows), np.inf)
    for _ in range(min(most, len(rows))):
        chosen.append(rows[gaps.argmax()])
        gaps = np.minimum(gaps, np.square(places[rows] - places[chosen[-1]]).sum(axis=1))
    return np.array(chosen)


def twin_columns(owners: Indices, switches: Mask) -> list[tuple[Indices, Indices]]:
    """Return the columns of each two objects of one form."""
    objects = [np.flatnonzero(owners == owner) for owner in np.flatnonzero(~switches)]
    return [pair for pair in itertools.combinations(objects, 2) if len(pair[0]) == len(pair[1]) > 1]


def _twins(owners: Indices, switches: Mask, spreads: Floats) -> Floats:
    """One cube can stand on another, or in its way, wherever the two are."""
    offsets, ones = [np.zeros(len(owners))], np.eye(len(owners))
    for first, second in twin_columns(owners, switches):
        offsets += list(
            (ones[first] - ones[second]) / (spreads[first] + spreads[second]).clip(1e-9)[:, None]
        )
    return np.array(offsets, np.float32).T


def _parity(flips: Mask) -> dict[str, np.ndarray]:
    """Solve for any wanted flips at once, by Gauss-Jordan elimination modulo 2."""
    events, size = flips.shape
    table = np.hstack([flips, np.eye(events, dtype=bool)])
    pivots: list[int] = []
    for column in range(size):
        rank = len(pivots)
        if table[rank:, column].any():
            row = rank + int(table[rank:, column].argmax())
            table[[rank, row]] = table[[row, rank]]
            table[table[:, column] & (np.arange(events) != rank)] ^= table[rank]
            pivots.append(column)
    reduced = np.zeros((size, size + events), bool)
    reduced[pivots] = table[: len(pivots)]
    spare = table[len(pivots) :, size:][:_MOST_IDLE_EVENTS]
    choices = np.arange(2 ** len(spare))[:, None] >> np.arange(len(spare)) & 1
    checks = reduced[:, :size] ^ np.eye(size, dtype=bool)
    return {"presses": reduced[:, size:], "checks": checks, "idle": choices @ spare % 2}
