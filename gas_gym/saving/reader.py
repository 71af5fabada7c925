"""Taking a file's arrays, each checked against what its manifest implies."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from gas_gym.networks.architecture import UserModule
from gas_gym.networks.policy_kwargs import OtherNetworksError
from gas_gym.saving.container import Arrays
from gas_gym.utils.types import Indices

# The parts of a tensor's path that a file calls otherwise. Renaming an attribute adds one.
_RENAMED = {"tdr": "encoder", "extractor": "eyes", "cnns": "lenses"}
_RENAMED |= {"demonstrations": "errands", "heading_network": "compass"}


def saved_name(path: str) -> str:
    """Return the name under which a tensor is saved. Within a user's module, names are its own."""
    ours, custom, theirs = path.partition(".custom.")
    return ".".join(_RENAMED.get(part, part) for part in ours.split(".")) + custom + theirs


def own_state(network: nn.Module) -> dict[str, Tensor]:
    """Return a network's tensors, less those of the ψ that an actor holds."""
    return {path: t for path, t in network.state_dict().items() if not path.startswith("tdr.")}


class Reader:
    saved_name = staticmethod(saved_name)

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    @staticmethod
    def count(value: Any) -> int:
        if type(value) is not int or value < 0:
            raise ValueError(f"{value!r} is not a count")
        return value

    def names(self, part: str) -> list[str]:
        return [name[len(part) + 1 :] for name in self.arrays if name.startswith(f"{part}.")]

    def take(
        self, name: str, shape: tuple[int | None, ...] | None = None, dtype: Any = np.float32
    ) -> NDArray[Any]:
        array = self.arrays[name]
        fits = shape is None or (
            array.ndim == len(shape)
            and all(want in (None, have) for want, have in zip(shape, array.shape, strict=True))
        )
        if not (fits and (dtype is None or array.dtype == dtype) and np.isfinite(array).all()):
            raise ValueError(f"{name} has the wrong shape or type, or is not finite")
        return array

    def number(self, name: str) -> float:
        return float(self.take(name, (), np.float64))

    def indices(self, name: str, shape: tuple[int | None, ...], limit: int) -> Indices:
        array = self.take(name, shape, np.int64)
        if ((array < 0) | (array >= limit)).any():
            raise ValueError(f"{name} holds an index that is out of range")
        return array

    def fill(self, network: nn.Module, name: str) -> None:
        """Give real tensors to a network that was built without any."""
        state, is_users = {}, any(isinstance(each, UserModule) for each in network.modules())
        for path, tensor in own_state(network).items():
            saved, shape = saved_name(f"{name}.{path}"), tuple(tensor.shape)
            if is_users and np.shape(self.arrays.get(saved, ())) != shape:
                raise OtherNetworksError(
                    f"The file has no tensor {saved} of shape {shape}, so its features extractor "
                    "is another. Pass the class and the arguments that it was made with."
                )
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            state[path] = torch.from_numpy(self.take(saved, shape, dtype))
        network.load_state_dict(state, assign=True, strict=False)
