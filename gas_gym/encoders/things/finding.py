"""Finding the things in a fixed camera's frames, and labelling every row with them.

Hindsight helps here: a thing that is next seen where it was last seen has lain there all along.
A network then learns to read the labels from one frame.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gas_gym.encoders.things.clips import Clips, Read, evenly_lit
from gas_gym.encoders.things.columns import LOOSE, SLIDER, SWITCH, TURNING
from gas_gym.encoders.things.fixtures import Fixture, find_fixtures, terms_of
from gas_gym.encoders.things.loose import Loose, colour_codes, find_loose

_AT_ONCE = 512
# Of a thing: with this much in sight its label is exact, and with less than that there is none.
_WHOLE, _GOOD_VIEW, _GLIMPSE = 0.8, 0.65, 0.18
# How much a label counts, if it was made from a part of the thing, or from none.
_PARTLY, _GUESSED = 0.4, 0.3


class Labels(NamedTuple):
    """Each tensor has a row for each of the data's, and a column for each value."""

    values: Tensor
    weights: Tensor
    hidden: Tensor


class Things(NamedTuple):
    loose: list[Loose]
    fixtures: list[Fixture]
    usual: Tensor
    """The median frame."""
    others: float = 0.0
    """How many pixels of a frame seem to be of objects that are neither."""

    @property
    def kinds(self) -> list[str]:
        loose = [TURNING if each.moment else LOOSE for each in self.loose]
        return loose + [SWITCH if each.is_switch else SLIDER for each in self.fixtures]

    @property
    def anchors(self) -> Tensor:
        """The x and y of each fixture, after zeros for the loose things."""
        width = self.usual.shape[1]
        places = [
            torch.stack([each.pixels % width, each.pixels // width]) for each in self.fixtures
        ]
        return torch.stack(
            [torch.zeros(2)] * len(self.loose) + [each.median(dim=1).values for each in places]
        )

    @classmethod
    def find(cls, clips: Clips) -> "Things":
        """Loose things come before fixtures and again after, since each can pass for the other."""
        loose, taken, others = find_loose(clips, torch.ones(2, len(clips.rows), 1))
        things = cls(loose, list(find_fixtures(clips, taken)), clips.usual, others)
        if not things.fixtures:
            return things
        terms = torch.stack([things._terms(frames) for frames in (clips.first, clips.last)])
        loose, _, others = find_loose(clips, terms)
        return things._replace(loose=loose, others=others)

    def _terms(self, frames: Tensor) -> Tensor:
        settings = [each.settings(frames) for each in self.fixtures]
        return terms_of(settings, [each.is_switch for each in self.fixtures], len(frames))

    def _readings(self, frames: Tensor) -> list[tuple[Tensor, Tensor]]:
        codes, terms = colour_codes(frames), self._terms(frames)
        loose = [each.read(codes, terms) for each in self.loose]
        return loose + [(each.read(frames)[:, None], terms[:, 0]) for each in self.fixtures]

    def labels(self, read: Read, last_rows: Tensor) -> Labels:
        read = partial(evenly_lit, read, self.usual)
        blocks = [
            self._readings(read(rows)) for rows in torch.arange(len(last_rows)).split(_AT_ONCE)
        ]
        parts = []
        for index, readings in enumerate(zip(*blocks, strict=True)):
            values, in_sight = map(torch.cat, zip(*readings, strict=True))
            if index < len(self.loose):
                in_sight = _tracked(
                    values[:, :2], in_sight, 1 + self.loose[index].area ** 0.5, last_rows
                )
                parts.append(_with_hindsight(values, in_sight, last_rows, 0.7))
                continue
            is_switch, lasting = (
                self.fixtures[index - len(self.loose)].is_switch,
                _smoothed(values, last_rows),
            )
            in_sight = 1 - 3 * (values - lasting).abs()[:, 0]
            if is_switch:
                lasting = _smoothed(values, last_rows, 5).clamp(0, 1).round()
                in_sight = 3 * ((values - 0.5) * (2 * lasting - 1))[:, 0]
            parts.append(_with_hindsight(lasting, in_sight, last_rows, 0.05))
        return Labels(*(torch.cat(each, dim=1) for each in zip(*parts, strict=True)))


def _around(marked: Tensor, last_rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the nearest marked row of its episode before each row and after, or else either."""
    rows = torch.arange(len(marked))
    before = rows.where(marked, 0).cummax(dim=0).values
    after = rows.where(marked, len(rows) - 1).flip(0).cummin(dim=0).values.flip(0)
    has_before, has_after = (marked[at] & (last_rows[at] == last_rows) for at in (before, after))
    before = before.where(has_before, after.where(has_after, rows))
    return before, after.where(has_after, before)


def _tracked(places: Tensor, in_sight: Tensor, reach: float, last_rows: Tensor) -> Tensor:
    """Discount glimpses that no track joins to a long, good view: they are of something else."""
    is_good = (_smoothed(in_sight[:, None], last_rows)[:, 0] > _GOOD_VIEW) & (in_sight > _GOOD_VIEW)
    rows = (in_sight >= _GLIMPSE).nonzero()[:, 0]
    points = torch.view_as_complex(places.contiguous())
    glimpses = list(
        zip(
            *(each[rows].tolist() for each in (points, is_good, last_rows)),
            rows.tolist(),
            strict=True,
        )
    )
    kept = []
    for ordered in glimpses, glimpses[::-1]:
        last, episode, seen = 0j, -1, 0
        for point, good, own, row in ordered:
            # One that was seen just now may be on its way. One that was not has lain still.
            steps = abs(row - seen)
            if good or (
                own == episode and abs(point - last) < reach * (steps**0.5 if steps < 8 else 1)
            ):
                last, episode, seen = point, own, row
                kept.append(row)
    return in_sight * torch.zeros_like(in_sight).index_fill(0, torch.tensor(kept).long(), 1)


def _with_hindsight(
    values: Tensor, in_sight: Tensor, last_rows: Tensor, near: float
) -> tuple[Tensor, Tensor, Tensor]:
    hidden = in_sight < _GLIMPSE
    before, after = _around(~hidden, last_rows)
    # A thing that is carried out of sight is where the hand is, which a frame does show.
    is_moved = (values[after] - values[before]).norm(dim=1) > 4 * near
    share = (torch.arange(len(values)) - before) / (after - before).clamp_min(1)
    values = values[before].lerp(values[after], share.clamp(0, 1)[:, None])
    before, after = _around(whole := in_sight > _WHOLE, last_rows)
    has_lain = ((values[before] - values[after]).norm(dim=1) < near) & (before < after)
    values = torch.where(has_lain[:, None], (values[before] + values[after]) / 2, values)
    weights = torch.where(whole | (has_lain & ~hidden), 1, torch.where(hidden, _GUESSED, _PARTLY))
    return (
        values,
        weights[:, None].expand_as(values),
        (hidden & ~is_moved)[:, None].expand_as(values),
    )


def _smoothed(values: Tensor, last_rows: Tensor, steps: int = 15) -> Tensor:
    rows = torch.arange(len(values))[:, None]
    near = (rows + torch.arange(steps) - steps // 2).clamp(0, len(values) - 1)
    return values[near.where(last_rows[near] == last_rows[rows], rows)].median(dim=1).values
