"""The encoder for sensors that give no pose. A state is a point on its map, then its features."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.acting.memory import Rows, starts_none
from gas_gym.acting.step import Seen
from gas_gym.config import fill
from gas_gym.data.arrays import is_image_shaped
from gas_gym.data.frames import FrameFormat, as_frames
from gas_gym.data.sampling import evenly
from gas_gym.encoders.album import Album
from gas_gym.encoders.base import Encoder, check_memory, free_key
from gas_gym.encoders.images.base import check_pixels
from gas_gym.encoders.learned.cells import AXES
from gas_gym.encoders.learned.evidence import hidden_states
from gas_gym.encoders.learned.locator import Locate, Locator
from gas_gym.encoders.learned.machine import Machine
from gas_gym.encoders.learned.network import FEATURES, SensorNetwork
from gas_gym.encoders.learned.steered import without_nuisance
from gas_gym.encoders.learned.tracker import SIZE, Tracker, follow, track
from gas_gym.encoders.learned.trainer import SensorTrainer
from gas_gym.errors import GASValueError
from gas_gym.networks.portable import Traced
from gas_gym.networks.trainer import scaled_updates
from gas_gym.preprocessing.observations import as_numbers, as_rows
from gas_gym.torch_utils import seeded
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats, Indices, Mask, Shape

if TYPE_CHECKING:
    from gas_gym.model import Model
    from gas_gym.saving.reader import Reader
    from gas_gym.training_data import TrainingData

_UPDATES = 14_000
_VALUES_AT_ONCE = 2**21
# In steps on the map: a reading that is placed further off than this is taken for another place.
_MISPLACED = 8.0
# With a larger share of readings misplaced on their own, the agent needs its `state`.
_MAY_FORGET = 0.05
# Sound features give about a twentieth of this.
_MOST_ALIKE = 0.02


@dataclass(frozen=True)
class LearnedEncoder(Encoder):
    name = "learned"
    is_modelled = False
    policy_effort = 2  # Features mean something else at every place.

    album: Album | None = None
    misplaced: float = 0.0
    """The share of the readings that are taken for another place, without those before them."""

    def __post_init__(self) -> None:
        check_pixels(self.formats)

    @cached_property
    def formats(self) -> dict[str, FrameFormat]:
        """Of the entries that are pictures, depth images among them."""
        return {
            key: FrameFormat(shape, 1)
            for key, shape in self.shapes.items()
            if key in self.images or (is_image_shaped(shape) and len(shape) < 5)
        }

    @cached_property
    def goal_entry(self) -> str:
        """The entry that a goal given as one array stands for."""
        return max(self.shapes, key=lambda key: (key in self.formats, math.prod(self.shapes[key])))

    @cached_property
    def place_key(self) -> str:
        """The state's name in a steered observation."""
        return free_key("place", self.shapes)

    @cached_property
    def steered_keys(self) -> tuple[str, ...]:
        return *self.shapes, self.place_key

    @property
    def size(self) -> int:
        return SIZE

    @property
    def feature_size(self) -> int:
        return SIZE

    @property
    def observed_size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def quantities(self) -> int:
        return self.size - SIZE // 2

    def state_columns(self, given: Sequence[int]) -> list[int]:
        return []

    def column_names(self) -> list[str]:
        return [f"map axis {n}" for n in range(AXES)] + [f"feature {n}" for n in range(FEATURES)]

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
        return [self._reading(key, value, "data")[0] for key, value in picked.items()]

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
            given = self._outputs(data), data.dataset, self.extractor.machine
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

    def exported(self) -> dict[str, Any]:
        machine = self.extractor.machine.named_buffers() if self.extractor.machine else ()
        tables = {name: table.tolist() for name, table in machine}
        return {"place": {"key": self.place_key, "goal_entry": self.goal_entry} | tables}

    def exports(self, state: Mapping[str, np.ndarray]) -> dict[str, Traced]:
        inputs = {key: state[key] for key in self.shapes}
        for name, size in (("known", len(self.shapes)), ("belief", self.cells)):
            inputs[free_key(name, self.shapes)] = np.zeros((2, size), np.float32)
        return {"locate.onnx": Traced(Locate(self), inputs, "located")}

    # Acting

    def _reading(self, key: str, value: Any, what: str) -> tuple[Tensor, bool]:
        """Return a batch of one entry as the network takes it, and whether it was a batch."""
        name = what if key == "observation" else f"{what}'s entry {key!r}"
        if key in self.images:
            rows, batched = self.formats[key].read(value, name)
        else:
            rows, batched = self.entry_rows(key, value, what)  # type: ignore[assignment]
            rows = as_frames(rows.reshape(-1, *self.shapes[key])) if key in self.formats else rows
        device = self.extractor.network.stems[0].shift.device
        return torch.from_numpy(np.require(rows, requirements=["C", "W"])).to(device), batched

    @torch.inference_mode()
    def _look(self, entries: Mapping[str, Any], what: str) -> tuple[Floats, bool]:
        """Return the network's outputs for some of the entries, and whether they were a batch."""
        given = {
            key: self._reading(key, entries[key], what) for key in self.shapes if key in entries
        }
        (first, _), *others = given.values()
        if any(len(rows) != len(first) for rows, _ in others):
            raise GASValueError(
                f"The {what}'s entries have different batch sizes. Batch them alike."
            )
        blank = {
            key: self._reading(key, np.zeros((len(first), *shape)), what)
            for key, shape in self.shapes.items()
            if key not in given
        }
        known = torch.tensor([[float(key in given) for key in self.shapes]], device=first.device)
        outputs = self.extractor.network([(blank | given)[key][0] for key in self.shapes], known)
        return outputs.cpu().numpy(), any(batched for _, batched in given.values())

    @cached_property
    def _map(self) -> tuple[Any, ...]:
        return self.extractor.tracker.arrays()

    @property
    def cells(self) -> int:
        return len(self._map[2])

    def _track(self, outputs: Floats, beliefs: Floats | None = None) -> tuple[Floats, Floats]:
        after = np.zeros((len(outputs), self.cells), np.float32)
        after[:] = 0 if beliefs is None else beliefs
        return track(outputs, after, *self._map), after

    def entries(self, observation: Any, what: str = "observation") -> dict[str, Any]:
        entries = super().entries(observation, what)
        if isinstance(observation, Mapping) and self.place_key in observation:
            entries[self.place_key] = observation[self.place_key]
        return entries

    def flatten(self, observation: Any, what: str = "observation") -> tuple[Floats, bool]:
        """A steered observation brings its place. Any other is placed on its own."""
        entries = self.entries(observation, what)
        if self.place_key not in entries:
            outputs, batched = self._look(entries, what)
            return self._track(outputs)[0], batched
        found = as_rows(as_numbers(entries[self.place_key], self.place_key), (SIZE,))
        if found is None:
            raise GASValueError(
                f"Each {what} needs a {self.place_key!r} of shape ({SIZE},). Wrap the env with "
                "this agent's own planner."
            )
        return found

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        if self.place_key not in entries:
            raise GASValueError(
                f"This policy needs the {self.place_key!r} that GASPlannerWrapper adds to "
                "observations."
            )
        return entries[self.place_key].float()

    def features(self, rows: Tensor) -> Tensor:
        return rows

    def fits(self, key: str, shape: Shape) -> bool:
        return self.formats[key].fits(shape) if key in self.images else super().fits(key, shape)

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        found = super().steered_spaces(given)
        for key in () if given else self.images:
            found[key] = spaces.Box(0, 255, self.shapes[key], np.uint8)
        return found | {self.place_key: spaces.Box(-np.inf, np.inf, (SIZE,))}

    @property
    def history_size(self) -> int:
        return 1

    def observe(self, observation: Any, history: Rows, starts: Any) -> Seen:
        """The memory is the belief."""
        if self.misplaced > _MAY_FORGET or self.extractor.machine:
            check_memory(history, starts, "tracks where it is, since some places look alike")
        entries = Encoder.entries(self, observation)
        outputs, batched = self._look(entries, "observation")
        beliefs = None
        if history and np.shape(history[0]) == (len(outputs), self.cells):
            beliefs = history[0] * starts_none(starts, len(outputs))[:, None]
        states, beliefs = self._track(outputs, beliefs)
        entries[self.place_key] = states if batched else states[0]
        whole = {**observation, **entries} if isinstance(observation, Mapping) else entries
        return Seen(whole, states, batched, (beliefs,))

    def acted(self, history: Rows, actions: Any) -> Rows:
        machine = self.extractor.machine
        return (machine.moved(history[0], actions),) if machine else history

    @cached_property
    def _last_goal(self) -> list[Any]:
        return [(None, None)]

    def goal_rows(self, goal: Any) -> tuple[Floats, bool] | None:
        """A reading of the main sensor is a goal, whatever the others would say there."""
        key = self.goal_entry
        if isinstance(goal, Mapping):
            return None
        given = np.asarray(goal)
        if not (
            self.fits(key, given.shape) or (given.ndim > 1 and self.fits(key, given.shape[1:]))
        ):
            return None
        # A goal comes again at every step.
        name, (last, states) = (given.shape, given.dtype, given.tobytes()), self._last_goal[0]
        if name != last:
            states = self._track(self._look({key: goal}, "goal")[0])[0]
            self._last_goal[0] = name, states
        return states.copy(), False

    def unflatten(self, states: Floats) -> Any:
        assert self.album is not None
        entries = self.album.nearest(states)
        return entries["observation"] if list(entries) == ["observation"] else entries
