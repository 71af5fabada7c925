"""A picture of an agent's graph, with its plans and what it really does in an env."""

import io
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gas_gym.acting.planner import Plan
from gas_gym.data.frames import frame_of
from gas_gym.envs.make import make_env
from gas_gym.errors import GASValueError
from gas_gym.reporting.evaluation import Evaluation, tasks_of
from gas_gym.reporting.failures import CAUSES, cause_of
from gas_gym.reporting.maps import Coordinates, Map
from gas_gym.reporting.rollout import play, route_tried
from gas_gym.utils.files import PathLike, atomic_write, check_writable
from gas_gym.utils.types import Floats, unbatch

_FORMATS = ("png", "pdf", "svg")
_KEY = "● start    ★ goal    dots: planned waypoints    line: the episode"
_STRIP_FRAMES = 10
_MARKERS = "s^DXPv"


class Picture(Figure):
    def _repr_png_(self) -> bytes:
        """Lets a notebook show the figure, though pyplot was never imported."""
        content = io.BytesIO()
        self.savefig(content, format="png")
        return content.getvalue()


@dataclass(frozen=True)
class _Route:
    label: str
    waypoints: list[Any]
    track: Floats | None = None
    """The positions of an episode. A bare plan has none, nor a start or a goal."""
    start: Any = None
    goal: Any = None
    failure: tuple[str, Any] | None = None
    """Its cause, and its last observation."""


def plot(
    agent: Any,
    env: str | gymnasium.Env[Any, Any] | None = None,
    out: PathLike | None = None,
    *,
    plan: Plan | Sequence[Plan] | None = None,
    evaluation: Evaluation | None = None,
    coordinates: Coordinates = None,
    seed: int = 0,
) -> Figure:
    """Draw an agent's graph and routes. With images, each route is also a strip of real frames.

    Args:
        agent: A `GASAgent` that has its graph.
        env: An id or an env. Each of its tasks is planned and played once. OGBench's mazes also
            show their walls.
        out: A .png, .pdf or .svg file to write.
        plan: One `Plan` or several, to draw in place of the env's tasks.
        evaluation: What `evaluate` returned. Each failure is marked where it happened.
        coordinates: Two columns of the state, as numbers or as names like "observation[3]", or
            "psi" for the main axes of ψ. By default they are x and y in OGBench's mazes, the
            pose that was logged beside a scan or an image, the inputs of ψ if it has only two,
            and else "psi".
        seed: Seeds the env's resets.

    Returns:
        A matplotlib figure, whose `axes[0]` is the map.
    """
    if not hasattr(agent, "_model"):
        raise GASValueError(f"agent must be a GASAgent, not {type(agent).__name__}.")
    if not isinstance(env, str | gymnasium.Env | None):
        raise GASValueError(f"env must be an id or one Gymnasium env, not {type(env).__name__}.")
    plans = list(plan) if isinstance(plan, Sequence) else [] if plan is None else [plan]
    if not all(isinstance(each, Plan) for each in plans):
        raise GASValueError("plan must be what agent.planner.plan returns, or a list of those.")
    if not isinstance(evaluation, Evaluation | None):
        raise GASValueError("evaluation must be what evaluate returns.")
    kind = "" if out is None else picture_format(out)

    routes = [_planned(each, number) for number, each in enumerate(plans, start=1)]
    with ExitStack() as made:
        if isinstance(env, str):
            env = made.enter_context(make_env(env, goal_key=agent._model.encoder.goal_key))
        if env is not None:
            agent._check_env(env.observation_space, env.action_space)
        chart = Map(agent, coordinates, env)
        if env is not None and plan is None:
            routes = [_played(agent, env, task, seed, chart) for task in tasks_of(env)]
        failures = [route.failure for route in routes if route.failure]
        for episode in evaluation.episodes if evaluation else ():
            failures += [(episode.cause, episode.last_observation)] if episode.cause else []
        figure = _draw(chart, routes, failures)
    if out is not None:
        write_picture(figure, out, kind)
    return figure


def picture_format(out: PathLike) -> str:
    """Return the format of a picture's file, or raise if it cannot be written."""
    kind = Path(out).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise GASValueError(f"Cannot draw {out}: its name must end in .png, .pdf or .svg.")
    check_writable(out)
    return kind


def write_picture(figure: Figure, out: PathLike, kind: str) -> None:
    with atomic_write(out) as file:
        figure.savefig(file, format=kind, dpi=110)


def _planned(plan: Plan, number: int) -> _Route:
    length = f"about {plan.steps:.0f} steps" if plan.reachable else "unreachable"
    return _Route(f"Plan {number}: {length}", unbatch(plan.waypoints))


def _played(agent: Any, env: Any, task: int | None, seed: int, chart: Map) -> _Route:
    moments = list(play(agent, env, task, seed))
    first, last, planner = moments[0], moments[-1], agent.planner
    plan = planner.plan(first.observation, first.goal)
    track, failure = chart.place([moment.observation for moment in moments]), None
    if not last.success:
        seen = [each.observation | {"desired_goal": each.goal} for each in moments]
        reached = any(each.success for each in moments)
        failure = cause_of(planner, seen[0], seen, last.terminated, reached), last.observation
    label = f"Task {task or 1}: {last.outcome}{'' if plan.reachable else ' (judged unreachable)'}"
    return _Route(label, route_tried(planner, first), track, first.observation, first.goal, failure)


def _draw(chart: Map, routes: list[_Route], failures: list[tuple[str, Any]]) -> Figure:
    strips = [_strip(route) for route in routes]
    heights = [7.0, *(1.5 for strip in strips if strip)]
    figure = Picture(figsize=(11, 1 + sum(heights)), layout="constrained")
    axes, *below = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    chart.draw(axes)
    for index, (route, strip) in enumerate(zip(routes, strips, strict=True)):
        _draw_route(axes, chart, route, f"C{index}")
        if strip:
            _draw_strip(below.pop(0), strip, route.label, f"C{index}")
    for index, (cause, marker) in enumerate(zip(CAUSES, _MARKERS, strict=True)):
        if len(places := chart.place([where for own, where in failures if own == cause])):
            style: dict[str, Any] = {"markersize": 9, "markeredgecolor": "black", "zorder": 5}
            label = f"{cause}: {len(places)}"
            axes.plot(*places.T, marker, color=f"C{9 - index}", label=label, **style)
    if routes or failures:
        key = _KEY if routes and routes[0].track is not None else None
        figure.legend(loc="outside lower center", ncols=3, frameon=False, title=key)
    return figure


def _draw_route(axes: Axes, chart: Map, route: _Route, colour: str) -> None:
    waypoints = chart.place(route.waypoints)
    if route.track is None:
        axes.plot(*waypoints.T, "o-", markersize=4, color=colour, label=route.label, zorder=3)
        return
    axes.plot(*route.track.T, color=colour, linewidth=1.6, label=route.label)
    axes.plot(*waypoints.T, "o", markersize=3, color=colour, zorder=3)
    style: dict[str, Any] = {"color": colour, "markeredgecolor": "black", "zorder": 4}
    axes.plot(*route.track[0], "o", markersize=11, **style)
    axes.plot(*chart.place_goal(route.goal, route.waypoints).T, "*", markersize=18, **style)


def _strip(route: _Route) -> dict[str, np.ndarray]:
    """Return the start, evenly spaced waypoints and the goal, where they are images."""
    count, room = len(route.waypoints), _STRIP_FRAMES - 2 * (route.track is not None)
    chosen = np.linspace(0, count - 1, min(count, room)).round().astype(int)
    shown = {f"{index + 1} of {count}": route.waypoints[index] for index in chosen}
    named = {"start": route.start} | shown | {"goal": route.goal}
    frames = {name: frame_of(observation) for name, observation in named.items()}
    return {name: frame for name, frame in frames.items() if frame is not None}


def _draw_strip(axes: Axes, strip: dict[str, np.ndarray], label: str, colour: str) -> None:
    for index, frame in enumerate(strip.values()):
        height = frame.shape[0] / frame.shape[1]
        extent = index - 0.47, index + 0.47, 0, 0.94 * height
        axes.imshow(frame, extent=extent, interpolation="nearest")
    axes.set(xlim=(-0.5, _STRIP_FRAMES - 0.5), yticks=[], frame_on=False)
    axes.set_xticks(range(len(strip)), list(strip), fontsize=8)
    axes.tick_params(length=0)
    axes.set_title(label, color=colour, loc="left", fontsize=10)
