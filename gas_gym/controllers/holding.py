"""Staying at a goal that is unstable, which the data only ever passes through or falls from.

The actor is fine-tuned for that inside the dynamics, and the graph gains its new moves.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gas_gym._kernels.neighbours import leader_labels, pairs_within
from gas_gym.data.sampling import evenly, uniform, weighted
from gas_gym.dynamics.model import MEMBERS
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.tdr import to_direction
from gas_gym.networks.trainer import Trainer, drift_loss
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData

_UPDATES, _BATCH, _STEPS = 300, 96, 12
_AT_REST_SHARE = 0.3
# The dynamics must get all but this share of a step right, or the actor would learn their flaws.
_TRUSTED_ERROR = 0.1
# In mazes, up to 2% of the trials are lost by chance.
_DROPPED_SHARE = 0.05
_PLACES, _TRIED_ACTIONS, _HOLD_STEPS = 500, 64, 30
_MOST_TRIALS = 20_000


def learned_to_hold(data: TrainingData) -> Model:
    """Return the model, fine-tuned if some action holds goals at which its actor cannot stop."""
    model, actor = data.model, data.model.actor
    assert actor is not None
    if not model.holds_goals and model.actions.is_continuous and _is_trusted(data):
        places = _Places(data)
        trials = places.arrivals()
        before = _dropped(data, actor, *trials)
        if before.sum() > _DROPPED_SHARE * len(before):
            trainer = _ModelBasedTuning(data, actor.copy(), places)
            trainer.run_to_end("Fine-tuning in the model", show=data.progress_bar)
            after = _dropped(data, trainer.actor, *trials)
            # A sign test, since some trials are lost whatever the actor does.
            if before.sum() - after.sum() > 2 * (before != after).sum().sqrt():
                model = replace(model, actor=trainer.actor, holds_goals=True)
    return with_shortcuts(data, model) if model.holds_goals else model


@torch.no_grad()
def _is_trusted(data: TrainingData) -> bool:
    held, dynamics = data.dynamics_trajectories, dynamics_of(data)
    rows = evenly(held.held_out_rows, 2000)
    following = dynamics.step(held.states[rows], held.actions[rows], rows % MEMBERS)
    now, real, told = map(data.in_steps, (held.states[rows], held.states[rows + 1], following))
    return bool((told - real).norm(dim=1).mean() < _TRUSTED_ERROR * (real - now).norm(dim=1).mean())


class _Places:
    """Draws rows evenly over the places, however little time the data spends at each."""

    def __init__(self, data: TrainingData) -> None:
        assert data.model.config.horizon is not None
        self.data, self.rows, states = (
            data,
            evenly(data.trajectories.rows, 100_000),
            data.trajectories.states,
        )
        self.points = on_device(data.embeddings, data.device)
        rows = self.rows.cpu().numpy()
        labels = leader_labels(data.embeddings, data.model.config.horizon / 2, len(rows), rows)
        shares = torch.from_numpy(1 / np.bincount(labels)[labels]).to(data.device)
        speeds = (data.in_steps(states[self.rows + 1]) - data.in_steps(states[self.rows])).norm(
            dim=1
        )
        self.evenly, self.slow = (
            shares.cumsum(0),
            (shares / (speeds / speeds.mean() + 0.1) ** 2).cumsum(0),
        )

    def draw(
        self, cumulative: Tensor, shape: tuple[int, ...], generator: torch.Generator
    ) -> Tensor:
        return self.rows[weighted(cumulative, shape, generator)]

    def near(self, goals: Tensor, generator: torch.Generator) -> Tensor:
        """Draw a row up to about the horizon away from each of the rows `goals`."""
        horizon = self.data.model.config.horizon
        assert horizon is not None
        others = self.draw(self.evenly, (2048,), generator)
        gaps = torch.cdist(self.points[goals.flatten()], self.points[others])
        wanted = 1.2 * horizon * uniform((len(gaps), 1), generator)
        misfit = (gaps - wanted).abs() + 0.2 * horizon * uniform(gaps.shape, generator)
        return others[misfit.argmin(dim=1)].view(goals.shape)

    def arrivals(self) -> tuple[Tensor, Tensor]:
        """Return starts, and as their goals points in ψ that some action all but keeps as they are.

        An actor may balance where it is put, and yet overshoot whenever it has to get there.
        """
        data, generator = self.data, seeded(self.data.model.seed, 7, device=self.data.device)
        states = data.trajectories.states[rows := self.draw(self.slow, (_PLACES,), generator)]
        tried = states.repeat_interleave(_TRIED_ACTIONS, dim=0)
        actions = 2 * uniform((len(tried), data.model.actions.size), generator) - 1
        following = dynamics_of(data).step(tried, actions, tried.new_zeros(len(tried)).long())
        moves = (data.in_steps(following) - data.in_steps(tried)).norm(dim=1)
        rests = rows[moves.view(len(states), -1).amin(dim=1) < 0.15]
        return data.trajectories.states[self.near(rests, generator)], self.points[rests]


def _towards(data: TrainingData, actor: Actor, states: Tensor, goals: Tensor) -> Tensor:
    """Return the actor's input for heading straight to points in ψ."""
    config, moves = data.model.config, goals - actor.tdr(states)[0]
    moves = moves * (config.horizon / moves.norm(dim=1, keepdim=True)).clamp_max(1)
    return actor.features(states, to_direction(moves, config.arrival))


@torch.no_grad()
def _distances(
    data: TrainingData, actor: Actor, states: Tensor, goals: Tensor, steps: int
) -> Tensor:
    """Head for `goals` in the dynamics. Returns the distances in ψ, shape (steps, states)."""
    members, found = torch.arange(len(states), device=data.device) % MEMBERS, []
    for _ in range(steps):
        actions = actor.network(_towards(data, actor, states, goals))[0].clamp(-1, 1)
        states = dynamics_of(data).step(states, actions, members)
        found.append((actor.tdr(states)[0] - goals).norm(dim=1))
    return torch.stack(found)


def _dropped(data: TrainingData, actor: Actor, starts: Tensor, goals: Tensor) -> Tensor:
    """Return whether the actor, once it has had time to arrive, is ever away from each goal."""
    assert data.model.config.horizon is not None
    if not len(goals):
        return goals.new_zeros(0, dtype=torch.bool)
    distances = _distances(data, actor, starts, goals, _HOLD_STEPS)
    return distances[_HOLD_STEPS // 2 :].amax(dim=0) > data.model.config.horizon


class _ModelBasedTuning(Trainer):
    """Descends the distance to a nearby goal, through some steps of the dynamics."""

    name, stream = "model-based fine-tuning", 7

    def __init__(self, data: TrainingData, actor: Actor, places: _Places) -> None:
        config = data.model.config.replace(batch_size=_BATCH, learning_rate=1e-3)
        steps = max(1, round(_UPDATES * config.effort))
        super().__init__(
            actor.network,
            actor.network,
            config.replace(target_rate=1e-6),
            steps=steps,
            seed=data.model.seed,
            device=data.device,
        )
        self.data, self.actor, self.places = data, actor, places

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        places = self.places
        anywhere, at_rest = (
            places.draw(each, shape, generator) for each in (places.evenly, places.slow)
        )
        goals = torch.where(uniform(shape, generator) < _AT_REST_SHARE, at_rest, anywhere)
        return places.near(goals, generator), goals

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        data, dynamics = self.data, dynamics_of(self.data)
        states, goals = data.trajectories.states[batch[0]], self.places.points[batch[1]]
        members, steps = batch[0] % MEMBERS, []
        for _ in range(_STEPS):
            with torch.no_grad():
                features = _towards(data, self.actor, states.detach(), goals)
            outputs = self.actor.network(features)[0]
            # An action at its limit must still feel the pull back from it.
            states = dynamics.step(
                states, outputs + (outputs.clamp(-1, 1) - outputs).detach(), members
            )
            steps.append((features, outputs, states))
        features, outputs, states = map(torch.cat, zip(*steps, strict=True))
        points = self.actor.tdr(states)[0].unflatten(0, (_STEPS, -1))
        return {
            "distance_loss": (points - goals).norm(dim=-1).mean(),
            "drift_loss": 0.1 * drift_loss(outputs, self.target(features)[0]),
            "limit_loss": 3 * (outputs.abs() - 1).relu().square().sum(dim=1).mean(),
        }


def with_shortcuts(data: TrainingData, model: Model) -> Model:
    """Join the nearby nodes that the data does not, where the actor gets from one to the other."""
    graph, actor, horizon = model.graph, model.actor, model.config.horizon
    assert graph is not None and actor is not None and horizon is not None
    keys = [len(graph.nodes), 1]
    pairs = pairs_within(graph.nodes, horizon)
    pairs = np.vstack([pairs, pairs[:, ::-1]])
    pairs = pairs[~np.isin(pairs @ keys, graph.edges @ keys)][:_MOST_TRIALS]
    if not len(pairs):
        return model
    states, goals = (
        torch.from_numpy(each.repeat(MEMBERS, axis=0)).to(data.device)
        for each in (graph.states[pairs[:, 0]], graph.nodes[pairs[:, 1]])
    )
    nearest = _distances(data, actor, states, goals, round(2 * horizon) + 4).amin(dim=0)
    pairs = pairs[(nearest.view(-1, MEMBERS).amax(dim=1) <= horizon / 3).cpu().numpy()]
    # No move that only a model has seen may undercut one that the data makes.
    weights = graph.dearest_from(pairs[:, 0]).clip(min=horizon)
    return replace(model, graph=graph.with_edges(pairs, weights, np.zeros(len(pairs), np.int64)))
