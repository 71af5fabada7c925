"""Stage 3 with chunks: flow matching for the actor, and n-step targets for its critic."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.controllers.chunks.actor import EULER_STEPS, ChunkActor
from gas_gym.controllers.chunks.scales import chunk_rows, holding_action
from gas_gym.data.sampling import Trajectories, evenly, normal, uniform, weighted
from gas_gym.networks.trainer import Trainer
from gas_gym.paper.subgoal_sampling import Subgoals, speed_weights
from gas_gym.preprocessing.actions import ActionScale

# In usual steps: how far a training state is moved off the data.
_JITTER = 0.45
# The share of the rows that get no last step, as when a caller drops `state`.
_FORGETFUL = 0.3


class ChunkTrainer(Trainer):
    name = "policy"
    stream = 2
    rate_factor, weight_decay = 2.0, 0.01

    def __init__(
        self,
        actor: ChunkActor,
        actions: ActionScale,
        data: Trajectories,
        subgoals: Subgoals,
        config: GASConfig,
        seed: int,
    ) -> None:
        assert config.policy_steps and config.policy_discount
        device = data.states.device
        self.actor, self.data, self.subgoals = actor.to(device), data, subgoals
        self.discount = config.policy_discount
        networks = nn.ModuleDict({"actor": actor.network, "critics": actor.critics})
        super().__init__(
            networks,
            actor.critics["value"] if actor.samples > 1 else nn.Module(),
            config,
            steps=config.policy_steps,
            seed=seed,
            device=device,
        )
        self.cumulative_weights = speed_weights(subgoals, data.rows, config.briskness)
        rows = evenly(data.rows, 50_000)
        # Noisy actions have already shown what to do beside the path.
        steps = (data.states[rows + 1] - data.states[rows]).abs().mean(dim=0)
        self.jitter = _JITTER * actor.temperature.mean() * steps
        self.jitter[list(actor.tdr.encoding.categories)] = 0
        self.hold = holding_action(actor, data, rows)

    @torch.no_grad()
    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        """Make the networks' inputs too: for a whole block, that takes a fraction of the time."""
        parts = [self._draw((shape[0] // 10, shape[1]), generator) for _ in range(10)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _draw(self, shape: tuple[int, int], generator: torch.Generator) -> list[Tensor]:
        data, count = self.data, (shape[0] * shape[1],)
        rows = data.rows[weighted(self.cumulative_weights, count, generator)]
        has_earlier = (rows > 0) & (data.last_rows[rows - 1] == data.last_rows[rows])
        earlier = rows - (has_earlier & (uniform(count, generator) > _FORGETFUL)).long()
        drawn = rows, earlier, *self.subgoals.draw_targets(rows, generator)
        tensors = self._for_actor(*drawn, generator)
        if self.actor.samples > 1:
            # The critic is the smaller task, and gets half of the batch.
            tensors += self._for_critic(
                *(each[: shape[0] * -(-shape[1] // 2)] for each in drawn[:-1])
            )
        return [each.unflatten(0, (shape[0], -1)) for each in tensors]

    def _for_actor(
        self,
        rows: Tensor,
        earlier: Tensor,
        targets: Tensor,
        axes: Tensor,
        stays: Tensor,
        generator: torch.Generator,
    ) -> list[Tensor]:
        actor, data, points = self.actor, self.data, self.subgoals.embeddings
        # Absolute actions stay as they were, so from a shifted state they lead back onto the data.
        jitter = normal((len(rows), len(self.jitter)), generator) * self.jitter
        states = data.states[rows] + jitter
        moves = (points[targets] - points[rows]) * axes
        inputs, before = map(actor.tdr.encoding, (states, data.states[earlier] + jitter))
        given = actor.given(inputs, before, moves)
        ahead = chunk_rows(data, rows, actor.chunk)
        # The data moves on from a pose, but one that is the goal must be kept.
        held = (data.states[targets] @ actor.relative + self.hold)[:, None]
        is_held = stays[:, None] & (ahead >= targets[:, None])
        clean = actor.scaled(torch.where(is_held[..., None], held, data.actions[ahead]), states)
        return self.noised(given, clean, generator)

    def noised(self, given: Tensor, clean: Tensor, generator: torch.Generator) -> list[Tensor]:
        """Return the flow's inputs at a random step of it, their targets, and their weights."""
        steps = (uniform((len(clean),), generator) * EULER_STEPS).long()
        times = steps[:, None] / EULER_STEPS
        noisy = normal(clean.shape, generator).lerp(clean, times)
        return [self.actor.flow_inputs(given, noisy, steps), clean, 1 / (1 - times)]

    def _for_critic(
        self, rows: Tensor, earlier: Tensor, targets: Tensor, axes: Tensor
    ) -> list[Tensor]:
        actor, data, points = self.actor, self.data, self.subgoals.embeddings
        later = data.later(rows, actor.chunk)
        before, here, there = (
            actor.tdr.encoding(data.states[each]) for each in (earlier, rows, later)
        )
        taken = actor.scaled(data.actions[chunk_rows(data, rows, actor.chunk)], data.states[rows])
        change = torch.cat([there - here, points[later] - points[rows]], dim=-1)
        kept = self.discount ** (torch.minimum(later, targets) - rows)
        return [
            actor.outcome_inputs(here, before, taken),
            change / actor.reach.clamp_min(1e-9),
            actor.aimed(here, (points[targets] - points[rows]) * axes),
            actor.aimed(there, (points[targets] - points[later]) * axes),
            1 - kept,
            kept * (targets > later),
        ]

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        (inputs, clean, weights), actor, dtype = batch[:3], self.actor, self.hidden_dtype
        errors = actor.network(inputs, dtype)[0] - clean
        losses = {"actor_loss": (weights * errors.square()).mean()}
        if actor.samples > 1:
            taken, change, here, there, cost, kept = batch[3:]
            outcome = actor.critics["outcome"](taken, dtype)[0]
            value = actor.critics["value"](here, dtype)
            with torch.no_grad():
                cost = cost + kept * self.target(there, dtype)[0, :, 0]
            losses["outcome_loss"] = functional.smooth_l1_loss(outcome, change, beta=0.05)
            losses["value_loss"] = functional.mse_loss(value[0, :, 0], cost)
        return losses
