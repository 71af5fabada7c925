"""The agent of an exported package. It runs the library's own step, with ONNX for the networks.

The package holds this file and all that it imports, which needs NumPy, SciPy and onnxruntime only.
"""

import importlib
import json
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime

from gas_gym.acting.goals import Goal as Goal
from gas_gym.acting.planner import Planner
from gas_gym.acting.step import predicted, slots_of
from gas_gym.data.ros import messages
from gas_gym.data.ros.messages import Transforms as Transforms
from gas_gym.errors import GASError as GASError
from gas_gym.errors import GASValueError
from gas_gym.errors import GASWarning as GASWarning

PARTS, ARRAYS = "parts.json", "arrays.bin"
_TOP = __name__.rsplit(".", 2)[0]


class Network:
    """Stands in for a `Bridge`."""

    def __init__(self, path: Path, dtype: str) -> None:
        options = onnxruntime.SessionOptions()
        # For a row at a time, threads cost more than they give, and they spin between calls.
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        self.names, self.dtype = [each.name for each in self.session.get_inputs()], dtype

    def __call__(self, *arrays: np.ndarray) -> np.ndarray:
        inputs = (np.ascontiguousarray(each, self.dtype) for each in arrays)
        return self.session.run(None, dict(zip(self.names, inputs, strict=True)))[0]


def thawed(folder: Path) -> Any:
    """Undo `frozen`. The arrays are mapped, so that those which are never used cost no memory."""
    block, made = np.asarray(np.memmap(folder / ARRAYS, mode="c")), list[Any]()

    def named(name: str) -> Any:
        module, _, member = name.rpartition(".")
        return getattr(importlib.import_module(f"{_TOP}.{module}"), member)

    def build(kind: str, *given: Any) -> Any:
        if kind == "array":
            start, shape, dtype, is_scalar = given
            array = np.ndarray(shape, dtype, block, start)
            return array[()] if is_scalar else array
        if kind == "network":
            return Network(folder / given[0], given[1])
        if kind == "name":
            return named(given[0])
        items = [made[each[0]] if isinstance(each, list) else each for each in given]
        if kind in ("tuple", "list"):
            return tuple(items) if kind == "tuple" else items
        if kind == "record":
            return items[0](*items[1:])
        if kind == "object":
            whole = object.__new__(items[0]) if items[0] else SimpleNamespace()
            vars(whole).update(items[1])
            return whole
        return (dict if kind == "dict" else OrderedDict)(zip(items[::2], items[1::2], strict=True))

    for part in json.loads((folder / PARTS).read_bytes()):
        made.append(build(*part))
    return made[-1]


class Agent:
    """The agent that was exported here.

    Attributes:
        planner: As the agent's, with its edits: `plan`, `tour`, `nearest_of`, `avoid` and so on.
        period: The seconds from one step to the next in its data, or None if they are not known.
        column_names: Of a flat observation, or None.
        action_names: Of an action's values, or None.
        topics: The type of each ROS topic that an observation is made of, by name.
        notes: The user's own.
    """

    def __init__(self, seed: int | None = None) -> None:
        parts = thawed(Path(__file__).parents[1])
        self._encoder, self._play, self._restore = parts.encoder, parts.play, parts.restore
        self.planner = Planner(parts.encoder, parts.router, parts.steer, parts.pilot)
        if parts.edits:
            self.planner._add(*parts.edits)
        self.period, self.notes, self._topics = parts.period, parts.notes, parts.topics
        self.column_names, self.action_names = parts.encoder.names, parts.action_names
        observed = parts.topics["observation"] if parts.topics else ()
        self.topics = {name: part["type"] for part in observed for name in messages.sources(part)}
        self._random = np.random.default_rng(parts.seed if seed is None else seed)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        *,
        goal: Any = None,
        tolerance: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """Return `(action, state)` as `GASAgent.predict` does.

        For an agent that learned from bags, an observation may also be a dict of each topic's
        latest message, and a scan or a frame may be as the topic gave it.
        """
        random = None if deterministic else self._random
        slots = slots_of(self._encoder, self.planner, self._play, self._restore, random)
        given = self.observation(observation), state, episode_start, self._goal(goal), tolerance
        return predicted(slots, self._encoder, *given)[:2]

    def arrived(self, observation: Any, goal: Any = None, *, tolerance: Any = None) -> Any:
        """Return whether an observation meets its goal."""
        given = self.observation(observation), self._goal(goal)
        return self.planner.arrived(*given, tolerance=tolerance)

    def observation(self, given: Any) -> Any:
        """Return messages, or raw readings, as the data had them. `planner` takes that form."""
        if not self._topics:
            return given
        if isinstance(given, Mapping) and given.keys() >= {*self.topics}:
            return messages.observation_from(self._topics, given)
        return messages.cleaned(self._topics, given)

    def command(self, action: np.ndarray) -> dict[str, float]:
        """Return each value of an action by its field's path, such as "/cmd_vel/linear/x"."""
        if not self._topics:
            raise GASValueError("This agent did not learn from bags. See its action_names.")
        return messages.command_from(self._topics, action)

    def _goal(self, goal: Any) -> Any:
        """A goal that is not a pose is an observation, and may be as raw as one."""
        if isinstance(goal, Goal):
            return Goal(self._goal(goal.target), goal.tolerance)
        try:
            return goal if goal is None else self.observation(goal)
        except GASError:
            return goal
