"""The acting code's own objects as JSON, one block of arrays, and an ONNX file for each network."""

import json
from collections import OrderedDict
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from gas_gym.export.tracing import bridge_as_onnx
from gas_gym.networks.bridge import Bridge

_ALIGNMENT = 64


def frozen(whole: Any) -> tuple[dict[str, bytes], set[str]]:
    """Return the files by name, and the modules whose classes and functions they name.

    The JSON lists the parts, each after those that it holds. `[n]` stands for part n.
    """
    parts, numbers, block = list[Any](), dict[int, tuple[int, Any]](), bytearray(_ALIGNMENT)
    files, modules = dict[str, bytes](), set[str]()

    def described(value: Any) -> list[Any]:
        if isinstance(value, np.ndarray | np.generic):
            block.extend(bytes(-len(block) % _ALIGNMENT))
            start, is_scalar = len(block), isinstance(value, np.generic)
            block.extend(value.tobytes())
            return ["array", start, value.shape, value.dtype.str, is_scalar]
        if isinstance(value, Bridge):
            files[name := f"network{len(files)}.onnx"] = bridge_as_onnx(value)
            return ["network", name, np.dtype(value.dtype).name]
        if isinstance(value, type | FunctionType):
            modules.add(value.__module__)
            return ["name", f"{value.__module__.removeprefix('gas_gym.')}.{value.__name__}"]
        if isinstance(value, dict):
            kind = "ordered" if isinstance(value, OrderedDict) else "dict"
            return [kind, *(held(each) for item in value.items() for each in item)]
        if hasattr(value, "_fields"):
            return ["record", held(type(value)), *map(held, value)]
        if isinstance(value, tuple | list):
            return ["tuple" if isinstance(value, tuple) else "list", *map(held, value)]
        own = None if isinstance(value, SimpleNamespace) else type(value)
        return ["object", held(own), held(vars(value))]

    def held(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in numbers:
            parts.append(described(value))
            numbers[id(value)] = len(parts) - 1, value  # Keeping it keeps its id unique.
        return [numbers[id(value)][0]]

    held(whole)
    return files | {"parts.json": json.dumps(parts).encode(), "arrays.bin": bytes(block)}, modules
