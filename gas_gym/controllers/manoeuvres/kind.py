"""The controller that searches over manoeuvres. Its actor drives wherever the search may not."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from gas_gym.acting.router import Router
from gas_gym.controllers.manoeuvres.edges import with_followed_edges
from gas_gym.controllers.manoeuvres.motion import learned_motion
from gas_gym.controllers.manoeuvres.pilot import Pilot
from gas_gym.controllers.manoeuvres.search import Motion, Network
from gas_gym.controllers.one_step import OneStep
from gas_gym.data.sampling import evenly
from gas_gym.dynamics.model import MEMBERS
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.model import Model
from gas_gym.training_data import TrainingData

if TYPE_CHECKING:
    from gas_gym.saving.reader import Reader


@torch.no_grad()
def model_error(data: TrainingData) -> float:
    """Return the dynamics' median error on held-out rows, as a share of a mean step."""
    held, dynamics = data.dynamics_trajectories, dynamics_of(data)
    rows = evenly(held.held_out_rows, 2000)
    following = dynamics.step(held.states[rows], held.actions[rows], rows % MEMBERS)
    now, real, told = map(data.in_steps, (held.states[rows], held.states[rows + 1], following))
    return float((told - real).norm(dim=1).median() / (real - now).norm(dim=1).mean())


class Manoeuvres(OneStep):
    name = "manoeuvres"

    def completed(self, data: TrainingData, model: Model) -> Model:
        graph, horizon, motion = model.graph, model.config.horizon, learned_motion(data)
        assert graph is not None and horizon is not None
        if not len(graph.teleports):  # No manoeuvre makes a jump.
            embed = replace(model, edits=()).planner()._router.tdr.embed
            held = data.trajectories
            sample = (
                each[evenly(held.rows, 50_000)].cpu().numpy()
                for each in (held.states, held.actions)
            )
            graph = with_followed_edges(graph, motion, embed, horizon, *sample)
        return replace(model, graph=graph, motion=motion, known_nodes=len(graph.nodes))

    def pilot(self, model: Model, router: Router) -> Pilot | None:
        return model.motion and Pilot(model.motion, model.known_nodes, router)

    def saved(self, model: Model) -> dict[str, np.ndarray]:
        if (motion := model.motion) is None:
            return {}
        arrays = {"periods": motion.periods, "units": motion.units}
        for name in ("change", "hazard"):
            arrays |= {f"{name}.{k}": v for k, v in getattr(motion, name)._asdict().items()}
        arrays["known_nodes"] = np.array(model.known_nodes)
        return {f"motion.{name}": array for name, array in arrays.items()}

    def restore(self, model: Model, reader: "Reader") -> None:
        if not reader.names("motion"):
            return
        size, graph = model.encoder.size, model.graph
        assert graph is not None

        def network(name: str, outputs: int) -> Network:
            waves = reader.take(f"motion.{name}.waves", (None, size + 1))
            first = reader.take(
                f"motion.{name}.first", (None, size + model.actions.size + len(waves))
            )
            second = reader.take(f"motion.{name}.second", (len(first),) * 2)
            return Network(
                waves, first, second, reader.take(f"motion.{name}.last", (outputs, len(first)))
            )

        periods, units = (reader.take(f"motion.{name}", (size,)) for name in ("periods", "units"))
        if units.min() <= 0:
            raise ValueError("a column's step is not positive")
        model.motion = Motion(network("change", size), network("hazard", 3), periods, units)
        model.known_nodes = int(reader.indices("motion.known_nodes", (), len(graph.nodes) + 1))
