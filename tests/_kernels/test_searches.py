"""Neighbour searches against brute force."""

import numpy as np
import pytest
from numpy.linalg import norm

from gas_gym._kernels import neighbours
from gas_gym._kernels.lookup import Lookup
from gas_gym.graph.graph import components
from gas_gym.paper.clustering import bridges


def cloud(seed, count, size, spread):
    """Short walks far from the origin, where a product in float32 would round their distances."""
    random = np.random.default_rng(seed)
    steps = random.normal(0, size**-0.5, (count // 20, 20, size))
    starts = random.normal(0, spread, (len(steps), 1, size)) / np.arange(1, size + 1)
    return (3000 + starts + steps.cumsum(axis=1)).reshape(-1, size).astype(np.float32)


@pytest.mark.parametrize(("size", "spread"), [(2, 30), (8, 1), (13, 8), (31, 3), (32, 8)])
def test_searches(size, spread):
    points, sites = cloud(0, 700, size, spread), cloud(1, 500, size, spread)
    gaps = norm(points[:, None] - sites, axis=-1)
    found, distances = Lookup.over(sites).nearest(points)
    np.testing.assert_array_equal(found, gaps.argmin(axis=1))
    np.testing.assert_allclose(distances, gaps.min(axis=1), atol=1e-4)
    radius = float(np.median(gaps.min(axis=1)))
    wanted = np.where(gaps.min(axis=1) <= radius, gaps.argmin(axis=1), -1)
    np.testing.assert_array_equal(neighbours.nearest_within(points, sites, radius), wanted)
    wanted = np.argwhere(np.triu(norm(sites[:, None] - sites, axis=-1) <= 2.5, 1))
    assert sorted(neighbours.pairs_within(sites, 2.5).tolist()) == wanted.tolist()


def test_one_site_far_from_every_point():
    points = cloud(0, 40, 5, 1)
    site = points[:1] + 1000
    assert (neighbours.nearest_within(points, site, 1.0) == -1).all()
    assert neighbours.pairs_within(site, 1.0).shape == (0, 2)


def test_bridges_between_equally_distant_nodes_make_a_tree():
    nodes = np.float32(np.argwhere(np.ones((6, 6, 2))))
    found = bridges(nodes, np.empty((0, 2), np.int64))
    assert len(found) == 2 * (len(nodes) - 1) and not components(len(nodes), found).any()
    assert (norm(nodes[found[:, 0]] - nodes[found[:, 1]], axis=1) == 1).all()


def test_rows_sorted_by_place_are_near_in_space_and_not_in_time():
    places = np.random.default_rng(0).uniform(0, 300, (30, 1, 4))
    points, rows = np.float32(places.repeat(100, axis=1).reshape(-1, 4)), np.arange(0, 3000, 2)
    order = neighbours.sorted_by_place(points, rows, 1.0)
    np.testing.assert_array_equal(np.sort(order), rows)
    assert np.count_nonzero(np.diff(order // 100)) == 29
    assert (np.diff(order) == 2).mean() < 0.1
