"""Things that stay in one place, such as a drawer or a lamp: pixels that change together."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gas_gym.data.sampling import evenly
from gas_gym.encoders.things.clips import Clips, contrast, widened

# In steps: time enough for a slider's whole travel, and for the body to come and go.
_TRAVEL = 32
# Of the most pixels that ever change at once: with fewer, a slider has not moved.
_MOVED = 0.3
_SEEDS = 40
_MOST_PIXELS = 400
_KNOTS = 9
# Of the clips: a fixture's pixel rests away from its usual colour in this many.
_OFTEN = 0.1
# Of what changes for long in and around a fixture's pixels, its setting explains this share.
_EXPLAINED = 0.55
# Of the clips that find it at either end, it stays there in this many. A shadow moves on.
_STAYS = 0.8
_SMALL_MOVE = 0.25


def hats(settings: Tensor, knots: int) -> Tensor:
    """Return the weights with which settings from 0 to 1 lie between evenly spaced knots."""
    return (1 - (settings[:, None] * (knots - 1) - torch.arange(knots)).abs()).clamp_min(0)


def terms_of(settings: Sequence[Tensor], switches: Sequence[bool], count: int) -> Tensor:
    """Return terms in which a pixel is linear, even one of a sliding handle that a lock colours."""
    pairs = list(zip(settings, switches, strict=True))
    flat = torch.stack([torch.ones(count), *(each for each, is_switch in pairs if is_switch)], 1)
    slid = [hats(each, 13) for each, is_switch in pairs if not is_switch]
    return torch.cat([flat, *((each[..., None] * flat[:, None]).flatten(1) for each in slid)], 1)


def _ridge(terms: Tensor, targets: Tensor, penalty: float) -> Tensor:
    return torch.linalg.solve(
        terms.T @ terms + penalty * torch.eye(terms.shape[1]), terms.T @ targets
    )


def _inputs(frames: Tensor, pixels: Tensor) -> Tensor:
    return functional.pad(frames.flatten(1, 2)[:, pixels].flatten(1) / 128 - 1, (0, 1), value=4)


class Fixture(NamedTuple):
    pixels: Tensor
    """Their numbers in a flattened frame."""
    weights: Tensor
    is_switch: bool

    @classmethod
    def fit(cls, clips: Clips, pixels: Tensor, settings: Tensor, trusted: Tensor) -> "Fixture":
        """Learn to read the settings of the `trusted` clips from both of their ends.

        The far end is often in shadow or partly covered, which the weights then allow for.
        """
        seen = clips.first.flatten(1, 2)[:, pixels]
        looks = [
            seen[trusted & side].median(dim=0).values for side in (settings < 0.2, settings > 0.8)
        ]
        differ = contrast(*looks) > 2 * clips.least
        shares = [
            (contrast(seen, look) < clips.least)[:, differ].float().mean(dim=1) for look in looks
        ]
        # Some of a slider's pixels change before the others.
        mixed = (torch.minimum(*shares) > 0.15).sum()
        first, last = (_inputs(frames, pixels) for frames in (clips.first, clips.last))
        inputs, targets = torch.cat([first[trusted], last[trusted]]), settings[trusted].repeat(2)
        weights = _ridge(inputs, targets, 5)
        is_switch = bool(mixed < 0.4 * ((first @ weights > 0.5) != (last @ weights > 0.5)).sum())
        if is_switch:
            inputs = torch.cat([first, last])
            weights = _ridge(inputs, (inputs @ weights > 0.5).float(), 1)
        return cls(pixels, weights, is_switch)

    @classmethod
    def slowest(cls, clips: Clips, pixels: Tensor) -> "Fixture":
        """Return the feature that goes furthest for its steps, as a slider's place does."""
        size = 3 * len(pixels)
        spread, steps = torch.zeros(2, size, size).double()
        for rows in (starts := evenly(clips.starts, 20_000)).split(1000):
            ahead = rows, rows + 1, torch.minimum(rows + _TRAVEL, clips.last_rows[rows])
            here, there, later = (_inputs(clips.read(each), pixels)[:, :-1] for each in ahead)
            # If few of its pixels have changed, it has not moved, whatever has passed over it.
            changed = ((later - here).abs() > clips.least / 128).float().mean(dim=1)
            has_moved = changed > _MOVED * changed.max()
            moves, others = (later - here)[has_moved], (later - here)[~has_moved]
            spread += moves.T @ moves
            steps += (there - here).T @ (there - here) + others.T @ others
        noise = torch.eye(size) * (0.1 * steps.trace() / size + 1e-6 * len(starts))
        whitening = torch.linalg.cholesky(steps + noise).inverse()
        axis = torch.linalg.eigh(whitening @ spread @ whitening.T).eigenvectors[:, -1]
        weights = (whitening.T @ axis).float()
        low, high = (_inputs(clips.first, pixels)[:, :-1] @ weights).quantile(
            torch.tensor([0.02, 0.98])
        )
        return cls(pixels, torch.cat([weights, -low[None] / 4]) / (high - low), False)

    def read(self, frames: Tensor) -> Tensor:
        """Return the settings, from about 0 to about 1. A covered switch reads in between."""
        return _inputs(frames, self.pixels) @ self.weights

    def settings(self, frames: Tensor) -> Tensor:
        settings = self.read(frames).clamp(0, 1)
        return settings.round() if self.is_switch else settings


def _unexplained(values: Tensor, weights: Tensor, terms: Tensor) -> Tensor:
    """Return the mean square of each pixel that the terms leave, in the clips with weight."""
    gram = weights.T @ (terms[:, :, None] * terms[:, None]).flatten(1)
    gram = gram.unflatten(1, (terms.shape[1], -1)) + 0.1 * torch.eye(terms.shape[1])
    sums = (terms.T @ values.flatten(1)).unflatten(1, values.shape[1:]).transpose(0, 1)
    return values.square().sum(dim=(0, 2)) - (sums * torch.linalg.solve(gram, sums)).sum(dim=(1, 2))


def _along_main_axis(values: Tensor) -> Tensor:
    """Return the rows' places along it, from 0 to 1."""
    axis = values[values.norm(dim=1).argmax()]
    for _ in range(10):
        axis = functional.normalize(values.T @ (values @ axis), dim=0)
    low, high = (values @ axis).quantile(torch.tensor([0.05, 0.95]))
    return ((values @ axis - low) / (high - low).clamp_min(1e-6)).clamp(0, 1)


def find_fixtures(clips: Clips, taken: Tensor) -> Iterator[Fixture]:
    """Yield each fixture. `taken` are the pixels of loose things in the clips' first frames."""
    resting = clips.steady & ~taken
    often = (resting & (contrast(clips.first, clips.usual) > clips.least)).float().mean(dim=0)
    places = widened(often > _OFTEN, 3).flatten().nonzero()[:, 0]
    colours = clips.first.flatten(1, 2)[:, places].float()
    weights = resting.flatten(1)[:, places].float()
    colours -= (colours * weights[..., None]).sum(dim=0) / weights.sum(dim=0).clamp_min(1)[:, None]
    values = colours * weights[..., None]
    squares = values.square().sum(dim=2)
    whole, seeds, found = squares.sum(dim=0), often.flatten()[places] > _OFTEN, list[Tensor]()

    def around(group: Tensor, pixels: int) -> Tensor:
        marked = (
            torch.zeros_like(often, dtype=torch.bool)
            .flatten()
            .index_fill(0, places[group], 1)
            .view_as(often)
        )
        return widened(marked, pixels).flatten()[places]

    def explained(left: Tensor, group: Tensor) -> float:
        return float(1 - left[ring := around(group, 2)].sum() / whole[ring].sum())

    def is_new(settings: Tensor) -> bool:
        terms = terms_of(found, switches, len(settings))
        return bool((settings - terms @ _ridge(terms, settings, 1)).var() > settings.var() / 3)

    switches = list[bool]()
    for _ in range(_SEEDS):
        if not seeds.any():
            return
        seed = (whole * seeds).argmax()
        is_seed, own = torch.arange(len(places)) == seed, weights[:, seed]
        signal = _along_main_axis(values[:, seed])
        signal = (signal - signal[own > 0].mean()) * own
        alike = (signal @ values.flatten(1)).view(-1, 3).square().sum(dim=1)
        group = alike > 0.7 * (signal.square() @ weights) * (own @ squares)
        for _ in range(2):  # A slider's pixels change one after another, so the group grows.
            group = group & (whole > 0.05 * whole[seed]) | is_seed
            settings = _along_main_axis(colours[:, group].flatten(1))
            left = _unexplained(values, weights, hats(settings, _KNOTS))
            group = left < 0.25 * whole
        group = group & (whole > 0.05 * whole[seed]) | is_seed
        seeds &= ~around(group, 1)
        shares = weights[:, group] @ whole[group]
        trusted = shares >= 0.8 * shares.quantile(0.7)
        has_ends = all((trusted & side).any() for side in (settings < 0.2, settings > 0.8))
        if not (has_ends and is_new(settings) and explained(left, group) > 0.8 * _EXPLAINED):
            continue
        fixture = Fixture.fit(clips, places[group], settings, trusted)
        for _ in range(0 if fixture.is_switch or not _lasts(clips, fixture) else 2):
            # The body's own comings and goings must stay out of it, so the calmer half will do.
            near = around(group, 2) & (whole > 0.05 * whole[seed])
            moves = (fixture.read(clips.last) - fixture.read(clips.first)).abs()
            calm = weights[moves <= moves.quantile(0.6)].mean(dim=0)
            near = (near & (calm >= calm[near].median() - 0.02)).nonzero()[:, 0]
            fixture = Fixture.slowest(clips, places[evenly(near, _MOST_PIXELS)])
            left = _unexplained(values, weights, hats(fixture.settings(clips.first), 2 * _KNOTS))
            group = (left < 0.35 * whole) & (whole > 0.05 * whole[seed]) | is_seed
        settings = fixture.settings(clips.first)
        if is_new(settings) and explained(left, group) > _EXPLAINED and _lasts(clips, fixture):
            found.append(settings)
            switches.append(fixture.is_switch)
            seeds &= left > whole / 2
            yield fixture


def _lasts(clips: Clips, fixture: Fixture) -> bool:
    settings = fixture.settings(clips.first)
    moves, upper = (fixture.settings(clips.last) - settings).abs(), settings >= 0.5
    stays = all((moves[side] < _SMALL_MOVE).float().mean() > _STAYS for side in (upper, ~upper))
    return stays and clips.is_object(moves, _SMALL_MOVE)
