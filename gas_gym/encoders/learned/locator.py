"""The learned encoder's networks, as they are saved and exported."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from gas_gym.encoders.images.base import pixel_rows
from gas_gym.encoders.learned.machine import Machine
from gas_gym.encoders.learned.network import SensorNetwork
from gas_gym.encoders.learned.tracker import SIZE, Tracker
from gas_gym.preprocessing.observations import centred


class Locator(nn.Module):
    """The tracker and any machine are added once the network has been learned."""

    size = SIZE

    def __init__(
        self, network: SensorNetwork, tracker: Tracker | None = None, machine: Machine | None = None
    ) -> None:
        super().__init__()
        self.network, self.tracker, self.machine = network, tracker, machine


class Locate(nn.Module):
    """From the entries, which of them are known and a belief, to the place and the next belief."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.locator = encoder, deepcopy(encoder.extractor).cpu()

    def forward(self, *inputs: Tensor) -> Tensor:
        encoder, readings = self.encoder, []
        for key, values in zip(encoder.shapes, inputs, strict=False):
            values = centred(values, encoder.origins.get(key))
            if key in encoder.blanks:
                values = values.masked_fill(torch.tensor(encoder.blanks[key]), 0)
            form = encoder.formats.get(key)
            readings.append(pixel_rows(values, form) if form else values.flatten(1))
        outputs = self.locator.network(readings, inputs[-2])
        return torch.cat(self.locator.tracker(outputs, inputs[-1]), dim=1)
