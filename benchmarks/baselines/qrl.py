"""Quasimetric reinforcement learning (Wang et al., 2023)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.baselines.base import ActorCritic

COMPONENTS, INTERVALS = 16, 8
SLACK = 0.05
"""How far steps may be longer than 1, as a mean square."""
# A run here has a hundredth of OGBench's updates, so the multiplier must move faster.
_MULTIPLIER_RATE = 10.0


def covered(starts: Tensor, ends: Tensor) -> Tensor:
    """Return the length of the union of the intervals on the last axis. A reversed one is empty."""
    starts, order = starts.sort(dim=-1)
    reach = ends.gather(-1, order).maximum(starts).cummax(dim=-1).values
    before = torch.cat([starts[..., :1], reach[..., :-1]], dim=-1)
    return (reach - starts.maximum(before)).sum(dim=-1)


class QRL(ActorCritic):
    """Pushes all states apart while no step is longer than 1, and acts by a model of one step."""

    def new_critic(self) -> nn.ModuleDict:
        size = COMPONENTS * INTERVALS
        parts = {
            "encoder": self.network(self.state_size, size, critic=True),
            "dynamics": self.network(size + self.action_size, size, critic=True),
            "scalars": nn.ParameterDict({name: torch.zeros(()) for name in ("mix", "multiplier")}),
        }
        return nn.ModuleDict(parts)

    def distance(self, start: Tensor, end: Tensor) -> Tensor:
        """The interval quasimetric embedding's."""
        lengths = covered(*(each.unflatten(-1, (COMPONENTS, INTERVALS)) for each in (start, end)))
        mix = self.critic["scalars"]["mix"].sigmoid()
        return lengths.amax(dim=-1).lerp(lengths.mean(dim=-1), mix)

    def encoded(self, *states: Tensor) -> tuple[Tensor, ...]:
        return self.run(self.critic["encoder"], torch.cat(states)).chunk(len(states))

    def predicted(self, here: Tensor, actions: Tensor) -> Tensor:
        return here + self.run(self.critic["dynamics"], here, actions)

    def q(self, states: Tensor, actions: Tensor, goals: Tensor) -> Tensor:
        here, goal = self.encoded(states, goals)
        return -self.distance(self.predicted(here, actions), goal)[None]

    def critic_loss(self) -> Tensor:
        rows = self.any_rows()
        here, following = self.encoded(self.states[rows], self.states[rows + 1])
        guess = self.predicted(here, self.data.actions[rows])
        # Rows are drawn apart from each other, so any other one serves as a random goal.
        far, step, *errors = self.distance(
            torch.stack([here, here, guess, following]),
            torch.stack([following.roll(1, 0), following, following, guess]),
        )
        spreading = 100 * functional.softplus(5 - far / 100).mean()
        excess = (step - 1).relu().square().mean()
        multiplier = (_MULTIPLIER_RATE * self.critic["scalars"]["multiplier"]).exp()
        constraint = multiplier.detach() * excess + multiplier * (SLACK - excess.detach())
        return spreading + constraint + torch.stack(errors).mean()
