"""Laying an agent's decisions along a Rerun timeline. Only this file imports the SDK."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import rerun as rr
import rerun.blueprint as views

from gas_gym.data.frames import frame_of
from gas_gym.errors import GASValueError
from gas_gym.reporting.maps import Map
from gas_gym.reporting.replay import Decision, Track
from gas_gym.utils.files import PathLike, atomic_write
from gas_gym.utils.text import plain
from gas_gym.utils.types import Floats

_TIMELINE = "step"
# More values than this under one name are a scan: bars show its shape, and curves would not.
_MOST_CURVES = 16
_NUMBERING = re.compile(r"[\W_]*\d+\]?$")
# Each mark's colour and its radius on the screen, from the bottom up.
_MARKS = {
    "edges": ((110, 125, 150), 0.3),
    "nodes": ((140, 150, 165), 1.5),
    "path": ((240, 150, 150), 1.0),
    "route": ((60, 150, 255), 1.5),
    "stalls": ((220, 80, 255), 6.0),
    "goal": ((50, 200, 80), 8.0),
    "subgoal": ((255, 160, 0), 6.0),
    "agent": ((235, 50, 50), 5.0),
}


def new_stream() -> rr.RecordingStream:
    """Return a stream of our own, which leaves alone any that the caller has sent to a viewer."""
    stream = rr.RecordingStream("gas_gym")
    if not rr.is_enabled(stream):
        raise GASValueError("The environment variable RERUN has turned recording off. Unset it.")
    stream.set_log_time_enabled(False)
    return stream


@contextmanager
def saved_to(stream: rr.RecordingStream, out: PathLike) -> Iterator[None]:
    """Gather in memory, then write: the SDK's own file writer can hang on a full disk."""
    gathered = rr.binary_stream(stream)
    try:
        yield
        content = gathered.read()
    finally:
        stream.disconnect()
    assert content is not None
    with atomic_write(out) as file:
        file.write(content)


class Timeline:
    """Writes the graph once, and then episodes end to end."""

    def __init__(self, stream: rr.RecordingStream, agent: Any, chart: Map) -> None:
        self._stream, self._chart, self._encoder = stream, chart, agent._model.encoder
        self._action_names = agent._model.action_names
        states = agent._model.graph.states
        self._nodes = {state.tobytes(): at for state, at in zip(states, chart._nodes, strict=True)}
        self._panels: dict[str, Any] = {}
        self._sensors: dict[str, tuple[list[int], list[str]]] = {}
        self._step = 0
        # Rerun's y runs down, as in an image.
        self._log("map", rr.Transform3D(scale=[1, -1, 1]), static=True)
        edges = np.array(agent.planner.graph.get_edgelist(), int).reshape(-1, 2)
        self._lines("edges", chart._nodes[np.unique(np.sort(edges, axis=1), axis=0)], static=True)
        self._points("nodes", chart._nodes, static=True)

    def add(self, number: int, track: Track, decisions: Iterable[Decision]) -> None:
        first, path, stalls = self._step, [], list[Floats]()
        before: Decision | None = None
        for row, decision in enumerate(decisions):
            self._stream.set_time(_TIMELINE, sequence=self._step)
            pose = None if track.poses is None else track.poses[row]
            path.append(here := self._chart.place([self._posed(decision.observation, pose)])[0])
            self._points("agent", here)
            if before is None:
                self._say(f"Episode {number}, {track.label}")
            if decision.stalled:
                stalls.append(here)
                self._say(f"Stall {len(stalls)}, at step {row} of the episode", "WARN")
            if decision.stalled or before is None:
                self._points("stalls", stalls)
            if decision.problem != (before.problem if before else None):
                problem = decision.problem
                self._say(*((f"No plan: {problem}", "WARN") if problem else ("A plan again",)))
            self._plan(decision, before, track)
            self._sensor(decision.observation)
            self._actions(decision.action, track.actions[row : row + 1])
            before, self._step = decision, self._step + 1
        # The whole path shows from the start: a line that grew would be stored at every step.
        self._stream.set_time(_TIMELINE, sequence=first)
        self._lines("path", [np.array(path)])

    def arrange(self) -> None:
        """Give the viewer a panel for each thing that was written."""
        name = f"map: {' and '.join(self._chart._labels)}"
        left = views.Vertical(
            views.Spatial2DView(origin="/", contents="/map/**", name=name),
            views.TextLogView(origin="/events", name="events"),
            row_shares=[4, 1],
        )
        right = [views.Grid(*self._panels.values())] if self._panels else []
        time = views.TimePanel(timeline=_TIMELINE)
        self._stream.send_blueprint(views.Blueprint(views.Horizontal(left, *right), time))

    def _posed(self, observation: Any, pose: np.ndarray | None) -> Any:
        if pose is None:
            return observation
        return {"achieved_goal": pose} | self._encoder.entries(observation)

    def _plan(self, decision: Decision, before: Decision | None, track: Track) -> None:
        route = np.array([self._place(state) for state in decision.waypoints]).reshape(-1, 2)
        self._lines("route", [route])
        self._points("subgoal", self._place(decision.subgoal))
        self._curves("steps_left", "steps left", [decision.steps_left], ["steps left"])
        if before is None or not np.array_equal(before.subgoal, decision.subgoal):
            self._images("subgoal", self._encoder.unflatten(decision.subgoal))
        if before is None or track.goal is None:  # An env may move its goal.
            goal = self._posed(decision.goal, None if track.poses is None else track.poses[-1])
            end = decision.waypoints[-1] if len(decision.waypoints) else decision.subgoal
            self._points("goal", self._chart.place_goal(goal, [self._encoder.unflatten(end)]))

    def _place(self, state: Floats) -> Floats:
        """Most states on a route are nodes, whose images need not be encoded again."""
        known = self._nodes.get(state.tobytes())
        return self._chart.place([self._encoder.unflatten(state)])[0] if known is None else known

    def _images(self, kind: str, observation: Any) -> dict[str, np.ndarray]:
        """Write an observation's images, and return its other entries."""
        entries, others = self._encoder.entries(observation), {}
        for key in self._encoder.shapes:
            if (frame := frame_of(entries[key])) is None:
                others[key] = np.ravel(entries[key])
                continue
            self._log(path := rr.new_entity_path([kind, key]), rr.Image(frame))
            self._panel(path, views.Spatial2DView, f"{kind}: {key}")
        return others

    def _sensor(self, observation: Any) -> None:
        if not (entries := self._images("sensor", observation)):
            return
        if not self._sensors:
            names = [f"{key}[{i}]" for key, entry in entries.items() for i in range(entry.size)]
            self._sensors = _grouped(self._encoder.names or names)
        values = np.concatenate(list(entries.values()), dtype=float)
        for scan, (columns, names) in self._sensors.items():
            if not scan:
                self._curves("columns", "columns", values[columns], names)
                continue
            self._log(path := rr.new_entity_path(["sensor", scan]), rr.BarChart(values[columns]))
            self._panel(path, views.BarChartView, f"sensor: {scan}")

    def _actions(self, chosen: np.ndarray, recorded: np.ndarray) -> None:
        names = self._action_names or [f"action[{at}]" for at in range(chosen.size)]
        # No action follows an episode's last row, and NaN breaks the curve there.
        logged = recorded if len(recorded) else np.full(chosen.size, np.nan)
        for whose, action in (("agent", chosen), ("logged", logged)):
            own = [f"{name} ({whose})" for name in names]
            self._curves(f"action/{whose}", "action", np.ravel(action), own)

    def _curves(self, path: str, title: str, values: Any, names: Sequence[str]) -> None:
        if self._step == 0:
            self._log(path, rr.SeriesLines(names=[plain(name) for name in names]), static=True)
            self._panel(path.partition("/")[0], views.TimeSeriesView, title)
        self._log(path, rr.Scalars(np.asarray(values, float)))

    def _panel(self, path: str, kind: Any, title: str) -> None:
        if path not in self._panels:
            self._panels[path] = kind(origin=path, name=plain(title))

    def _points(self, mark: str, points: Any, static: bool = False) -> None:
        self._log(f"map/{mark}", rr.Points2D(np.reshape(points, (-1, 2)), **_style(mark)), static)

    def _lines(self, mark: str, lines: Any, static: bool = False) -> None:
        self._log(f"map/{mark}", rr.LineStrips2D(list(lines), **_style(mark)), static)

    def _say(self, text: str, level: str = "INFO") -> None:
        self._log("events", rr.TextLog(plain(text), level=level))

    def _log(self, path: str, content: Any, static: bool = False) -> None:
        self._stream.log(path, content, static=static, strict=True)


def _style(mark: str) -> dict[str, Any]:
    colour, radius = _MARKS[mark]
    order = float(list(_MARKS).index(mark))
    return {"colors": [colour], "radii": rr.Radius.ui_points(radius), "draw_order": order}


def _grouped(names: Sequence[str]) -> dict[str, tuple[list[int], list[str]]]:
    """Return each scan's columns and their names, with all the other columns under ""."""
    stems, groups = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for column, name in enumerate(names):
        stems[_NUMBERING.sub("", name) or "observation"].append(column)
    for stem, columns in stems.items():
        groups[stem if len(columns) > _MOST_CURVES else ""] += columns
    return {scan: (sorted(own), [names[at] for at in sorted(own)]) for scan, own in groups.items()}
