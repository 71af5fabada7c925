"""What the actor is taught to head for among objects: their next rest."""

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.neighbours import leader_labels
from gas_gym.data.sampling import Trajectories, uniform
from gas_gym.networks.tdr import TDR
from gas_gym.objects.events import Events
from gas_gym.torch_utils import on_device
from gas_gym.utils.types import Floats

_VARIANTS = 8


class EventSubgoals:
    """The objects' next rest, as the planner will ask for it."""

    def __init__(
        self, data: Trajectories, embeddings: Floats, events: Events, tdr: TDR, horizon: float
    ) -> None:
        def tensor(array: np.ndarray) -> Tensor:
            return on_device(array, data.states.device)

        self.embeddings, self.stops = tensor(embeddings), tensor(events.stops)
        self.departures = tensor(events.departures)
        self.last_rows = data.last_rows
        self.usual_rest = float(np.median((events.departures - events.stops)[events.origins]))
        self.targets = tensor(_variants(data, embeddings, events, tdr, horizon))

    def _around(self, rows: Tensor, ahead: int) -> Tensor:
        """Return the rest that began last, or the one so many `ahead` if the episode has it."""
        latest = (torch.searchsorted(self.stops, rows, right=True) - 1).clamp_min(0)
        last = torch.searchsorted(self.stops, self.last_rows[rows], right=True) - 1
        return torch.minimum(latest + ahead, last.clamp_min(0))

    def speeds(self, rows: Tensor) -> Tensor:
        latest, upcoming = self._around(rows, 0), self._around(rows, 1)
        # Long before an event, the body is busy with something that came to nothing.
        wait = (self.departures[latest] - rows).clamp_min(self.usual_rest)
        return torch.where(self.stops[upcoming] > rows, (self.usual_rest / wait).sqrt(), 1e-3)

    def draw_targets(
        self, rows: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        always = torch.ones_like(rows, dtype=torch.bool)
        return torch.maximum(self.stops[self._around(rows, 1)], rows), always[..., None], ~always

    def draw_moves(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        here = self.embeddings[rows]
        latest, upcoming, after = (self._around(rows, ahead) for ahead in range(3))
        done, left = ((self.targets[rest, 0] - here).norm(dim=-1) for rest in (latest, upcoming))
        # Past halfway the planner counts an event as done, and asks for the next if there is one.
        onward = (left < done) & (uniform(rows.shape, generator) < 0.5)
        variants = (uniform(rows.shape, generator) * _VARIANTS).long()
        return self.targets[torch.where(onward, after, upcoming), variants] - here


def _variants(
    data: Trajectories, embeddings: Floats, events: Events, tdr: TDR, horizon: float
) -> Floats:
    """Return ψ of each rest, then of copies in which the objects that had not moved are shifted.

    A node is the mean of similar rests, so it differs a little from the state in every object.
    The policy must learn to act on the main difference alone.
    """
    random, stops = np.random.default_rng(0), events.stops
    states = data.states[stops].cpu().numpy()
    change = np.abs(np.diff(events.positions[stops], axis=0, prepend=np.float32(0)))
    unmoved = np.zeros(states.shape, bool)
    unmoved[:, events.objects] = change < 0.05 * change.max(axis=1, keepdims=True)
    labels = leader_labels(embeddings[stops], horizon / 2, len(stops))
    order, sizes = np.argsort(labels, kind="stable"), np.bincount(labels)
    variants = []
    for share in np.linspace(0, 1, _VARIANTS, dtype=np.float32):
        mates = order[(sizes.cumsum() - sizes)[labels] + random.integers(sizes[labels])]
        variants.append(tdr.embed(states + share * unmoved * (states[mates] - states)))
    return np.stack(variants, axis=1)
