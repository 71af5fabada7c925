"""A picture of an agent's graph, with its plans and what it really does in an env."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from gas_gym.envs.goals import succeeded
from gas_gym.envs.make import make_env
from gas_gym.errors import GASValueError
from gas_gym.files import PathLike, atomic_write
from gas_gym.planning.neighbours import Floats, main_axes
from gas_gym.planning.planner import Planner
from gas_gym.reporting.evaluation import step_limit, tasks_of

_FORMATS = ("png", "pdf", "svg")

View = Callable[[Floats], Floats]


def plot_agent(agent: Any, out: PathLike, env_id: str | None = None, seed: int = 0) -> None:
    """Draw the graph. With an env, add each task's plan and one episode, over the maze if any."""
    kind = Path(out).suffix.lower().removeprefix(".")
    if kind not in _FORMATS:
        raise GASValueError(f"Cannot draw {out}: its name must end in .png, .pdf or .svg.")
    planner: Planner = agent.planner
    figure = Figure(figsize=(11, 8), layout="constrained")
    axes = figure.subplots()
    if env_id is None:
        _draw_graph(axes, planner, _view(axes, planner))
    else:
        with make_env(env_id, goal_key=planner._layout.goal_key) as env:
            agent._check_env(env.observation_space, env.action_space)
            view = _view(axes, planner, in_maze=_draw_maze(axes, env.unwrapped))
            _draw_graph(axes, planner, view)
            for index, task in enumerate(tasks_of(env)):
                _draw_task(axes, agent, env, task, seed, view, f"C{index}")
        figure.legend(loc="outside lower center", ncols=3, frameon=False, title=_KEY)
    with atomic_write(out) as file:
        figure.savefig(file, format=kind, dpi=110)


_KEY = "● start    ★ goal    dots: planned waypoints    line: the episode"


def _view(axes: Axes, planner: Planner, *, in_maze: bool = False) -> View:
    """Choose two coordinates for a state: its own if they say enough, else ψ's main axes."""
    used = np.flatnonzero(planner._encoder.seen_columns.numpy())
    if in_maze or len(used) == 2:
        columns = [0, 1] if in_maze else used
        names = np.array(planner._layout.column_names())[columns]
        axes.set_xlabel(names[0], parse_math=False)
        axes.set_ylabel(names[1], parse_math=False)
        return lambda states: states[:, columns]
    projection = main_axes(planner._graph.nodes, 2)
    axes.set(xlabel="ψ, first main axis (steps)", ylabel="ψ, second main axis (steps)")
    return lambda states: planner._encoder.embed(states) @ projection


def _draw_maze(axes: Axes, env: Any) -> bool:
    """Shade the walls if this is an OGBench maze, whose states start with x and y."""
    if not (hasattr(env, "maze_map") and hasattr(env, "ij_to_xy")):
        return False
    rows, columns = env.maze_map.shape
    (left, bottom), (right, top) = (
        env.ij_to_xy((-0.5, -0.5)),
        env.ij_to_xy((rows - 0.5, columns - 0.5)),
    )
    extent = left, right, bottom, top
    axes.imshow(env.maze_map, "Greys", vmin=0, vmax=3.5, origin="lower", extent=extent)
    return True


def _draw_graph(axes: Axes, planner: Planner, view: View) -> None:
    graph = planner._graph
    points = view(graph.states)
    lines = list(points[np.unique(np.sort(graph.edges, axis=1), axis=0)])
    axes.add_collection(LineCollection(lines, colors="lightsteelblue", linewidths=0.5, zorder=1))
    axes.plot(*points.T, ".", markersize=3, color="slategrey", zorder=2)
    axes.set_title(f"{len(points):,} nodes, {len(graph.edges):,} edges")


def _draw_task(
    axes: Axes, agent: Any, env: Any, task: int | None, seed: int, view: View, colour: str
) -> None:
    planner: Planner = agent.planner
    observation, _ = env.reset(seed=seed, options={"task_id": task} if task else None)
    goals = planner._read_goals(observation, None, 1)
    visited, state, success = [planner._layout.flatten(observation)[0]], None, False
    route = planner._steer(visited[0], goals).nodes_ahead(0)
    for _ in range(step_limit(env)):
        action, state = agent.predict(observation, state, deterministic=True)
        observation, _, terminated, truncated, info = env.step(action)
        visited.append(planner._layout.flatten(observation)[0])
        success = succeeded(info, terminated, truncated)
        if terminated or truncated:
            break
    track = view(np.concatenate(visited))
    outcome = f"{'reached in' if success else 'missed after'} {len(track) - 1} steps"
    axes.plot(*track.T, color=colour, linewidth=1.6, label=f"Task {task or 1}: {outcome}")
    waypoints = view(planner._graph.states[route])
    axes.plot(*waypoints.T, "o", markersize=3, color=colour, zorder=3)
    axes.plot(*track[0], "o", markersize=11, color=colour, markeredgecolor="black", zorder=4)
    if not goals.partial:
        goal = view(goals.rows)[0]
        axes.plot(*goal, "*", markersize=18, color=colour, markeredgecolor="black", zorder=4)
