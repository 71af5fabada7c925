"""Things that can lie anywhere, such as blocks. Each is the one patch of its own colours."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gas_gym.encoders.things.clips import Clips, contrast, widened

_LEVELS = 16
_SEEDS = 24
# Out of 255: colours this near to the one that a thing is first seen by are taken for it too.
_ALIKE = 28
# Of the pixels with a thing's colours, this share lies in its patch.
_OWN = 0.75
_FEWEST_PIXELS = 3
# Of its pixels: a thing that goes about has fewer than this in common with another frame.
_OVERLAP = 0.3
# Of the pixels of a colour: if more keep it through a clip, it is neither the body nor a shadow.
_LASTING = 0.55
# Of its usual area: with less in sight, a thing is hidden.
IN_SIGHT = 0.4
# A shape shows its angle by a moment z^p conj(z)^q, which repeats p - q times in a turn.
_MOMENTS = (2, 1), (2, 0), (3, 0), (4, 0)

_CENTRES = (torch.cartesian_prod(*[torch.arange(_LEVELS)] * 3) + 0.5) * (256 / _LEVELS)


def colour_codes(frames: Tensor) -> Tensor:
    red, green, blue = (frames // (256 // _LEVELS)).int().unbind(dim=-1)
    return (red * _LEVELS + green) * _LEVELS + blue


def _places(masks: Tensor) -> Tensor:
    """Return each pixel as the complex number x + iy."""
    down, across = (torch.arange(side).float() for side in masks.shape[1:])
    return torch.complex(across[None].expand(len(down), -1), down[:, None].expand(-1, len(across)))


class Patches(NamedTuple):
    masks: Tensor
    areas: Tensor
    centres: Tensor
    """As x + iy, in pixels."""

    @classmethod
    def largest(cls, masks: Tensor, area: float) -> "Patches":
        """Return the densest patch of each mask, of a thing that has about this area."""
        down, across = (torch.arange(side).float() for side in masks.shape[1:])
        blur = [(-(each - each[:, None]).square() / area).exp() for each in (down, across)]
        centres = _places(masks).flatten()[(blur[0] @ masks.float() @ blur[1]).flatten(1).argmax(1)]
        for _ in range(2):
            near = cls._discs(masks, centres, 1 + 1.4 * area**0.5) & masks
            columns, rows = near.sum(dim=1).float(), near.sum(dim=2).float()
            areas = rows.sum(dim=1)
            centres = torch.complex(columns @ across, rows @ down) / areas.clamp_min(1)
        return cls(near, areas, centres)

    @staticmethod
    def _discs(masks: Tensor, centres: Tensor, radius: float) -> Tensor:
        down, across = (torch.arange(side) for side in masks.shape[1:])
        left = radius**2 - (down - centres.imag[:, None]).square()
        return (across - centres.real[:, None]).square()[:, None] < left[..., None]

    def discs(self, radius: float) -> Tensor:
        return self._discs(self.masks, self.centres, radius) & (self.areas > 0)[:, None, None]

    def moments(self, powers: tuple[int, int]) -> Tensor:
        frames, down, across = self.masks.nonzero().unbind(dim=1)
        offsets = torch.complex(across.float(), down.float()) - self.centres[frames]
        terms = offsets ** powers[0] * (offsets.conj() ** powers[1] if powers[1] else 1)
        return torch.zeros_like(self.centres).index_add_(0, frames, terms)


class Scenery(NamedTuple):
    """A linear fit of which pixels have some colours, to what the fixtures are doing."""

    weights: Tensor
    shares: Tensor

    @classmethod
    def fit(cls, masks: Tensor, terms: Tensor) -> "Scenery":
        # Each setting counts once, however long it lasts, or a thing that lay through it would too.
        flat, is_fresh = (
            masks.flatten(1).float(),
            terms.diff(dim=0, prepend=terms[:1]).abs().amax(dim=1) > 0.5,
        )
        weighted = terms * (0.02 + is_fresh)[:, None]
        gram = weighted.T @ terms + 0.5 * torch.eye(terms.shape[1])
        return cls(torch.linalg.solve(gram, weighted.T @ flat), flat.mean(dim=0))

    def removed(self, masks: Tensor, terms: Tensor) -> Tensor:
        lifted = (terms @ self.weights > 0.5 + 0.3 * self.shares).view(masks.shape)
        return masks & ~widened(lifted, 1) & (self.shares < 0.8).view(masks.shape[1:])


class Loose(NamedTuple):
    colours: Tensor
    """Whether each colour code is the thing's."""
    scenery: Scenery
    area: float
    moment: tuple[int, int] | None = None
    """The one that shows its angle, if it turns."""

    @classmethod
    def of(cls, colours: Tensor, codes: Tensor, terms: Tensor) -> "Loose | None":
        """Return the thing of these colours, if most frames have them in one patch."""
        scenery = Scenery.fit(masks := colours[codes], terms)
        masks = scenery.removed(masks, terms)
        totals = masks.flatten(1).sum(dim=1).float()
        if (area := float(totals.quantile(0.6))) < _FEWEST_PIXELS:
            return None
        areas = Patches.largest(masks[::4], area).areas
        is_whole = (areas >= _OWN * totals[::4]) & (areas > IN_SIGHT * area) & (areas < 2 * area)
        found = cls(colours, scenery, float(areas.quantile(0.6)))
        return found if is_whole.float().mean() > 0.5 and _overlap(masks) < _OVERLAP else None

    def patches(self, codes: Tensor, terms: Tensor) -> Patches:
        return Patches.largest(self.scenery.removed(self.colours[codes], terms), self.area)

    def read(self, codes: Tensor, terms: Tensor) -> tuple[Tensor, Tensor]:
        """Return x, y and any angle's cosine and sine, and the share of the thing in sight."""
        patches = self.patches(codes, terms)
        parts = [patches.centres, *([patches.moments(self.moment).sgn()] if self.moment else [])]
        return torch.cat(list(map(torch.view_as_real, parts)), dim=1), patches.areas / self.area


def _moment(patches: Patches, area: float) -> tuple[int, int] | None:
    """Return the first moment that keeps its size while it takes every angle."""
    whole = Patches(*(each[patches.areas > 0.9 * area] for each in patches))
    for powers in _MOMENTS:
        moments = whole.moments(powers)
        low, middle, high = moments.abs().quantile(torch.tensor([0.1, 0.5, 0.9]))
        is_clear = middle > 0.1 * area * (area / np.pi) ** (sum(powers) / 2) / sum(powers)
        if is_clear and low > 0.5 * high:
            return powers if moments.sgn().mean().abs() < 0.8 else None
    return None


def find_loose(clips: Clips, terms: Tensor) -> tuple[list[Loose], Tensor, float]:
    """Return the things, the pixels that they may touch, and how many others look like objects'.

    `terms` say what the fixtures are doing in the first frames, and in the last.
    """
    found, taken = list[Loose](), torch.zeros_like(clips.steady)
    codes, later = colour_codes(clips.first), colour_codes(clips.last)
    unusual = contrast(clips.first, clips.usual) > clips.least
    # Colours are judged away from the fixtures, which may share them.
    lifted = Scenery.fit(unusual, terms[0])
    unusual &= ~widened(((terms[0] @ lifted.weights).var(dim=0) > 0.05).view(unusual.shape[1:]), 1)
    tried = torch.zeros(len(_CENTRES), dtype=torch.bool)

    def counted(pixels: Tensor) -> Tensor:
        return codes[pixels].bincount(minlength=len(_CENTRES))

    def watched(thing: Loose) -> tuple[Patches, Tensor]:
        here, there = thing.patches(codes, terms[0]), thing.patches(later, terms[1])
        in_sight = torch.minimum(here.areas, there.areas) > IN_SIGHT * thing.area
        return here, (there.centres - here.centres).abs().where(in_sight, torch.nan)

    resting = counted(unusual & clips.steady)
    for _ in range(_SEEDS):
        if (left := resting * ~tried).sum() < 0.1 * len(codes):
            break
        colours = (_CENTRES - _CENTRES[left.argmax()]).norm(dim=1) < _ALIKE
        tried |= colours
        if (thing := Loose.of(colours, codes, terms[0])) is None:
            continue
        here, moves = watched(thing)
        if (moves < 0.3).float().mean() < 0.04 or (here.masks & taken).sum() > here.masks.sum() / 2:
            continue
        # Its other faces, and its colours in shadow, rest with it and seldom anywhere else.
        still = unusual & (moves < 0.3)[:, None, None]
        around = still & here.discs(2.5 + 1.4 * thing.area**0.5)
        is_own = counted(around) > _OWN * (anywhere := counted(still))
        grown = colours | is_own & (counted(around & clips.steady) > 0.25 * anywhere)
        thing = Loose.of(grown, codes, terms[0]) or thing
        here, moves = watched(thing)
        if clips.is_object(moves, 1):
            tried, taken = (
                tried | thing.colours,
                taken | here.discs(thing.area**0.5 + 1) | here.masks,
            )
            found.append(thing._replace(moment=_moment(here, thing.area)))
    return found, taken, _others(codes, unusual & ~widened(taken, 1), clips.steady)


def _overlap(masks: Tensor) -> float:
    """Return the share of a mask's pixels that another frame's has too."""
    shares = masks.float().mean(dim=0)
    return float(shares.square().sum() / shares.sum().clamp_min(1e-9))


def _others(codes: Tensor, left: Tensor, steady: Tensor) -> float:
    """Return how many pixels a frame has of a colour that lasts and goes about, as twins' does."""
    resting, every = (
        codes[each].bincount(minlength=len(_CENTRES)) for each in (left & steady, left)
    )
    lasting = resting * (resting > _LASTING * every)
    masks = (left & (codes == code) for code in lasting.topk(4).indices if lasting[code])
    areas = [each.sum() / len(codes) for each in masks if _overlap(each) < _OVERLAP / 6]
    return float(max(areas, default=0))
