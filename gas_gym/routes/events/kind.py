"""The route model that searches over events, through arrangements that the data never shows."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from gas_gym.acting.router import Router
from gas_gym.acting.steering import Steering
from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import uniform
from gas_gym.dynamics.roles import Survey
from gas_gym.model import Model
from gas_gym.networks.inference import compile_tdr
from gas_gym.networks.tdr import TDR
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.routes.events.grouping import LinearTDR, linear_tdr
from gas_gym.routes.events.preconditions import PreconditionTrainer
from gas_gym.routes.events.recorded import EventGraph, find_events
from gas_gym.routes.events.router import EventRouter
from gas_gym.routes.events.segments import EventTargets
from gas_gym.routes.events.steering import steer_events
from gas_gym.routes.events.successors import ARRAYS, Successors
from gas_gym.routes.events.templates import Sample, derive_arrays
from gas_gym.routes.health import Measurement, policy_checks
from gas_gym.torch_utils import seeded
from gas_gym.training_data import TrainingData
from gas_gym.utils.types import Floats, Mask

if TYPE_CHECKING:
    from gas_gym.saving.reader import Reader


class EventSearch(EventGraph):
    """ψ is linear, and says where each object and the body are."""

    name, learns_psi = "search", False

    def objects(self, tdr: TDR) -> Mask:
        return tdr.seen_columns.cpu().numpy()

    def add_tdr(self, data: TrainingData, found: Survey) -> None:
        def fit() -> tuple[GASConfig, TDR]:
            events, encoding = find_events(data, found), found.encoding.to(data.device)
            statistics = data.statistics(found.plain), data.statistics(encoding)
            given = events.required(finished=False), data.trajectories, *statistics, encoding
            tdr = linear_tdr(*given, data.in_goals)
            config = fill(data.model.config, horizon=min(float(tdr.unit), 1024))
            # A direction must say how far to go, and the actor reads it as it is.
            fixed = {"latent_size": tdr.size + 1, "pull_back": False, "tdr_steps": None}
            return config.replace(arrival=config.arrival or config.horizon, **fixed), tdr.cpu()

        data.model.config, tdr = data.group.on_rank_zero(fit)
        data.model.tdr = tdr.to(data.device)

    def blank_tdr(self, model: Model, encoding: Encoding, contacts: int) -> TDR:
        return LinearTDR(encoding, model.config.latent_size - 1, contacts)

    def add_graph(self, data: TrainingData) -> None:
        """Also learn what events change and when they can happen, from these and earlier ones."""
        super().add_graph(data)
        model, tdr = data.model, cast(LinearTDR, data.tdr)
        targets = self.subgoals(data, model.config)
        sample = Sample.of(data.trajectories, targets, self.events(data), tdr.column_owners())
        if model.route_network is not None:
            sample = Sample.kept_in(model.route_network).joined(sample)
        successors = Successors(tdr, derive_arrays(sample, tdr), seeded(model.seed, 7))
        PreconditionTrainer(successors.to(data.device), model.requested, model.seed).run_to_end()
        model.route_network = successors.requires_grad_(False)

    def familiar(self, model: Model, states: Floats) -> Mask:
        return model.route_network.arrangements().covers(states)

    def planner(self, model: Model, *parts: Any) -> tuple[Router, Callable[..., Steering]]:
        tdr = compile_tdr(deepcopy(model.route_network.tdr).cpu())
        return EventRouter(model.route_network.arrangements(), tdr, *parts), steer_events

    def subgoals(self, data: TrainingData, config: GASConfig) -> EventTargets:
        tdr, events = cast(LinearTDR, data.tdr), self.events(data).required(finished=False)
        owners = tdr.owners.cpu().numpy()
        return EventTargets(data.trajectories, data.embeddings, owners, events, float(tdr.unit))

    def old_moves(self, model: Model, seen: Floats, device: torch.device) -> tuple[Tensor, Tensor]:
        """Give each state one of its likeliest events, towards some other state."""
        successors, states = model.route_network, torch.tensor(seen, device=device)
        generator, moves = seeded(0, device=device), []
        for block in states.split(256):
            found = successors(block, block.flip(0))[:, 1:]
            picks = (found[..., -3] + uniform(found.shape[:2], generator)).argmin(dim=1)
            after = found[torch.arange(len(block)), picks, :-3]
            moves.append((successors.tdr(after) - successors.tdr(block))[0])
        return states, torch.cat(moves)

    def checks(self, stage: str, data: TrainingData) -> Iterator[Measurement]:
        """Routes rely on neither ψ's distances nor the graph."""
        return policy_checks(data) if stage == "policy" else iter(())

    def steering(
        self, data: TrainingData, rows: Tensor, act: Callable[[Tensor], Tensor], taken: Tensor
    ) -> float:
        targets = self.subgoals(data, data.model.config)
        if not targets.segments.are_demonstrations:
            return super().steering(data, rows, act, taken)
        # Demonstrations may all have one end, and the actor then has no need of its direction.
        errors = act(targets.draw_moves(rows, seeded(0, device=rows.device))) - taken
        return float(1 - errors.square().mean() / taken.var(dim=0).mean().clamp_min(1e-9))

    def restore(self, model: Model, reader: "Reader") -> None:
        tdr = cast(LinearTDR, model.tdr)
        assert tdr.unit > 0 and -1 <= tdr.owners.min() <= tdr.owners.max() < tdr.size
        arrays = {
            name: torch.from_numpy(reader.take(reader.saved_name(f"successors.{name}")))
            for name in ARRAYS
        }
        with torch.device("meta"):
            model.route_network = successors = Successors(tdr, arrays, torch.Generator())
        reader.fill(successors, "successors")
        # Arrays whose shapes do not fit each other fail here.
        successors.requires_grad_(False)(successors.poses[:1], successors.poses[:1])
