"""The learned encoder's networks, as they are saved."""

from typing import Any

from torch import Tensor, nn

from gas_gym.encoders.learned.machine import Machine
from gas_gym.encoders.learned.network import SensorNetwork
from gas_gym.encoders.learned.tracker import Tracker
from gas_gym.encoders.learned.tracking import SIZE, Moves
from gas_gym.networks.bridge import Bridge


class Locator(nn.Module):
    """The tracker and any machine are added once the network has been learned."""

    size, for_reading = SIZE, ("size", "look", "map", "moves")

    def __init__(
        self, network: SensorNetwork, tracker: Tracker | None = None, machine: Machine | None = None
    ) -> None:
        super().__init__()
        self.network, self.tracker, self.machine = network, tracker, machine

    @property
    def look(self) -> Bridge:
        """From a batch of each entry, and which of them are known, to the network's outputs."""
        shapes = self.network.shapes
        return Bridge(self.network, *shapes, (len(shapes),), function=_looked)

    @property
    def map(self) -> tuple[Any, ...]:
        assert self.tracker is not None
        return self.tracker.arrays()

    @property
    def moves(self) -> Moves | None:
        return self.machine.moves() if self.machine else None


def _looked(network: SensorNetwork, *inputs: Tensor) -> Tensor:
    return network(inputs[:-1], inputs[-1])
