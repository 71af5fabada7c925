"""The paper's way with images: each network learns its own encoder, from randomly cut frames."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.encoders.images.base import ImageEncoder, ImageExtractor
from gas_gym.encoders.images.cnns import ImpalaCNN, UserCNN
from gas_gym.encoders.images.frame_buffer import FrameBuffer, draw_shifts
from gas_gym.encoders.images.reading import PixelReading
from gas_gym.networks.actor import Actor
from gas_gym.networks.architecture import Architecture
from gas_gym.networks.tdr import TDR
from gas_gym.networks.trainer import Trainer
from gas_gym.paper.ddpg_bc import PolicyTrainer
from gas_gym.paper.subgoal_sampling import Subgoals
from gas_gym.paper.tdr import TDRTrainer, tdr_settings
from gas_gym.preprocessing.encoding import Encoding, marked_period, step_table
from gas_gym.torch_utils import seeded
from gas_gym.utils.frames import FrameFormat

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.training_data import TrainingData


class PixelActor(Actor):
    """Reads rows that start with pixels, through a features extractor of its own."""

    def features(
        self, states: Tensor, directions: Tensor, hidden_dtype: torch.dtype = torch.float32
    ) -> Tensor:
        encoding = self.tdr.encoding
        if len(encoding.angles):
            # The vectors come last in a row, as they do in a state.
            count = encoding.size - min(encoding.angles)
            inputs = encoding(functional.pad(states[:, -count:], (encoding.size - count, 0)))
            states = torch.cat([states[:, :-count], inputs[:, encoding.size - count :]], dim=-1)
        return torch.cat([states, directions], dim=-1)


class EndToEndEncoder(PixelReading, ImageEncoder):
    """ψ's extractor gives the state. The actor and the critics read pixels, through their own."""

    name, is_frozen, rows_to_check, actor_class = "end to end", False, 256, PixelActor

    def new_cnn(
        self, key: str, form: FrameFormat, model: "Model", generator: torch.Generator
    ) -> Any:
        if model.policy_kwargs.features_extractor_class:
            return UserCNN(form, model.policy_kwargs, generator)
        return ImpalaCNN(form, generator)

    def architectures(self, model: "Model") -> tuple[Architecture, Architecture]:
        layers = model.policy_kwargs.net_arch
        return Architecture(layers), Architecture(layers, partial(self.new_extractor, model))

    def trainer(self, data: "TrainingData") -> Trainer:
        """Return the trainer of ψ together with its extractor."""
        model, frames = data.model, self.begin(data, {})
        blind = data.with_states(frames.vectors)
        # The world cannot be measured before ψ exists, so it is taken to be large.
        model.config = data.group.broadcast(
            tdr_settings(model.config, blind, extent=100, inputs=64)
        )
        table, extractor = step_table(frames.vectors, blind), model.encoder.extractor
        angles = [(extractor.size + at, marked_period(table, at)) for at in data.dataset.angles]
        encoding = Encoding(model.encoder.size, angles=data.group.broadcast(angles))
        model.tdr = model.new_tdr(encoding, seeded(model.seed, 0))
        tdr = PixelTDR(extractor, model.tdr)
        return PixelTDRTrainer(frames, tdr, blind, model.config, model.seed)

    def actor_inputs(self, data: "TrainingData", rows: Tensor) -> Tensor:
        return self.frames(data).raw_rows(rows)

    def policy_trainer(self, data: "TrainingData") -> Callable[..., PolicyTrainer]:
        return partial(PixelPolicyTrainer, self.frames(data))

    def actor_rows(self, rows: Tensor) -> Tensor:
        return rows


class PixelTDR(nn.Module):
    """ψ of rows that start with pixels."""

    def __init__(self, extractor: ImageExtractor, tdr: TDR) -> None:
        super().__init__()
        self.extractor, self.tdr = extractor, tdr

    def inputs(self, rows: Tensor) -> Tensor:
        return rows

    def points(self, rows: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
        return self.tdr(self.extractor(rows), hidden_dtype)


class _FromPixels(Trainer):
    """Gives the networks rows that start with pixels, in place of the data's states."""

    fixed = False

    def __init__(self, frame_buffer: FrameBuffer, *arguments: Any) -> None:
        super().__init__(*arguments)  # type: ignore[call-arg]
        self.frame_buffer = frame_buffer
        self.shifts = torch.zeros(1, 2, dtype=torch.int64, device=self.device)

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        batches = super().sample(shape, generator)  # type: ignore[safe-super]
        return *batches, draw_shifts(self.config.crop_chance, shape, generator)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        self.shifts = batch[-1]
        return super().prepare(*batch[:-1])

    def states(self, rows: Tensor) -> Tensor:
        # A row, its successor and its goal lie a batch apart, and share their crop.
        shifts = self.shifts[torch.arange(len(rows), device=self.device) % len(self.shifts)]
        return self.frame_buffer.raw_rows(rows, shifts)


class PixelTDRTrainer(_FromPixels, TDRTrainer):
    pass


class PixelPolicyTrainer(_FromPixels, PolicyTrainer):
    """A crop moves a frame in ψ, so directions and rewards come from the cropped frames."""

    subgoals: Subgoals

    def draw_aims(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        return self.subgoals.draw_targets(rows, generator)[0]

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        cloned, targets, *others = batch
        self.shifts = batch[-1]
        return super().prepare(cloned, self.moves(cloned, targets), *others)

    @torch.no_grad()
    def moves(self, rows: Tensor, later: Tensor) -> Tensor:
        if not self.shifts.any():
            return super().moves(rows, later)
        extractor = self.frame_buffer.encoder.extractor
        here, there = self.actor.tdr(extractor(self.states(torch.cat([rows, later]))))[0].chunk(2)
        return there - here
