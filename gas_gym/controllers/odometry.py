"""The controller of a body that a camera follows, whose one gait serves every place.

An odometer learns the body's own moves from its gait. A heading network turns a direction in ψ
into such a move, and the actor follows that without seeing the place.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.controllers.one_step import OneStep
from gas_gym.data.sampling import Trajectories, choose, evenly, weighted
from gas_gym.encoders.images.light import LightEncoder
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.mlp import StackedMLP
from gas_gym.networks.tdr import to_direction
from gas_gym.networks.trainer import Trainer
from gas_gym.paper.ddpg_bc import PolicyTrainer
from gas_gym.paper.subgoal_sampling import HorizonSubgoals
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData

MOVE_SIZE = 4
"""The axes of a body's own move. Those that it has no use for stay near 0."""
WIDTH = 128
# A heading's few values would be drowned by the body's many.
_BOOST = 3.0
_MOST_UPDATES = 3000
_ROWS_AT_ONCE = 8192


def new_odometer(inputs: int, actions: int, generator: torch.Generator) -> StackedMLP:
    """Return a network from the body before a step and after it, and the action, to its move."""
    sizes = [2 * inputs + actions, WIDTH, WIDTH, MOVE_SIZE]
    return StackedMLP(1, sizes, generator, layer_norm=False)


class HeadingMLP(StackedMLP):
    """Its `heading_network` turns a direction in ψ into a heading, and its own layers follow that.

    They never see the place: with few frames of each, they would learn each by heart.

    Args:
        features: How many values `Actor.features` gives. The first `inputs` are the state's.
        heading: The size of a heading: a move, and the axis of arrival if there is one.
        later: The sizes of the hidden layers, then of the action.
    """

    is_plain = False
    body: Tensor
    """1 for each input that shows the body, and 0 for an image's slow features."""
    bearings: Tensor
    """1 for each feature that the heading network reads."""

    def __init__(
        self,
        features: int,
        inputs: int,
        heading: int,
        later: list[int],
        generator: torch.Generator,
        **options: Any,
    ) -> None:
        super().__init__(1, [inputs + heading, *later], generator, **options)
        sizes = [features, WIDTH, WIDTH, WIDTH, heading]
        self.heading_network = StackedMLP(1, sizes, generator, layer_norm=False, spread=1.0)
        # Acting has no use for it, but fine-tuning must measure new data on the same axes.
        self.odometer = new_odometer(inputs, later[-1], generator).requires_grad_(False)
        self.register_buffer("body", torch.ones(inputs))
        self.register_buffer("bearings", torch.ones(features))

    def heading(self, features: Tensor, hidden_dtype: torch.dtype) -> Tensor:
        return self.heading_network(features * self.bearings, hidden_dtype)[0] / _BOOST

    def follow(self, inputs: Tensor, headings: Tensor, hidden_dtype: torch.dtype) -> Tensor:
        given = torch.cat([inputs * self.body, _BOOST * headings], dim=1)
        return super().forward(given, hidden_dtype)

    def forward(
        self, inputs: Tensor, hidden_dtype: torch.dtype = torch.float32, *, frozen: bool = False
    ) -> Tensor:
        assert not frozen
        headings = functional.normalize(self.heading(inputs, hidden_dtype), dim=1)
        return self.follow(inputs[:, : len(self.body)], headings, hidden_dtype)


def _steps(actor: Any, actions: ActionScale, data: Trajectories, rows: Tensor) -> Tensor:
    """Return what the odometer reads of the step from each row."""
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
        actor: Any,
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
        steps, places, _ = self.prepare(evenly(self.data.rows, _ROWS_AT_ONCE))
        effects = self._effects(places).flatten(0, 1)
        squares, axes = torch.linalg.eigh(effects.T @ effects / len(places))
        axes = axes * squares.clamp_min(0).sqrt()
        kept = self.actor.network.odometer
        kept.load_state_dict(self.odometer.state_dict())
        kept.biases[-1].copy_((kept.biases[-1] - kept(steps)[0].mean(dim=0)) @ axes)
        kept.weights[-1].copy_(kept.weights[-1] @ axes)


class HeadingTrainer(PolicyTrainer):
    """The gait clones under the odometer's heading, and the heading network predicts that."""

    subgoals: HorizonSubgoals

    @property
    def network(self) -> HeadingMLP:
        return cast(HeadingMLP, self.actor.network)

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
            "heading_loss": errors.square().sum(dim=1).mean(),
        }


class HeadingActor(Actor):
    def new_network(
        self, sizes: list[int], config: GASConfig, generator: torch.Generator, options: Any
    ) -> StackedMLP:
        later, heading = self.architecture.layers("pi", sizes), MOVE_SIZE + bool(config.arrival)
        return HeadingMLP(sizes[0], len(self.tdr.shift), heading, later, generator, **options)


class Odometry(OneStep):
    name = "odometry"

    def actor_class(self, model: Model) -> type[Actor]:
        return HeadingActor

    def trainer_class(self, data: TrainingData) -> Callable[..., Any]:
        return HeadingTrainer

    def measured(self, data: TrainingData, config: GASConfig) -> OdometryTrainer:
        """Learn the odometer of a new actor, once."""
        if "odometer" not in data.kept:
            model, seen = data.model, data.tdr.scale != 0
            actor: Any = super().new_actor(data, config).to(data.device)
            actor.network.body[cast(LightEncoder, model.encoder).slow_columns] = 0
            actor.network.bearings[: len(seen)] = seen
            points = on_device(data.embeddings, data.device)
            trainer = OdometryTrainer(
                actor, model.actions, data.trajectories, points, config, model.seed
            )
            trainer.run_to_end("Learning the odometer", show=data.progress_bar)
            trainer.finish()
            data.kept["odometer"] = trainer
        return data.kept["odometer"]

    def new_actor(self, data: TrainingData, config: GASConfig) -> Actor:
        return self.measured(data, config).actor
