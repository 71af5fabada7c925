"""From what practice has recorded to the agent's next version."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from gas_gym.acting.planner import Planner
from gas_gym.data.dataset import Dataset
from gas_gym.dynamics.model import Dynamics
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.errors import GASWarning
from gas_gym.model import STAGES, Model
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.extend import grown, prepared, tuned
from gas_gym.training.held_data import joined
from gas_gym.training.pipeline import has_dynamics, run_stages
from gas_gym.training.practice.actuators import Response, changed_response
from gas_gym.training.practice.log import Log

# The actor is free to change at a node once practice has this many rows there.
_ENOUGH_ROWS = 32


class Learner:
    def __init__(self, agent: Any, given: Model) -> None:
        self.agent, self.original, self.device = agent, agent._dataset, agent.device
        self.given = self.networks = given
        self.first = self.given.planner()

    def next_version(self, log: Log, planner: Planner) -> tuple[Model, Dataset]:
        """Return it, and the episodes with the actions that would have made them in the data."""
        new, response = log.dataset(self.given), None
        if (dynamics := self._old_dynamics) is not None:
            self.networks = replace(self.networks, correction=None)
            response = changed_response(dynamics, prepared(self.given, new, self.device))
        if response is not None:
            # Old and new rows can be learned together only if an action means the same in both.
            new = response.as_felt(self.given, new)
            return response.made_up_for(self._learned(log, new, planner)), new
        if self.networks.correction is not None:
            inverse, offset = torch.from_numpy(self.networks.correction)
            new = Response(1 / inverse, offset).as_felt(self.given, new)
        return self._learned(log, new, planner), new

    @cached_property
    def _old_dynamics(self) -> Dynamics | None:
        given = self.given
        if self.original is None or not (given.actions.is_continuous and has_dynamics(given)):
            return None
        return dynamics_of(prepared(given, self.original, self.device))

    def _learned(self, log: Log, new: Dataset, planner: Planner) -> Model:
        both = joined([self.original, new] if self.original else [new], self.given, self.device)
        if self._may_start_again(new) and not planner.edits:
            model = self._anew(both)
        else:
            model = self._adapted(log, new, both)
        data = prepared(model, both, self.device)
        if self.original is not None and model.motion is self.given.motion:
            model = model.controller.completed(data, model)
        assert model.actor is not None
        return replace(model, actor=model.controller.avoiding_failures(data, model.actor))

    def _may_start_again(self, new: Dataset) -> bool:
        """Return whether most of the data is new, and the rest holds all that the agent knows."""
        given, original = self.given, self.original
        if original is None or original.costs is not None or new.n_rows < original.n_rows:
            return False
        has_goals = original.achieved_goals is None or new.achieved_goals is not None
        return has_goals and not (given.practice_steps or given.parts)

    def _anew(self, both: Dataset) -> Model:
        """Settings and a ψ that suited a little data would hold back what much of it can teach."""
        # Every version is tried on the same states, so the history stays as long as it is.
        requested = self.given.requested.replace(history=self.given.config.history or 0)
        model = replace(self.given, correction=None, requested=requested)
        with warnings.catch_warnings(action="ignore", category=GASWarning):  # The trial judges it.
            run_stages(CallbackRunner(self.agent, model), both, STAGES, {})
        model.fingerprint, model.marks = self.given.fingerprint, self.given.marks
        return replace(
            model, updates=self.given.updates + model.updates, requested=self.given.requested
        )

    def _adapted(self, log: Log, new: Dataset, both: Dataset) -> Model:
        """The networks learn on from round to round. The graph is the given one, and the log's."""
        if self.given.encoder.is_frozen:
            data = prepared(self.networks, both, self.device)
            quiet = CallbackRunner(self.agent, replace(self.networks))
            held = self._unpractised(self.networks.encoder.flatten(new.observations)[0])
            self.networks = replace(tuned(self.networks, data, quiet, held), seen=self.given.seen)
        data = prepared(self.networks, new, self.device)
        data.stalls = log.stalls()
        return grown(self.networks, data, is_learned=True)

    def _unpractised(self, states: np.ndarray) -> np.ndarray:
        """Return the old states at which the actor must go on doing as it did."""
        graph, embed, old = self.first._graph, self.first._router.tdr.embed, self.first._seen
        visits = np.bincount(graph.lookup.nearest(embed(states))[0], minlength=len(graph.nodes))
        visits = visits[graph.lookup.nearest(embed(old))[0]]
        return old[visits <= max(_ENOUGH_ROWS, visits.min())]
