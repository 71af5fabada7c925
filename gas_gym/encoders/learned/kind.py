"""The encoder for sensors that give no pose. A state is a point on its map, then its features."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.acting.memory import Rows
from gas_gym.acting.step import Seen
from gas_gym.config import fill
from gas_gym.data.sampling import evenly
from gas_gym.encoders.album import Album
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.learned.evidence import hidden_states
from gas_gym.encoders.learned.locator import Locator
from gas_gym.encoders.learned.machine import Machine
from gas_gym.encoders.learned.network import SensorNetwork
from gas_gym.encoders.learned.reading import LearnedReading
from gas_gym.encoders.learned.steered import without_nuisance
from gas_gym.encoders.learned.tracker import Tracker, follow
from gas_gym.encoders.learned.tracking import AXES, FEATURES, SIZE
from gas_gym.encoders.learned.trainer import SensorTrainer
from gas_gym.encoders.steered import added_spaces, added_state
from gas_gym.networks.trainer import scaled_updates
from gas_gym.preprocessing.observations import as_numbers
from gas_gym.torch_utils import seeded
from gas_gym.utils.frames import check_pixels
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats, Indices, Mask

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData

_UPDATES = 14_000
_VALUES_AT_ONCE = 2**21
# In steps on the map: a reading that is placed further off than this is taken for another place.
_MISPLACED = 8.0
# Sound features give about a twentieth of this.
_MOST_ALIKE = 0.02


@dataclass(frozen=True)
class LearnedEncoder(LearnedReading, Encoder):
    name = "learned"
    is_modelled = False
    policy_effort = 2  # Features mean something else at every place.

    def __post_init__(self) -> None:
        check_pixels(self.formats)

    @property
    def quantities(self) -> int:
        return self.size - SIZE // 2

    def state_columns(self, given: Sequence[int]) -> list[int]:
        return []

    # Learning

    def untrained(self, model: "Model", generator: torch.Generator) -> Self:
        shapes = [
            self.formats[key].single if key in self.formats else (math.prod(shape),)
            for key, shape in self.shapes.items()
        ]
        return replace(self, extractor=Locator(SensorNetwork(shapes, generator)))

    def trainer(self, data: "TrainingData") -> SensorTrainer | None:
        model = data.model
        if model.tdr is not None:
            return None  # A checkpoint that holds ψ was written after the encoder was finished.
        blind = data.with_states(np.zeros((data.dataset.n_rows, 0), np.float32))
        updates = scaled_updates(_UPDATES, model.config, blind)
        # A run whose ψ is cut short by hand is a trial, which the encoder should not outlast.
        updates = min(updates, model.config.tdr_steps or updates)
        model.config = data.group.broadcast(fill(model.config, encoder_steps=updates))
        model.encoder = encoder = self.untrained(model, seeded(model.seed, 5))
        network, read = encoder.extractor.network.to(data.device), partial(encoder._rows, data)
        sample = read(evenly(blind.rows, max(256, 4 * _VALUES_AT_ONCE // self.observed_size)))
        data.check_changes(torch.stack([(each != each[0]).any() for each in sample]))
        for stem, rows in zip(network.stems, sample, strict=True):
            stem.fit(rows)
        given = list(self.shapes).index(self.goal_entry), blind, model.actions, model.config
        return SensorTrainer(network, read, *given, model.seed, grouped=bool(self.formats))

    def finished(self, data: "TrainingData") -> Self:
        """Draw the map. It is made on the CPU, wherever the network learned."""

        def mapped() -> tuple[Tracker, Machine | None, float]:
            whole = data.whole()
            outputs = torch.from_numpy(self._outputs(whole))
            blind = whole.with_states(np.zeros((len(outputs), 0), np.float32))
            rows, projection = blind.rows[:200_000].cpu(), torch.eye(FEATURES)
            if (exact := hidden_states(whole)) is None:
                taken = data.model.actions.encode(blind.actions[rows]).cpu()
                moves = outputs[rows + 1] - outputs[rows]
                projection = without_nuisance(outputs[rows], moves, taken)
            known = blind.last_rows.cpu(), exact, self._poses(whole)
            tracker = Tracker.fit(outputs, projection, *known)
            machine = None if exact is None else Machine.fit(exact, whole.dataset.actions, known[0])
            encoder = replace(self, extractor=Locator(self.extractor.network, tracker, machine))
            some = whole.spread_rows(1000)
            alone = encoder._track(outputs.numpy()[some])[0]
            misplaced = self.are_apart(alone, encoder.states(whole)[some])
            return tracker, machine, float(misplaced.mean())

        with progress("Drawing the map", 1, show=data.progress_bar) as advance:
            tracker, machine, misplaced = data.group.on_rank_zero(mapped)
            advance(1)
        locator = Locator(self.extractor.network, tracker, machine).to(data.device)
        return replace(self, extractor=locator, misplaced=misplaced)

    def _poses(self, data: "TrainingData") -> Tensor | None:
        """Return the achieved goals, if they say more than the sensor does."""
        achieved = data.dataset.achieved_goals
        if achieved is None or self.is_whole_goal(achieved, data):
            return None
        return torch.tensor(as_numbers(achieved, "achieved goal", self.goal_origin)).flatten(1)

    def _rows(self, data: "TrainingData", rows: Tensor) -> list[Tensor]:
        entries = Encoder.entries(self, data.dataset.observations)
        picked = {key: np.asarray(entry[rows.cpu().numpy()]) for key, entry in entries.items()}
        readings = (self._reading(key, value, "data")[0] for key, value in picked.items())
        return [
            torch.from_numpy(np.require(each, None, ["C", "W"])).to(data.device)
            for each in readings
        ]

    @torch.no_grad()
    def _outputs(self, data: "TrainingData") -> Floats:
        """Return the network's outputs for every row. Each frame is read once."""
        if "outputs" not in data.sensed:
            count, network = data.dataset.n_rows, self.extractor.network
            outputs = torch.empty(count, FEATURES, device=data.device)
            with progress("Reading the sensors", count, show=data.progress_bar) as advance:
                at_once = int(np.clip(_VALUES_AT_ONCE // self.observed_size, 1, 2048))
                for rows in torch.arange(count).split(at_once):
                    known = outputs.new_ones(len(rows), len(self.shapes))
                    outputs[rows] = network(self._rows(data, rows), known)
                    advance(len(rows))
            data.sensed["outputs"] = outputs.cpu().numpy()
        return data.sensed["outputs"]

    def states(self, data: "TrainingData") -> Floats:
        if "tracked" not in data.sensed:
            given = self._outputs(data), data.dataset, self.extractor.moves
            data.sensed["tracked"] = follow(*given, *self._map)
        return data.sensed["tracked"]

    def is_whole_goal(self, achieved: Floats, data: "TrainingData") -> bool:
        rows, entries = data.spread_rows(100), self.entries(data.dataset.observations)
        seen = np.asarray(entries[self.goal_entry][rows], np.float32)
        return np.array_equal(np.asarray(achieved[rows], np.float32).ravel(), seen.ravel())

    def checks(self, data: "TrainingData") -> list[tuple[str, float, bool, str]]:
        if self.extractor.machine:
            return []
        rows, features = (
            evenly(data.trajectories.rows, 5000).cpu().numpy(),
            data.states[:, AXES:SIZE],
        )
        others = np.random.default_rng(0).permutation(rows)
        step, apart = (
            np.linalg.norm(features[rows] - features[at], axis=1) for at in (rows + 1, others)
        )
        share = float((apart < step).mean())
        problem = (
            f"{share:.1%} of all readings look as much like a row's as the next row's does, so the "
            "encoder confuses places. Raise effort or encoder_steps, or record more."
        )
        return [("places", share, share <= _MOST_ALIKE, problem)]

    def are_apart(self, states: Floats, others: Floats) -> Mask:
        return np.linalg.norm((states - others)[:, :AXES], axis=1) > _MISPLACED

    def for_tdr(self, used: Tensor) -> tuple[Tensor, int]:
        return used, 4  # However many features describe it, a pose is a few numbers.

    def replayed(self, data: "TrainingData") -> Callable[[Indices, Rows, Any], Seen]:
        def observe(rows: Indices, history: Rows, _: Any) -> Seen:
            taken = data.dataset.actions[rows - 1]
            history = history and LearnedEncoder.acted(self, history, taken)
            states, beliefs = self._track(self._outputs(data)[rows], *history)
            return Seen(None, np.hstack([states, data.states[rows, SIZE:]]), True, (beliefs,))

        return observe

    def with_nodes(self, wanted: Floats, data: "TrainingData", *, added: bool = False) -> Self:
        entries = Encoder.entries(self, data.dataset.observations)
        album = Album.of(wanted, data.states, entries, self.album if added else None)
        return replace(self, album=album)

    def saved(self, arrays: dict[str, Any]) -> dict[str, Any]:
        arrays |= self.album.arrays() if self.album else {}
        return {"misplaced": self.misplaced}

    def restored(self, model: "Model", manifest: Mapping[str, Any], reader: "Reader") -> Self:
        if not (model.finished or reader.names("eyes")):
            return self
        with torch.device("meta"):
            locator = self.untrained(model, torch.Generator()).extractor
            if model.finished or reader.names("eyes.tracker"):
                cells = len(reader.take("eyes.tracker.shares", (None,)))
                reader.indices("eyes.tracker.neighbours", (cells, None), cells)
                locator.tracker = Tracker(cells)
                if reader.names("eyes.machine"):
                    count, size = reader.take("eyes.machine.choices", (None, None)).shape
                    reader.indices("eyes.machine.successors", (count, cells), cells + 1)
                    locator.machine = Machine(count, size, cells)
        reader.fill(locator, "extractor")
        album = Album.read(reader, SIZE, self.shapes, None) if "graph" in model.finished else None
        misplaced = float(manifest["misplaced"])
        return replace(
            self, extractor=locator.requires_grad_(False), album=album, misplaced=misplaced
        )

    # Acting

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        return added_state(entries, self.place_key)

    def features(self, rows: Tensor) -> Tensor:
        return rows

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        return super().steered_spaces(given) | added_spaces(self, self.place_key, SIZE, given)
