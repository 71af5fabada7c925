"""The three stages of learning: each derives its settings, then makes its part of the model."""

import dataclasses
from functools import cached_property

import numpy as np
import torch

from gas_gym.config import GASConfig
from gas_gym.data.dataset import Dataset
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import copied_columns
from gas_gym.graph.subgoal_sampling import HorizonSubgoals, Subgoals
from gas_gym.model import Model
from gas_gym.networks.actor import Actor
from gas_gym.networks.tdr import Encoder
from gas_gym.objects.events import Events
from gas_gym.objects.subgoal_sampling import EventSubgoals
from gas_gym.preprocessing.frame_buffer import Footage
from gas_gym.preprocessing.images import ImageLayout
from gas_gym.preprocessing.rotations import find_quaternions
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.saving.format import Progress
from gas_gym.torch_utils import fastest_precision, seeded
from gas_gym.training import calibration
from gas_gym.training.callbacks import Driver
from gas_gym.training.distributed import ALONE, Team
from gas_gym.training.mapping import build_map
from gas_gym.training.seeing import end_to_end_trainer, light_trainer
from gas_gym.training.trainers.base import Trainer
from gas_gym.training.trainers.pixels import PixelPolicyTrainer
from gas_gym.training.trainers.policy import PolicyTrainer
from gas_gym.training.trainers.tdr import TDRTrainer
from gas_gym.utils.progress import progress
from gas_gym.utils.types import Floats

_ALPHA_PROBE_UPDATES = 500
_INPUTS_PER_IMAGE = 4


class Stages:
    """Runs stages on one model and dataset, keeping what they share."""

    def __init__(
        self, model: Model, dataset: Dataset, device: torch.device, team: Team = ALONE
    ) -> None:
        self.model, self.dataset, self.device, self.team = model, dataset, device, team
        self._show_progress = False
        self._measured: dict[tuple[int, ...], InputStatistics] = {}

    @cached_property
    def states(self) -> Floats:
        if self.model.eyes is None:
            return self.model.layout.flatten(self.dataset.observations)[0]
        total = self.dataset.n_rows * len(self.model.eyes.lenses)
        with progress("Embedding the images", total, show=self._show_progress) as advance:
            return self.footage.states(advance)

    @property
    def footage(self) -> Footage:
        assert isinstance(self.model.layout, ImageLayout)
        return Footage(self.model.layout, self.dataset, self.device)

    @cached_property
    def data(self) -> Trajectories:
        return self.trajectories(self.states)

    def trajectories(self, states: Floats) -> Trajectories:
        """Return the data's episodes, with these states for its rows."""
        actions = self.model.actions.normalise(self.dataset.actions)
        ends, held_out = self.dataset.episode_ends, self.model.config.held_out
        data = Trajectories.split(states, actions, ends, held_out, self.device)
        return dataclasses.replace(data, shares=self.team.size)

    @property
    def inputs(self) -> InputStatistics:
        return self._inputs_with(())

    @cached_property
    def _found_events(self) -> Events:
        if (psi := self.model.encoder) and "tdr" in self.model.finished:
            # The data may be new, but the objects are those that ψ sees.
            return Events.of(psi.seen_columns.cpu().numpy(), self.data, self.inputs)
        return Events.find(self.data, self.inputs, self._goal_columns())

    @property
    def events(self) -> Events | None:
        """The objects' events, if ψ is over objects."""
        if self.model.config.inputs != "objects":
            return None
        self._found_events.require_some()
        return self._found_events

    @cached_property
    def tdr_data(self) -> Trajectories:
        """The trajectories whose steps ψ counts."""
        if self.events is None:
            return self.data
        return self.events.retimed(self.data, self.model.config.held_out)

    @cached_property
    def embeddings(self) -> Floats:
        assert self.model.encoder is not None
        return self.model.encoder.embed(self.states)

    def run(self, stage: str, driver: Driver, resumed: Progress | None) -> bool:
        """Run one stage, from `resumed` if given. Returns False if a callback stopped it."""
        model, self._show_progress = self.model, driver.progress_bar
        if model.config.precision == "auto":
            model.config = model.config.replace(precision=fastest_precision(self.device))
        if stage == "graph":
            with progress("Building the graph", 1, show=driver.progress_bar) as advance:
                self._build_graph()
                advance(1)
            return True
        if stage == "policy":
            return driver.train(stage, self._policy_trainer(), resumed)
        if isinstance(model.layout, ImageLayout):
            if model.config.image_encoder == "impala":
                return self._learn_and_freeze(end_to_end_trainer(self), driver, resumed)
            # A checkpoint that holds ψ was written after the image encoder was finished.
            if model.encoder is None:
                if not self._learn_and_freeze(light_trainer(self), driver, resumed):
                    return False
                resumed = None
        elif model.config.frame_stack > 1 or model.config.image_encoder == "impala":
            raise GASValueError(
                "frame_stack and image_encoder are for images, and the data has none. "
                "Store frames as uint8, or use settings or a preset for states."
            )
        return self._learn_and_freeze(self._tdr_trainer(), driver, resumed)

    def _build_graph(self) -> None:
        model, team = self.model, self.team
        if team.size == 1:
            build_map(self)
        elif team.leads and team.read_all:
            build_map(Stages(model, team.read_all(), self.device))
        model.config = team.agree(model.config)

    def _learn_and_freeze(self, trainer: Trainer, driver: Driver, resumed: Progress | None) -> bool:
        finished = driver.train("tdr", trainer, resumed)
        trainer.networks.requires_grad_(not finished)
        return finished

    def _tdr_trainer(self) -> TDRTrainer:
        model, inputs = self.model, self.inputs
        if not inputs.step.any():
            raise GASValueError(
                "The observations never change within an episode, so there is nothing to learn. "
                "If they came from an env that reuses its array, copy each one as you record it."
            )
        if model.config.inputs is None:
            suits = self._found_events.outweigh_body(self.data, inputs, self._goal_columns())
            model.config = model.config.replace(
                inputs=self.team.agree("objects" if suits else "slow")
            )
        sample = self.data.states[self.spread_rows(2000)]
        quaternions = find_quaternions(sample) if model.config.inputs == "slow" else ()
        quaternions = self.team.agree(quaternions)
        if events := self.events:
            model.config = calibration.for_events(model.config, events.steps)
            used = torch.from_numpy(events.objects).to(self.device)
            inputs = InputStatistics.measure(self.tdr_data.states, self.tdr_data)
        else:
            inputs = self._inputs_with(quaternions)
            used = inputs.slow() if model.config.inputs == "slow" else inputs.spread > 0
        count = len(quaternions)
        if eyes := model.eyes:
            # An image's details are for the policy. Its slow features describe a few quantities.
            placed = [column for n in range(len(eyes.lenses)) for column in eyes.place_columns(n)]
            used[np.setdiff1d(np.arange(eyes.size), placed)] = False
            count += _INPUTS_PER_IMAGE * len(eyes.lenses)
        count += int(used[eyes.size if eyes else 0 : model.layout.size].sum())
        config = calibration.for_tdr(
            model.config, self.data, extent=inputs.extent(used), inputs=count
        )
        config = model.config = self.team.agree(config)
        encoder = Encoder(model.layout.size, quaternions, config, seeded(model.seed, 0))
        model.encoder = encoder
        if config.inputs != "raw":
            encoder.shift.copy_(inputs.mean)
            encoder.scale.copy_(encoder.spread * inputs.weighted(used))
            encoder.step.copy_(inputs.step)
        return TDRTrainer(encoder, self.tdr_data, config, model.seed)

    def _inputs_with(self, quaternions: tuple[int, ...]) -> InputStatistics:
        """Measure what the networks are given."""
        if quaternions not in self._measured:
            data = self.data
            self._measured[quaternions] = InputStatistics.measure(data.states, data, quaternions)
        return self._measured[quaternions]

    @cached_property
    def partial_goals(self) -> Floats | None:
        """The goal that each row achieves, unless that is its whole state."""
        achieved, layout = self.dataset.achieved_goals, self.model.layout
        if achieved is None and isinstance(layout, ImageLayout) and len(layout.shapes) > 1:
            return np.ascontiguousarray(self.states[:, layout.goal_columns])
        return None if achieved is None or np.array_equal(achieved, self.states) else achieved

    def _goal_columns(self) -> np.ndarray:
        """Return whether each column of a partial goal is a copy of each input."""
        if self.partial_goals is None:
            return np.zeros((0, self.model.layout.size), bool)
        rows = self.spread_rows(2000)
        return copied_columns(self.partial_goals[rows], self.states[rows])

    def spread_rows(self, count: int) -> np.ndarray:
        return evenly(torch.arange(self.dataset.n_rows), count).numpy()

    def _policy_trainer(self) -> PolicyTrainer:
        model = self.model
        config = calibration.with_horizon(model.config, self.data, self.embeddings)
        config = calibration.for_policy(config, self.data)
        if config.objective == "bc" or config.q_scale == "value":
            config = calibration.fill(config, alpha=1.0)
        if config.alpha is None:
            updates = min(_ALPHA_PROBE_UPDATES, config.policy_steps or 1)
            cloning = dataclasses.replace(config, objective="bc", alpha=1, policy_steps=updates)
            probe = self._new_policy_trainer(cloning)
            for _ in probe.run():
                pass
            config = calibration.with_alpha(config, probe.action_noise(), self.data)
            del probe  # It holds several values for each row.
        trainer = self._new_policy_trainer(self.team.agree(config))
        self.team.copy_leader([trainer.actor.shift, trainer.actor.scale])
        model.config, model.actor = trainer.config, trainer.actor
        return trainer

    def _new_policy_trainer(self, config: GASConfig) -> PolicyTrainer:
        model = self.model
        assert model.encoder is not None
        actor = Actor(model.encoder, model.actions.size, config, seeded(model.seed, 3), model.eyes)
        if config.inputs != "raw":
            inputs = self._inputs_with(model.encoder.quaternions)
            actor.shift.copy_(inputs.mean)
            # A few inputs would be drowned by the direction's many, so they are turned up.
            boost = max(1.0, (config.latent_size / model.layout.size) ** 0.5)
            actor.scale.copy_(boost * inputs.standardise)
        arguments = actor, self.data, self.subgoals(config), config, model.seed
        if actor.reads_pixels:
            return PixelPolicyTrainer(self.footage, *arguments)
        return PolicyTrainer(*arguments)

    def subgoals(self, config: GASConfig) -> Subgoals:
        if self.events is None:
            return HorizonSubgoals(self.data, self.embeddings, config)
        psi, horizon = self.model.encoder, config.horizon
        assert psi is not None and horizon is not None
        return EventSubgoals(self.data, self.embeddings, self.events, psi, horizon)
