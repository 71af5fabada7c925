"""The encoder whose state is things: where each is, then the body, then any other entries."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from gas_gym.acting.memory import Rows, starts_none
from gas_gym.acting.step import Seen
from gas_gym.config import fill
from gas_gym.data.frames import FrameFormat
from gas_gym.encoders.album import Album
from gas_gym.encoders.base import Encoder, check_memory, free_key
from gas_gym.encoders.images.base import check_pixels, pixel_rows
from gas_gym.encoders.things import body, health
from gas_gym.encoders.things.clips import Clips, Read, shrunk
from gas_gym.encoders.things.columns import KINDS, TURNING, Layout, Reckoning
from gas_gym.encoders.things.finding import Labels, Things
from gas_gym.encoders.things.reader import Reader
from gas_gym.encoders.things.trainer import ThingTrainer, body_shares
from gas_gym.errors import GASValueError
from gas_gym.networks.portable import Traced
from gas_gym.preprocessing.observations import as_numbers, as_rows, join_batches, lookup
from gas_gym.torch_utils import get_device_of, seeded
from gas_gym.utils.progress import progress
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader as FileReader
    from gas_gym.training_data import TrainingData

_UPDATES = 12_000
_AT_ONCE = 256
# In a value's spreads, or in radians: a thing this near to its place in a goal has arrived.
_NEAR = 0.3
_HELD_OUT, _PIECE = 0.04, 100


def _frames_of(encoder: Encoder, data: "TrainingData", key: str) -> Read:
    entry = Encoder.entries(encoder, data.dataset.observations)[key]
    form = FrameFormat(encoder.shapes[key], 1)
    return lambda rows: shrunk(torch.tensor(form.read(entry[rows.numpy()], "data")[0]))


def _blind(data: "TrainingData") -> Any:
    blind = data.with_states(np.zeros((data.dataset.n_rows, 0), np.float32))
    # The body's columns are chosen on held-out rows, so even a few long episodes must spare some.
    pieces = np.union1d(blind.episode_ends, np.arange(_PIECE, data.dataset.n_rows, _PIECE))
    return replace(blind, episode_ends=pieces).holding_out(_HELD_OUT)


def things_in(data: "TrainingData") -> tuple[str, Things]:
    """Return the image that shows the most things, and those. Every process gets the first's."""

    def find() -> tuple[str, Things]:
        encoder, last_rows = data.model.encoder, _blind(data).last_rows.cpu()
        found = []
        with progress("Looking for things", len(encoder.images), show=data.progress_bar) as advance:
            for key in sorted(encoder.images, key=lambda key: key == "achieved_goal"):
                clips = Clips.of(_frames_of(encoder, data, key), last_rows)
                found.append((key, Things.find(clips) if clips else Things([], [], last_rows)))
                advance(1)
        return max(found, key=lambda each: len(each[1].kinds))

    if "things" not in data.sensed:
        data.sensed["things"] = data.group.on_rank_zero(find)
    return data.sensed["things"]


@dataclass(frozen=True)
class ThingEncoder(Encoder):
    name = "things"
    policy_effort = 2  # Its columns are noisy.

    camera: str = ""
    """The image that the things are in. Any other is not used."""
    album: Album | None = None

    def __post_init__(self) -> None:
        check_pixels({key: FrameFormat(self.shapes[key], 1) for key in self.images})

    @cached_property
    def form(self) -> FrameFormat:
        return FrameFormat(self.shapes[self.camera], 1)

    @cached_property
    def vectors(self) -> Encoder:
        shapes = {key: shape for key, shape in self.shapes.items() if key not in self.images}
        return Encoder(shapes, ignored=self.ignored, origins=self.origins)

    @property
    def layout(self) -> Layout:
        return self.extractor.layout

    @cached_property
    def reckoning(self) -> Reckoning:
        return Reckoning(*self.extractor.reckoning.cpu().numpy())

    @cached_property
    def state_key(self) -> str:
        """The state's name in a steered observation."""
        return free_key("things", self.shapes)

    @cached_property
    def steered_keys(self) -> tuple[str, ...]:
        return *self.shapes, self.state_key

    @property
    def observed_size(self) -> int:
        return sum(int(np.prod(shape)) for shape in self.shapes.values())

    @property
    def own_columns(self) -> slice:
        return slice(0, None)

    def column_names(self) -> list[str]:
        parts = range(self.feature_size - len(self.layout.names))
        return [*self.layout.names, *(f"body {n}" for n in parts), *self.vectors.column_names()]

    # Learning

    def _new_reader(self, model: "Model", kinds: Any, generator: torch.Generator) -> Reader:
        shape = shrunk(torch.empty(1, *self.form.single, dtype=torch.uint8)).shape[1:]
        return Reader(tuple(shape), Layout(tuple(kinds)), model.actions.size, generator)

    def _labels(self, data: "TrainingData") -> Labels:
        if "labels" not in data.sensed:
            camera, things = things_in(data)
            read, last_rows = _frames_of(self, data, camera), _blind(data).last_rows.cpu()
            data.sensed["labels"] = things.labels(read, last_rows)
        return data.sensed["labels"]

    def trainer(self, data: "TrainingData") -> ThingTrainer | None:
        model = data.model
        if model.tdr is not None:
            return None  # A checkpoint that holds ψ was written after the encoder was finished.
        (camera, things), blind = things_in(data), _blind(data)
        # A run whose policy is cut short by hand is a trial, which the encoder should not outlast.
        updates = max(1, round(_UPDATES * model.config.effort))
        model.config = fill(
            model.config, encoder_steps=min(updates, model.config.policy_steps or updates)
        )
        encoder = replace(self, camera=camera)
        reader = encoder._new_reader(model, things.kinds, seeded(model.seed, 5))
        read, labels = _frames_of(self, data, camera), self._labels(data)
        reader.fit(read(torch.from_numpy(data.spread_rows(500))), labels.values, things.anchors)
        data.group.broadcast_tensors(list(reader.to(data.device).buffers()))
        model.encoder = replace(encoder, extractor=reader)
        given = blind, model.actions.encode(blind.actions), model.config, model.seed
        return ThingTrainer(reader, read, labels, *given)

    def _body_shares(self, data: "TrainingData") -> Tensor:
        blind, read = _blind(data), _frames_of(self, data, self.camera)
        return body_shares(self.extractor, read, blind, data.model.actions.encode(blind.actions))

    def finished(self, data: "TrainingData") -> Self:
        """Give each action the response that the network sees best."""
        reader = self.extractor

        def choose() -> tuple[Tensor, Tensor]:
            shares, sums = self._body_shares(data).cpu(), reader.reckoning.cpu()
            # Joints' readings say more than a sum does.
            if data.model.actions.is_continuous and not self.vectors.shapes:
                given = data.dataset.actions, shares, data.episode_ends
                sums = torch.tensor(np.array(body.reckoning(*given)))
            return body.chosen(shares), sums

        for buffer, value in zip(
            (reader.responses, reader.reckoning), data.group.on_rank_zero(choose), strict=True
        ):
            buffer.copy_(value)
        return replace(self)

    def _readings(self, data: "TrainingData") -> Floats:
        """Return what the network makes of every row. Each frame is read once."""
        if "readings" not in data.sensed:
            count, read, parts = data.dataset.n_rows, _frames_of(self, data, self.camera), []
            with progress("Reading the frames", count, show=data.progress_bar) as advance:
                for rows in torch.arange(count).split(_AT_ONCE):
                    parts.append(self.read(read(rows)))
                    advance(len(rows))
            data.sensed["readings"] = np.concatenate(parts)
        return data.sensed["readings"]

    def states(self, data: "TrainingData") -> Floats:
        readings = self._readings(data)
        held = self.layout.followed(readings, data.episode_ends)
        sums = self.reckoning.followed(data.dataset.actions, data.episode_ends)
        columns = self.layout.columns(held, readings, sums)
        if not self.vectors.shapes:
            return columns
        return np.hstack([columns, self.vectors.flatten(data.dataset.observations)[0]])

    def own_goals(self, data: "TrainingData") -> Floats:
        return np.ascontiguousarray(data.states[:, : len(self.layout.names)])

    def own_tolerance(self) -> Tolerance:
        widths = np.where(self.layout.switches, 0.5, _NEAR * self.extractor.spreads.cpu().numpy())
        widths[cosines := self.layout.firsts(TURNING) + 2] = _NEAR
        return Tolerance(tuple(np.delete(widths, cosines + 1)))

    def checks(self, data: "TrainingData") -> list[tuple[str, float, bool, str]]:
        rows, labels = _blind(data).held_out_rows.cpu().numpy(), self._labels(data)
        held = self.layout.followed(self._readings(data), data.episode_ends)[
            rows, : labels.values.shape[1]
        ]
        seen = labels.values.numpy()[rows], labels.hidden.numpy()[rows]
        found = [health.misread(self.layout, held, *seen, self.extractor.spreads.cpu().numpy())]
        found.append(health.others(things_in(data)[1].others))
        if not self.vectors.shapes:
            found.append(health.body(float(self._body_shares(data).max())))
        return found

    def with_nodes(self, wanted: Floats, data: "TrainingData", *, added: bool = False) -> Self:
        entries = Encoder.entries(self, data.dataset.observations)
        frames = {key: entries[key] for key in self.images}
        album = Album.of(wanted, data.states, frames, self.album if added else None)
        return replace(self, album=album)

    def saved(self, arrays: dict[str, Any]) -> dict[str, Any]:
        arrays |= self.album.arrays() if self.album else {}
        return {"camera": self.camera, "things": self.layout.kinds} if self.extractor else {}

    def restored(self, model: "Model", manifest: Mapping[str, Any], reader: "FileReader") -> Self:
        if "things" not in manifest:
            return self
        if manifest["camera"] not in self.images or not {*manifest["things"]} <= {*KINDS}:
            raise ValueError("the things are of an unknown kind, or in no image")
        encoder = replace(self, camera=manifest["camera"])
        reader.take("eyes.anchors", (len(manifest["things"]), 2))
        with torch.device("meta"):
            network = encoder._new_reader(model, manifest["things"], torch.Generator())
        reader.fill(network, "extractor")
        encoder = replace(encoder, extractor=network.requires_grad_(False))
        if "graph" not in model.finished:
            return encoder
        shapes = {key: self.shapes[key] for key in self.images}
        return replace(encoder, album=Album.read(reader, encoder.size, shapes, np.uint8))

    def exported(self) -> dict[str, Any]:
        return {
            "things": {"key": self.state_key, "camera": self.camera, "kinds": self.layout.kinds}
        }

    def exports(self, state: Mapping[str, np.ndarray]) -> dict[str, Traced]:
        look = _Look(deepcopy(self.extractor).cpu(), self.form)
        return {"things.onnx": Traced(look, {self.camera: state[self.camera]}, "readings")}

    # Acting

    @torch.inference_mode()
    def read(self, frames: Tensor) -> Floats:
        """Return the readings of frames that have been `shrunk`."""
        return self.extractor(frames.to(get_device_of(self.extractor))).cpu().numpy()

    def _look(self, image: Any, what: str) -> tuple[Floats, bool]:
        frames, batched = self.form.read(image, what)
        return self.read(shrunk(torch.tensor(frames))), batched

    def entries(self, observation: Any, what: str = "observation") -> dict[str, Any]:
        entries = super().entries(observation, what)
        if isinstance(observation, Mapping) and self.state_key in observation:
            entries[self.state_key] = observation[self.state_key]
        return entries

    def _seen(self, observation: Any, what: str, history: Rows = (), starts: Any = None) -> Seen:
        entries = Encoder.entries(self, observation, what)
        name = what if self.camera == "observation" else f"{what}'s entry {self.camera!r}"
        readings, batched = self._look(entries[self.camera], name)
        held = self.layout.remembered(None, readings)
        sums = np.tile(self.reckoning.start, (len(held), 1))
        if [np.shape(each) for each in history] == [held.shape, sums.shape]:
            goes_on = starts_none(starts, len(held))[:, None]
            held = np.where(goes_on, self.layout.remembered(history[0], readings), held)
            sums = np.where(goes_on, history[1], sums)
        parts = [(self.layout.columns(held, readings, sums), batched)]
        parts += [self.vectors.flatten(entries, what)] if self.vectors.shapes else []
        states, batched = join_batches(parts, what)
        entries[self.state_key] = states if batched else states[0]
        whole = {**observation, **entries} if isinstance(observation, Mapping) else entries
        return Seen(whole, states, batched, (held, sums))

    def flatten(self, observation: Any, what: str = "observation") -> tuple[Floats, bool]:
        """A steered observation brings its state. Any other is read on its own."""
        if not (isinstance(observation, Mapping) and self.state_key in observation):
            return self._seen(observation, what)[1:3]
        found = as_rows(as_numbers(observation[self.state_key], self.state_key), (self.size,))
        if found is None:
            raise GASValueError(
                f"Each {what} needs a {self.state_key!r} of shape ({self.size},). Wrap the env "
                "with this agent's own planner."
            )
        return found

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        if self.state_key not in entries:
            raise GASValueError(
                f"This policy needs the {self.state_key!r} that GASPlannerWrapper adds to "
                "observations."
            )
        return entries[self.state_key].float()

    def features(self, rows: Tensor) -> Tensor:
        return rows

    def fits(self, key: str, shape: tuple[int, ...]) -> bool:
        if key in self.images:
            return FrameFormat(self.shapes[key], 1).fits(shape)
        return super().fits(key, shape)

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        found = super().steered_spaces(given)
        for key in () if given else self.images:
            found[key] = spaces.Box(0, 255, self.shapes[key], np.uint8)
        return found | {self.state_key: spaces.Box(-np.inf, np.inf, (self.size,))}

    @property
    def history_size(self) -> int:
        return 2

    def observe(self, observation: Any, history: Rows, starts: Any) -> Seen:
        """The memory is where each thing was last seen to be, and the sums of actions."""
        if self.reckoning.gain.any():
            check_memory(history, starts, "follows a gripper, or the like, by its own actions")
        return self._seen(observation, "observation", history, starts)

    def acted(self, history: Rows, actions: Any) -> Rows:
        return history[0], self.reckoning.after(history[1], actions)

    @cached_property
    def _last_goal(self) -> list[Any]:
        return [(None, None)]

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        """A photograph is a goal for the things, whatever the body does in it."""
        image = np.asarray(lookup(goal, self.camera) if isinstance(goal, Mapping) else goal)
        if not any(self.form.fits(image.shape[at:]) for at in (0, 1)):
            return None
        # A goal comes again at every step.
        name, (last, rows) = (image.shape, image.dtype, image.tobytes()), self._last_goal[0]
        if name != last:
            readings = self._look(image, "goal")[0]
            columns = self.layout.columns(
                self.layout.remembered(None, readings), readings, self.reckoning.start
            )
            self._last_goal[0] = name, (rows := columns[:, : len(self.layout.names)])
        return rows.copy(), True

    def unflatten(self, states: Floats) -> Any:
        """Return observations for `states`, with the kept frames whose things are nearest."""
        assert self.album is not None
        count = len(self.layout.names)
        entries = self.album._replace(
            states=np.ascontiguousarray(self.album.states[:, :count])
        ).nearest(states[..., :count])
        rest = self.vectors.unflatten(states[..., self.feature_size :])
        entries |= rest if isinstance(rest, dict) else {"observation": rest}
        if list(entries) == ["observation"]:
            return entries["observation"]
        return {key: entries[key] for key in self.shapes}


class _Look(nn.Module):
    def __init__(self, reader: Reader, form: FrameFormat) -> None:
        super().__init__()
        self.reader, self.form = reader, form

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.reader(shrunk(pixel_rows(inputs[0], self.form).unflatten(1, self.form.single)))
