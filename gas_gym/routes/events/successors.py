"""What can happen next in any arrangement, even one that the data never shows.

A template proposes an event: it flips some switches, or puts some objects where the goal wants them
or where the data has left them. A precondition model, which has learned to tell recorded events
from proposed ones, then prices those that do not happen in such an arrangement.
"""

from collections.abc import Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.networks.bridge import Bridge
from gas_gym.networks.mlp import StackedMLP
from gas_gym.routes.events.arrangements import IN_PLACE, MOST_UNCERTAINTY, Arrangements
from gas_gym.routes.events.grouping import LinearTDR

# The precondition model's log odds at which uncertainty begins, and at which it is complete.
_PLAUSIBLE, _UNHEARD_OF = -3.0, -5.5
_PARKING = 0.3
_PRECONDITION_WIDTH = 128

ARRAYS = (
    *("before", "after", "durations", "poses", "low", "high"),
    *("patience", "nearly", "demonstrations", "twins"),
    *("keeps", "takes", "adds", "moved", "pace", "switches", "presses", "checks", "idle"),
)


class Successors(nn.Module):
    """Its arrays are named in `ARRAYS`. `templates.py` derives them."""

    before: Tensor
    """With `after` and `durations`, a sample of the events. It holds the objects' columns."""
    after: Tensor
    durations: Tensor
    poses: Tensor
    """States in which the body is between events."""
    low: Tensor
    """With `high`, the range of each column of the objects."""
    high: Tensor
    patience: Tensor
    """The steps for which the objects may come no nearer before an attempt has failed."""
    nearly: Tensor
    """For each object, a gap that is well below what the data moves it by."""
    demonstrations: Tensor
    twins: Tensor
    """Maps a state to the offsets between objects of one form, such as two cubes."""
    keeps: Tensor
    """A template's successor is `keeps * state + takes * goal + adds`."""
    takes: Tensor
    adds: Tensor
    moved: Tensor
    """The objects that each template moves."""
    pace: Tensor
    """Each template's steps: a constant, and so many for each usual move."""
    switches: Tensor
    """The objects that have two values."""
    presses: Tensor
    """Modulo 2, maps the switches to flip to the events that do it, if `checks` maps them to 0."""
    checks: Tensor
    idle: Tensor
    """The sets of events that together flip nothing."""
    by_axis: Tensor
    """Whether each axis of ψ is each object's."""
    by_column: Tensor

    def __init__(
        self,
        tdr: LinearTDR,
        arrays: Mapping[str, Tensor],
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self.tdr = tdr
        for name in ARRAYS:
            self.register_buffer(name, arrays[name])
        self.axes = int((tdr.owners >= 0).sum())
        """How many of ψ's axes are the objects'. They come first."""
        self.owners = tdr.column_owners()
        self.is_body = (self.owners < 0) & (tdr.column_scales(body=True) > 0)
        objects = np.arange(self.owners.max() + 1)
        for name, owners in (
            ("by_axis", tdr.owners[: self.axes].cpu().numpy()),
            ("by_column", self.owners),
        ):
            members = torch.from_numpy(np.float32(owners[:, None] == objects))
            self.register_buffer(name, members, persistent=False)
        sizes = [
            4 * self.axes + 4 * self.twins.shape[1],
            _PRECONDITION_WIDTH,
            _PRECONDITION_WIDTH,
            1,
        ]
        self.network = StackedMLP(1, sizes, generator, layer_norm=False, last_scale=0.01)

    def units(self, states: Tensor) -> Tensor:
        return self.tdr(states)[0, :, : self.axes] / self.tdr.unit

    def gaps(self, first: Tensor, second: Tensor) -> Tensor:
        """Return how far each object lies from its place in `second`, given the `units` of both."""
        return ((second - first).square() @ self.by_axis).sqrt()

    def log_odds(self, before: Tensor, after: Tensor, start: Tensor, end: Tensor) -> Tensor:
        """Judge events, given as states and as their `units`."""
        sizes, offsets = (
            (end - start).abs(),
            torch.cat([before @ self.twins, after @ self.twins], 1),
        )
        nearness = (offsets.abs() * 20).log1p()
        parts = (
            2 * start,
            2 * end,
            2 * sizes,
            (sizes * 5).log1p(),
            nearness,
            offsets.sign() * nearness,
        )
        return self.network(torch.cat(parts, dim=1))[0, :, 0]

    def wanted(self, states: Tensor, goals: Tensor) -> Tensor:
        """Return the states with their objects as the goals have them. NaN leaves a column free."""
        chosen = ~goals.isnan() & (self.by_column.sum(dim=1) > 0)
        return torch.where(chosen, goals.nan_to_num().clamp(self.low, self.high), states)

    def unmet(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.gaps(self.units(states), self.units(self.wanted(states, goals)))

    def eased(self, states: Tensor, goals: Tensor) -> Tensor:
        """Return goals that leave what is nearly in place as it is, until all else is done."""
        gaps = self.unmet(states, goals)
        stays = (gaps <= self.nearly) & (gaps > self.nearly).any(dim=1, keepdim=True)
        return torch.where((stays.float() @ self.by_column.T > 0) & ~goals.isnan(), states, goals)

    def events_left(self, gaps: Tensor, is_whole: Tensor) -> Tensor:
        """Estimate the events to the goal, as if any could happen at any time.

        Flips can then be made in any order, so the fewest is a sum modulo 2. It needs a goal that
        `is_whole`: one that names every switch.
        """
        unmet = (gaps > IN_PLACE).float() * self.moved.amax(dim=0)
        flips = unmet * self.switches
        presses = (flips @ self.presses) % 2
        fewest = (presses.sum(1, keepdim=True) + self.idle.sum(1) - 2 * presses @ self.idle.T).amin(
            1
        )
        is_solved = is_whole & (((flips @ self.checks) % 2).sum(dim=1) == 0)
        at_once = (self.moved * self.switches).sum(dim=1).amax(dim=0).clamp_min(1)
        rough = (flips.sum(dim=1) / at_once).ceil()
        return (unmet - flips).sum(dim=1) + torch.where(is_solved, fewest, rough)

    def is_whole(self, goals: Tensor) -> Tensor:
        return ((goals.isnan().float() @ self.by_column) * self.switches).sum(dim=1) == 0

    def forward(self, states: Tensor, goals: Tensor) -> Tensor:
        """Return (batch, templates, columns + 3). The first template gives the state itself.

        A successor's columns are followed by its cost, the events left, and its gap to the goal.
        """
        count, wanted = len(self.keeps), self.wanted(states, goals)
        after = (self.keeps * states[:, None] + self.takes * wanted[:, None] + self.adds).flatten(
            0, 1
        )
        before, goals = (
            each[:, None].expand(-1, count, -1).flatten(0, 1) for each in (states, goals)
        )
        start, end = self.units(before), self.units(after)
        odds = self.log_odds(before, after, start, end).unflatten(0, (-1, count))
        uncertainty = ((odds - _PLAUSIBLE) / (_UNHEARD_OF - _PLAUSIBLE)).clamp(0, 1)
        # Of the places at which to leave an object for a while, the likeliest is the safest.
        parks = ((self.keeps == 0) & (self.takes == 0)).any(dim=1)
        costs = 1 + MOST_UNCERTAINTY * uncertainty + _PARKING * parks * (-odds).sigmoid()
        gaps = self.unmet(after, goals)
        left = self.events_left(gaps, self.is_whole(goals))
        figures = costs.flatten(), left, gaps.sum(dim=1)
        return torch.cat([after, torch.stack(figures, dim=1)], dim=1).unflatten(0, (-1, count))

    def _judged(self, states: Tensor, goals: Tensor) -> Tensor:
        gaps = self.unmet(states, goals)
        left = self.events_left(gaps, self.is_whole(goals))
        return torch.cat([self.eased(states, goals), gaps, left[:, None]], dim=1)

    def arrangements(self) -> Arrangements:
        """Return what the search needs, with a copy of the networks on the CPU."""
        own, shapes = deepcopy(self).cpu(), [self.owners.shape] * 2
        arrays = (getattr(own, name).numpy() for name in Arrangements._fields[8:])
        return Arrangements(
            Bridge(own, *shapes),
            Bridge(own, *shapes, function=Successors._judged),
            own.owners,
            own.tdr.owners.numpy(),
            float(own.tdr.unit),
            own.tdr.column_scales() / IN_PLACE,
            own.is_body,
            own.moved.numpy() > 0,
            *arrays,
        )
