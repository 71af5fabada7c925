"""Measuring a body's own moves from its gait, and teaching the actor to steer by them."""

from functools import cached_property

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, choose, evenly, weighted
from gas_gym.graph.subgoal_sampling import HorizonSubgoals
from gas_gym.networks.actor import Actor
from gas_gym.networks.heading import MOVE_SIZE, WIDTH, HeadingMLP, new_odometer
from gas_gym.networks.tdr import to_direction
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.torch_layers.mlp import StackedMLP
from gas_gym.torch_utils import seeded
from gas_gym.training.trainers.base import Trainer
from gas_gym.training.trainers.policy import PolicyTrainer

_MOST_UPDATES = 3000
_ROWS_AT_ONCE = 8192


def _steps(actor: Actor, actions: ActionScale, data: Trajectories, rows: Tensor) -> Tensor:
    """Return what the odometer reads of the step from each row."""
    assert isinstance(actor.network, HeadingMLP)
    before, after = (
        actor.standardised(data.states[each]) * actor.network.body for each in (rows, rows + 1)
    )
    return torch.cat([before, after, actions.encode(data.actions[rows])], dim=1)


class OdometryTrainer(Trainer):
    """Splits each step in ψ into a move, told from the body alone, and what a move does there.

    The body cannot tell where it is, so its moves come out on the same axes at every place.
    """

    name = "odometer"
    stream = 8
    rate_factor = 2.0

    def __init__(
        self,
        actor: Actor,
        actions: ActionScale,
        data: Trajectories,
        points: Tensor,
        config: GASConfig,
        seed: int,
    ) -> None:
        assert config.policy_steps
        self.actor, self.actions, self.data, self.points = actor, actions, data, points
        generator, inputs = seeded(seed, self.stream), len(actor.shift)
        self.odometer = new_odometer(inputs, actions.size, generator)
        sizes = [inputs, WIDTH, WIDTH, WIDTH, points.shape[1] * MOVE_SIZE]
        self.effect = StackedMLP(1, sizes, generator, layer_norm=True, spread=1.0, last_scale=0.1)
        networks = nn.ModuleList([self.odometer, self.effect])
        steps = min(config.policy_steps, _MOST_UPDATES)
        super().__init__(
            networks, nn.Module(), config, steps=steps, seed=seed, device=points.device
        )

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return (choose(self.data.rows, shape, generator),)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        (rows,) = batch
        places = self.actor.standardised(self.data.states[rows]) * self.actor.tdr.scale.sign()
        steps = _steps(self.actor, self.actions, self.data, rows)
        return steps, places, self.points[rows + 1] - self.points[rows]

    def _effects(self, places: Tensor) -> Tensor:
        return self.effect(places, self.hidden_dtype)[0].unflatten(1, (-1, MOVE_SIZE))

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        steps, places, made = batch
        moves = self.odometer(steps, self.hidden_dtype)[0]
        errors = (self._effects(places) * moves[:, None]).sum(dim=2) - made
        return {"odometry_loss": errors.square().sum(dim=1).mean()}

    @torch.no_grad()
    def explained(self) -> float:
        """Return the share of the held-out steps in ψ that the body's moves account for."""
        batch = self.prepare(evenly(self.data.held_out_rows, _ROWS_AT_ONCE))
        (loss,) = self.compute_losses(*batch).values()
        return float(1 - loss / batch[-1].square().sum(dim=1).mean())

    @torch.no_grad()
    def finish(self) -> None:
        """Give the actor the odometer, with moves that average 0 and are as long as in ψ."""
        assert isinstance(self.actor.network, HeadingMLP)
        steps, places, _ = self.prepare(evenly(self.data.rows, _ROWS_AT_ONCE))
        effects = self._effects(places).flatten(0, 1)
        squares, axes = torch.linalg.eigh(effects.T @ effects / len(places))
        axes = axes * squares.clamp_min(0).sqrt()
        kept = self.actor.network.odometer
        kept.load_state_dict(self.odometer.state_dict())
        kept.biases[-1].copy_((kept.biases[-1] - kept(steps)[0].mean(dim=0)) @ axes)
        kept.weights[-1].copy_(kept.weights[-1] @ axes)


class HeadingTrainer(PolicyTrainer):
    """The gait clones under the heading that the odometer measured, and the compass predicts it."""

    subgoals: HorizonSubgoals

    @property
    def network(self) -> HeadingMLP:
        assert isinstance(self.actor.network, HeadingMLP)
        return self.actor.network

    @cached_property
    def distances(self) -> Tensor:
        """The odometer's running total. It waits for a checkpoint's weights, or rank 0's."""
        every = torch.arange(len(self.data.states) - 1, device=self.device)
        moves = [
            self.network.odometer(_steps(self.actor, self.actions, self.data, rows))[0]
            for rows in every.split(_ROWS_AT_ONCE)
        ]
        return torch.cat([moves[0][:1] * 0, *moves]).double().cumsum(dim=0)

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        cloned = self.data.rows[weighted(self.cumulative_weights, shape, generator)]
        rows = choose(self.data.rows, shape, generator)
        cloned_to, to = (self.subgoals.draw_targets(each, generator)[0] for each in (cloned, rows))
        return cloned, cloned_to, rows, to

    def _headings(self, rows: Tensor, later: Tensor) -> Tensor:
        moves = self.distances[later] - self.distances[rows]
        return to_direction(moves.float(), self.config.arrival)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        cloned, cloned_to, rows, to = batch
        return (
            cloned,
            self.actor.standardised(self.states(cloned)),
            self._headings(cloned, cloned_to),
            self.features(rows, self.moves(rows, to)),
            self._headings(rows, to),
        )

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        cloned, inputs, followed, features, headings = batch
        outputs = self.network.follow(inputs, followed, self.hidden_dtype)[0]
        errors = self.network.heading(features, self.hidden_dtype) - headings
        return {
            "actor_loss": self.cloning_loss(outputs, cloned).mean(),
            "compass_loss": errors.square().sum(dim=1).mean(),
        }
