"""A network as a function of arrays. Acting code calls it, and an export has ONNX in its place."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.utils.types import Shape


def _forward(module: nn.Module, *inputs: Tensor) -> Tensor:
    return module(*inputs)


class Bridge:
    """Calls `function(module, *tensors)`. Every input is a batch of one of the `shapes`."""

    def __init__(
        self,
        module: nn.Module,
        *shapes: Shape,
        function: Callable[..., Tensor] = _forward,
        dtype: Any = np.float32,
    ) -> None:
        self.module, self.shapes, self.function, self.dtype = module, shapes, function, dtype

    @torch.inference_mode()
    def __call__(self, *arrays: np.ndarray) -> Any:
        device = next(chain(self.module.buffers(), self.module.parameters())).device
        inputs = (torch.from_numpy(np.require(each, self.dtype, ["C", "W"])) for each in arrays)
        return self.function(self.module, *(each.to(device) for each in inputs)).cpu().numpy()
