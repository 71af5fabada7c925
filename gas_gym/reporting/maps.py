"""A flat map of an agent's states: two of their coordinates, a logged pose, or ψ's main axes."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from gas_gym._kernels.neighbours import main_axes, nearest
from gas_gym.data.arrays import is_image
from gas_gym.errors import GASValueError
from gas_gym.utils.text import plain
from gas_gym.utils.types import Floats

Coordinates = Sequence[int | str] | str | None


class Map:
    """Places observations in the plane, and draws the graph there."""

    def __init__(self, agent: Any, coordinates: Coordinates = None, env: Any = None) -> None:
        self._planner, self._encoder = agent.planner, agent._model.encoder
        self._graph = agent.planner.graph
        states = self._graph.vs["observation"]
        example = self._encoder.entries(states[0])
        self._vectors = [key for key, value in example.items() if not is_image(value[None])]
        names = [f"{key}[{i}]" for key in self._vectors for i in range(example[key].size)]
        names = list(self._encoder.names or names)
        is_plain, index = not self._encoder.feature_size, agent._model.goal_index
        # The states of OGBench's mazes start with x and y.
        in_maze = is_plain and env is not None and hasattr(env.unwrapped, "ij_to_xy")
        if coordinates is None and is_plain:
            seen = np.flatnonzero(agent._model.tdr.seen_columns.cpu().numpy()).tolist()
            coordinates = [0, 1] if in_maze else seen if len(seen) == 2 else None
        self._columns = _choose_columns(coordinates, names)
        self._maze = env.unwrapped if in_maze and self._columns == [0, 1] else None
        has_poses = index and not (is_plain or len(index.columns)) and index.goals.shape[1] > 1
        self._poses = index if has_poses and coordinates is None else None
        if self._poses:
            self._labels = ["achieved_goal[0]", "achieved_goal[1]"]
            self._nodes = self._pose_of(agent._model.graph.states)
        elif self._columns:
            self._labels = [plain(names[column]) for column in self._columns]
            self._nodes = self.place(states)
        else:
            self._labels = [f"ψ, {nth} main axis (steps)" for nth in ("first", "second")]
            points = np.array(self._graph.vs["embedding"])
            # A ψ of one axis lies along the first.
            self._projection = np.pad(main_axes(points, 2), [(0, 0), (0, 1)])[:, :2]
            self._nodes = points @ self._projection

    def place(self, observations: Sequence[Any]) -> Floats:
        """Return the position of each observation, shape (observations, 2)."""
        return np.array([self._position(each) for each in observations]).reshape(-1, 2)

    def _pose_of(self, states: Floats) -> Floats:
        """Return the pose that was logged with the most similar state."""
        assert self._poses
        poses, origin = self._poses.goals, self._encoder.goal_origin
        found = poses[nearest(states, self._poses.states)[0]]
        return (found if origin is None else found + origin)[:, :2]

    def _is_pose(self, value: Any) -> bool:
        return bool(self._poses and np.shape(value) == self._poses.goals.shape[1:])

    def _position(self, observation: Any) -> Floats:
        if isinstance(observation, Mapping) and self._is_pose(observation.get("achieved_goal")):
            return np.asarray(observation["achieved_goal"])[:2]
        if self._poses:
            return self._pose_of(self._encoder.flatten(observation)[0])[0]
        if not self._columns:
            return self._planner.embed(observation) @ self._projection
        state = self._encoder.entries(observation)
        return np.concatenate([np.ravel(state[key]) for key in self._vectors])[self._columns]

    def place_goal(self, goal: Any, waypoints: Sequence[Any]) -> Floats:
        """Return the goal's position. A part of a state has none: the last waypoint stands in."""
        if self._is_pose(goal):
            return np.array([goal])[:, :2]
        shapes = self._encoder.shapes
        is_whole = isinstance(goal, Mapping) or (
            len(shapes) == 1 and self._encoder.fits(next(iter(shapes)), np.shape(goal))
        )
        return self.place([goal] if is_whole else waypoints[-1:])

    def draw(self, axes: Axes) -> None:
        """Draw the graph, over the walls of the maze if there is one."""
        if self._maze is not None:
            walls = self._maze.maze_map
            left, bottom = self._maze.ij_to_xy((-0.5, -0.5))
            right, top = self._maze.ij_to_xy(np.subtract(walls.shape, 0.5))
            extent = left, right, bottom, top
            axes.imshow(walls, "Greys", vmin=0, vmax=3.5, origin="lower", extent=extent)
        edges = np.array(self._graph.get_edgelist(), int).reshape(-1, 2)
        lines = list(self._nodes[np.unique(np.sort(edges, axis=1), axis=0)])
        axes.add_collection(
            LineCollection(lines, colors="lightsteelblue", linewidths=0.5, zorder=1)
        )
        axes.plot(*self._nodes.T, ".", markersize=3, color="slategrey", zorder=2)
        axes.set_title(f"{len(self._nodes):,} nodes, {len(edges):,} edges")
        axes.set_xlabel(self._labels[0], parse_math=False)
        axes.set_ylabel(self._labels[1], parse_math=False)


def _choose_columns(coordinates: Coordinates, names: list[str]) -> list[int]:
    """Return two indices into `names`, or none for ψ."""
    if coordinates is None or (isinstance(coordinates, str) and coordinates == "psi"):
        return []
    given = list(coordinates) if np.iterable(coordinates) else []
    columns = [
        names.index(each) if isinstance(each, str) and each in names else each for each in given
    ]
    if len(columns) == 2 and all(isinstance(c, Integral) and 0 <= c < len(names) for c in columns):
        return [int(column) for column in columns]
    choices = (
        f"two numbers from 0 to {len(names) - 1}, two names from {names[0]!r} to {names[-1]!r}, or "
        if names
        else "none, since the state has only images, or "
    )
    raise GASValueError(f"Cannot draw the coordinates {coordinates!r}. Give {choices}'psi'.")
