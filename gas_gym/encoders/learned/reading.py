"""Acting on sensors that give no pose: reading them, and tracking the robot on the map."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.acting.memory import Rows, starts_none
from gas_gym.acting.step import Seen
from gas_gym.encoders.album import Album
from gas_gym.encoders.learned.tracking import AXES, FEATURES, SIZE, track
from gas_gym.encoders.reading import Reading, check_memory, free_key
from gas_gym.errors import GASValueError
from gas_gym.preprocessing.observations import as_numbers, as_rows
from gas_gym.utils.frames import FrameFormat, as_frames, is_image_shaped
from gas_gym.utils.types import Floats, Shape

# With a larger share of readings misplaced on their own, the agent needs its `state`.
_MAY_FORGET = 0.05


@dataclass(frozen=True)
class LearnedReading(Reading):
    album: Album | None = None
    misplaced: float = 0.0
    """The share of the readings that are taken for another place, without those before them."""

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

    def column_names(self) -> list[str]:
        return [f"map axis {n}" for n in range(AXES)] + [f"feature {n}" for n in range(FEATURES)]

    def _reading(self, key: str, value: Any, what: str) -> tuple[np.ndarray, bool]:
        """Return a batch of one entry as the network takes it, and whether it was a batch."""
        name = what if key == "observation" else f"{what}'s entry {key!r}"
        if key in self.images:
            rows, batched = self.formats[key].read(value, name)
        else:
            rows, batched = self.entry_rows(key, value, what)  # type: ignore[assignment]
            rows = as_frames(rows.reshape(-1, *self.shapes[key])) if key in self.formats else rows
        return rows, batched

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
        known = np.tile([key in given for key in self.shapes], (len(first), 1))
        outputs = self.extractor.look(*((blank | given)[key][0] for key in self.shapes), known)
        return outputs, any(batched for _, batched in given.values())

    @cached_property
    def _map(self) -> tuple[Any, ...]:
        return self.extractor.map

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

    def fits(self, key: str, shape: Shape) -> bool:
        return self.formats[key].fits(shape) if key in self.images else super().fits(key, shape)

    @property
    def history_size(self) -> int:
        return 1

    def observe(self, observation: Any, history: Rows, starts: Any) -> Seen:
        """The memory is the belief."""
        if self.misplaced > _MAY_FORGET or self.extractor.moves:
            check_memory(history, starts, "tracks where it is, since some places look alike")
        entries = Reading.entries(self, observation)
        outputs, batched = self._look(entries, "observation")
        beliefs = None
        if history and np.shape(history[0]) == (len(outputs), self.cells):
            beliefs = history[0] * starts_none(starts, len(outputs))[:, None]
        states, beliefs = self._track(outputs, beliefs)
        entries[self.place_key] = states if batched else states[0]
        whole = {**observation, **entries} if isinstance(observation, Mapping) else entries
        return Seen(whole, states, batched, (beliefs,))

    def acted(self, history: Rows, actions: Any) -> Rows:
        machine = self.extractor.moves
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
