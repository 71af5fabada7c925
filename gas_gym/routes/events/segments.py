"""The data cut into events, and what the actor and the search are taught with each row."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.sampling import Trajectories, geometric, uniform
from gas_gym.errors import TooLittleDataError
from gas_gym.routes.events.arrangements import by_object
from gas_gym.routes.events.events import Events
from gas_gym.routes.events.grouping import are_demonstrations, stretches
from gas_gym.torch_utils import on_device
from gas_gym.utils.types import Floats, Indices, Mask

# In an object's usual moves: a smaller change is a nudge.
NUDGE = 0.15
# Of a demonstration's rows, those that head for some row before its end.
_ON_THE_WAY = 0.75
# Of the rows at rest, those that head for a pose of the body.
_POSE_SHARE = 0.15
_POSE_DISCOUNT = 0.93


@dataclass(frozen=True)
class Segments:
    """Runs of rows that cover the data. Each ends with one event, or has none."""

    starts: Indices
    ends: Indices
    sizes: Floats
    """How far each object goes, in its usual moves: 0 for one that takes no part."""
    are_demonstrations: bool
    """Whether each is a whole episode, so that any row on its way would do as its end."""

    @classmethod
    def of(
        cls, events: Events, units: Floats, owners: Indices, episode_ends: Indices
    ) -> "Segments":
        """`units` is ψ of every row, in the objects' usual moves."""
        if not owners.max() and are_demonstrations(events, episode_ends):
            firsts = np.append(0, episode_ends[:-1])
            return cls(firsts, episode_ends - 1, np.ones((len(firsts), 1), np.float32), True)
        starts, ends, finished = stretches(events, episode_ends)
        sizes = by_object(units[ends] - units[starts], owners)
        moved = sizes > np.minimum(NUDGE, sizes.max(axis=1, keepdims=True) / 2)
        return cls(starts, ends, sizes * (moved & finished[:, None]), False)

    @property
    def moved(self) -> Mask:
        return self.sizes > 0

    @property
    def is_event(self) -> Mask:
        return self.sizes.sum(axis=1) > 0


class EventTargets:
    """For most rows, where their event leaves its objects. For some, a pose of the body."""

    def __init__(
        self,
        data: Trajectories,
        embeddings: Floats,
        owners: Indices,
        events: Events,
        unit: float,
    ) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return on_device(array, data.states.device)

        segments = Segments.of(events, embeddings / unit, owners, data.episode_ends)
        rows, is_event = np.arange(len(embeddings)), segments.is_event
        own = np.searchsorted(segments.starts, rows, "right") - 1
        self.segments, self.embeddings, self.own = segments, tensor(embeddings), tensor(own)
        self.ends = tensor(segments.ends)
        self.is_event = tensor(is_event)
        self.axes, self.body = tensor(segments.moved[:, owners] & (owners >= 0)), tensor(owners < 0)
        # The planner asks for the next event a little before this one is over.
        left = by_object(embeddings[segments.ends[own]] - embeddings, owners).max(axis=1) / unit
        has_next = np.append((segments.ends[:-1] == segments.starts[1:]) & is_event[1:], False)
        self.may_go_on = tensor(
            (left < 2 * NUDGE) & has_next[own] & (segments.ends[own] - rows < 8)
        )
        rest = (np.searchsorted(events.stops, rows, "right") - 1).clip(0)
        resting = (events.stops[rest] <= rows) & (rows < events.departures[rest])
        self.departures = tensor(np.where(resting, events.departures[rest], rows))
        if not is_event.any():
            raise TooLittleDataError(
                "No object in the data is moved from one rest to another, so there is no event to "
                "learn. Record longer episodes, or use inputs='slow'."
            )
        # Long before an event, the body is busy with something that came to nothing.
        durations = (segments.ends - segments.starts)[is_event]
        brisk = segments.are_demonstrations | (
            segments.ends[own] - rows <= np.quantile(durations, 0.9)
        )
        self._speeds = tensor(
            np.where(is_event[own] & brisk, 1, 0.5 * (is_event[own] | resting)).astype(np.float32)
        )
        steps = by_object(np.diff(embeddings, axis=0), owners).max(axis=1)
        motions = np.append(np.flatnonzero(steps > 0.1 * steps.mean()) + 1, len(rows))
        self.next_motions = tensor(motions[np.searchsorted(motions, rows, "right")])

    def speeds(self, rows: Tensor) -> Tensor:
        return self._speeds[rows]

    def draw_events(self, rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return the row that each heads for, and its segment."""
        own = self.own[rows] + (self.may_go_on[rows] & (uniform(rows.shape, generator) < 0.5))
        ends = self.ends[own]
        if not self.segments.are_demonstrations:
            return ends, own
        first = torch.minimum(self.next_motions[rows], ends)
        share = (uniform(rows.shape, generator) / _ON_THE_WAY).clamp_max(1)
        return first + (share * (ends - first)).round().long(), own

    def draw_targets(
        self, rows: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        targets, own = self.draw_events(rows, generator)
        departures = self.departures[rows]
        chosen = (departures > rows) & (uniform(rows.shape, generator) < _POSE_SHARE)
        poses = chosen | ~self.is_event[own]
        later = torch.minimum(
            rows + geometric(_POSE_DISCOUNT, rows.shape, generator) - 1, departures
        )
        axes = torch.where(poses[..., None], self.body, self.axes[own])
        return torch.where(poses, later, targets), axes, poses

    def draw_moves(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        targets, axes, _ = self.draw_targets(rows, generator)
        return (self.embeddings[targets] - self.embeddings[rows]) * axes
