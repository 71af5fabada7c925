"""The precondition model's loss against values worked out on paper."""

from functools import partial
from math import exp, log1p
from types import SimpleNamespace

import torch
from pytest import approx

from gas_gym.routes.events.preconditions import PreconditionTrainer
from gas_gym.routes.events.successors import Successors
from tests.worked import Linear, losses_of, trainer_of


def test_recorded_events_are_told_from_those_proposed_in_the_same_arrangement():
    # The columns are a body, a switch s and a slider x. One event flips s, and one moves x.
    events = {
        "before": torch.tensor([[7.0, 0, 1], [7, 1, 2]]),
        "after": torch.tensor([[7.0, 1, 1], [7, 1, 4]]),
        "moved": torch.tensor([[True, False], [False, True]]),
        "owners": torch.tensor([0, 0, 1]),
        "flips": torch.tensor([False, True, False]),
    }
    successors = SimpleNamespace(
        by_column=torch.tensor([[0.0, 0], [1, 0], [0, 1]]),
        low=torch.zeros(3),
        high=torch.tensor([0.0, 1, 4]),
        twins=torch.zeros(3, 0),
        units=lambda states: states[:, 1:],
        # The log odds of going from (s, x) to (s', x') are s - 2x + 2s' + x'.
        network=Linear([[0.5], [-1], [1], [0.5], [0], [0], [0], [0]]),
    )
    successors.log_odds = partial(Successors.log_odds, successors)
    # Recorded                 Odds   Proposed                                           Odds
    # (0, 1) to (1, 1)         1      x goes where the other event left it: (0, 4)       2
    # (1, 2.5) to (1, 4.25)    2.25   s, off as in the other event, flips: (1, 2.5)      -0.5
    # (0, 1) to (1, 1)         1      x takes the place of s, as a twin would: (0, 0)    -2
    rows, models, sources = [0, 1, 0], [1, 0, 1], [[0, 1]] * 3
    switches = [[0, 0], [1, 1], [0, 0], *[[0, 0]] * 3]
    swaps = [[-1] * 3, [-1] * 3, [0, 2, 1]]
    quiet = [[0.0] * 3] * 2
    noise = [quiet, [[0, 0, 0.5], [0, 0, 0.25]], quiet]
    trainer = trainer_of(PreconditionTrainer, successors=successors, **events)
    losses = losses_of(trainer, rows, switches, models, sources, swaps, noise)
    recorded, proposed = (1, 2.25, 1), (2, -0.5, -2)
    total = sum(log1p(exp(-odds)) for odds in recorded) + sum(log1p(exp(odds)) for odds in proposed)
    assert losses == approx({"precondition_loss": total / 3})
    pushes = [-1 / (1 + exp(odds)) for odds in recorded] + [1 / (1 + exp(-x)) for x in proposed]
    assert successors.network.slope == approx([sum(pushes) / 3])
