"""Goal-conditioned behavioural cloning."""

from torch import Tensor
from torch.nn import functional

from benchmarks.baselines.base import Baseline, minimise


class GCBC(Baseline):
    """Clones actions, given a later state of the same trajectory."""

    def learn(self, seconds: float) -> int:
        inputs = self.state_size + self.goals.shape[1]
        self.actor = self.network(inputs, self.action_size, critic=False)
        return minimise(self.loss, self.actor, seconds)

    def loss(self) -> Tensor:
        rows = self.any_rows()
        actions = self.act(self.states[rows], self.goals[self.future_rows(rows)])
        return functional.mse_loss(actions, self.data.actions[rows])

    def act(self, states: Tensor, goals: Tensor) -> Tensor:
        return self.run(self.actor, states, goals)
