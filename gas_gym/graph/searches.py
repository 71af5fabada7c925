"""The neighbour searches that building a graph needs, on the agent's device."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels import neighbours
from gas_gym._kernels.lookup import Lookup
from gas_gym.utils.types import Floats, Indices


class Searches(Protocol):
    """`neighbours` describes each of them."""

    def nearest(self, points: Floats, sites: Floats) -> tuple[Indices, Floats]: ...

    def nearest_within(self, points: Floats, sites: Floats, radius: float) -> Indices: ...

    def pairs_within(self, points: Floats, radius: float) -> Indices: ...


def searches_on(device: torch.device) -> Searches:
    return ON_CPU if device.type == "cpu" else TiledSearches(device)


class _PrunedSearches:
    nearest_within = staticmethod(neighbours.nearest_within)
    pairs_within = staticmethod(neighbours.pairs_within)

    def nearest(self, points: Floats, sites: Floats) -> tuple[Indices, Floats]:
        return Lookup.over(sites).nearest(points)


ON_CPU = _PrunedSearches()


@dataclass(frozen=True)
class TiledSearches:
    """Searches by matrix products, on tiles of bounded size.

    Points and sites are sorted along the sites' main axis, so a tile of points meets only the
    sites of its own slab. Products are float64: in float32 the squares of a large map's
    coordinates would drown the gap between two neighbours.
    """

    device: torch.device
    side: int = 4096
    """The most points, and the most sites, in a tile."""
    points_at_once: int = 2**20

    def nearest(self, points: Floats, sites: Floats) -> tuple[Indices, Floats]:
        return self._nearest(points, sites, np.inf)

    def nearest_within(self, points: Floats, sites: Floats, radius: float) -> Indices:
        found, gaps = self._nearest(points, sites, radius)
        found[gaps > radius] = -1
        return found

    def pairs_within(self, points: Floats, radius: float) -> Indices:
        pairs = [np.empty((0, 2), np.int64)]
        for start in range(0, len(points), self.points_at_once):
            block = points[start : start + self.points_at_once]
            for rows, columns, squares in self._tiles(block, points, radius):
                down, across = (squares <= radius**2).nonzero(as_tuple=True)
                found = torch.stack([start + rows[down], columns[across]], dim=1)
                pairs.append(found[found[:, 0] < found[:, 1]].cpu().numpy())
        return np.concatenate(pairs)

    def _nearest(self, points: Floats, sites: Floats, radius: float) -> tuple[Indices, Floats]:
        found, gaps = np.empty(len(points), np.int64), np.empty(len(points), np.float32)
        for start in range(0, len(points), self.points_at_once):
            block = slice(start, start + self.points_at_once)
            best = torch.zeros(len(found[block]), dtype=torch.int64, device=self.device)
            least = torch.full_like(best, torch.inf, dtype=torch.float64)
            for rows, columns, squares in self._tiles(points[block], sites, radius):
                lowest, where = squares.min(dim=1)
                best[rows] = torch.where(lowest < least[rows], columns[where], best[rows])
                least[rows] = torch.minimum(lowest, least[rows])
            found[block], gaps[block] = best.cpu().numpy(), least.clamp_min(0).sqrt().cpu().numpy()
        return found, gaps

    def _tiles(
        self, points: Floats, sites: Floats, radius: float
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield rows of points, rows of sites and their squared distances, for all near pairs."""
        axis, here, there = (
            torch.tensor(each, device=self.device).double()
            for each in (neighbours.main_axes(sites, 1)[:, 0], points, sites)
        )
        (keys, by_key), (site_keys, sites_by_key) = ((each @ axis).sort() for each in (here, there))
        firsts = torch.arange(0, len(keys), self.side, device=self.device)
        lasts = (firsts + self.side - 1).clamp_max(len(keys) - 1)
        lows = torch.searchsorted(site_keys, keys[firsts] - 1.001 * radius).tolist()
        highs = torch.searchsorted(site_keys, keys[lasts] + 1.001 * radius, right=True).tolist()
        for rows, low, high in zip(by_key.split(self.side), lows, highs, strict=True):
            tile = here[rows]
            for first in range(low, high, self.side):
                columns = sites_by_key[first : min(first + self.side, high)]
                others = there[columns]
                squares = torch.addmm(others.square().sum(dim=1), tile, others.T, alpha=-2)
                yield rows, columns, squares.add_(tile.square().sum(dim=1, keepdim=True))
