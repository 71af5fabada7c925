"""What the network's outputs mean: the things' values in their own units, and the body."""

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.encoders.things.body import RESPONSES
from gas_gym.encoders.things.clips import shrunk
from gas_gym.encoders.things.columns import LOOSE, TURNING, Layout, Reckoning
from gas_gym.encoders.things.network import ThingNetwork
from gas_gym.networks.bridge import Bridge
from gas_gym.utils.types import Shape

# In the network's own mean errors: a reading this far from what is remembered replaces it.
_SURE = 3.0
# A switch flips once it is this likely to have.
_FLIPPED = 0.9
_STEPS = 4


class Reader(nn.Module):
    for_reading = "size", "layout", "look", "sums"

    means: Tensor
    """With `spreads`, of each of the things' values."""
    spreads: Tensor
    least: Tensor
    """Half of what each value changes by in a step, when it does. Less is never a move."""
    anchors: Tensor
    """Where in the frame each thing usually is."""
    responses: Tensor
    """1 for the response that each action has, if the body is seen to answer it."""
    reckoning: Tensor
    switches: Tensor
    places: Tensor
    """The values that are the x or y of a loose thing."""

    def __init__(
        self, frame: Shape, layout: Layout, actions: int, generator: torch.Generator
    ) -> None:
        super().__init__()
        self.frame, shape = frame, shrunk(torch.empty(0, *frame, device="cpu")).shape[1:]
        self.shape, self.layout, self.size = shape, layout, len(layout.names) + actions
        count, loose = len(layout.owners), layout.firsts(LOOSE, TURNING)
        self.parts = count, count, len(RESPONSES) * actions
        self.network = ThingNetwork(shape, len(loose), sum(self.parts), generator)
        self.register_buffer("means", torch.zeros(count))
        self.register_buffer("spreads", torch.ones(count))
        self.register_buffer("least", torch.zeros(count))
        self.register_buffer("anchors", torch.zeros(len(layout.kinds), 2))
        self.register_buffer("responses", torch.zeros(len(RESPONSES), actions))
        self.register_buffer("reckoning", torch.zeros(len(Reckoning._fields), actions))
        for name, array in ("switches", layout.switches), ("places", np.add.outer(loose, [0, 1])):
            self.register_buffer(name, torch.from_numpy(array.ravel()), persistent=False)

    @property
    def look(self) -> Bridge:
        """From frames, as they are given, to their readings."""
        return Bridge(self, self.frame, dtype=np.uint8)

    @property
    def sums(self) -> Reckoning:
        return Reckoning(*self.reckoning.cpu().numpy())

    def fit(self, frames: Tensor, values: Tensor, anchors: Tensor) -> None:
        self.network.usual.copy_(frames.median(dim=0).values)
        self.means.copy_(values.mean(dim=0))
        self.spreads.copy_(values.std(dim=0).clamp_min(0.01))
        self.anchors.copy_(anchors)
        moves = (values[_STEPS:] - values[:-_STEPS]).abs()
        usual = moves.where(moves > 0.15 * self.spreads, torch.nan).nanmedian(dim=0).values
        self.least.copy_(usual.nan_to_num() / _STEPS / 2)

    def estimates(self, frames: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, ...]:
        """Return the loose things' points, the values, their log errors, and every response.

        A switch's value is its log odds.
        """
        points, outputs = self.network(frames, dtype)
        raw, doubts, bodies = outputs.split(self.parts, dim=1)
        values = torch.where(self.switches, 4 * raw, raw * self.spreads + self.means)
        across, down = (points[:, : len(self.places) // 2] + 1).unbind(dim=-1)
        points = (
            torch.stack([across * self.shape[1], down * self.shape[0]], -1).flatten(1) / 2 - 0.5
        )
        if len(self.places):
            values = values.index_copy(1, self.places, points + 2 * raw[:, self.places])
        return points, values, doubts.clamp(-3, 4) - 3, bodies.unflatten(1, self.responses.shape)

    def forward(self, frames: Tensor) -> Tensor:
        """Return a row of readings for each frame."""
        _, values, doubts, bodies = self.estimates(shrunk(frames.float()))
        errors = _SURE * doubts.exp()
        margins = torch.where(
            self.switches,
            errors.clamp_min(_FLIPPED),
            torch.maximum(errors * self.spreads, self.least),
        )
        pose = (bodies * self.responses).sum(dim=1)
        return torch.cat([torch.where(self.switches, values.sigmoid(), values), margins, pose], 1)
