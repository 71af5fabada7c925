"""Setting up the first stage for data that holds images."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from gas_gym.errors import GASValueError
from gas_gym.networks.tdr import Encoder
from gas_gym.preprocessing.images import ImageLayout
from gas_gym.torch_layers.extractors import Eyes
from gas_gym.torch_utils import seeded
from gas_gym.training import calibration
from gas_gym.training.trainers.base import Trainer
from gas_gym.training.trainers.pixels import PixelTDRTrainer
from gas_gym.training.trainers.pretraining import SightTrainer
from gas_gym.training.trainers.slow_features import fit_light

if TYPE_CHECKING:
    from gas_gym.training.stages import Stages

# What the calibration is told of a world that it cannot measure before ψ exists.
_UNKNOWN_WORLD = {"extent": 100, "inputs": 64}


class _SeeingEncoder(nn.Module):
    """ψ of rows that start with pixels."""

    def __init__(self, eyes: Eyes, encoder: Encoder) -> None:
        super().__init__()
        self.eyes, self.encoder = eyes, encoder

    def forward(self, rows: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
        return self.encoder(self.eyes(rows), hidden_dtype)


def _give_eyes(stages: "Stages") -> Eyes:
    model, layout = stages.model, stages.model.layout
    assert isinstance(layout, ImageLayout)
    eyes = Eyes([layout.shapes[key] for key in layout.images], model.config, seeded(model.seed, 5))
    model.layout = dataclasses.replace(layout, eyes=eyes.to(stages.device))
    return eyes


def light_trainer(stages: "Stages") -> Trainer:
    """Solve for each image's slow features, and return the trainer of its details."""
    model, vectors = stages.model, stages.footage.vectors
    blind = stages.trajectories(vectors)
    model.config = stages.team.agree(calibration.for_light_encoder(model.config, blind))
    eyes, footage, places = _give_eyes(stages), stages.footage, []
    for image, lens in enumerate(eyes.lenses):
        fit_light(lens, footage, image, blind)
        stages.team.copy_leader(lens.buffers())
        blocks = torch.arange(len(vectors)).split(footage.rows_at_once(image))
        places.append(torch.cat([lens.slow(footage.frames(image, rows)) for rows in blocks]).cpu())
    states = np.hstack([*places, vectors])
    if not np.ptp(states, axis=0).any():
        raise GASValueError(
            "The images never change within an episode, so there is nothing to learn. "
            "If they came from an env that reuses its array, copy each one as you record it."
        )
    data = stages.trajectories(states)
    return SightTrainer(footage, data, model.actions.size, model.config, model.seed)


def end_to_end_trainer(stages: "Stages") -> Trainer:
    """Return the trainer of ψ together with its image encoder."""
    model, blind = stages.model, stages.trajectories(stages.footage.vectors)
    config = stages.team.agree(calibration.for_tdr(model.config, blind, **_UNKNOWN_WORLD))
    model.config = config
    eyes = _give_eyes(stages)
    model.encoder = Encoder(model.layout.size, (), config, seeded(model.seed, 0))
    psi = _SeeingEncoder(eyes, model.encoder)
    return PixelTDRTrainer(stages.footage, psi, blind, config, model.seed)
