"""Choosing where training runs, and in what precision."""

import mmap
import weakref
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from gas_gym.errors import GASValueError

_PORTABLE_MAPPED = 1 | 2  # cudaHostRegister's flags.


def choose_device(device: torch.device | str) -> torch.device:
    """Return the device that is named; for "auto", CUDA if there is one."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if {"cuda": "cuda:0"}.get(str(device), str(device)) not in available:
        raise GASValueError(
            f"The device {str(device)!r} is not available. "
            f"Choose from: auto, {', '.join(available)}."
        )
    return torch.device(device)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor of `device`.

    One that would take over half of a GPU's free memory stays in pinned host memory. The GPU then
    streams just the rows that it samples, with no help from Python.
    """
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if device.type != "cuda" or 2 * tensor.nbytes <= torch.cuda.mem_get_info(device)[0]:
        return tensor.to(device)
    with torch.cuda.device(device):
        return torch.as_tensor(_Pinned(tensor.numpy()), device=device)


class _Pinned:
    """Shows pinned memory as CUDA's own, which unified addressing makes it."""

    def __init__(self, array: np.ndarray) -> None:
        # `pin_memory` would round the size up to a power of two, and keep the block afterwards.
        self.memory = np.frombuffer(mmap.mmap(-1, array.nbytes), array.dtype).reshape(array.shape)
        self.memory[...], address, runtime = array, self.memory.ctypes.data, torch.cuda.cudart()
        torch.cuda.check_error(runtime.cudaHostRegister(address, array.nbytes, _PORTABLE_MAPPED))
        weakref.finalize(self, _unpin, self.memory)
        self.__cuda_array_interface__ = self.memory.__array_interface__ | {"version": 2}


def _unpin(memory: np.ndarray) -> None:
    torch.cuda.synchronize()  # A kernel may still be reading it.
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies it natively."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def hidden_dtype(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def fastest_precision(device: torch.device) -> Literal["float32", "bfloat16"]:
    """Return bfloat16 where it is known to be faster, and to learn as well: no GPU is, yet."""
    return "bfloat16" if device.type == "cpu" and has_bfloat16(device) else "float32"


def seeded(*entropy: int, device: torch.device | str = "cpu") -> torch.Generator:
    """Return a generator that depends on the given numbers alone."""
    seed = np.random.SeedSequence(entropy).generate_state(1)[0]
    return torch.Generator(device).manual_seed(int(seed))


def get_device_of(module: torch.nn.Module) -> torch.device:
    return next((each.device for each in module.state_dict().values()), torch.device("cpu"))
