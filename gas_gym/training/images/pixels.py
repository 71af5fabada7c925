"""The paper's way with images: each network learns its own encoder, from randomly cut frames."""

from typing import Any

import torch
from torch import Tensor, nn

from gas_gym.graph.subgoal_sampling import Targets
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.frame_buffer import FrameBuffer, draw_shifts
from gas_gym.torch_layers.extractors import ImageExtractor
from gas_gym.training.trainers.base import Trainer
from gas_gym.training.trainers.policy import PolicyTrainer
from gas_gym.training.trainers.tdr import TDRTrainer


class PixelTDR(nn.Module):
    """ψ of rows that start with pixels."""

    def __init__(self, extractor: ImageExtractor, tdr: TDR) -> None:
        super().__init__()
        self.extractor, self.tdr = extractor, tdr

    def forward(self, rows: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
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

    subgoals: Targets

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
        extractor = self.frame_buffer.layout.extractor
        assert extractor is not None
        here, there = self.actor.tdr(extractor(self.states(torch.cat([rows, later]))))[0].chunk(2)
        return there - here
