"""Everything that an agent has learned, apart from the data that it learned from."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gas_gym._kernels.lookup import Lookup
from gas_gym.acting.edits import OTHER_TDR, Change, Map, carried_over
from gas_gym.acting.planner import Planner
from gas_gym.acting.step import Slots, slots_of
from gas_gym.acting.tolerances import Gauge
from gas_gym.config import GASConfig
from gas_gym.data.columns import first_few
from gas_gym.encoders.base import Encoder
from gas_gym.errors import GASValueError
from gas_gym.graph.goal_index import Coverage, GoalIndex
from gas_gym.graph.graph import NodeGraph
from gas_gym.graph.trials import Trials
from gas_gym.networks.actor import Actor
from gas_gym.networks.policy_kwargs import PolicyKwargs
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.outputs import Restorer, Targets
from gas_gym.utils.intervals import wilson_interval
from gas_gym.utils.tolerance import Tolerance
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.controllers.base import Controller, Player
    from gas_gym.routes.base import RouteModel

STAGES = ("tdr", "graph", "policy")
PRACTICE = "practice"
"""Starts the name of each of a model's `parts` that is the episodes of a practice."""


@dataclass(frozen=True)
class Check:
    """One health check's measurement, and what it means if it failed."""

    stage: str
    name: str
    value: float
    problem: str | None = None
    """The likely cause and the setting to change; None if the check passed."""

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Column:
    """What one column of the state was taken for, and why. `docs/columns.md` lists the roles."""

    name: str
    role: str
    evidence: str


@dataclass(frozen=True)
class Forecast:
    """How the agent fared inside a model of its data, between held-out states."""

    successes: int
    failures: dict[str, int]
    """The number of episodes that each cause ended, the commonest first."""
    tolerance: dict[str, float] | None = None
    """How near an episode had to come, in each column that was tested. For scans and images it is
    in "steps". None if only the routes could be checked, or an earlier release made it."""
    trials: Trials | None = field(default=None, compare=False)

    @classmethod
    def of(cls, trials: Trials, tolerance: Tolerance) -> "Forecast":
        widths = zip(trials.names, tolerance.widths, strict=True)
        stated = {name: float(f"{width:.3g}") for name, width in widths if width < np.inf}
        return cls(int(trials.arrived(tolerance).sum()), trials.failures(tolerance), stated, trials)

    def within(self, tolerance: Any) -> "Forecast":
        """Judge the same episodes by another tolerance."""
        if self.trials is None:
            raise GASValueError(
                "This forecast has no episodes to judge by a tolerance: its goals are not columns "
                "of a state that a model can step, or an earlier release made it. Leave tolerance "
                "out, or redo a stage to make a new one."
            )
        return Forecast.of(self.trials, Tolerance.read(tolerance, self.trials.names))

    @property
    def episodes(self) -> int:
        return self.successes + sum(self.failures.values())

    @property
    def success_rate(self) -> float:
        """The share of the episodes that arrived, from 0 to 1."""
        return self.successes / self.episodes

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of `success_rate`. It leaves out the model's own error."""
        return wilson_interval(self.success_rate, self.episodes)

    def __repr__(self) -> str:
        low, high = self.interval
        causes = "".join(f", {count} {cause}" for cause, count in self.failures.items())
        widths = [f"{name} {width:.3g}" for name, width in (self.tolerance or {}).items()]
        causes += f"; within {first_few(widths, 6)}" if widths else ""
        return (
            f"Forecast(success {self.success_rate:.0%}, 95% interval {low:.0%} to {high:.0%}, "
            f"{self.episodes} episodes{causes})"
        )


@dataclass
class Model:
    """The parts exist from the start of their stage; `finished` says which stages are complete."""

    encoder: Encoder
    actions: ActionScale
    requested: GASConfig
    """The settings as they were given."""
    config: GASConfig
    """The same, with the values derived so far filled in."""
    seed: int
    fingerprint: str
    """Of the data."""
    routes: "RouteModel"
    controller: "Controller"
    """With the encoder, the kinds that `resolve` has picked so far."""
    finished: list[str] = field(default_factory=list)
    updates: int = 0
    health: list[Check] = field(default_factory=list)
    tdr: TDR | None = None
    graph: NodeGraph | None = None
    coverage: Coverage | None = None
    goal_index: GoalIndex | None = None
    route_network: Any = None
    """The route model's own, if it has one beside ψ."""
    actor: Actor | None = None
    seen: Floats | None = None
    """A sample of the states that ψ has learned from."""
    seen_steps: Floats | None = None
    """How each of the first of those changed in its next step."""
    policy_kwargs: PolicyKwargs = field(default_factory=PolicyKwargs)
    columns: list[Column] = field(default_factory=list)
    forecast: Forecast | None = None
    tolerance: Tolerance | None = None
    """The env's own test of success, if it has one that could be measured."""
    targets: Targets | None = None
    """If some of the actions are places to go, the actor gives the way that is left to them."""
    motion: Any = None
    """The controller's model of the motion, if it has one."""
    known_nodes: int = 0
    """How many of the graph's nodes there were when that was learned."""
    edits: tuple[Change, ...] = ()
    """Those that a new planner starts with."""
    cost_weight: float | None = None
    practice_steps: int = 0
    correction: Floats | None = None
    """The factor and the offset that practice has found for the actor's output: see `restore`."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each slot has its kind."""
    action_names: tuple[str, ...] | None = None
    period: float | None = None
    """With `topics`, as the data has it."""
    topics: dict[str, Any] | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    """The user's own."""
    marks: dict[str, Any] = field(default_factory=dict)
    """What the data was loaded with, beside what its fingerprint covers."""
    parts: list[str] = field(default_factory=list)
    """Once data has been added, the fingerprints of the first dataset and of each later one."""

    def normalise(self, actions: np.ndarray, states: Floats) -> np.ndarray:
        """Return the actions that were taken in some states as the actor's."""
        taken = self.actions.normalise(actions)
        return self.targets.relative(taken, states) if self.targets else taken

    @property
    def restore(self) -> Restorer:
        """Turns the actor's outputs in some states into the env's actions."""
        return Restorer(self.actions.restore, self.targets, self.correction)

    def restore_tensor(self, outputs: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        if self.correction is not None:
            factor, offset = torch.tensor(self.correction, device=outputs.device)
            outputs = (outputs - offset) * factor
        if self.targets:
            targets: Any = (torch.tensor(each, device=outputs.device) for each in self.targets)
            outputs = Targets(*targets).absolute(outputs, states, torch)
        return self.actions.restore_tensor(outputs)

    def new_tdr(self, encoding: Encoding, generator: torch.Generator) -> TDR:
        architecture = self.encoder.architectures(self)[0]
        return TDR(encoding, self.config, generator, architecture)

    def described_columns(self) -> list[Column]:
        if self.tdr is None:
            raise GASValueError("The columns have no roles yet. Call learn() or learn_tdr() first.")
        names, unseen = self.encoder.column_names(), self.tdr.ignored_columns
        seen, hidden = self.routes.roles
        return list(self.columns) or [
            Column(names[column], hidden if column in unseen else seen, "not measured")
            for column in range(self.encoder.own_columns.start, self.encoder.size)
        ]

    def to(self, device: torch.device) -> None:
        for network in filter(
            None, (self.encoder.extractor, self.tdr, self.route_network, self.actor)
        ):
            network.to(device)

    def gauge(self) -> Gauge:
        assert self.tdr and self.graph and self.coverage and self.config.horizon
        encoder, index, size = self.encoder, self.goal_index, self.encoder.size
        units = self.tdr.column_steps() if self.tdr.spread else 1 / self.coverage.scale.clip(1e-30)
        known, radius = self.tolerance or encoder.own_tolerance(), self.config.goal_tolerance
        count = index.goals.shape[1] if index else size
        known = Tolerance((radius,) * count, 2) if radius and index else known
        # A forecast that later data has outdated has lost its check.
        is_current = self.forecast and any(check.name == "forecast" for check in self.health)
        return Gauge(
            () if encoder.own_columns.start else tuple(encoder.column_names()),
            self.tdr.encoding.forms,
            units,
            ~np.isin(np.arange(size), self.tdr.ignored_columns),
            index,
            self.graph.states if self.seen is None else self.seen,
            self.seen_steps,
            1.0 if self.motion else float(np.clip(self.config.horizon / 2, 1, 4)),
            known if known and len(known.widths) == count else None,
            self.forecast.trials if self.forecast and is_current else None,
        )

    def planner(self) -> Planner:
        if self.tdr is None or self.graph is None or self.coverage is None:
            raise GASValueError("The agent has no graph yet. Call learn() or build_graph() first.")
        parts = self.graph, self.coverage, self.goal_index, self.config
        router, steer = self.routes.planner(self, *parts, self.gauge())
        planner = Planner(
            self.encoder.on_host(), router, steer, self.controller.pilot(self, router)
        )
        if self.cost_weight is not None and self.graph.rates is not None:
            planner.cost_weight = self.cost_weight
        if self.edits:
            planner._add(*self.edits)
        return planner

    def slots(
        self,
        planner: Planner,
        player: "Player | None" = None,
        random: Any = None,
        *,
        searches: bool = True,
    ) -> Slots:
        """Return what `step` calls. With no `random` generator, actions are deterministic."""
        play = player or self.controller.player(self.actor)
        return slots_of(self.encoder, planner, play, self.restore, random, searches=searches)

    def gaps_from_seen(self, states: Floats, radius: float) -> Floats:
        """Return each state's steps from the nearest that ψ has seen: infinity past `radius`."""
        assert self.coverage is not None and self.seen is not None
        scale = self.coverage.scale
        return Lookup.over(self.seen * scale).nearest(states * scale, radius)[1]

    def carrying(self, planner: Planner | None) -> "Model":
        """Return the model with the edits and the weight that a planner has now."""
        if planner is None:
            return self
        with planner._lock.held:
            edits, weight, old = planner._changes, planner.cost_weight, planner._map
        if self.graph is None or self.tdr is None or self.config.horizon is None:
            if edits:
                raise GASValueError(OTHER_TDR)
            return self
        edits = carried_over(edits, old, Map(self.graph, self.tdr.embed, self.config.horizon))
        has_costs = self.graph.rates is not None and old.graph.rates is not None
        return replace(self, edits=edits, cost_weight=weight if has_costs else None)
