"""An emulation of a CUDA device: CPU tensors say that they are on one, and must keep its rules.

It refuses mixed devices, NumPy's view of a device's tensor, and inside a captured update any copy
from the host, sync or random draw. It runs no CUDA kernel, so it says nothing of those.
"""

import io
import pickle
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.optim import optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gas_gym.networks import trainer

GPU, _Generator = torch.device("cuda", 0), torch.Generator
_TRANSFERS = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}
_INDEXING = {"__getitem__", "__setitem__"}
_FROM_THE_HOST = {"tensor", "as_tensor", "new_tensor", "asarray"}
# Their results are Python's, or have shapes or errors that depend on values.
_SYNCS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "allclose"}
_SYNCS |= {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}
_SYNCS |= {"linalg_solve", "linalg_cholesky", "linalg_eigh", "linalg_inv", "linalg_svd", "inverse"}


class DeviceError(AssertionError):
    """What a GPU would refuse. No `except RuntimeError` hides it."""


def _memory(tensor):
    return tensor if tensor.is_sparse else tensor.untyped_storage()


def is_on_device(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, Tensor) and hasattr(_memory(value), "is_emulated")


def _placed(result):
    for each in tree_leaves(result):
        if isinstance(each, Tensor):
            _memory(each).is_emulated = True
    return result


def device_tensors_in(value):
    """Return the shapes of the device's tensors that a pickle of `value` would hold."""
    found = []

    class Search(pickle.Pickler):
        def persistent_id(self, each):
            found.extend([each.shape] * is_on_device(each) if isinstance(each, Tensor) else ())
            return 0 if isinstance(each, Tensor) else None

    Search(io.BytesIO()).dump(value)
    return found


class _DeviceGenerator(_Generator):
    device = GPU


def _generator(device="cpu"):
    return _DeviceGenerator() if torch.device(device).type == "cuda" else _Generator()


class Emulation(TorchFunctionMode):
    is_capturing = is_suspended = False
    captures = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if self.is_suspended or name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__get__":
            return self._attribute(function, *args)
        if name in ("to", "cpu", "cuda"):
            return self._moved(name, *args, **kwargs)
        given = args[:1] if name == "__deepcopy__" else tree_leaves((args, kwargs))
        on_device = any(map(is_on_device, given))
        if on_device:
            self._check(name, args, given)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if on_device else kwargs["device"]
        if on_device and name in _FROM_THE_HOST and not is_on_device(args[name == "new_tensor"]):
            self._outside_capture(f"{name} copies from the host")
            return _placed(function(*args, **kwargs).clone())
        if (generator := kwargs.get("generator")) is not None:
            self._outside_capture(f"{name} draws from a generator that the graph does not know")
            if (generator.device == GPU) != on_device:
                raise DeviceError(f"{name} has a generator of another device")
        result = function(*args, **kwargs)
        return _placed(result) if on_device and name not in _TRANSFERS else result

    def _attribute(self, getter, tensor):
        answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
        name = getter.__self__.__name__ if hasattr(getter.__self__, "__name__") else ""
        return answers[name] if name in answers and is_on_device(tensor) else getter(tensor)

    def _moved(self, name, tensor, *args, **kwargs):
        was, copy = is_on_device(tensor), kwargs.pop("copy", False)
        device, dtype, _, form = torch._C._nn._parse_to(*args if name == "to" else [name], **kwargs)
        if args and is_on_device(args[0]):
            device = GPU
        now = was if device is None else device.type == "cuda"
        if now != was:
            self._outside_capture(f"{name} copies between the host and the device")
        layout = {"memory_format": form} if form else {}
        target = "cpu" if now else device or tensor.device
        result = tensor.to(target, dtype or tensor.dtype, copy=copy or now != was, **layout)
        return _placed(result) if now else result

    def _check(self, name, args, given):
        if name in ("numpy", "__array__"):
            raise DeviceError("NumPy cannot read a tensor on the device")
        is_counted = name == "repeat_interleave" and sum(map(is_on_device, given)) > 1
        if name in _SYNCS or is_counted or (name == "where" and len(given) == 1):
            self._outside_capture(f"{name} waits for the device")
        if name in _INDEXING:
            self._check_index(args[0], args[1] if isinstance(args[1], tuple) else args[1:2])
            given = args[2:]
        arrays = [each for each in given if isinstance(each, Tensor | np.ndarray) and each.ndim]
        if not all(map(is_on_device, arrays)):
            # Assigning to a slice is a copy, which may cross devices.
            is_slice = name == "__setitem__" and not any(map(torch.is_tensor, tree_leaves(args[1])))
            if not (name in _TRANSFERS | _FROM_THE_HOST or is_slice):
                raise DeviceError(f"{name} mixes the host's values with the device's")
            self._outside_capture(f"{name} copies between the host and the device")

    def _check_index(self, tensor, index):
        for part in index:
            if is_on_device(part) and not is_on_device(tensor) and part.ndim:
                raise DeviceError("a tensor on the host has an index on the device")
            if is_on_device(part) and (part.dtype == torch.bool or not part.ndim):
                self._outside_capture("a mask or a single index waits for the device")
            if isinstance(part, list | range | np.ndarray | Tensor) and not is_on_device(part):
                self._outside_capture("an index is copied from the host")

    def _outside_capture(self, problem):
        if self.is_capturing:
            raise DeviceError(f"In a captured update, {problem}")

    def captured(self, update, example, state):
        """Stand in for `capture.captured`. Every update is held to the rules of a capture."""
        assert all(map(is_on_device, [*example, *state]))
        self.captures += 1

        def replay(*batch):
            with mock.patch.object(self, "is_capturing", True):
                return update(*batch)

        return replay

    def before_step(self, adam, *_):
        """Adam groups its tensors by their real device, so it is checked here and left alone."""
        weights = adam.param_groups[0]["params"]
        tensors = tree_leaves([weights, [each.grad for each in weights], [*adam.state.values()]])
        if len({is_on_device(each) for each in tensors if each is not None}) > 1:
            raise DeviceError("the optimiser mixes the host's tensors with the device's")
        adam.param_groups[0]["capturable"], self.is_suspended = False, True

    def after_step(self, *_):
        self.is_suspended = False


@contextmanager
def emulated_gpu():
    mode = Emulation()
    answers = {"is_available": True, "device_count": 1, "mem_get_info": (2**40, 2**40)}
    with ExitStack() as stack:
        # torch's own code keeps the real `torch.cuda`.
        stand_in = mock.Mock(**{f"{name}.return_value": each for name, each in answers.items()})
        seen = SimpleNamespace(**vars(torch) | {"cuda": stand_in, "Generator": _generator})
        stack.enter_context(mock.patch("gas_gym.torch_utils.torch", seen))
        stack.enter_context(mock.patch.object(trainer, "captured", mode.captured))
        stack.enter_context(optimizer.register_optimizer_step_pre_hook(mode.before_step))
        stack.enter_context(optimizer.register_optimizer_step_post_hook(mode.after_step))
        yield stack.enter_context(mode)
