"""The encoder whose state is things: where each is, then the body, then any other entries."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.config import fill
from gas_gym.encoders.album import Album
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.steered import added_spaces, added_state
from gas_gym.encoders.things import body, health
from gas_gym.encoders.things.clips import Clips, Read, shrunk
from gas_gym.encoders.things.columns import KINDS, TURNING, Layout
from gas_gym.encoders.things.finding import Labels, Things
from gas_gym.encoders.things.reader import Reader
from gas_gym.encoders.things.reading import ThingReading
from gas_gym.encoders.things.trainer import ThingTrainer, body_shares
from gas_gym.errors import TooLittleDataError
from gas_gym.torch_utils import seeded
from gas_gym.utils.frames import FrameFormat, check_pixels
from gas_gym.utils.progress import progress
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader as FileReader
    from gas_gym.training_data import TrainingData

_UPDATES, _FEWEST_UPDATES = 12_000, 400
_VALUES_AT_ONCE = 2**21
# In a value's spreads, or in radians: a thing this near to its place in a goal has arrived.
_NEAR = 0.3
_HELD_OUT, _PIECE = 0.04, 100


def _frames_of(encoder: Encoder, data: "TrainingData", key: str) -> Read:
    entry = Encoder.entries(encoder, data.dataset.observations)[key]
    form = FrameFormat(encoder.shapes[key], 1)

    def read(rows: Tensor) -> Tensor:
        blocks = (
            entry[each.numpy()] for each in rows.split(1 + 4 * _VALUES_AT_ONCE // entry[0].size)
        )
        return torch.cat([shrunk(torch.tensor(form.read(each, "data")[0])) for each in blocks])

    return read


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
class ThingEncoder(ThingReading, Encoder):
    name = "things"
    policy_effort = 2  # Its columns are noisy.

    def __post_init__(self) -> None:
        check_pixels({key: FrameFormat(self.shapes[key], 1) for key in self.images})

    # Learning

    def _new_reader(self, model: "Model", kinds: Any, generator: torch.Generator) -> Reader:
        return Reader(self.form.single, Layout(tuple(kinds)), model.actions.size, generator)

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
        updates = min(round(_UPDATES * model.config.effort), model.config.policy_steps or 10**9)
        model.config = fill(model.config, encoder_steps=max(_FEWEST_UPDATES, updates))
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
        held = self.layout.followed(self._readings(data), data.episode_ends)
        if not held[:, len(self.layout.owners) :].any():
            raise TooLittleDataError(
                "Things were found in the images, but the encoder has not learned to see any of "
                "them move. Raise effort or encoder_steps, record more, or set things=False."
            )
        return replace(self)

    def _readings(self, data: "TrainingData") -> Floats:
        """Return what the network makes of every row. Each frame is read once."""
        if "readings" not in data.sensed:
            count, parts = data.dataset.n_rows, []
            frames = Encoder.entries(self, data.dataset.observations)[self.camera]
            with progress("Reading the frames", count, show=data.progress_bar) as advance:
                for start in range(0, count, at_once := 1 + _VALUES_AT_ONCE // frames[0].size):
                    parts.append(self._look(frames[start : start + at_once], "data")[0])
                    advance(len(parts[-1]))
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
            is_seen = self.extractor.responses.any(dim=0).cpu().numpy()
            found.append(health.body(is_seen, needs_all=data.model.actions.is_continuous))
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

    # Acting

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        return added_state(entries, self.state_key)

    def features(self, rows: Tensor) -> Tensor:
        return rows

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        return super().steered_spaces(given) | added_spaces(self, self.state_key, self.size, given)
