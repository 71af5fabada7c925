"""What the encoders of images share: frames in, features out, and real frames back."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from gas_gym.encoders.album import Album
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.images.cnns import Corner
from gas_gym.encoders.images.frame_buffer import FrameBuffer
from gas_gym.encoders.images.reading import ImageReading
from gas_gym.networks.bridge import Bridge
from gas_gym.torch_utils import seeded
from gas_gym.utils.frames import FrameFormat, as_frames, check_pixels
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData


@dataclass(frozen=True)
class ImageEncoder(ImageReading, Encoder):
    is_modelled = False

    windows: Mapping[str, Corner] = field(default_factory=dict)
    """For each image whose local features come from a part of it."""

    def __post_init__(self) -> None:
        check_pixels(self.formats)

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

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        parts = [pixel_rows(entries[key], form) for key, form in self.formats.items()]
        vectors = Encoder(self.vectors.shapes, ignored=self.ignored, origins=self.origins)
        return torch.cat(parts + ([vectors.rows(entries)] if vectors.shapes else []), dim=1)

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        found = super().steered_spaces(given)
        for key, form in self.formats.items():
            if form.stack > 1 or given is None:
                shape = form.stacked if form.stack > 1 else form.shape
                found[key] = spaces.Box(0, 255, shape, np.uint8)
        return found

    def with_nodes(self, wanted: Floats, data: "TrainingData", *, added: bool = False) -> Self:
        entries = self.entries(data.dataset.observations)
        frames = {key: entries[key] for key in self.images}
        album = Album.of(wanted, data.states, frames, self.album if added else None)
        return replace(self, album=album)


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

    for_reading = "size", "sizes", "stack", "places", "readers"
    added_inputs = 0
    """A state's size already counts its images' features."""

    def __init__(self, formats: list[FrameFormat], cnns: list[Any]) -> None:
        super().__init__()
        self.formats, self.size = formats, sum(cnn.size for cnn in cnns)
        self.cnns: Any = nn.ModuleList(cnns)
        self.stack, self.sizes = formats[0].stack, [cnn.size for cnn in cnns]

    @property
    def places(self) -> list[tuple[int, int]]:
        """The range of each image's features that say where the agent is."""
        starts = itertools.accumulate(self.sizes, initial=0)
        return [(start, start + cnn.places) for start, cnn in zip(starts, self.cnns, strict=False)]

    @property
    def readers(self) -> list[Bridge]:
        """From a batch of each image to its features."""
        pairs = zip(self.cnns, self.formats, strict=True)
        return [Bridge(cnn, form.stacked, dtype=np.uint8) for cnn, form in pairs]

    def forward(self, rows: Tensor) -> Tensor:
        """Replace the pixels with which each row starts by their features."""
        sizes = [math.prod(form.stacked) for form in self.formats]
        *images, rest = rows.split([*sizes, rows.shape[1] - sum(sizes)], dim=1)
        features = [
            cnn(pixels.detach().reshape(-1, *form.stacked))
            for cnn, form, pixels in zip(self.cnns, self.formats, images, strict=True)
        ]
        return torch.cat([*features, rest], dim=1)
