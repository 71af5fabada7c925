"""Acting in the goal's frame, where a body pushes one thing about a plane.

Demonstrations that all end at one pose teach that pose alone. If pushing works alike wherever the
thing lies and however it is turned, any goal is that pose, seen from elsewhere.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.data.sampling import Trajectories, evenly

# Of the thing's spread over all rows: how closely the demonstrations' ends must agree.
_ONE_END = 0.25
_KNOWN, _TESTED, _NEIGHBOURS, _LAG = 10_000, 1000, 5, 2


class GoalFrame(nn.Module):
    """Its three pairs are the thing's position, its heading and the body's position."""

    pairs: Tensor
    """From ψ's inputs to those pairs, side by side."""
    end: Tensor
    """The first two where the demonstrations end."""
    pushes: Tensor
    """From the way that an action has left to go, to the body's step. Then the way back."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        for name, shape in {"pairs": (inputs, 6), "end": (2, 2), "pushes": (2, 2, 2)}.items():
            self.register_buffer(name, torch.zeros(shape))

    def _split(self, inputs: Tensor) -> Tensor:
        return (inputs @ self.pairs).unflatten(1, (3, 2))

    def _joined(self, inputs: Tensor, pairs: Tensor) -> Tensor:
        return inputs + (pairs - self._split(inputs)).flatten(1) @ self.pairs.T

    def forward(
        self, inputs: Tensor, before: Tensor, moves: Tensor, projection: Tensor
    ) -> tuple[Tensor, ...]:
        """Return the first three as they are with the goal at the usual end, and that turn."""
        wanted = moves @ (projection / projection.square().sum(dim=0).clamp_min(1e-30)).T
        goal = self._split(inputs + wanted)
        turn = _turned(self.end[1], _back(functional.normalize(goal[:, 1], dim=1)))[:, None]
        origin = torch.stack([goal[:, 0], torch.zeros_like(goal[:, 0]), goal[:, 0]], dim=1)
        end = torch.stack([self.end[0], torch.zeros_like(self.end[0]), self.end[0]])
        inputs, before = (
            self._joined(each, _turned(self._split(each) - origin, turn) + end)
            for each in (inputs, before)
        )
        return (
            inputs,
            before,
            self._joined(wanted, _turned(self._split(wanted), turn)) @ projection,
            turn,
        )

    def back(self, gaps: Tensor, turn: Tensor) -> Tensor:
        """Turn what is left of a chunk's actions back into the world's frame."""
        return _turned(gaps @ self.pushes[0], _back(turn)) @ self.pushes[1]


def _turned(pairs: Tensor, turn: Tensor) -> Tensor:
    (x, y), (cosine, sine) = pairs.unbind(dim=-1), turn.unbind(dim=-1)
    return torch.stack([x * cosine - y * sine, x * sine + y * cosine], dim=-1)


def _back(turn: Tensor) -> Tensor:
    return torch.stack([turn[..., 0], -turn[..., 1]], dim=-1)


@torch.no_grad()
def find_frame(tdr: Any, data: Trajectories, gaps: Tensor) -> GoalFrame | None:
    """Return the frame, if the data is of that form and its own pushes bear the symmetry out.

    Args:
        gaps: Each row's action, less the position that it is relative to.
    """
    if not hasattr(tdr, "owners") or gaps.shape[1] != 2 or len(tdr.encoding.angles) != 1:
        return None
    axes, size = tdr.projection.abs().argmax(dim=0), tdr.encoding.size
    thing, body = (axes[tdr.owners == owner].sort().values for owner in (0, -1))
    if (len(thing), len(body), len(axes)) != (4, 2, 6) or thing[2] < size or body[1] >= size:
        return None
    inputs, frame = tdr.encoding(data.states), GoalFrame(len(tdr.shift)).to(gaps.device)
    ends = inputs[data.episode_ends - 1][:, thing]
    middle = ends.median(dim=0).values
    if ((ends - middle).abs().median(dim=0).values > _ONE_END * inputs[:, thing].std(dim=0)).any():
        return None
    frame.pairs[torch.cat([thing, body]), range(6)] = 1
    rows = evenly(data.rows, 50_000)
    steps = (inputs[rows + 1] - inputs[rows])[:, body]
    pushes = torch.linalg.lstsq((gaps[rows] - gaps[rows].mean(dim=0)).cpu(), steps.cpu()).solution
    frame.pushes.copy_(torch.stack([pushes, torch.linalg.pinv(pushes)]))
    pushed = (gaps - gaps[rows].mean(dim=0)) @ frame.pushes[0]
    errors = {}
    for way in (0, 1, -1):  # The angle may run either way round. 0 is the world's own frame.
        frame.pairs[thing[3], 3] = way or 1
        errors[way] = _error(frame._split(inputs), pushed, data, turns=bool(way))
    if not (way := min(errors, key=errors.__getitem__)):
        return None
    frame.pairs[thing[3], 3], middle[3] = way, way * middle[3]
    frame.end.copy_(torch.stack([middle[:2], functional.normalize(middle[2:], dim=0)]))
    return frame


def _error(pairs: Tensor, pushed: Tensor, data: Trajectories, *, turns: bool) -> float:
    """Predict the thing's moves from the likest pushes of other episodes, in its frame or not."""
    split = data.holding_out(0.2)
    known, tested = evenly(split.rows, _KNOWN), evenly(split.held_out_rows, _TESTED)
    rows = torch.cat([known, tested])
    (place, heading, body), later = pairs[rows].unbind(dim=1), pairs[data.later(rows, _LAG)]
    given, made = [body - place, pushed[rows]], later[:, 0] - place
    if turns:
        *given, made = (_turned(each, _back(heading)) for each in (*given, made))
    features = torch.cat([each / each.std() for each in given + [heading] * (not turns)], dim=1)
    gaps = torch.cdist(features[len(known) :], features[: len(known)])
    likest = gaps.topk(min(_NEIGHBOURS, len(known)), largest=False).indices
    return float((made[likest].mean(dim=1) - made[len(known) :]).norm(dim=1).mean())
