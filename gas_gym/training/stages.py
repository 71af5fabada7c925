"""The three stages of learning. Each has the slots' kinds make their part of the model.

A stage returns False if a callback stopped it.
"""

import numpy as np

from gas_gym.config import GASConfig
from gas_gym.dynamics.roles import describe_columns
from gas_gym.networks.trainer import Trainer
from gas_gym.paper.tdr import TDRTrainer
from gas_gym.resolve import resolve, resolve_encoder
from gas_gym.routes.base import with_horizon
from gas_gym.saving.format import Progress
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training_data import TrainingData
from gas_gym.utils.progress import progress

SEEN_STATES = 8192


def learn_tdr(data: TrainingData, runner: CallbackRunner, resumed: Progress | None) -> bool:
    def learn(trainer: Trainer, resumed: Progress | None, budget: str | None = None) -> bool:
        if finished := runner.train("tdr", trainer, resumed, budget):
            trainer.networks.requires_grad_(False)
        return finished

    model = data.model
    if resumed is None:
        resolve_encoder(data)
    if first := model.encoder.trainer(data):
        if not learn(first, resumed):
            return False
        model.encoder = model.encoder.finished(data)
    # An encoder may learn ψ along with itself.
    if not (first and model.tdr):
        resumed = None if first else resumed
        if not (resumed and model.tdr):  # A checkpoint holds all that this decides.
            found = resolve(data, "tdr")
            model.routes.add_tdr(data, found)
            model.columns = describe_columns(data, found.findings)
        if model.routes.learns_psi:
            trainer = TDRTrainer(data.tdr, *model.routes.tdr_lesson(data), model.seed)
            if not learn(trainer, resumed, "tdr_steps"):
                return False
    model.seen = data.states[rows := data.spread_rows(SEEN_STATES)]
    if not model.encoder.feature_size:
        rows = np.minimum(rows, data.trajectories.last_rows.cpu().numpy()[rows] - 1)
        model.seen_steps = data.states[rows + 1] - data.states[rows]
    return True


def build_graph(data: TrainingData, runner: CallbackRunner, resumed: Progress | None) -> bool:
    model = data.model

    def build() -> GASConfig:
        add_graph(data.whole())
        return model.config

    with progress("Building the graph", 1, show=runner.progress_bar) as advance:
        model.config = data.group.on_rank_zero(build)
        advance(1)
    return True


def add_graph(data: TrainingData) -> None:
    """Give the model its graph, with the outcomes and the costs that the data shows."""
    data.model.routes.add_graph(data)
    data.model.graph = data.model.routes.with_outcomes(data, data.graph, None)


def learn_policy(data: TrainingData, runner: CallbackRunner, resumed: Progress | None) -> bool:
    model = data.model
    model.config = with_horizon(model.config, data.trajectories, data.embeddings)
    resolve(data, "policy", resumed=resumed is not None)
    config = model.config = data.group.broadcast(model.controller.settings(data, model.config))
    model.actor = actor = model.controller.new_actor(data, config)
    trainer = model.controller.trainer(data, actor, config)
    data.group.broadcast_tensors(
        [each for name, each in actor.named_buffers() if "." not in name.removeprefix("frame.")]
    )
    return runner.train("policy", trainer, resumed, "policy_steps")
