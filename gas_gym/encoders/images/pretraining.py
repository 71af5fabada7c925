"""Before ψ: teaching the light image encoder to give the local features that acting needs."""

from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, choose, evenly, geometric
from gas_gym.encoders.images.cnns import Corner, window_shape
from gas_gym.encoders.images.frame_buffer import FrameBuffer
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.trainer import BLOCK, HELD_OUT_ROWS, Trainer
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.torch_utils import seeded

_HEAD_WIDTH = 256
_HEADING_DISCOUNT = 0.8
_ROWS_FOR_WINDOW = 4096
# A race ends when one held-out loss leads by the first share, or after the second of the updates.
_LEAD, _LONGEST_RACE = 0.02, 0.2


class PretrainingTrainer(Trainer):
    """Predicts each action twice: from the frames on either side, and from where it is heading."""

    name = "image encoder"
    stream = 4
    fixed = False

    def __init__(
        self,
        frame_buffer: FrameBuffer,
        data: Trajectories,
        actions: ActionScale,
        config: GASConfig,
        seed: int,
    ) -> None:
        extractor = frame_buffer.encoder.extractor
        assert extractor is not None and config.image_steps
        self.cnns, self.frame_buffer, self.data = extractor.cnns, frame_buffer, data
        self.actions = actions
        # `data.states` holds each row's slow features and vectors.
        self.shift, self.spread = data.states.mean(dim=0), data.states.std(dim=0) + 1e-6
        local = sum(cnn.size - cnn.places for cnn in extractor.cnns)
        generator, hidden = seeded(seed, self.stream), [_HEAD_WIDTH, _HEAD_WIDTH, actions.size]
        self.inverse, self.cloning = (
            StackedMLP(1, [inputs, *hidden], generator, layer_norm=False, last_scale=0.01)
            for inputs in (2 * local, local + 2 * data.states.shape[1])
        )
        networks = nn.ModuleList(
            [*(cnn.network for cnn in extractor.cnns), self.inverse, self.cloning]
        )
        device, steps = data.states.device, config.image_steps
        super().__init__(networks, nn.Module(), config, steps=steps, seed=seed, device=device)

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        # Each row brings the next one, so that a batch holds `batch_size` frames.
        shape = shape[0], shape[1] // 2
        return self._with_later(choose(self.data.rows, shape, generator), generator)

    def _with_later(self, rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        return rows, self.data.later(rows, 1 + geometric(_HEADING_DISCOUNT, rows.shape, generator))

    @torch.no_grad()
    def held_out_loss(self) -> float:
        rows = evenly(self.data.held_out_rows, HELD_OUT_ROWS)
        generator = seeded(0, device=self.device)
        # Frames are large, so no more of them are read at once than for an update.
        return sum(
            len(part) / len(rows) * float(loss)
            for part in rows.split(self.config.batch_size // 2)
            for loss in self.compute_losses(*self._with_later(part, generator)).values()
        )

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        (rows, later), places = batch, self.data.states
        both = torch.cat([rows, rows + 1])
        local = torch.cat(
            [
                cnn.local_features(self.frame_buffer.frames(n, both), self.hidden_dtype)
                for n, cnn in enumerate(self.cnns)
            ],
            dim=1,
        )
        heading = 4 * functional.normalize(places[later.repeat(2)] - places[both], dim=1)
        situation = torch.cat([local, (places[both] - self.shift) / self.spread, heading], dim=1)
        acted = both < self.data.last_rows[both]
        inverse = self.inverse(torch.cat(local.chunk(2), dim=1), self.hidden_dtype)[0]
        cloned = self.cloning(situation, self.hidden_dtype)[0]
        return {
            "inverse_loss": self._error(inverse, rows).mean(),
            "heading_loss": (self._error(cloned, both) * acted).mean(),
        }

    def _error(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.actions.cloning_loss(outputs, self.data.actions[rows])


def busiest_window(frame_buffer: FrameBuffer, image: int, data: Trajectories) -> Corner | None:
    """Return the window that changes most from step to step: on a tracking camera, the body's."""
    shape = window_shape(frame_buffer.formats[image])
    if shape is None:
        return None
    change = torch.zeros((), device=data.rows.device)
    for rows in evenly(data.rows, _ROWS_FOR_WINDOW).split(frame_buffer.rows_at_once(image)):
        before, after = (frame_buffer.frames(image, each).float() for each in (rows, rows + 1))
        # A body changes at every step. The root keeps a passing bright edge from outweighing it.
        change = change + (after - before).abs().sqrt().sum(dim=(0, 3))
    # Many windows hold the whole body. Tapering picks the one that has it in the middle.
    down, across = (torch.hann_window(side + 2, False).to(change)[1:-1] for side in shape)
    totals = (change.unfold(0, shape[0], 1) @ down).unfold(1, shape[1], 1) @ across
    return divmod(int(totals.argmax()), totals.shape[1])


def outruns(challenger: PretrainingTrainer, holder: PretrainingTrainer) -> bool:
    """Train both side by side, and return whether the challenger is first to lead clearly."""
    updates = zip(challenger.run(), holder.run(), strict=True)
    for checked, _ in islice(updates, int(_LONGEST_RACE * holder.steps / BLOCK) * BLOCK):
        if checked:
            new, old = challenger.held_out_loss(), holder.held_out_loss()
            if abs(new - old) > _LEAD * old:
                return new < old
    return False
