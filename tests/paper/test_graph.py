"""TE, clustering, edges and planning against brute force."""

import itertools
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.linalg import norm

from gas_gym._kernels.neighbours import nearest_within
from gas_gym.graph.graph import NodeGraph, components
from gas_gym.paper.clustering import cluster, join_nearby
from gas_gym.paper.te_filter import subgoal_rows, temporal_efficiency
from gas_gym.routes.events.recorded import build_event_graph
from gas_gym.routes.following import EventRoutes, NearbyRoutes, ObservedRoutes
from gas_gym.routes.places.base import graph_over
from gas_gym.routes.places.observed import join_observed
from tests.rooms import routes_to

quick = settings(max_examples=25, deadline=None, derandomize=True)
cases = given(
    seed=st.integers(0, 2**16), size=st.sampled_from([2, 5, 32]), horizon=st.integers(2, 8)
)


def walks(seed, size):
    random = np.random.default_rng(seed)
    lengths = random.integers(2, 40, 6)
    steps = [
        random.normal(0, size**-0.5, (n, size)) + random.normal(0, 0.5 / size**0.5, size)
        for n in lengths
    ]
    points = np.concatenate(
        [s.cumsum(axis=0) + random.normal(0, 8 / size**0.5, size) for s in steps]
    )
    return points.astype(np.float32), lengths.cumsum()


def graph_of(points, ends, horizon, edges):
    join = {"nearby": join_nearby, "observed": partial(join_observed, points, ends, ends[:0])}[
        edges
    ]
    return graph_over(points, points, ends, np.arange(len(points)), float(horizon), join)


@quick
@cases
def test_subgoals_and_temporal_efficiency(seed, size, horizon):
    points, ends = walks(seed, size)
    subgoals = subgoal_rows(points, ends, float(horizon))
    efficiency = temporal_efficiency(points, ends, subgoals, horizon)
    for start, end in itertools.pairwise([0, *ends]):
        for row in range(start, end):
            far = [
                later for later in range(row, end) if norm(points[later] - points[row]) >= horizon
            ]
            assert subgoals[row] == [*far, end - 1][0]
            if row + horizon >= end:
                assert efficiency[row] >= 1
            else:
                a, b = points[[row + horizon, subgoals[row]]] - points[row]
                assert efficiency[row] == pytest.approx(a @ b / norm(a) / norm(b), abs=1e-4)


@quick
@cases
def test_clusters(seed, size, horizon):
    points, _ = walks(seed, size)
    clusters = []
    for point in points:
        gaps = [norm(point - members[0]) for members in clusters]
        if min(gaps, default=np.inf) > horizon / 2:
            clusters.append([point])
        else:
            clusters[np.argmin(gaps)].append(point)
    nodes, members = cluster(points, float(horizon))
    np.testing.assert_allclose(nodes, [np.mean(each, axis=0) for each in clusters], atol=1e-4)
    closest = [norm(each - node, axis=1).min() for each, node in zip(clusters, nodes, strict=True)]
    np.testing.assert_allclose(norm(points[members] - nodes, axis=1), closest, atol=1e-4)


@quick
@cases
def test_nearest_within(seed, size, horizon):
    points, sites = walks(seed, size)[0], walks(seed + 1, size)[0]
    gaps = norm(points[:, None] - sites, axis=-1)
    expected = np.where(gaps.min(axis=1) <= horizon, gaps.argmin(axis=1), -1)
    np.testing.assert_array_equal(nearest_within(points, sites, float(horizon)), expected)


@quick
@cases
def test_the_papers_edges_and_bridges(seed, size, horizon):
    graph = graph_of(*walks(seed, size), horizon, "nearby")
    gaps = norm(graph.nodes[:, None] - graph.nodes, axis=-1)
    joined = (gaps <= horizon) & (gaps > 0)
    while (labels := components(len(gaps), np.argwhere(joined))).any():
        apart = np.where(labels[:, None] != labels, gaps, np.inf)
        joined |= apart == apart.min()
    np.testing.assert_array_equal(graph.edges, np.argwhere(joined))
    np.testing.assert_allclose(graph.weights, gaps[joined], rtol=1e-5)


@quick
@cases
def test_the_papers_planner(seed, size, horizon):
    points, ends = walks(seed, size)
    graph = graph_of(points, ends, horizon, "nearby")
    goal = points[-1] + 0.1
    vertices = np.vstack([graph.nodes, goal])
    weights = np.full((len(vertices),) * 2, np.inf)
    weights[tuple(graph.edges.T)] = graph.weights
    gaps = norm(graph.nodes - goal, axis=1)
    weights[:-1, -1] = np.where(gaps <= max(horizon, 1.2 * gaps.min()), gaps, np.inf)
    costs = np.append(np.full(len(gaps), np.inf), 0)
    for _ in vertices:
        costs[:-1] = (weights + costs).min(axis=1)[:-1]

    routes = routes_to(goal[None], graph, float(horizon), NearbyRoutes)
    np.testing.assert_allclose(routes.costs, costs[:-1], rtol=1e-5)
    for here in points[::9] + np.float32(0.05):
        away = norm(vertices - here, axis=1)
        path = [np.where(away <= horizon, away + costs, np.inf).argmin()]
        while path[-1] != len(gaps):
            path.append((weights[path[-1]] + costs).argmin())
        last = [vertex for vertex in path if away[vertex] <= horizon][-1]
        aim = routes.subgoal(here, 2, False)
        np.testing.assert_array_equal(aim.point, goal if len(path) <= 2 else vertices[last])
        assert aim.handed_over == (len(path) <= 2)
        np.testing.assert_array_equal(routes.subgoal(here, 2, True).point, goal)


def wander(allowed, seed=0):
    """Random walks in a 30 by 12 box, seen through a perfect ψ."""
    random = np.random.default_rng(seed)
    points = [random.uniform((0, 0), (30, 12), (1500, 2))]
    for step in range(29):
        if step % 8 == 0:
            heading = random.uniform(-0.7, 0.7, (1500, 2))
        moved = (points[-1] + heading + random.normal(0, 0.3, heading.shape)).clip(0, (30, 12))
        points.append(np.where(allowed(points[-1], moved)[:, None], moved, points[-1]))
    points = np.pad(np.stack(points, axis=1).reshape(-1, 2), ((0, 0), (0, 1)))
    return points.astype(np.float32), np.arange(1, 1501) * 30


@pytest.mark.parametrize("horizon", [4, 8])
@pytest.mark.parametrize("seed", range(3))
def test_no_route_climbs_a_ledge(horizon, seed):
    graph = graph_of(
        *wander(lambda a, b: (a[:, 0] < 15) | (b[:, 0] >= 15), seed), horizon, "observed"
    )
    top, bottom = np.float32([[3, 6, 0], [27, 6, 0]])
    for start, goal, connected in [(top, bottom, True), (bottom, top, False)]:
        routes = routes_to(goal[None], graph, float(horizon), ObservedRoutes)
        problem = routes.problem(routes.subgoal(start, 0, False).entry)
        assert problem is None if connected else "in one direction only" in problem


def test_open_ground_can_be_crossed_every_way():
    graph = graph_of(*wander(lambda a, b: np.ones(len(a), bool)), 4, "observed")
    assert not components(len(graph.nodes), graph.edges, "strong").any()


def test_nearness_alone_makes_no_edge():
    points, ends = wander(lambda a, b: (a[:, 0] < 15) == (b[:, 0] < 15))
    points[:, 2] = 3 * (points[:, 0] >= 15)  # ψ puts the two sides of the wall only 3 apart.
    for edges, crossed in [("nearby", True), ("observed", False)]:
        graph = graph_of(points, ends, 4, edges)
        sides = graph.nodes[graph.edges, 2] > 1.5
        assert (sides[:, 0] != sides[:, 1]).any() == crossed


def test_a_path_that_only_changes_lanes_is_cut_short():
    # The path leaves the horizon backwards, then passes the start again in the next lane.
    nodes = np.float32([[0, 0, 0], [-5, 1, 0], [0, 2, 0], [3, 2, 0], [7, 2, 0], [11, 2, 0]])
    edges, ones = np.array([[node, node + 1] for node in range(5)]), np.ones(5, np.int64)
    graph = NodeGraph(nodes, nodes, edges, ones.astype(np.float32), ones)
    assert (
        routes_to(nodes[-1:], graph, 4.0, ObservedRoutes).subgoal(nodes[0], 0, False).point[0] > 3
    )


def test_an_edge_made_by_rests_on_a_border_is_not_a_shortcut():
    # Each event moves one axis by 10. Those from x = 4.9 to x = 5.1 change cluster on both.
    square = [[(0, 0), (10, 0)], [(10, 0), (10, 10)]] * 40 + [[(4.9, 0), (5.3, 10)]] * 10
    points = np.pad(np.float32(square).reshape(-1, 2), ((0, 0), (0, 1)))
    graph = build_event_graph(points, points, np.arange(1, 91) * 2, 12.0)
    routes = routes_to(points[3:4], graph, 12.0, EventRoutes)
    np.testing.assert_allclose(routes.subgoal(points[0], 0, False).point, (10, 0, 0), atol=0.1)
    np.testing.assert_array_equal(routes.subgoal(points[1], 0, False).point, points[3])


def test_with_no_route_a_near_event_is_tried_before_any_is_undone():
    # No event is ever undone, and no rest is the goal. From (0, 9), nothing leads to its nearest.
    events = [[(0, 0), (10, 0)], [(0, 0), (0, 9)]] * 20
    points = np.pad(np.float32(events).reshape(-1, 2), ((0, 0), (0, 1)))
    graph = build_event_graph(points, points, np.arange(1, 41) * 2, 12.0)
    goal = np.float32([[10, 9, 0]])
    routes = routes_to(goal, graph, 12.0, EventRoutes)
    aim = routes.subgoal(points[3], 0, False)
    np.testing.assert_array_equal(aim.point, goal[0])
    assert routes.problem(aim.entry) == "the data shows no way from this state to the goal"
    assert routes.problem(routes.subgoal(points[0], 0, False).entry) is None
