"""Recording a whole update as one CUDA graph, so that a GPU does not wait for Python."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from gas_gym.errors import GASWarning

Update = Callable[..., dict[str, Tensor]]

_WARM_UP_UPDATES = 3


def captured(update: Update, example: Sequence[Tensor], state: Iterable[Tensor]) -> Update:
    """Return a function that replays `update` on any batch shaped like `example`.

    `state` is every tensor that an update changes, and is left as it was.
    """
    batch, kept = [each.clone() for each in example], [(each, each.clone()) for each in state]
    with torch.cuda.device(batch[0].device):
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # cuBLAS and NCCL set themselves up on first use, which cannot be recorded.
        side.wait_stream(torch.cuda.current_stream())
        try:
            # A failed capture does not leave its stream, so this block must do that for it.
            with torch.cuda.stream(side):
                for _ in range(_WARM_UP_UPDATES):
                    update(*batch)
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    losses = update(*batch)
        except RuntimeError as error:
            warnings.warn(
                f"The update could not be recorded as a CUDA graph ({error}). Training goes on "
                "without one, to the same result but more slowly.",
                GASWarning,
                stacklevel=2,
            )
            return update
        finally:
            torch.cuda.current_stream().wait_stream(side)
            for tensor, before in kept:
                tensor.copy_(before)

    def replay(*given: Tensor) -> dict[str, Tensor]:
        torch._foreach_copy_(batch, list(given))
        graph.replay()
        return losses

    return replay
