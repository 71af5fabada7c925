"""Turning observations into network input, for training and acting alike."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.config import GASConfig
from gas_gym.data.frames import FrameFormat, as_frames
from gas_gym.data.precision import needs_float64
from gas_gym.errors import GASValueError
from gas_gym.torch_layers.extractors import Architecture, ImageExtractor, StateExtractor
from gas_gym.torch_layers.policy_kwargs import PolicyKwargs
from gas_gym.utils.types import Floats, Mask, Shape, detached


def lookup(observation: Mapping[str, Any], key: str) -> Any:
    """Return the entry at `key`, where "a/b" means `observation["a"]["b"]`, or None."""
    if key in observation:
        return observation[key]
    outer, _, inner = key.partition("/")
    nested = observation.get(outer)
    return lookup(nested, inner) if isinstance(nested, Mapping) else None


def origin_of(rows: np.ndarray | None) -> np.ndarray | None:
    """Return what to take from each row so that float32 keeps its motion, if anything."""
    if rows is None or rows.dtype != np.float64:
        return None
    columns = rows.reshape(len(rows), -1).T
    origin = np.array([np.median(each) if needs_float64(each) else 0.0 for each in columns])
    return origin.reshape(rows.shape[1:]) if origin.any() else None


def as_numbers(
    value: Any, what: str, origin: np.ndarray | None = None, blank: Mask | None = None
) -> Floats:
    """Return `value` less `origin` and with 0 at `blank`, as finite float32, or raise."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
        raise GASValueError(
            f"The {what} is a pair (observation, info), as `env.reset()` returns. "
            "Unpack it first: `observation, info = env.reset()`."
        )
    try:
        value = detached(value)
        # A shape that does not fit is left for the caller to report.
        if origin is not None and np.shape(value)[-origin.ndim :] in (origin.shape, ()):
            value = np.asarray(value, dtype=np.float64) - origin
        array = np.asarray(value, dtype=np.float32)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise GASValueError(
            f"The {what} must be an array of numbers, not {type(value).__name__}."
        ) from error
    if blank is not None and (array.shape[-blank.ndim :] == blank.shape or blank.size == 1):
        array = np.where(blank.item() if blank.size == 1 else blank, np.float32(0), array)
    if not np.isfinite(array).all():
        raise GASValueError(
            f"The {what} holds NaN, infinity or a masked value. Check the env or sensor it is from."
        )
    return array


def by_name(values: Mapping[str, Any], names: Sequence[str], what: str) -> np.ndarray:
    """Return the named numbers, or columns of them, side by side."""
    if missing := [name for name in names if name not in values]:
        raise GASValueError(f"The {what} lacks {missing}. The agent's columns are {list(names)}.")
    try:
        columns = [np.asarray(detached(values[name]), np.float64) for name in names]
        return np.stack(np.broadcast_arrays(*columns), axis=-1)
    except (TypeError, ValueError) as error:
        raise GASValueError(
            f"The {what} must give one number for each of {list(names)}, or equally many for each."
        ) from error


def as_rows(array: Floats, shape: Shape) -> tuple[Floats, bool] | None:
    """Return one item or a batch as (rows, whether a batch); None if `shape` does not fit."""
    # The data holds a Discrete entry as a column, but an env gives it as a whole number.
    if (
        shape == (1,)
        and array.shape != shape
        and array.ndim < 2
        and (array.ndim == 0 or not (array % 1).any())
    ):
        return array.reshape(-1, 1), array.ndim == 1
    batched = array.shape != shape
    if batched and (array.ndim == 0 or array.shape[1:] != shape):
        return None
    return array.reshape(-1, math.prod(shape)), batched


def join_batches(parts: list[tuple[Floats, bool]], what: str) -> tuple[Floats, bool]:
    """Put the rows of a state's entries side by side."""
    if len(parts) == 1:
        return parts[0]
    if len({len(rows) for rows, _ in parts}) > 1:
        raise GASValueError(f"The {what}'s entries have different batch sizes. Batch them alike.")
    states = np.concatenate([rows for rows, _ in parts], axis=1)
    return states, any(batched for _, batched in parts)


def centred(values: Tensor, origin: np.ndarray | None) -> Tensor:
    """`as_numbers`, in torch."""
    if origin is not None:
        values = values.double() - torch.tensor(origin, device=values.device)
    return values.float()


def pixel_rows(images: Tensor, form: FrameFormat) -> Tensor:
    """Lay out a batch of images as the CNNs take them, each in one row."""
    places = np.arange(math.prod(form.shape)).reshape(1, *form.shape)
    order, pixels = as_frames(places).ravel(), images.flatten(1).float()  # type: ignore[arg-type]
    # An agent that stacks frames is given them already laid out.
    if form.stack > 1 or (order == places.ravel()).all():
        return pixels
    return pixels.index_select(1, torch.tensor(order, device=pixels.device))


@dataclass(frozen=True)
class StateLayout:
    """The entries that make up a state, in order. A flat state has one, named "observation"."""

    shapes: Mapping[str, Shape]
    goal_key: str = "desired_goal"
    images: tuple[str, ...] = ()
    extractor: ImageExtractor | None = None
    """Turns the images into columns. None until the first stage begins."""
    names: tuple[str, ...] | None = None
    """Of a flat state's columns, if the data gave any."""
    ignored: tuple[int, ...] = ()
    """The columns given in `ignore=`, counted without the images. A state has 0 there."""
    origins: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Taken from the entries that lie too far from 0 for float32."""
    goal_origin: np.ndarray | None = None
    """The same for a partial goal."""

    @property
    def size(self) -> int:
        vectors = (shape for key, shape in self.shapes.items() if key not in self.images)
        return self.feature_size + sum(map(math.prod, vectors))

    @property
    def feature_size(self) -> int:
        """How many of a state's first columns are features of its images."""
        return self.extractor.size if self.extractor else 0

    @cached_property
    def blanks(self) -> dict[str, Mask]:
        """Which values are ignored, for each entry that has any."""
        found, start = {}, 0
        for key in [key for key in self.shapes if key not in self.images] if self.ignored else ():
            places = start + np.arange(math.prod(self.shapes[key])).reshape(self.shapes[key])
            found[key], start = np.isin(places, self.ignored), start + places.size
        return {key: blank for key, blank in found.items() if blank.any()}

    @property
    def formats(self) -> dict[str, FrameFormat]:
        stack = self.extractor.formats[0].stack if self.extractor else 1
        return {key: FrameFormat(self.shapes[key], stack) for key in self.images}

    def architectures(
        self, config: GASConfig, policy_kwargs: PolicyKwargs
    ) -> tuple[Architecture, Architecture]:
        """Return that of ψ, and that of the actor and the critics."""
        own = partial(StateExtractor, self.shapes, policy_kwargs)
        both = Architecture(policy_kwargs.net_arch, policy_kwargs.features_extractor_class and own)
        return both, both

    def with_node_frames(self, wanted: Floats, states: Floats, observations: Any) -> Self:
        """Also keep the frames of `wanted`, which are among the `states` of `observations`."""
        return self

    def without_node_frames(self) -> Self:
        return self

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        """`flatten` in torch, for a batch, but with each image as its pixels."""
        parts = [pixel_rows(entries[key], form) for key, form in self.formats.items()]
        for key, shape in self.shapes.items():
            if key not in self.images:
                values = centred(entries[key], self.origins.get(key)).reshape(-1, math.prod(shape))
                if key in self.blanks:
                    blank = torch.tensor(self.blanks[key].ravel(), device=values.device)
                    values = values.masked_fill(blank, 0)
                parts.append(values)
        return torch.cat(parts, dim=1)

    def features(self, rows: Tensor) -> Tensor:
        """Return the states of such `rows`."""
        return self.extractor(rows) if self.extractor else rows

    def actor_rows(self, rows: Tensor) -> Tensor:
        """`for_actor` in torch."""
        return self.features(rows)

    def entries(self, observation: Any, what: str = "observation") -> dict[str, Any]:
        """Return the state's entries of an observation, unconverted."""
        if not isinstance(observation, Mapping):
            if len(self.shapes) == 1:
                return dict.fromkeys(self.shapes, observation)
            raise GASValueError(
                f"The {what} must be a dict with the keys {list(self.shapes)}, "
                f"as in the agent's data, not {type(observation).__name__}."
            )
        if self.names and "observation" not in observation:
            unread = {self.names[column]: 0 for column in self.ignored}
            return {"observation": by_name({**observation, **unread}, self.names, what)}
        found = {key: lookup(observation, key) for key in self.shapes}
        if any(value is None for value in found.values()):
            raise GASValueError(
                f"The {what} has the keys {list(observation)}, but the agent needs "
                f"{list(self.shapes)}. Use an env like the one that its data came from."
            )
        return found

    def flatten(self, observation: Any, what: str = "observation") -> tuple[Floats, bool]:
        """Return states of shape (batch, size), and whether the observation was a batch."""
        parts = []
        for key, value in self.entries(observation, what).items():
            name = what if key == "observation" else f"{what}'s entry {key!r}"
            array = as_numbers(value, name, self.origins.get(key), self.blanks.get(key))
            part = as_rows(array, self.shapes[key])
            if part is None:
                raise GASValueError(
                    f"The {name} has shape {array.shape}, but the agent learned from shape "
                    f"{self.shapes[key]}. Use an env like the one that its data came from."
                )
            parts.append(part)
        return join_batches(parts, what)

    def for_actor(self, observation: Any, states: Floats) -> Floats:
        """Return the actor's input for an observation, given its flattened `states`."""
        return states

    def fits(self, key: str, shape: Shape) -> bool:
        """Return whether an env's entry of this shape can stand for the data's."""
        return (shape or (1,)) == self.shapes[key]

    def steered_spaces(
        self, given: Mapping[str, spaces.Space[Any]] | None = None
    ) -> dict[str, spaces.Space[Any]]:
        """Return each entry's space in a steered observation, from an env's if there is one."""
        unbounded = {
            key: spaces.Box(
                -np.inf, np.inf, shape, np.float64 if key in self.origins else np.float32
            )
            for key, shape in self.shapes.items()
        }
        return dict(given or unbounded)

    def with_history(
        self, observation: Any, history: tuple[np.ndarray, ...], starts: Any
    ) -> tuple[Any, tuple[np.ndarray, ...]]:
        """Stack an observation's frames on the earlier ones. Returns it, and the new history."""
        return observation, history

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        """Return an image goal as (rows, whether they are only a part of a state), else None."""
        return None

    def is_batch(self, batched: bool, episode_start: Any) -> bool:
        """Tell one state of one value from a batch of one scalar, which has the same shape."""
        return batched or (self.size == 1 and np.ndim(episode_start) == 1)

    def unflatten(self, states: Floats) -> Any:
        """Return a copy of `states`, shape (..., size), in the form of the data's observations."""
        entries, start = {}, 0
        for key, shape in self.shapes.items():
            stop = start + math.prod(shape)
            entries[key] = states[..., start:stop].reshape(states.shape[:-1] + shape).copy()
            if key in self.origins:
                entries[key] = entries[key] + self.origins[key]
            start = stop
        return entries["observation"] if list(entries) == ["observation"] else entries

    def column_names(self) -> list[str]:
        """Return a name for each column of a flattened state."""
        return list(self.names or ()) or [
            f"{key}[{column}]"
            for key, shape in self.shapes.items()
            for column in range(math.prod(shape))
        ]
