"""Whether the things and the body are read well enough to act on."""

import numpy as np

from gas_gym.encoders.things.columns import Layout
from gas_gym.utils.types import Floats, Mask

Measured = tuple[str, float, bool, str]

# Of a value's spread: with a larger error, the thing is lost.
_LOST = 0.3
_MOST_LOST = 0.05
_MOST_OTHER_PIXELS = 8


def misread(
    layout: Layout, held: Floats, labels: Floats, hidden: Mask, spreads: Floats
) -> Measured:
    """Compare what is remembered in held-out rows with what hindsight says."""
    members = layout.owners[:, None] == np.arange(len(layout.kinds))
    lost, hidden = (np.abs(held - labels) > _LOST * spreads) @ members, hidden @ members
    worst = int(lost.sum(axis=0).argmax())
    share, covered = (
        lost[:, worst].mean(),
        (lost & hidden)[:, worst].sum() / max(1, lost[:, worst].sum()),
    )
    problem = (
        f"the encoder loses {layout.things[worst]} in {share:.0%} of held-out frames, and it is "
        f"hidden in {covered:.0%} of those. See it with plot_things. If it is hidden, move the "
        "camera. If not, raise effort or encoder_steps, or record more."
    )
    return "things", float(share), bool(share <= _MOST_LOST), problem


def others(pixels: float) -> Measured:
    problem = (
        f"about {pixels:.0f} pixels of each frame lie still like an object, but belong to no thing "
        "that was found, so goals leave them out. See what was found with plot_things. Give each "
        "loose object a colour of its own."
    )
    return "other_things", pixels, pixels <= _MOST_OTHER_PIXELS, problem


def body(is_seen: Mask, *, needs_all: bool) -> Measured:
    """Of choices, some may do nothing, so it is enough that the frames show any."""
    problem = (
        f"the frames do not show where the action's values {np.flatnonzero(~is_seen).tolist()} "
        "have put the body, such as a wrist's turn or small fingers. Grasps will miss more often "
        "than the forecast says. Add the joints' readings to the observation, check that the "
        "actions are those that were taken, or raise effort."
    )
    return "body", float(is_seen.mean()), bool((all if needs_all else any)(is_seen)), problem
