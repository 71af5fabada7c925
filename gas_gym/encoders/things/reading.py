"""Acting on things: reading a frame, and remembering what it hides."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gas_gym.acting.memory import Rows, starts_none
from gas_gym.acting.step import Seen
from gas_gym.encoders.album import Album
from gas_gym.encoders.reading import Reading, check_memory, free_key
from gas_gym.encoders.things.columns import Layout, Reckoning
from gas_gym.errors import GASValueError
from gas_gym.preprocessing.observations import as_numbers, as_rows, join_batches, lookup
from gas_gym.utils.frames import FrameFormat
from gas_gym.utils.types import Floats


@dataclass(frozen=True)
class ThingReading(Reading):
    camera: str = ""
    """The image that the things are in. Any other is not used."""
    album: Album | None = None

    @cached_property
    def form(self) -> FrameFormat:
        return FrameFormat(self.shapes[self.camera], 1)

    @property
    def layout(self) -> Layout:
        return self.extractor.layout

    @cached_property
    def reckoning(self) -> Reckoning:
        return self.extractor.sums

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

    def _look(self, image: Any, what: str) -> tuple[Floats, bool]:
        frames, batched = self.form.read(image, what)
        return self.extractor.look(frames), batched

    def entries(self, observation: Any, what: str = "observation") -> dict[str, Any]:
        entries = super().entries(observation, what)
        if isinstance(observation, Mapping) and self.state_key in observation:
            entries[self.state_key] = observation[self.state_key]
        return entries

    def _seen(self, observation: Any, what: str, history: Rows = (), starts: Any = None) -> Seen:
        entries = Reading.entries(self, observation, what)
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

    def fits(self, key: str, shape: tuple[int, ...]) -> bool:
        if key in self.images:
            return FrameFormat(self.shapes[key], 1).fits(shape)
        return super().fits(key, shape)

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
