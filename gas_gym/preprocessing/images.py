"""The layout of a state that holds images: frames in, features out, and real frames back."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces

from gas_gym._kernels.neighbours import nearest
from gas_gym.config import GASConfig
from gas_gym.data.frames import FrameFormat, Frames
from gas_gym.errors import GASValueError
from gas_gym.preprocessing.observations import StateLayout, join_batches
from gas_gym.torch_layers.extractors import Architecture, ImageExtractor
from gas_gym.torch_layers.light import Corner
from gas_gym.torch_layers.policy_kwargs import PolicyKwargs
from gas_gym.utils.types import Floats, Shape

MAX_PIXELS = 1024 * 1024


@dataclass(frozen=True)
class ImageLayout(StateLayout):
    """A flattened state is each image's features, then the other entries."""

    frame_states: Floats | None = None
    node_frames: Mapping[str, Frames] = field(default_factory=dict)
    """The real frames of `frame_states`, laid out as in the data."""
    windows: Mapping[str, Corner] = field(default_factory=dict)
    """For each image whose details come from a part of it."""

    def __post_init__(self) -> None:
        for key in self.images:
            height, width, _ = FrameFormat(self.shapes[key], 1).single
            if height * width > MAX_PIXELS:
                raise GASValueError(
                    f"The images of {key!r} are {height} x {width}, past the limit of "
                    f"{MAX_PIXELS:,} pixels. Scale them down: 64 x 64 is often enough."
                )

    @cached_property
    def vectors(self) -> StateLayout:
        shapes = {key: shape for key, shape in self.shapes.items() if key not in self.images}
        return StateLayout(shapes, ignored=self.ignored, origins=self.origins)

    def new_extractor(
        self, config: GASConfig, policy_kwargs: PolicyKwargs, generator: torch.Generator
    ) -> ImageExtractor:
        shapes = [self.shapes[key] for key in self.images]
        corners = [self.windows.get(key) for key in self.images]
        return ImageExtractor(shapes, config, policy_kwargs, generator, corners)

    def architectures(
        self, config: GASConfig, policy_kwargs: PolicyKwargs
    ) -> tuple[Architecture, Architecture]:
        return Architecture(policy_kwargs.net_arch), Architecture(policy_kwargs.net_arch)

    @property
    def goal_image(self) -> str:
        """The entry that a goal given as one image stands for."""
        return "achieved_goal" if "achieved_goal" in self.images else self.images[0]

    @property
    def goal_columns(self) -> range:
        assert self.extractor is not None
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
        assert self.extractor is not None
        return self._join(observation, what, self.extractor.read)

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        if isinstance(goal, Mapping) or np.ndim(goal) < 2:
            return None
        form, shape = self.formats[self.goal_image], np.shape(goal)
        if len(shape) == 2 and not form.fits(shape):
            return None  # a batch of vectors
        if len(self.shapes) == 1:
            return self.flatten(goal, "goal")[0], False
        assert self.extractor is not None
        features = self.extractor.read(
            self.images.index(self.goal_image), form.read(goal, "goal")[0]
        )
        return features[:, : len(self.goal_columns)], True

    def with_node_frames(self, wanted: Floats, states: Floats, observations: Any) -> Self:
        alike = np.flatnonzero(np.isin(states[:, 0], wanted[:, 0]))
        rows, entries = alike[nearest(wanted, states[alike])[0]], self.entries(observations)
        node_frames = {key: np.asarray(entries[key][rows]) for key in self.images}
        if self.frame_states is not None:
            wanted = np.concatenate([self.frame_states, wanted])
            node_frames = {
                key: np.concatenate([self.node_frames[key], node_frames[key]])
                for key in node_frames
            }
        return dataclasses.replace(self, frame_states=wanted, node_frames=node_frames)

    def without_node_frames(self) -> Self:
        return dataclasses.replace(self, frame_states=None, node_frames={})

    def unflatten(self, states: Floats) -> Any:
        """Return observations for `states`, with the kept frames whose features are nearest."""
        assert self.frame_states is not None and self.extractor is not None
        rows = np.array(states, np.float32).reshape(-1, self.size)
        found = nearest(rows, self.frame_states)[0].reshape(states.shape[:-1])
        entries = {key: np.array(self.node_frames[key][found]) for key in self.images}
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

    def with_history(
        self, observation: Any, history: tuple[np.ndarray, ...], starts: Any
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        if not any(form.stack > 1 for form in self.formats.values()):
            return observation, ()
        if not (history or (starts is not None and np.all(starts))):
            raise GASValueError(
                "This agent stacks frames, and the earlier ones live in `state`. Begin an episode "
                "with episode_start=True, then pass back the state that predict returns."
            )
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
        others = observation if isinstance(observation, Mapping) else {}
        return {**others, **entries}, tuple(kept)


class PixelLayout(ImageLayout):
    """The paper's: ψ, the actor and the critics each learn a features extractor end to end."""

    def architectures(
        self, config: GASConfig, policy_kwargs: PolicyKwargs
    ) -> tuple[Architecture, Architecture]:
        own = partial(self.new_extractor, config, policy_kwargs)
        return Architecture(policy_kwargs.net_arch), Architecture(policy_kwargs.net_arch, own)

    def for_actor(self, observation: Any, states: Floats) -> Floats:
        return self._join(
            observation,
            "observation",
            lambda _, frames: np.float32(frames).reshape(len(frames), -1),
        )[0]

    def actor_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


def make_layout(
    shapes: Mapping[str, Shape], goal_key: str, images: tuple[str, ...], config: GASConfig
) -> StateLayout:
    """Choose how observations become states."""
    if not images:
        return StateLayout(shapes, goal_key)
    kind = PixelLayout if config.image_encoder == "impala" else ImageLayout
    return kind(shapes, goal_key, images)
