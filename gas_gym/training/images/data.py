"""Training data that holds images, and the choice among the kinds of data."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.errors import GASValueError
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.preprocessing.encoding import Encoding, find_period, unwrapped_period
from gas_gym.preprocessing.frame_buffer import FrameBuffer
from gas_gym.preprocessing.images import ImageLayout, PixelLayout
from gas_gym.torch_layers.extractors import ImageExtractor
from gas_gym.torch_layers.light import Corner
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training import calibration
from gas_gym.training.data import TrainingData
from gas_gym.training.images.odometry import HeadingTrainer, OdometryTrainer
from gas_gym.training.images.pixels import PixelPolicyTrainer, PixelTDR, PixelTDRTrainer
from gas_gym.training.images.pretraining import PretrainingTrainer, busiest_window, outruns
from gas_gym.training.images.slow_features import fit_light
from gas_gym.training.trainers.base import Trainer
from gas_gym.training.trainers.policy import PolicyTrainer
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats

# What the calibration is told of a world that it cannot measure before ψ exists.
_UNKNOWN_WORLD = {"extent": 100, "inputs": 64}
_INPUTS_PER_IMAGE = 4
_LEAST_EXPLAINED = 0.1


class ImageData(TrainingData):
    """The light encoder is learned first, and its features then stand for the images."""

    @property
    def layout(self) -> ImageLayout:
        assert isinstance(self.model.layout, ImageLayout)
        return self.model.layout

    @property
    def frame_buffer(self) -> FrameBuffer:
        return FrameBuffer(self.layout, self.dataset, self.device)

    @cached_property
    def states(self) -> Floats:
        total = self.dataset.n_rows * len(self.layout.images)
        with progress("Embedding the images", total, show=self.progress_bar) as advance:
            return self.frame_buffer.states(advance)

    @cached_property
    def partial_goals(self) -> Floats | None:
        if self.dataset.achieved_goals is None and len(self.layout.shapes) > 1:
            return np.ascontiguousarray(self.states[:, self.layout.goal_columns])
        return super().partial_goals

    @property
    def _slow_columns(self) -> list[int]:
        extractor, images = self.layout.extractor, range(len(self.layout.images))
        assert extractor is not None
        return [column for image in images for column in extractor.place_columns(image)]

    def for_tdr(self, used: Tensor) -> tuple[Tensor, int]:
        # An image's details are for the policy. Its slow features describe a few quantities.
        layout = self.layout
        used[np.setdiff1d(np.arange(layout.feature_size), self._slow_columns)] = False
        vectors = int(used[layout.feature_size : layout.size].sum())
        return used, vectors + _INPUTS_PER_IMAGE * len(layout.images)

    def with_odometry(self, config: GASConfig, *, resumed: bool) -> tuple[GASConfig, Actor | None]:
        """Learn the odometer if a window follows the body, and use it if it explains the moves."""
        # A checkpoint holds the choice, unless it is older than odometry.
        suits = bool(self.layout.windows) and config.objective == "bc" and not resumed
        if not (suits if config.odometry is None else config.odometry):
            return config.replace(odometry=False), None
        actor: Any = self.new_actor(config.replace(odometry=True)).to(self.device)
        actor.network.body[self._slow_columns] = 0
        seen = self.tdr.scale != 0
        actor.network.bearings[: len(seen)] = seen
        points = on_device(self.embeddings, self.device)
        trainer = OdometryTrainer(
            actor, self.model.actions, self.trajectories, points, config, self.model.seed
        )
        trainer.run_to_end("Learning the odometer", show=self.progress_bar)
        trainer.finish()
        uses = config.odometry or trainer.explained() >= _LEAST_EXPLAINED
        return config.replace(odometry=uses), actor

    def policy_trainer(self, actor: Actor, config: GASConfig) -> PolicyTrainer:
        kind = HeadingTrainer if config.odometry else PolicyTrainer
        return kind(*self.policy_arguments(actor, config))

    def _new_extractor(self, windows: Mapping[str, Corner]) -> ImageExtractor:
        model, layout = self.model, dataclasses.replace(self.layout, windows=windows)
        extractor = layout.new_extractor(model.config, model.policy_kwargs, seeded(model.seed, 5))
        model.layout = dataclasses.replace(layout, extractor=extractor.to(self.device))
        return extractor

    def image_trainer(self) -> Trainer | None:
        """Solve for each image's slow features, and return the trainer of its details."""
        model, vectors = self.model, self.frame_buffer.vectors
        if model.tdr is not None:
            return None  # A checkpoint that holds ψ was written after the encoder was finished.
        blind, given = self.with_states(vectors), self.layout
        model.config = self.group.broadcast(calibration.for_light_encoder(model.config, blind))
        extractor, buffer, places = self._new_extractor({}), self.frame_buffer, []
        for image, cnn in enumerate(extractor.cnns):
            fit_light(cnn, buffer, image, blind)
            self.group.broadcast_tensors(cnn.buffers())
            blocks = torch.arange(len(vectors)).split(buffer.rows_at_once(image))
            places.append(
                torch.cat([cnn.slow(buffer.frames(image, rows)) for rows in blocks]).cpu()
            )
        states = np.hstack([*places, vectors])
        if not np.ptp(states, axis=0).any():
            raise GASValueError(
                "The images never change within an episode, so there is nothing to learn. "
                "If they came from an env that reuses its array, copy each one as you record it."
            )
        data, fitted = self.with_states(states), dict(extractor.named_buffers())

        def trainer(windows: Mapping[str, Corner]) -> PretrainingTrainer:
            self._new_extractor(windows).load_state_dict(fitted, strict=False)
            return PretrainingTrainer(
                self.frame_buffer, data, model.actions, model.config, model.seed
            )

        if given.extractor is not None:  # It comes from a checkpoint, which holds the choice too.
            return trainer(given.windows)
        return trainer(self.group.on_rank_zero(lambda: self._choose_windows(trainer, data)))

    def _choose_windows(
        self, trainer: Callable[[Mapping[str, Corner]], PretrainingTrainer], data: Trajectories
    ) -> Mapping[str, Corner]:
        """Give an image its busiest window if the actions are told sooner from that alone."""
        windows: dict[str, Corner] = {}
        images = self.layout.images
        with progress("Choosing where to look", len(images), show=self.progress_bar) as advance:
            for image, key in enumerate(images):
                corner = busiest_window(self.frame_buffer, image, data)
                if corner and outruns(trainer(windows | {key: corner}), trainer(windows)):
                    windows[key] = corner
                advance(1)
        return windows


class PixelData(ImageData):
    """The paper's way: each network learns its own encoder, from the pixels."""

    rows_to_check = 256

    def actor_inputs(self, rows: Tensor) -> Tensor:
        return self.frame_buffer.raw_rows(rows)

    def image_trainer(self) -> Trainer:
        """Return the trainer of ψ together with its image encoder."""
        model, blind = self.model, self.with_states(self.frame_buffer.vectors)
        config = self.group.broadcast(calibration.for_tdr(model.config, blind, **_UNKNOWN_WORLD))
        model.config = config
        extractor = self._new_extractor({})
        rows, vectors = evenly(blind.rows, 100_000).cpu().numpy(), self.frame_buffer.vectors
        table = np.stack([vectors[rows].T, vectors[rows + 1].T], axis=1)
        angles = [
            (extractor.size + at, find_period(*table[at]) or unwrapped_period(table, at))
            for at in self.dataset.angles
        ]
        encoding = Encoding(model.layout.size, angles=self.group.broadcast(angles))
        model.tdr = model.new_tdr(encoding, seeded(model.seed, 0))
        tdr = PixelTDR(extractor, model.tdr)
        return PixelTDRTrainer(self.frame_buffer, tdr, blind, config, model.seed)

    def policy_trainer(self, actor: Actor, config: GASConfig) -> PolicyTrainer:
        return PixelPolicyTrainer(self.frame_buffer, *self.policy_arguments(actor, config))


def training_data(model: Model, *arguments: Any) -> TrainingData:
    """Return the kind of `TrainingData` that goes with the model's layout."""
    kinds = {ImageLayout: ImageData, PixelLayout: PixelData}
    return kinds.get(type(model.layout), TrainingData)(model, *arguments)  # type: ignore[arg-type]
