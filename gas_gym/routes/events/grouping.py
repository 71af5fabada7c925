"""Which columns make up each object, and a ψ that says where the objects and the body are."""

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.graph.graph import components
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.routes.events.events import Events, body_of, often_still
from gas_gym.utils.types import Floats, Indices, Mask

# Two columns are one object's if this share of the events that move the stiller move both.
_TOGETHER = 0.8
# In standard deviations: a column that moves further than this has been touched.
_STIRRED = 0.05
# A column goes with the objects if this share of its motion happens while they move.
_IN_STEP = 0.8
# A column counts this many times less, at most, for being narrower than another of its object.
_LIKE_SPREAD = 3
# In an object's usual moves: the usual distance between two of the body's poses.
_BODY_SIZE = 0.2


class LinearTDR(TDR):
    """Among objects ψ is no network: each axis is one input, scaled."""

    projection: Tensor
    unit: Tensor
    """The steps that an event usually takes, which is also the length of an object's usual move."""
    owners: Tensor
    """Each axis's object, or -1 for the body."""

    is_plain = False

    def __init__(self, encoding: Encoding, size: int, contacts: int) -> None:
        nn.Module.__init__(self)
        self.encoding, self.state_size, inputs = encoding, encoding.size, len(encoding.sources)
        self.size, self.contacts, self.spread = size, contacts, 1.0
        for name in ("shift", "scale", "step"):
            self.register_buffer(name, torch.ones(inputs))
        self.register_buffer("unit", torch.ones(()))
        self.register_buffer("projection", torch.zeros(inputs, size))
        self.register_buffer("owners", torch.zeros(size, dtype=torch.int64))

    def column_owners(self) -> Indices:
        """Return the object that each column of the state belongs to, or -1."""
        return self._by_column(self.owners.cpu().numpy(), -1)

    def column_scales(self, *, body: bool = False) -> Floats:
        """Return how many usual moves a unit of each column is."""
        scales = self.projection.sum(dim=0) / self.unit * (body | (self.owners >= 0))
        return self._by_column(scales.cpu().numpy(), 0)

    def _by_column(self, values: np.ndarray, blank: int) -> np.ndarray:
        columns = np.full(self.state_size, blank, values.dtype)
        columns[self.encoding.sources[self.projection.argmax(dim=0).cpu().numpy()]] = values
        for start in self.encoding.quaternions:
            columns[start : start + 4] = columns[start]
        return columns

    def forward(self, states: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
        return ((self.encoding(states) - self.shift) @ self.projection)[None]


def linear_tdr(
    events: Events,
    data: Trajectories,
    columns: InputStatistics,
    inputs: InputStatistics,
    encoding: Encoding,
    in_goals: Mask,
) -> LinearTDR:
    """`columns` measures the state as it is, and `inputs` as `encoding` gives it."""
    owners = _owners(events, data, columns, encoding, in_goals)
    # Inputs that are neither an object's nor the body's get no axis.
    others, spread = np.where(body_of(data, columns), -1, -2), inputs.spread.cpu().numpy()
    owners = np.where(spread > 0, np.where(owners >= 0, owners, others)[encoding.sources], -2)
    # An angle's cosine and sine must keep one scale.
    totals, counts = (np.bincount(encoding.sources, each) for each in (spread**2, spread > 0))
    scale = 1 / np.sqrt(totals / counts.clip(1))[encoding.sources].clip(1e-30)
    chosen = np.isin(np.arange(encoding.size), encoding.sources[owners >= 0])
    starts, ends, _ = stretches(Events.of(chosen, data, columns), data.episode_ends)
    steps = max(1, round(float(np.median(ends - starts))))
    first, last = (encoding(data.states[rows]).cpu().numpy() for rows in (starts, ends))
    for owner in np.unique(owners[owners >= 0]):
        # Columns of like spread are likely in one unit, and the narrower then matter less.
        plain = (owners == owner) & (np.arange(len(owners)) < encoding.size)
        scale[plain] = np.maximum(scale[plain].min(initial=np.inf), scale[plain] / _LIKE_SPREAD)
        sizes = np.linalg.norm(((last - first) * scale)[:, owners == owner], axis=1)
        usual = np.median(sizes[sizes >= 0.1 * sizes.max()])
        scale[owners == owner] /= usual or 1
    scale[owners == -1] *= _BODY_SIZE / np.sqrt(2 * max(1, np.sum(owners == -1)))
    varied = owners[~columns.two_valued.cpu().numpy()[encoding.sources]]
    # Objects that can lie anywhere come first, then switches, then the body.
    ranks = np.where(owners < 0, 2, ~np.isin(owners, varied))
    kept = np.flatnonzero(owners > -2)
    kept = kept[np.argsort(ranks[kept], kind="stable")]
    owners = owners[kept]
    owners[owners >= 0] = np.unique(owners[owners >= 0], return_inverse=True)[1]
    tdr = LinearTDR(encoding, len(kept), int(np.sum(ranks[kept] == 0))).to(data.states.device)
    tdr.owners.copy_(torch.from_numpy(owners))
    tdr.projection.copy_(torch.from_numpy(steps * np.diag(scale)[:, kept]))
    tdr.scale.copy_(tdr.projection[:, tdr.owners >= 0].sum(dim=1))
    tdr.shift.copy_(inputs.mean)
    tdr.step.copy_(inputs.step)
    tdr.unit.fill_(steps)
    return tdr


def stretches(events: Events, episode_ends: Indices) -> tuple[Indices, Indices, Mask]:
    """Cut the episodes at the rests. Returns the first rows, the last, and which end in a rest."""
    starts = np.union1d(events.stops, np.append(0, episode_ends[:-1]))
    last_rows = episode_ends[np.searchsorted(episode_ends, starts, "right")] - 1
    following = np.append(starts[1:], episode_ends[-1])
    return starts, np.minimum(following, last_rows), following <= last_rows


def are_demonstrations(events: Events, episode_ends: Indices) -> bool:
    """Return whether each episode takes all of the objects to one end, as a demonstration does."""
    starts, ends, _ = stretches(events, episode_ends)
    positions, firsts = events.positions, np.append(0, episode_ends[:-1])
    walked = np.add.reduceat(
        np.abs(positions[ends] - positions[starts]).sum(axis=1), np.searchsorted(starts, firsts)
    )
    gained = np.abs(positions[episode_ends - 1] - positions[firsts]).sum(axis=1)
    return bool(
        np.median(gained / walked.clip(1e-9)) > 0.5
        and _moved(positions, firsts, episode_ends - 1).mean() > 0.85
    )


def _moved(positions: Floats, starts: Indices, ends: Indices) -> Mask:
    """Return whether each column moves in each run of rows. The runs cover them all."""
    spans = np.maximum.reduceat(positions, starts) - np.minimum.reduceat(positions, starts)
    return np.maximum(spans, np.abs(positions[ends] - positions[starts])) > _STIRRED


def _owners(
    events: Events, data: Trajectories, inputs: InputStatistics, encoding: Encoding, in_goals: Mask
) -> Indices:
    """Return each column's object, or -1."""
    chosen = events.objects | _carried_along(events, data, inputs)
    varies = (inputs.spread > 0).cpu().numpy()
    for start in encoding.quaternions:
        parts = slice(start, start + 4)
        chosen[parts] = (chosen | ~varies)[parts].all() or (chosen & in_goals)[parts].any()
    columns = np.flatnonzero(chosen & varies)
    positions = (data.states[:, columns] * inputs.standardise[columns]).cpu().numpy()
    cuts = stretches(Events.of(chosen & varies, data, inputs), data.episode_ends)
    moved = _moved(positions, *cuts[:2]).astype(float)
    both = moved.T @ moved
    two_valued = inputs.two_valued.cpu().numpy()[columns]
    # Switches must always flip together, as a one-hot pair does. A companion joins one object only.
    fewer, more = (
        pick.outer(both.diagonal(), both.diagonal()) for pick in (np.minimum, np.maximum)
    )
    is_core = events.objects[columns]
    needed = np.where(
        two_valued, more, _TOGETHER * np.where(is_core & is_core[:, None], fewer, more)
    )
    alike = (both >= needed) & (fewer > 0)
    alike &= two_valued == two_valued[:, None]
    alike |= are_demonstrations(events, data.episode_ends)
    owners = np.full(len(chosen), -1)
    owners[columns] = components(len(columns), np.argwhere(alike))
    for start in encoding.quaternions:
        owners[start : start + 4] = owners[start : start + 4].max()
    for owner in np.unique(owners[owners >= 0]):
        own = owners == owner
        # Nobody will say where the rest of a partial goal's object should go.
        owners[own & ~in_goals & (own & in_goals).any()] = -1
        owners[own & ~(own & events.objects).any()] = -1
    return owners


def _carried_along(events: Events, data: Trajectories, inputs: InputStatistics) -> Mask:
    """Find columns such as a cube's height, which moves with it but mostly ends as it began."""
    rows = evenly(data.rows, 50_000)
    steps = ((data.states[rows + 1] - data.states[rows]) * inputs.per_step).square().cpu().numpy()
    moving = steps[:, events.objects].sum(axis=1) > 1e-4
    in_step = steps[moving].sum(axis=0) > _IN_STEP * steps.sum(axis=0)
    returns = ~events.candidates & (inputs.memory(inputs.lagged_step) > 0.7).cpu().numpy()
    return in_step & returns & often_still(data, inputs)
