"""Acting on images: frames in, features out, and real frames back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gas_gym.acting.memory import Rows
from gas_gym.acting.step import Seen
from gas_gym.encoders.album import Album
from gas_gym.encoders.reading import Reading, check_memory
from gas_gym.preprocessing.observations import join_batches
from gas_gym.utils.frames import FrameFormat, Frames
from gas_gym.utils.types import Floats, Shape


@dataclass(frozen=True)
class ImageReading(Reading):
    """A flattened state is each image's features, then the other entries."""

    album: Album | None = None

    @property
    def formats(self) -> dict[str, FrameFormat]:
        stack = self.extractor.stack if self.extractor else 1
        return {key: FrameFormat(self.shapes[key], stack) for key in self.images}

    @property
    def history_size(self) -> int:
        return len(self.images) if self.extractor and self.extractor.stack > 1 else 0

    @property
    def goal_image(self) -> str:
        """The entry that a goal given as one image stands for."""
        return "achieved_goal" if "achieved_goal" in self.images else self.images[0]

    @property
    def goal_columns(self) -> range:
        return range(*self.extractor.places[self.images.index(self.goal_image)])

    def fits(self, key: str, shape: Shape) -> bool:
        return self.formats[key].fits(shape) if key in self.images else super().fits(key, shape)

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
        return self._join(observation, what, lambda at, frames: self.extractor.readers[at](frames))

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        if isinstance(goal, Mapping) or np.ndim(goal) < 2:
            return None
        form, shape = self.formats[self.goal_image], np.shape(goal)
        if len(shape) == 2 and not form.fits(shape):
            return None  # a batch of vectors
        if len(self.shapes) == 1:
            return self.flatten(goal, "goal")[0], False
        read = self.extractor.readers[self.images.index(self.goal_image)]
        features = read(form.read(goal, "goal")[0])
        return features[:, : len(self.goal_columns)], True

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
        sizes = self.extractor.sizes if self.extractor else []
        return [
            f"{key} feature {column}"
            for key, size in zip(self.images, sizes, strict=False)
            for column in range(size)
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


class PixelReading(ImageReading):
    """The actor reads pixels, through an extractor of its own."""

    def for_actor(self, observation: Any, states: Floats) -> Floats:
        def pixels(_: int, frames: Frames) -> Floats:
            return frames.reshape(len(frames), -1).astype(np.float32)

        return self._join(observation, "observation", pixels)[0]
