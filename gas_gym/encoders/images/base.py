"""What the encoders of images share: frames in, features out, and real frames back."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from gas_gym.acting.memory import Rows
from gas_gym.acting.step import Seen
from gas_gym.data.frames import FrameFormat, Frames, as_frames
from gas_gym.encoders.album import Album
from gas_gym.encoders.base import Encoder, check_memory
from gas_gym.encoders.images.cnns import Corner
from gas_gym.encoders.images.frame_buffer import FrameBuffer
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import GoalIndex
from gas_gym.preprocessing.observations import join_batches
from gas_gym.torch_utils import get_device_of, seeded
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats, Shape

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData

MAX_PIXELS = 1024 * 1024


def check_pixels(formats: Mapping[str, FrameFormat]) -> None:
    for key, form in formats.items():
        height, width, _ = form.single
        if height * width > MAX_PIXELS:
            raise GASValueError(
                f"The images of {key!r} are {height} x {width}, past the limit of "
                f"{MAX_PIXELS:,} pixels. Scale them down: 64 x 64 is often enough."
            )


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    """A flattened state is each image's features, then the other entries."""

    is_modelled = False

    album: Album | None = None
    windows: Mapping[str, Corner] = field(default_factory=dict)
    """For each image whose local features come from a part of it."""

    def __post_init__(self) -> None:
        check_pixels(self.formats)

    @cached_property
    def vectors(self) -> Encoder:
        shapes = {key: shape for key, shape in self.shapes.items() if key not in self.images}
        return Encoder(shapes, ignored=self.ignored, origins=self.origins)

    @property
    def formats(self) -> dict[str, FrameFormat]:
        stack = self.extractor.formats[0].stack if self.extractor else 1
        return {key: FrameFormat(self.shapes[key], stack) for key in self.images}

    def new_cnn(
        self, key: str, form: FrameFormat, model: "Model", generator: torch.Generator
    ) -> Any:
        raise NotImplementedError

    def new_extractor(self, model: "Model", generator: torch.Generator) -> "ImageExtractor":
        forms = {
            key: FrameFormat(self.shapes[key], model.config.frame_stack) for key in self.images
        }
        cnns = [self.new_cnn(key, form, model, generator) for key, form in forms.items()]
        return ImageExtractor(list(forms.values()), cnns)

    def untrained(self, model: "Model", generator: torch.Generator) -> Self:
        return replace(self, extractor=self.new_extractor(model, generator).requires_grad_(False))

    def begin(self, data: "TrainingData", windows: Mapping[str, Corner]) -> FrameBuffer:
        """Give the model this encoder with untrained networks, and return its frames."""
        model, encoder = data.model, replace(self, windows=windows)
        extractor = encoder.new_extractor(model, seeded(model.seed, 5))
        model.encoder = encoder = replace(encoder, extractor=extractor.to(data.device))
        return encoder.frames(data)

    def frames(self, data: "TrainingData") -> FrameBuffer:
        return FrameBuffer(self, data.dataset, data.device)

    def states(self, data: "TrainingData") -> Floats:
        total = data.dataset.n_rows * len(self.images)
        with progress("Embedding the images", total, show=data.progress_bar) as advance:
            return self.frames(data).states(advance)

    def own_goals(self, data: "TrainingData") -> Floats | None:
        if len(self.shapes) == 1:
            return None
        return np.ascontiguousarray(data.states[:, self.goal_columns])

    def saved(self, arrays: dict[str, Any]) -> dict[str, Any]:
        arrays |= self.album.arrays() if self.album else {}
        return {"windows": self.windows}

    def restored(self, model: "Model", manifest: Mapping[str, Any], reader: "Reader") -> Self:
        if not (model.finished or reader.names("eyes")):
            return self
        windows = dict(manifest.get("windows", {})).items()
        corners = {
            str(key): (reader.count(top), reader.count(left)) for key, (top, left) in windows
        }
        with torch.device("meta"):
            encoder = replace(self, windows=corners).untrained(model, torch.Generator())
        reader.fill(encoder.extractor, "extractor")
        if "graph" not in model.finished:
            return encoder
        shapes = {key: self.shapes[key] for key in self.images}
        return replace(encoder, album=Album.read(reader, encoder.size, shapes, np.uint8))

    def goal_module(self, index: GoalIndex) -> tuple[nn.Module, np.ndarray]:
        if not np.array_equal(index.goals, index.states[:, self.goal_columns]):
            return super().goal_module(index)
        key = self.goal_image
        module = _ImageGoal(self.extractor.cnns[self.images.index(key)], self.formats[key])
        return module, np.zeros(self.steered_spaces()[key].shape, np.uint8)

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        parts = [pixel_rows(entries[key], form) for key, form in self.formats.items()]
        return torch.cat(parts + ([self.vectors.rows(entries)] if self.vectors.shapes else []), 1)

    @property
    def history_size(self) -> int:
        return len(self.images) if self.extractor and self.extractor.formats[0].stack > 1 else 0

    @property
    def goal_image(self) -> str:
        """The entry that a goal given as one image stands for."""
        return "achieved_goal" if "achieved_goal" in self.images else self.images[0]

    @property
    def goal_columns(self) -> range:
        return self.extractor.place_columns(self.images.index(self.goal_image))

    def fits(self, key: str, shape: Shape) -> bool:
        return self.formats[key].fits(shape) if key in self.images else super().fits(key, shape)

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        found = super().steered_spaces(given)
        for key, form in self.formats.items():
            if form.stack > 1 or given is None:
                shape = form.stacked if form.stack > 1 else form.shape
                found[key] = spaces.Box(0, 255, shape, np.uint8)
        return found

    def _join(self, observation: Any, what: str, convert: Any) -> tuple[Floats, bool]:
        entries, parts = self.entries(observation, what), []
        for index, (key, form) in enumerate(self.formats.items()):
            name = what if key == "observation" else f"{what}'s entry {key!r}"
            frames, batched = form.read(entries[key], name)
            parts.append((convert(index, frames), batched))
        if self.vectors.shapes:
            parts.append(self.vectors.flatten(entries, what))
        return join_batches(parts, what)

    def flatten(self, observation: Any, what: str = "observation") -> tuple[Floats, bool]:
        return self._join(observation, what, self.extractor.read)

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        if isinstance(goal, Mapping) or np.ndim(goal) < 2:
            return None
        form, shape = self.formats[self.goal_image], np.shape(goal)
        if len(shape) == 2 and not form.fits(shape):
            return None  # a batch of vectors
        if len(self.shapes) == 1:
            return self.flatten(goal, "goal")[0], False
        features = self.extractor.read(
            self.images.index(self.goal_image), form.read(goal, "goal")[0]
        )
        return features[:, : len(self.goal_columns)], True

    def with_nodes(self, wanted: Floats, data: "TrainingData", *, added: bool = False) -> Self:
        entries = self.entries(data.dataset.observations)
        frames = {key: entries[key] for key in self.images}
        album = Album.of(wanted, data.states, frames, self.album if added else None)
        return replace(self, album=album)

    def unflatten(self, states: Floats) -> Any:
        """Return observations for `states`, with the kept frames whose features are nearest."""
        assert self.album is not None
        entries = self.album.nearest(states)
        rest = self.vectors.unflatten(states[..., self.extractor.size :])
        entries |= rest if isinstance(rest, dict) else {"observation": rest}
        if list(entries) == ["observation"]:
            return entries["observation"]
        return {key: entries[key] for key in self.shapes}

    def column_names(self) -> list[str]:
        cnns = self.extractor.cnns if self.extractor else []
        return [
            f"{key} feature {column}"
            for key, cnn in zip(self.images, cnns, strict=False)
            for column in range(cnn.size)
        ] + self.vectors.column_names()

    def observe(self, observation: Any, history: Rows, starts: Any) -> Seen:
        if not self.history_size:
            return super().observe(observation, history, starts)
        check_memory(history, starts, "stacks frames")
        entries, kept = self.entries(observation), []
        for index, (key, form) in enumerate(self.formats.items()):
            stacks, batched = form.read(entries[key], "observation")
            if history and history[index].shape == stacks.shape:
                channels = form.single[2]
                moved = np.concatenate(
                    [history[index][..., channels:], stacks[..., -channels:]], -1
                )
                fresh = np.asarray(starts, bool).reshape(-1, 1, 1, 1)
                stacks = np.where(fresh, stacks, moved)
            entries[key] = stacks if batched else stacks[0]
            kept.append(stacks)
        whole = {**observation, **entries} if isinstance(observation, Mapping) else entries
        return Seen(whole, *self.flatten(whole), tuple(kept))


def pixel_rows(images: Tensor, form: FrameFormat) -> Tensor:
    """Lay out a batch of images as the CNNs take them, each in one row."""
    places = np.arange(math.prod(form.shape)).reshape(1, *form.shape)
    order, pixels = as_frames(places).ravel(), images.flatten(1).float()  # type: ignore[arg-type]
    # An agent that stacks frames is given them already laid out.
    if form.stack > 1 or (order == places.ravel()).all():
        return pixels
    return pixels.index_select(1, torch.tensor(order, device=pixels.device))


class ImageExtractor(nn.Module):
    """Turns the images of a state into `size` features, each image's side by side."""

    added_inputs = 0
    """A state's size already counts its images' features."""

    def __init__(self, formats: list[FrameFormat], cnns: list[Any]) -> None:
        super().__init__()
        self.formats, self.size = formats, sum(cnn.size for cnn in cnns)
        self.cnns: Any = nn.ModuleList(cnns)

    def place_columns(self, image: int) -> range:
        """Return the features of one image that say where the agent is."""
        start = sum(cnn.size for cnn in self.cnns[:image])
        return range(start, start + self.cnns[image].places)

    @torch.no_grad()
    def read(self, image: int, frames: Frames) -> Floats:
        """Return the features of a batch of one of the images."""
        cnn = self.cnns[image]
        return cnn(torch.tensor(frames, device=get_device_of(cnn))).cpu().numpy()

    def forward(self, rows: Tensor) -> Tensor:
        """Replace the pixels with which each row starts by their features."""
        sizes = [math.prod(form.stacked) for form in self.formats]
        *images, rest = rows.split([*sizes, rows.shape[1] - sum(sizes)], dim=1)
        features = [
            cnn(pixels.detach().reshape(-1, *form.stacked))
            for cnn, form, pixels in zip(self.cnns, self.formats, images, strict=True)
        ]
        return torch.cat([*features, rest], dim=1)


class _ImageGoal(nn.Module):
    def __init__(self, cnn: Any, form: FrameFormat) -> None:
        super().__init__()
        self.cnn, self.form = deepcopy(cnn).cpu(), form

    def forward(self, goal: Tensor) -> Tensor:
        pixels = pixel_rows(goal[None], self.form).reshape(1, *self.form.stacked)
        return self.cnn(pixels)[0, : self.cnn.places]
