"""Hierarchical goal-conditioned behavioural cloning (Gupta et al., 2019)."""

from torch import Tensor, nn
from torch.nn import functional

from benchmarks.baselines.base import SUBGOAL_STEPS, Baseline, minimise


class HGCBC(Baseline):
    """One policy clones the way to a subgoal, and another the action that leads there."""

    def learn(self, seconds: float) -> int:
        self.high = self.network(2 * self.state_size, self.state_size, critic=False)
        self.low = self.network(2 * self.state_size, self.action_size, critic=False)
        # A subgoal is given as a scaled move, or a position's few steps would be lost in its range.
        rows = self.data.rows[:: 1 + len(self.data.rows) // 10_000]
        moves = self.states[self.data.later(rows, SUBGOAL_STEPS)] - self.states[rows]
        self.usual = moves.std(dim=0) + 1e-3
        return minimise(self.loss, nn.ModuleList([self.high, self.low]), seconds)

    def loss(self) -> Tensor:
        rows = self.any_rows()
        states, goals = self.states[rows], self.future_rows(rows)
        subgoals = self.data.later(rows, SUBGOAL_STEPS).minimum(goals)
        moves = (self.states[subgoals] - states) / self.usual
        high = functional.mse_loss(self.run(self.high, states, self.states[goals]), moves)
        low = functional.mse_loss(self.run(self.low, states, moves), self.data.actions[rows])
        return high + low

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.low, states, self.run(self.high, states, goals))
