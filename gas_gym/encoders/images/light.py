"""The default encoder of images. It is learned before ψ, and its features then stand for them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.config import fill
from gas_gym.encoders.images.base import ImageEncoder
from gas_gym.encoders.images.cnns import Corner, LightCNN
from gas_gym.encoders.images.pretraining import PretrainingTrainer, busiest_window, outruns
from gas_gym.encoders.images.slow_features import fit_light
from gas_gym.networks.trainer import Trainer, scaled_updates
from gas_gym.torch_utils import seeded
from gas_gym.utils.frames import FrameFormat
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.training_data import TrainingData

_INPUTS_PER_IMAGE = 4


class LightEncoder(ImageEncoder):
    name = "light"
    policy_effort = 2  # The policy must learn to read the local features.

    def new_cnn(
        self, key: str, form: FrameFormat, model: "Model", generator: torch.Generator
    ) -> Any:
        return LightCNN(form, model.config.image_details or 0, generator, self.windows.get(key))

    @property
    def slow_columns(self) -> list[int]:
        return [at for places in self.extractor.places for at in range(*places)]

    def for_tdr(self, used: Tensor) -> tuple[Tensor, int]:
        # An image's local features are for the policy. Its slow ones describe a few quantities.
        used[np.setdiff1d(np.arange(self.feature_size), self.slow_columns)] = False
        vectors = int(used[self.feature_size : self.size].sum())
        return used, vectors + _INPUTS_PER_IMAGE * len(self.images)

    def slow_features(self, data: "TrainingData") -> tuple[Floats, dict[str, Tensor]]:
        """Solve for each image's. Returns them beside the vectors for every row, and the fit."""
        if "slow features" not in data.sensed:
            model = replace(data.model, config=data.model.config.replace(image_details=1))
            probe = replace(self, windows={}).untrained(model, seeded(0))
            buffer, places = probe.frames(data), []
            blind = data.with_states(buffer.vectors)
            for image, cnn in enumerate(probe.extractor.to(data.device).cnns):
                fit_light(cnn, buffer, image, blind)
                data.group.broadcast_tensors(cnn.buffers())
                blocks = torch.arange(data.dataset.n_rows).split(buffer.rows_at_once(image))
                places.append(
                    torch.cat([cnn.slow(buffer.frames(image, rows)) for rows in blocks]).cpu()
                )
            states = np.hstack([*places, buffer.vectors])
            data.check_changes(np.ptp(states, axis=0), "images")
            data.sensed["slow features"] = states, dict(probe.extractor.named_buffers())
        return data.sensed["slow features"]

    def trainer(self, data: "TrainingData") -> Trainer | None:
        """Return the trainer of the images' local features."""
        model = data.model
        if model.tdr is not None:
            return None  # A checkpoint that holds ψ was written after the encoder was finished.
        states, fitted = self.slow_features(data)
        slow = data.with_states(states)
        # The more values an action has, the more of a frame's detail it takes to choose one.
        size = slow.actions[0].numel()
        updates = scaled_updates(np.clip(100 * size**2, 1000, 12_000), model.config, slow)
        derived = {"image_details": min(6 * size, 64), "image_steps": updates}
        model.config = data.group.broadcast(fill(model.config, inputs="slow", **derived))
        buffer = self.begin(data, {})

        def trainer(windows: Mapping[str, Corner]) -> PretrainingTrainer:
            frames = self.begin(data, windows)
            model.encoder.extractor.load_state_dict(fitted, strict=False)
            return PretrainingTrainer(frames, slow, model.actions, model.config, model.seed)

        def choose_windows() -> Mapping[str, Corner]:
            """Give an image its busiest window if the actions are told sooner from that alone."""
            windows, label = dict[str, Corner](), "Choosing where to look"
            with progress(label, len(self.images), show=data.progress_bar) as advance:
                for image, key in enumerate(self.images):
                    corner = busiest_window(buffer, image, slow)
                    if corner and outruns(trainer(windows | {key: corner}), trainer(windows)):
                        windows[key] = corner
                    advance(1)
            return windows

        # An encoder that has its networks comes from a checkpoint, which holds the choice too.
        return trainer(self.windows if self.extractor else data.group.on_rank_zero(choose_windows))
