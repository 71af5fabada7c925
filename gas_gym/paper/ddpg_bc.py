"""The low-level policy, which follows a direction in ψ: it has IQL critics and a DDPG+BC actor."""

from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym._kernels.neighbours import sorted_by_place
from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, evenly, normal, weighted
from gas_gym.networks.actor import Actor
from gas_gym.networks.architecture import fit_extractors
from gas_gym.networks.tdr import to_direction
from gas_gym.networks.trainer import HELD_OUT_ROWS, Trainer
from gas_gym.paper.subgoal_sampling import Subgoals, speed_weights
from gas_gym.paper.tdr import expectile_loss
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.torch_utils import on_device, seeded

_NEIGHBOUR_SPAN = 500


def value_loss(value: Tensor, target_q: Tensor, *, expectile: float) -> Tensor:
    """Return IQL's loss: V (batch,) tracks an expectile of the lowest Q (critics, batch)."""
    error = target_q.detach().amin(dim=0) - value
    return expectile_loss(error, error, expectile).mean()


def critic_loss(q: Tensor, reward: Tensor, next_value: Tensor, *, discount: float) -> Tensor:
    """Return the TD loss of Q, shape (critics, batch). No state is terminal."""
    return (q - (reward + discount * next_value.detach())).square().mean(dim=1).sum()


def ddpg_bc_loss(
    q: Tensor, cloning: Tensor, *, alpha: float, scale: Tensor | None = None
) -> Tensor:
    """Return the actor's loss: raise Q while staying near the data.

    Args:
        q: Each critic's value of the actor's action, shape (critics, batch).
        cloning: -log π of the recorded action, shape (batch,).
        scale: What Q is divided by, to keep `alpha` independent of the reward's size. The
            paper's is mean|Q|.
    """
    lowest = q.amin(dim=0)
    scale = lowest.abs().mean() if scale is None else scale
    return (alpha * cloning - lowest / scale.detach().clamp_min(1e-6)).mean()


class PolicyTrainer(Trainer):
    """Teaches the actor to move along any direction in a frozen ψ."""

    name = "policy"
    stream = 2

    def __init__(
        self,
        actor: Actor,
        actions: ActionScale,
        data: Trajectories,
        subgoals: Subgoals,
        config: GASConfig,
        seed: int,
    ) -> None:
        assert config.policy_steps and config.critic_width and config.horizon
        assert config.policy_discount is not None and config.alpha is not None
        device = data.states.device
        self.actor, self.actions, self.data = actor.to(device), actions, data
        self.alpha, self.discount = config.alpha, config.policy_discount
        networks, online = nn.ModuleDict({"actor": actor.network}), nn.Module()
        if config.objective == "ddpg+bc":
            generator, hidden = seeded(seed, self.stream), [config.critic_width] * config.depth
            for name, members, (inputs, outputs) in (
                ("critics", 2, actions.critic_sizes(actor.feature_size)),
                ("value", 1, (actor.feature_size, 1)),
            ):
                sizes = [inputs, *hidden, outputs]
                networks[name] = actor.architecture.mlp(
                    "qf", members, sizes, generator, layer_norm=True, spread=actor.spread
                )
                sample = actor.tdr.encoding(data.states[evenly(data.rows, 2000)])
                fit_extractors(networks[name], sample)
            online = networks["critics"]
        super().__init__(
            networks, online, config, steps=config.policy_steps, seed=seed, device=device
        )
        self.parts = networks
        self.subgoals, self.embeddings = subgoals, subgoals.embeddings
        self.cumulative_weights = speed_weights(subgoals, data.rows, config.briskness)

    @cached_property
    def rows_by_place(self) -> Tensor:
        assert self.config.horizon
        rows, embeddings = self.data.rows.cpu().numpy(), self.embeddings.cpu().numpy()
        return on_device(sorted_by_place(embeddings, rows, self.config.horizon), self.device)

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        cloned = self.data.rows[weighted(self.cumulative_weights, shape, generator)]
        if "critics" not in self.parts:
            return cloned, self.draw_aims(cloned, generator)
        rows, practice = self.draw_practice(shape, generator)
        # As in the paper, one batch serves both, unless either is drawn in a way of its own.
        rows = rows if self.config.briskness or self.config.pull_back else cloned
        return cloned, self.draw_aims(cloned, generator), rows, practice

    def draw_practice(
        self, shape: tuple[int, int], generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """Draw rows, each with a move that is unrelated to its action, for critics to value."""
        count, device = len(self.rows_by_place), self.device
        places = torch.randint(count, shape, generator=generator, device=device)
        rows = self.rows_by_place[places]
        if not self.config.pull_back:
            return rows, normal((*shape, self.embeddings.shape[1]), generator)
        # A move made nearby is a real way to go. Most directions in ψ lead off the data altogether.
        span = torch.randint(1, _NEIGHBOUR_SPAN, shape, generator=generator, device=device)
        return rows, self.subgoals.draw_moves(
            self.rows_by_place[(places + span) % count], generator
        )

    def draw_aims(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        """Draw where each row is taken to be heading, in the form that `prepare` reads."""
        return self.subgoals.draw_moves(rows, generator)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        cloned, moves, *for_critics = batch
        if not for_critics:
            return cloned, self.features(cloned, moves)
        rows, practice = for_critics
        reward, practice_next = self._progress(practice, self.moves(rows, rows + 1))
        features, here, following = self.features(
            torch.cat([cloned, rows, rows + 1]),
            torch.cat([moves, practice, practice_next]),
        ).chunk(3)
        taken = self.actions.encode(self.data.actions[rows])
        return cloned, features, here, taken, reward, following

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        cloned, features, *for_critics = batch
        if not for_critics:
            outputs = self.actor.network(features, self.hidden_dtype)[0]
            return {"actor_loss": self.cloning_loss(outputs, cloned).mean()}
        return {
            **self._critic_losses(*for_critics),
            "actor_loss": self._actor_loss(features, cloned),
        }

    def moves(self, rows: Tensor, later: Tensor) -> Tensor:
        return self.embeddings[later] - self.embeddings[rows]

    def features(self, rows: Tensor, moves: Tensor) -> Tensor:
        directions = to_direction(moves, self.config.arrival)
        return self.actor.features(self.states(rows), directions, self.hidden_dtype)

    def states(self, rows: Tensor) -> Tensor:
        return self.data.states.index_select(0, rows)

    def cloning_loss(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.actions.cloning_loss(outputs, self.data.actions[rows])

    def held_out_loss(self) -> float | None:
        # Critics lead the actor away from the recorded actions, and their losses chase each other.
        if "critics" in self.parts:
            return None
        # Frames are large, so no more of them are read at once than for an update.
        return self.action_noise(HELD_OUT_ROWS if self.fixed else self.config.batch_size) ** 2

    @torch.no_grad()
    def action_noise(self, count: int) -> float:
        """Return how far held-out actions lie from the actor's: a root mean square distance."""
        rows = evenly(self.data.held_out_rows, count)
        moves = self.subgoals.draw_moves(rows, seeded(self.seed, device=self.device))
        outputs = self.actor.network(self.features(rows, moves))[0]
        errors = self.actions.mean(outputs) - self.actions.encode(self.data.actions[rows])
        return float(errors.square().sum(dim=-1).mean().sqrt())

    def _progress(self, wanted: Tensor, made: Tensor) -> tuple[Tensor, Tensor]:
        """Return the reward for the move that was made, and the move that is wanted next."""
        if self.config.arrival:
            # The subgoal is a point, so passing it earns nothing.
            left = wanted - made
            return wanted.norm(dim=-1) - left.norm(dim=-1), left
        return (made * functional.normalize(wanted, dim=-1)).sum(dim=-1), wanted

    def _q(self, critics: nn.Module, features: Tensor, actions: Tensor, **options: bool) -> Tensor:
        return self.actions.q(lambda x: critics(x, self.hidden_dtype, **options), features, actions)

    def _critic_losses(
        self, here: Tensor, actions: Tensor, reward: Tensor, following: Tensor
    ) -> dict[str, Tensor]:
        with torch.no_grad():
            target_q = self._q(self.target, here, actions)
            next_value = self.parts["value"](following, self.hidden_dtype)[0, :, 0]
        value = self.parts["value"](here, self.hidden_dtype)[0, :, 0]
        q = self._q(self.parts["critics"], here, actions)
        return {
            "value_loss": value_loss(value, target_q, expectile=self.config.iql_expectile),
            "critic_loss": critic_loss(q, reward, next_value, discount=self.discount),
        }

    def _actor_loss(self, features: Tensor, rows: Tensor) -> Tensor:
        outputs = self.actor.network(features, self.hidden_dtype)[0]
        actions = self.actions.mean(outputs).clamp(-1, 1)
        probe = actions.detach().requires_grad_()
        q = self._q(self.parts["critics"], features, probe, frozen=True).amin(dim=0)
        (slope,) = torch.autograd.grad(q.sum(), probe)
        slope = self.actions.tangent(slope)
        # The same value and gradient as Q itself, without a second pass back through the critics.
        q = q.detach() + (slope * (actions - probe.detach())).sum(dim=-1)
        scale = slope.norm(dim=-1).mean() if self.config.q_scale == "slope" else None
        cloning = self.cloning_loss(outputs, rows)
        return ddpg_bc_loss(q[None], cloning, alpha=self.alpha, scale=scale)
