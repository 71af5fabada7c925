"""Stage 3 with chunks: flow matching for the actor, and n-step targets for its critic."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, evenly, uniform, weighted
from gas_gym.graph.subgoal_sampling import Targets
from gas_gym.networks.chunks import EULER_STEPS, ChunkActor
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.training.trainers.base import Trainer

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
        subgoals: Targets,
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
            actor.critics["value"],
            config,
            steps=config.policy_steps,
            seed=seed,
            device=device,
        )
        speeds = torch.cat([subgoals.speeds(rows) for rows in data.rows.split(65536)])
        self.cumulative_weights = speeds.double().pow_(config.briskness).cumsum_(dim=0)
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
        def normal(size: int) -> Tensor:
            return torch.randn((len(rows), size), generator=generator, device=self.device)

        actor, data, points = self.actor, self.data, self.subgoals.embeddings
        # Absolute actions stay as they were, so from a shifted state they lead back onto the data.
        jitter = normal(len(self.jitter)) * self.jitter
        states = data.states[rows] + jitter
        moves = (points[targets] - points[rows]) * axes
        given = actor.given(
            *map(actor.tdr.encoding, (states, data.states[earlier] + jitter)), moves
        )
        ahead = chunk_rows(data, rows, actor.chunk)
        # The data moves on from a pose, but one that is the goal must be kept.
        held = (data.states[targets] @ actor.relative + self.hold)[:, None]
        is_held = stays[:, None] & (ahead >= targets[:, None])
        clean = actor.scaled(torch.where(is_held[..., None], held, data.actions[ahead]), states)
        steps = (uniform(rows.shape, generator) * EULER_STEPS).long()
        times = steps[:, None] / EULER_STEPS
        noisy = normal(clean.shape[1]).lerp(clean, times)
        return [actor.flow_inputs(given, noisy, steps), clean, 1 / (1 - times)]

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
        losses = {
            "actor_loss": (weights * (actor.network(inputs, dtype)[0] - clean).square()).mean()
        }
        if actor.samples > 1:
            taken, change, here, there, cost, kept = batch[3:]
            outcome, value = (
                actor.critics["outcome"](taken, dtype)[0],
                actor.critics["value"](here, dtype),
            )
            with torch.no_grad():
                cost = cost + kept * self.target(there, dtype)[0, :, 0]
            losses["outcome_loss"] = functional.smooth_l1_loss(outcome, change, beta=0.05)
            losses["value_loss"] = functional.mse_loss(value[0, :, 0], cost)
        return losses


def chunk_rows(data: Trajectories, rows: Tensor, size: int) -> Tensor:
    """Return the rows of each chunk. An episode's last action fills any that it cuts short."""
    ahead = rows[:, None] + torch.arange(size, device=rows.device)
    return torch.minimum(ahead, data.last_rows[rows, None] - 1)


@torch.no_grad()
def fit_scales(actor: ChunkActor, data: Trajectories, points: Tensor) -> None:
    """Measure what the actor's chunks are relative to, and how large they and their effects are."""
    rows = evenly(data.rows, 50_000)
    states, later = data.states[rows], data.later(rows, actor.chunk)
    actor.relative.copy_(
        followed_columns(states, data.states[rows + 1] - states, data.actions[rows])
    )
    chunks = data.actions[chunk_rows(data, rows, actor.chunk)] - (states @ actor.relative)[:, None]
    actor.temperature.copy_(smoothness(data.actions[chunk_rows(data, rows, 3)]))
    actor.offset.copy_(chunks.mean(dim=0))
    actor.width.copy_(chunks.std(dim=0, correction=0).clamp_min(1e-4))
    encode = actor.tdr.encoding
    change = torch.cat(
        [encode(data.states[later]) - encode(states), points[later] - points[rows]], 1
    )
    actor.reach.copy_(change.square().mean(dim=0).sqrt())
    if actor.tdr.contacts:
        actor.contact.copy_(contacts(actor, data, points, rows))


def smoothness(actions: Tensor) -> Tensor:
    """Tell a person's choices from noise, given (rows, 3 steps, action size).

    Over two steps, a smooth action changes four times as much as over one, in the square. White
    noise changes no more. Choices are worth drawing from, and noise is not worth repeating.
    """
    one, two = (actions[:, 1:] - actions[:, :1]).square().mean(dim=0)
    return ((two / one.clamp_min(1e-12) - 1) / 2).clamp(0.25, 1)


def followed_columns(states: Tensor, steps: Tensor, actions: Tensor) -> Tensor:
    """Find absolute actions: each is a place for one column, which then moves towards it.

    Returns (columns, actions): what one unit of its column is worth in each such action.
    """
    level, step, action = (
        each.double() - each.double().mean(dim=0) for each in (states, steps, actions)
    )
    ll, ls, ss = (
        (a * b).mean(dim=0)[:, None] for a, b in ((level, level), (level, step), (step, step))
    )
    la, sa = level.T @ action / len(action), step.T @ action / len(action)
    determinant = (ll * ss - ls * ls).clamp_min(1e-60)
    of_level, of_step = (la * ss - sa * ls) / determinant, (sa * ll - la * ls) / determinant
    variance = action.square().mean(dim=0).clamp_min(1e-30)
    by_level = (2 * of_level * la - of_level.square() * ll) / variance
    fit = (of_level * la + of_step * sa) / variance
    fit = torch.where((by_level > 0.5) & (of_level * of_step > 0) & (fit > 0.9), fit, 0)
    return (of_level * ((fit == fit.amax(dim=0)) & (fit > 0))).float()


def _ridge(inputs: Tensor, outputs: Tensor) -> Tensor:
    """Return the weights of a linear fit, with its intercept as the last row."""
    inputs = functional.pad(inputs, (0, 1), value=1).double()
    square = inputs.T @ inputs / len(inputs) + 1e-4 * torch.eye(
        inputs.shape[1], device=inputs.device
    )
    return torch.linalg.solve(square, inputs.T @ outputs.double() / len(inputs)).float()


def holding_action(actor: ChunkActor, data: Trajectories, rows: Tensor) -> Tensor:
    """Return the relative action at which, by a linear fit, nothing moves."""
    here, there = (actor.tdr.encoding(data.states[each]) for each in (rows, rows + 1))
    actions = data.actions[rows] - data.states[rows] @ actor.relative
    return _ridge((there - here) * actor.per_step, actions)[-1]


def contacts(actor: ChunkActor, data: Trajectories, points: Tensor, rows: Tensor) -> Tensor:
    """While an object moves, the body holds it, so the body's pose then says where it is."""
    tdr, found = actor.tdr, torch.zeros_like(actor.contact)
    scaled = (tdr.encoding(data.states[rows]) - actor.shift) * actor.scale
    sources, speeds = tdr.projection.abs().argmax(dim=0), (points[rows + 1] - points[rows]).abs()
    body = sources[tdr.owners < 0]
    for axis in range(tdr.contacts):
        moving = scaled[speeds[:, axis] > speeds[:, axis].mean()]
        if len(moving) > 10 * len(body):
            weights = _ridge(moving[:, body], moving[:, sources[axis]])
            found[body, axis], found[-1, axis], found[sources[axis], axis] = (
                weights[:-1],
                weights[-1],
                -1,
            )
            gaps = moving @ found[:-1, axis] + found[-1, axis]
            found[:, axis] /= gaps.std().clamp_min(0.05)
    return found
