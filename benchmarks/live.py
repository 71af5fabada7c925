"""Live planning: a corridor that is walled off, one that is added later, and the plans' steps.

The maze's map chooses the corridors and builds the walls. The agent never sees it.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import igraph
import mujoco
import numpy as np

from benchmarks import datasets
from benchmarks.measure import Result, agent_path, forgetful, score, trained
from gas_gym import Dataset, Evaluation, GASAgent, GASWarning, evaluate, make_env

POINT, ANT = "pointmaze-giant-stitch", "antmaze-giant-stitch"
REMEDIES = "avoid", "recovery", "neither"
EPISODES_PER_TASK = 20
_TASKS = range(1, 6)
_STEP_LIMIT = 1000
_CELL = 4.0

Cell = tuple[int, int]


def _agent(name: str, seed: int) -> tuple[GASAgent, Result]:
    return trained(name, datasets.ogbench(name), seed)


def _grid(maze: Any) -> igraph.Graph:
    """Return the maze's cells, with an edge between each pair of open neighbours."""
    grid = igraph.Graph.Lattice(maze.maze_map.shape[::-1], circular=False)
    blocked = maze.maze_map.ravel()[np.array(grid.get_edgelist())].any(axis=1)
    grid.delete_edges(np.flatnonzero(blocked).tolist())
    return grid


def _only_ways(maze: Any) -> Iterator[tuple[Cell, Cell, Cell]]:
    """Yield each corridor that alone leads somewhere, with the farthest cell on either side."""
    grid = _grid(maze)
    for cell in grid.articulation_points():
        if grid.degree(cell) == 2:
            closed, away = grid.copy(), np.array(grid.distances(cell)[0])
            closed.delete_edges(closed.incident(cell))
            behind, before = sorted(map(closed.subcomponent, grid.neighbors(cell)), key=len)
            start, goal = (side[away[side].argmax()] for side in (before, behind))
            yield tuple(divmod(each, maze.maze_map.shape[1]) for each in (cell, start, goal))


def _corridors(maze: Any, task: int) -> Iterator[tuple[Cell, float]]:
    """Yield each corridor of the task's shortest route, from its middle outwards, with the cells
    that closing it adds to the route."""
    walls, ends, grid = maze.maze_map, maze.task_infos[task - 1], _grid(maze)
    start, goal = (np.ravel_multi_index(ends[key], walls.shape) for key in ("init_ij", "goal_ij"))
    route = grid.get_shortest_path(start, goal)
    for place in sorted(range(2, len(route) - 2), key=lambda place: abs(place - len(route) / 2)):
        before, cell, after = route[place - 1 : place + 2]
        if grid.degree(cell) == 2 and after - cell == cell - before:
            closed = grid.copy()
            closed.delete_edges(closed.incident(cell))
            yield divmod(cell, walls.shape[1]), closed.distances(start, goal)[0][0] + 1 - len(route)


def _inside(maze: Any, cells: list[Cell]) -> Callable[[np.ndarray], Any]:
    centres = np.array([maze.ij_to_xy(cell) for cell in cells])
    return lambda xy: (np.abs(xy[..., None, :2] - centres) < _CELL / 2).all(axis=-1).any(axis=-1)


def _wall_off(maze: Any, cell: Cell) -> None:
    """Move the maze's corner block, which nothing can touch, into `cell`."""
    maze.model.geom("block_0_0").pos[:2] = maze.ij_to_xy(cell)
    # The tree of bounding boxes still has the block where it was.
    maze.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MIDPHASE


def walled_off(remedy: str, seed: int, episodes: int = EPISODES_PER_TASK) -> Result:
    """Close a corridor of each task's shortest route."""
    (agent, result), played, cells, missed = _agent(POINT, seed), [], [], 0
    limit = _STEP_LIMIT if remedy == "avoid" else 2 * _STEP_LIMIT
    for task in _TASKS:
        with make_env(POINT, task, max_episode_steps=limit) as env:
            maze = env.unwrapped
            detours = {cell: added for cell, added in _corridors(maze, task) if added < np.inf}
            # Where two routes are equally short, closing one might close nothing for the agent.
            waypoints = agent.planner.plan(env.reset(seed=seed)[0]).waypoints
            planned = [cell for cell in detours if _inside(maze, [cell])(waypoints).any()]
            cell, missed = next(iter(planned or detours)), missed + (not planned)
            _wall_off(maze, cell)
            with agent.planner.avoid(_inside(maze, [cell])) if remedy == "avoid" else nullcontext():
                actor = agent if remedy == "recovery" else forgetful(agent)
                played += evaluate(actor, env, episodes, seed).episodes
            cells.append([*cell, detours[cell]])
    result |= score(Evaluation(tuple(played))) | {"cells_and_detours": cells}
    note = f"{result['mean_length']:.0f} steps on average, of {limit}"
    return result | {"note": note + (f"; {missed} walls missed the plan" if missed else "")}


def _rows(data: Dataset, wanted: np.ndarray) -> Dataset:
    """Return the wanted rows, with each unbroken run of them as an episode."""
    last = ~np.append(wanted[1:], False)
    last[data.episode_ends - 1] = True
    ends = np.flatnonzero(last[wanted]) + 1
    return Dataset(data.observations[wanted], data.actions[wanted], ends)


def held_out(seed: int, episodes: int = EPISODES_PER_TASK) -> Result:
    """Build the graph without the only corridor to a goal, then add the episodes that enter it."""
    data, played, reachable, seconds = datasets.ogbench(POINT), [], [], []
    _, result = trained(POINT, data, seed)
    lengths = np.diff(data.episode_ends, prepend=0)
    with make_env(POINT, 1) as env:
        for cell, first, last in _only_ways(env.unwrapped):
            env.unwrapped.task_infos[0] |= {"init_ij": first, "goal_ij": last}
            inside = _inside(env.unwrapped, [cell])(data.observations)
            agent = GASAgent.load(agent_path(POINT, seed), dataset=_rows(data, ~inside))
            with warnings.catch_warnings(action="ignore", category=GASWarning):
                agent.build_graph()
            starts = [env.reset(seed=seed + episode)[0] for episode in range(episodes)]
            before = [agent.planner.plan(start).reachable for start in starts]
            entering = np.logical_or.reduceat(inside, data.episode_ends - lengths)
            more, began = _rows(data, np.repeat(entering, lengths)), time.process_time()
            agent.extend(more)
            seconds.append(time.process_time() - began)
            reachable += zip(before, (agent.planner.plan(s).reachable for s in starts), strict=True)
            played += evaluate(agent, env, episodes, seed).episodes
    before, after = np.sum(reachable, axis=0).tolist()
    note = (
        f"{len(seconds)} corridors; of {len(reachable)} plans, {before} reachable before and "
        f"{after} after; extend took up to {max(seconds):.1f} CPU s"
    )
    return result | score(Evaluation(tuple(played))) | {"note": note}


def plan_steps(name: str, seed: int, episodes: int = EPISODES_PER_TASK) -> Result:
    """Compare `plan().steps` at each episode's start with its length. A failure counts as 100%."""
    agent, result = _agent(name, seed)
    evaluation, errors = evaluate(agent, name, episodes, seed), []
    with make_env(name) as env:
        for episode in evaluation.episodes:
            start, _ = env.reset(seed=episode.seed, options={"task_id": episode.task})
            error = agent.planner.plan(start).steps / episode.length - 1
            errors.append(min(error, 1) if episode.success else -1)
    note = f"median error {np.median(np.abs(errors)):.1%}, signed {np.median(errors):+.1%}"
    return result | score(evaluation) | {"note": note}
