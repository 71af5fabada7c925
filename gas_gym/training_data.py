"""A dataset as the stages need it. Each array is made once, when it is first asked for."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gas_gym.data.dataset import Dataset
from gas_gym.data.jumps import find_jumps
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.errors import GASValueError, TooLittleDataError
from gas_gym.graph.goal_index import copied_columns, place_of
from gas_gym.graph.graph import NodeGraph
from gas_gym.model import Model
from gas_gym.networks.distributed import SINGLE_PROCESS, ProcessGroup
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.observations import as_numbers
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.utils.types import Floats, Indices, Mask


class Stall(NamedTuple):
    aim: Floats
    """The state that the agent was making for."""
    lasted: bool
    """Whether it had already tried to get free there, and failed."""


class TrainingData:
    def __init__(
        self,
        model: Model,
        dataset: Dataset,
        device: torch.device,
        group: ProcessGroup = SINGLE_PROCESS,
        progress_bar: bool = False,
    ) -> None:
        self.model, self.dataset, self.device, self.group = model, dataset, device, group
        self.progress_bar = progress_bar
        self._statistics: dict[str, InputStatistics] = {}
        self.kept: dict[str, Any] = {}
        """What a kind has worked out from the data, and will need again."""
        self.sensed: dict[str, Any] = {}
        """The same for an encoder. It holds with a history added too."""
        self.stalls: Mapping[int, Stall] = {}
        """By row. Only the agent's own episodes say where they were making for."""

    def forget(self) -> None:
        """Drop the states and all that follows, for a model that has been given another encoder."""
        fresh = TrainingData(self.model, self.dataset, self.device, self.group, self.progress_bar)
        self.__dict__ = vars(fresh) | {"sensed": self.sensed}

    def whole(self) -> "TrainingData":
        """Return all of the data, of which one process among several holds a share."""
        read_all = self.group.read_all
        return TrainingData(self.model, read_all(), self.device) if read_all else self

    @property
    def tdr(self) -> TDR:
        assert self.model.tdr is not None
        return self.model.tdr

    @property
    def graph(self) -> NodeGraph:
        assert self.model.graph is not None
        return self.model.graph

    @property
    def horizon(self) -> float:
        assert self.model.config.horizon is not None
        return self.model.config.horizon

    def check_changes(self, changes: Any, what: str = "observations") -> None:
        if not changes.any() and self.dataset.ignore:
            raise GASValueError("Every column that moves is in ignore=. Leave some to learn from.")
        if not changes.any():
            raise TooLittleDataError(
                f"The {what} never change within an episode, so there is nothing to learn. "
                "If they came from an env that reuses its array, copy each one as you record it."
            )

    @cached_property
    def states(self) -> Floats:
        return self.model.encoder.states(self)

    @cached_property
    def embeddings(self) -> Floats:
        return self.tdr.embed(self.states)

    @cached_property
    def trajectories(self) -> Trajectories:
        return self.with_states(self.states)

    @cached_property
    def episode_ends(self) -> Indices:
        """The data's, and one at each jump: no network should take a teleport for a step."""
        config, ends = self.model.config, self.dataset.episode_ends
        if config.inputs == "raw" or config.learned_encoder or not self.model.actions.is_continuous:
            return ends
        return np.union1d(ends, find_jumps(self.dataset._rows()) + 1)

    def with_states(self, states: Floats) -> Trajectories:
        """Return the data's episodes, with these states for its rows."""
        actions = self.model.normalise(self.dataset.actions, states)
        ends, held_out = self.episode_ends, self.model.config.held_out
        data = Trajectories.split(states, actions, ends, held_out, self.device)
        return dataclasses.replace(data, shares=self.group.size)

    def statistics(self, encoding: Encoding | None = None) -> InputStatistics:
        """Measure the state's columns, or what the networks are given."""
        data = self.trajectories
        encoding = encoding or Encoding(data.states.shape[1])
        if (key := str(encoding.saved())) not in self._statistics:
            self._statistics[key] = InputStatistics.measure(data.states, data, encoding)
        return self._statistics[key]

    @cached_property
    def step_scale(self) -> Tensor:
        """What makes each of ψ's inputs change by about 1 in a step: 0 for one that it ignores."""
        return self.statistics(self.tdr.encoding).per_step * (self.tdr.scale != 0)

    def in_steps(self, states: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Return points whose distances count steps of the data, with no trust in ψ itself."""
        scale = self.step_scale if chosen is None else self.step_scale * chosen
        return (self.tdr.encoding(states) * scale)[:, scale > 0]

    @cached_property
    def place(self) -> Tensor:
        """Which of ψ's inputs say where the agent is, whatever its pose."""
        extents = self.statistics(self.tdr.encoding).spread * self.step_scale
        return torch.from_numpy(place_of(extents.cpu().numpy())).to(self.device)

    def places(self, states: Floats, chosen: Tensor | None = None) -> Floats:
        """`in_steps` for any number of states. It takes their `place`, unless inputs are chosen."""
        blocks = torch.from_numpy(np.require(states, requirements="W")).split(8192)
        chosen = self.place if chosen is None else chosen
        return torch.cat([self.in_steps(b.to(self.device), chosen).cpu() for b in blocks]).numpy()

    @cached_property
    def dynamics_trajectories(self) -> Trajectories:
        """The same episodes with more of them held out, since rare events need judging too."""
        return self.trajectories.holding_out(0.15)

    @cached_property
    def partial_goals(self) -> Floats | None:
        """The goal that each row achieves, unless that is its whole state."""
        achieved, encoder = self.dataset.achieved_goals, self.model.encoder
        if achieved is not None:
            achieved = as_numbers(achieved, "achieved goal", encoder.goal_origin)
        is_own = achieved is None or encoder.is_whole_goal(achieved, self)
        return encoder.own_goals(self) if is_own else achieved

    def goal_columns(self) -> Mask:
        """Return whether each column of a partial goal is a copy of each input."""
        if self.partial_goals is None:
            return np.zeros((0, self.model.encoder.size), bool)
        rows = self.spread_rows(2000)
        return copied_columns(self.partial_goals[rows], self.states[rows])

    @property
    def in_goals(self) -> Mask:
        """Whether a partial goal holds each column of the state."""
        return self.goal_columns().sum(axis=0) > 0

    def spread_rows(self, count: int) -> np.ndarray:
        return evenly(torch.arange(self.dataset.n_rows), count).numpy()

    def sample(self) -> Tensor:
        return self.trajectories.states[self.spread_rows(2000)]
