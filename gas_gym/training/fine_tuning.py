"""Fine-tuning ψ and the actor on new data, while holding them to what they did on the old.

The old data may be gone. A sample of its states stands in for it, labelled by the old networks.
"""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.sampling import uniform
from gas_gym.errors import GASValueError
from gas_gym.graph.graph import NodeGraph
from gas_gym.networks.actor import Actor
from gas_gym.networks.chunks import ChunkActor
from gas_gym.networks.tdr import TDR, to_direction
from gas_gym.objects.successors import Successors
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.data import TrainingData
from gas_gym.training.images.odometry import HeadingTrainer
from gas_gym.training.trainers.chunks import ChunkTrainer
from gas_gym.training.trainers.policy import PolicyTrainer
from gas_gym.training.trainers.tdr import TDRTrainer
from gas_gym.utils.types import Floats

# Of the updates that learning took.
_SHARE = 0.3
_FEWEST_UPDATES = 500
_OLD_GOALS = 0.25
_TDR_HOLD = 1.0
_ACTOR_HOLD = 1.0
_MOVES_PER_STATE = 8


def fine_tune(data: TrainingData, runner: CallbackRunner, kept: Floats | None) -> None:
    """Give the data's model new networks, leaving those that it had as they were.

    Args:
        kept: The old states at which the actor is held, if not all that ψ is held at.
    """
    model, config = data.model, data.model.config
    tdr, actor, seen, graph = model.tdr, model.actor, model.seen, model.graph
    assert tdr is not None and seen is not None and graph is not None
    if config.image_encoder == "impala":
        raise GASValueError(
            "fine_tune cannot change an encoder that was learned end to end from pixels. Extend "
            "without it, or learn a new agent on all of the data."
        )
    # One copy, so that the new actor's ψ is the new ψ.
    new_tdr, new_actor = model.tdr, model.actor = deepcopy((tdr, actor))
    old = torch.tensor(seen, device=data.device)
    if data.mode.learns_psi:
        brief = data.mode.tdr_training(config).replace(tdr_steps=_updates(config.tdr_steps))
        for name, weight in new_tdr.named_parameters():
            weight.requires_grad_(".custom." not in name)  # Some of a user's may be meant to stay.
        held = _HeldTDR(tdr, old, new_tdr, data.tdr_trajectories, brief, model.seed)
        runner.train("tdr", held, None)
        new_tdr.requires_grad_(False)
    if actor is not None and new_actor is not None:
        brief = config.replace(policy_steps=_updates(config.policy_steps))
        kept = seen if kept is None else kept
        if model.successors is None:
            states, moves = (on_device(each, old.device) for each in _moves(graph, tdr, kept))
        else:
            states = torch.tensor(kept, device=old.device)
            moves = _events(model.successors, states)
        single = _HeldHeading if config.odometry else _HeldPolicy
        kind = _HeldChunks if isinstance(actor, ChunkActor) else single
        arguments = data.policy_arguments(new_actor, brief)
        runner.train("policy", kind(actor, states, moves, *arguments), None)


def _updates(learned: int | None) -> int:
    assert learned is not None
    return max(round(_SHARE * learned), min(learned, _FEWEST_UPDATES))


def _moves(graph: NodeGraph, tdr: TDR, seen: Floats) -> tuple[Floats, Floats]:
    """Return old states, each with moves that a route might ask for: up to two edges long."""
    random, points = np.random.default_rng(0), tdr.embed(seen).repeat(_MOVES_PER_STATE, axis=0)
    nodes = graph.lookup.nearest(points[::_MOVES_PER_STATE])[0].repeat(_MOVES_PER_STATE)
    for chance in (0.9, 0.5):
        first, count = graph.first_edges[nodes], np.diff(graph.first_edges)[nodes]
        going = np.flatnonzero((count > 0) & (random.random(len(nodes)) < chance))
        nodes[going] = graph.edges[first[going] + random.integers(count[going]), 1]
    return seen.repeat(_MOVES_PER_STATE, axis=0), graph.nodes[nodes] - points


def _events(successors: Successors, states: Tensor) -> Tensor:
    """Return a move for each state: one of the likeliest events, towards some other state."""
    generator, moves = seeded(0, device=states.device), []
    for block in states.split(256):
        found = successors(block, block.flip(0))[:, 1:]
        picks = (found[..., -3] + uniform(found.shape[:2], generator)).argmin(dim=1)
        after = found[torch.arange(len(block)), picks, :-3]
        moves.append((successors.tdr(after) - successors.tdr(block))[0])
    return torch.cat(moves)


def _draw(among: Tensor, shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.randint(len(among), shape, generator=generator, device=among.device)


class _HeldTDR(TDRTrainer):
    def __init__(self, tdr: TDR, old: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        with torch.no_grad():
            self.old, self.points = old, tdr(old)
        self.all_states = torch.cat([self.data.states, old])

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        rows, goals, draws = super().sample(shape, generator)
        held = _draw(self.old, shape, generator)
        # Only goals among the old states push new places apart from them.
        old = uniform(shape, generator) < _OLD_GOALS
        return rows, torch.where(old, len(self.data.states) + held, goals), draws, held

    def states(self, rows: Tensor) -> Tensor:
        return self.all_states[rows]

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        *usual, held = batch
        drift = self.networks(self.old[held]) - self.points[:, held]
        hold = _TDR_HOLD * drift.square().sum(dim=-1).mean()
        return super().compute_losses(*usual) | {"hold_loss": hold}


class _HeldPolicy(PolicyTrainer):
    def __init__(self, actor: Actor, states: Tensor, moves: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        directions = to_direction(moves, self.config.arrival)
        pairs = list(zip(states.split(4096), directions.split(4096), strict=True))
        with torch.no_grad():
            self.old_features = torch.cat([self.actor.features(*pair) for pair in pairs])
            self.old_outputs = torch.cat([actor(*pair) for pair in pairs])

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return *super().sample(shape, generator), _draw(self.old_outputs, shape, generator)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        *usual, held = batch
        return *super().prepare(*usual), held

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        *usual, held = batch
        outputs = self.actor.network(self.old_features[held], self.hidden_dtype)[0]
        drift = (outputs - self.old_outputs[held]).square().sum(dim=-1).mean()
        return super().compute_losses(*usual) | {"hold_loss": _ACTOR_HOLD * self.alpha * drift}


class _HeldHeading(_HeldPolicy, HeadingTrainer):
    pass


class _HeldChunks(ChunkTrainer):
    @torch.no_grad()
    def __init__(self, actor: Any, states: Tensor, moves: Tensor, *arguments: Any) -> None:
        super().__init__(*arguments)
        new, generator = self.actor, seeded(self.seed, device=self.device)
        pairs = zip(states.split(256), to_direction(moves, actor.arrival).split(256), strict=True)
        chunks = torch.cat([actor.chunks(block, block, directions) for block, directions in pairs])
        inputs, chunks = new.tdr.encoding(states), new.scaled(chunks, states)
        noisy = self.noised(new.given(inputs, inputs, moves), chunks, generator)[0]
        self.held: list[tuple[Any, Tensor, Tensor]] = [(new.network, noisy, actor.network(noisy))]
        seen = {
            "outcome": new.outcome_inputs(inputs, inputs, chunks),
            "value": new.aimed(inputs, moves),
        }
        for name, critic in actor.critics.items():
            self.held.append((new.critics[name], seen[name], critic(seen[name])))

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return *super().sample(shape, generator), _draw(self.held[0][1], shape, generator)

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        *usual, rows = batch
        drifts = [
            (network(inputs[rows], self.hidden_dtype) - outputs[:, rows]).square().mean()
            for network, inputs, outputs in self.held
        ]
        return super().compute_losses(*usual) | {
            "hold_loss": _ACTOR_HOLD * torch.stack(drifts).sum()
        }
