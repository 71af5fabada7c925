"""The processes that torchrun started to train one agent, each on its share of the episodes."""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from gas_gym.data import arrays, mapped
from gas_gym.data.dataset import Dataset
from gas_gym.errors import GASValueError
from gas_gym.torch_utils import choose_device

Value = TypeVar("Value")

# The others wait this long while rank 0 reads all of the data and builds the graph.
_PATIENCE = timedelta(hours=2)


class _ToOwnDevice(pickle.Pickler):
    """A plain pickle names a tensor's GPU, which every rank would then open."""

    def reducer_override(self, value: Any) -> Any:
        is_on_gpu = type(value) is Tensor and value.is_cuda
        return (Tensor.cuda, (value.cpu(),)) if is_on_gpu else NotImplemented


@dataclass(frozen=True)
class ProcessGroup:
    """One process's place among `size`."""

    rank: int = 0
    size: int = 1
    read_all: Callable[[], Dataset] | None = None
    """Reads the whole of the data again, for the graph."""

    @property
    def is_rank_zero(self) -> bool:
        """Rank 0 derives the settings, builds the graph, reports and writes the files."""
        return self.rank == 0

    def share(self, dataset: Dataset) -> Dataset:
        """Return a copy of every `size`th episode."""
        if dataset.n_episodes < self.size:
            raise GASValueError(
                f"The data has {dataset.n_episodes} episode(s), too few to share among {self.size} "
                "processes. Start fewer processes."
            )
        lengths = np.diff(dataset.episode_ends, prepend=0)
        mine = np.arange(len(lengths)) % self.size == self.rank
        rows = np.repeat(mine, lengths)
        others = {name: getattr(dataset, name) for name in ("achieved_goals", "costs", "failures")}
        share = dataset._replace(
            observations=arrays.combine(
                [dataset.observations], lambda one: mapped.keep(one[0], rows)
            ),
            actions=dataset.actions[rows],
            episode_ends=lengths[mine].cumsum(),
            **{name: None if values is None else values[rows] for name, values in others.items()},
        )
        share.fingerprint = dataset.fingerprint  # A checkpoint is of the whole, however shared.
        return share

    def split(self, batch_size: int) -> int:
        """Return how many rows of each batch this process draws."""
        if batch_size % self.size or batch_size < 2 * self.size:
            raise GASValueError(
                f"batch_size is the total over {self.size} processes, so it must be a multiple of "
                f"{self.size} and at least {2 * self.size}, not {batch_size}. Set batch_size."
            )
        return batch_size // self.size

    def broadcast(self, value: Value) -> Value:
        """Return rank 0's `value`."""
        if self.size == 1:
            return value
        _ToOwnDevice(stream := io.BytesIO()).dump(value if self.is_rank_zero else None)
        distributed.broadcast_object_list(box := [stream.getvalue()], src=0)
        return value if self.is_rank_zero else pickle.loads(box[0])

    def on_rank_zero(self, work: Callable[[], Value]) -> Value:
        """Have rank 0 do some work alone, and give every rank its result."""
        return self.broadcast(work() if self.is_rank_zero else None)  # type: ignore[return-value]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, src=0)

    def average(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return each tensor's mean over the group, exchanged as one message."""
        if self.size == 1:
            return tensors
        joined = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
        distributed.all_reduce(joined)
        parts = joined.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def joined(
    device: str, read_all: Callable[[], Dataset]
) -> Iterator[tuple[ProcessGroup, torch.device]]:
    """Join the group if torchrun started this process. Yields it, and this process's device."""
    chosen = choose_device(device)
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield SINGLE_PROCESS, chosen
        return
    if chosen.type == "cuda":
        index = chosen.index or 0
        chosen = choose_device(f"cuda:{index + int(os.environ['LOCAL_RANK'])}")
        torch.cuda.set_device(chosen)
    distributed.init_process_group("nccl" if chosen.type == "cuda" else "gloo", timeout=_PATIENCE)
    yield ProcessGroup(distributed.get_rank(), distributed.get_world_size(), read_all), chosen
    # After an error this could wait for ever, and torchrun stops the others anyway.
    distributed.destroy_process_group()
