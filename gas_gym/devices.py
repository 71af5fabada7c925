"""Choosing where training runs, and in what precision."""

from typing import Literal

import torch

from gas_gym.errors import GASValueError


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


def fastest_precision(device: torch.device) -> Literal["float32", "bfloat16"]:
    """Return bfloat16 where the hardware multiplies it natively."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"
