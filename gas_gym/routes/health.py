"""Checks after each stage that need no env. A failure names its likely cause and a fix."""

from collections.abc import Iterator

import numpy as np
import torch

from gas_gym.data.sampling import evenly
from gas_gym.graph.graph import components
from gas_gym.networks.tdr import to_direction
from gas_gym.training_data import TrainingData

_ROWS = 4096
_STEPS = 4

# Each measurement is (name, value, whether it passes, what a failure means).
Measurement = tuple[str, float, bool, str]


def tdr_checks(training: TrainingData) -> Iterator[Measurement]:
    model, data = training.model, training.model.routes.tdr_lesson(training)[0]
    rows = evenly(data.held_out_rows, _ROWS)
    later = data.later(rows, _STEPS)
    here, there = (training.tdr.embed(data.states[each].cpu().numpy()) for each in (rows, later))
    pace = np.linalg.norm(there - here, axis=1) / (later - rows).cpu().numpy()
    # Data wanders and idles, so only its quickest moves should cover a unit of ψ per step.
    stretch = np.quantile(pace, 0.95)
    yield (
        "stretch",
        stretch,
        0.6 <= stretch <= 2,
        f"the data's quickest moves cover {stretch:.2f} in ψ per step, where about 1 is right. "
        + (
            "ψ has collapsed, so places that are far apart look near. Lower tdr_expectile (now "
            f"{model.config.tdr_expectile:g}), avoid inputs='raw', or raise effort."
            if stretch < 1
            else "ψ is undertrained, or the data jumps within episodes. Raise effort or "
            "tdr_steps, or load the data with split_at_jumps=True."
        ),
    )


def graph_checks(training: TrainingData) -> Iterator[Measurement]:
    model, data, embeddings = training.model, training.trajectories, training.embeddings
    graph, horizon, joins_nearby = training.graph, training.horizon, model.routes.joins_nearby
    nearest = graph.lookup.nearest
    gaps = nearest(embeddings[evenly(data.held_out_rows, _ROWS).cpu().numpy()])[1]
    covered = (gaps <= horizon).mean()
    yield (
        "coverage",
        covered,
        covered >= 0.9,
        f"only {covered:.0%} of the states lie within the horizon of a node. The TE filter kept "
        "too little, or the data is thin. Lower te_threshold, raise horizon, or record more.",
    )

    unsupported = (graph.support == 0).mean() if len(graph.edges) else 0.0
    yield (
        "unsupported_edges",
        unsupported,
        # Observed edges are taken on trust only where nothing in the data objects.
        unsupported <= 0.6 or not joins_nearby,
        f"the data never makes the move of {unsupported:.0%} of the edges, so routes may cross "
        "walls. ψ may have collapsed, or the data is thin. Use edges='observed', lower horizon, "
        "or record more.",
    )

    anchors = nearest(embeddings[evenly(data.rows, _ROWS).cpu().numpy()])[0]
    # The paper's graph joins components blindly, and those bridges must not hide a gap.
    trusted = (graph.support > 0) | (not joins_nearby)
    sizes = np.bincount(components(len(graph.nodes), graph.edges[trusted])[anchors])
    connected = sizes.max() / sizes.sum()
    yield (
        "connected",
        connected,
        connected >= 0.9,
        f"the graph falls into {np.count_nonzero(sizes)} unconnected components, and the largest "
        f"holds {connected:.0%} of the data. Goals in another component are unreachable. Record "
        "trajectories that link them, or raise horizon if the gaps are small.",
    )


@torch.no_grad()
def policy_checks(training: TrainingData) -> Iterator[Measurement]:
    model, data = training.model, training.trajectories
    rows, actor = evenly(data.held_out_rows, model.encoder.rows_to_check), model.actor
    states, taken = (
        model.encoder.actor_inputs(training, rows),
        model.actions.encode(data.actions[rows]),
    )

    def act(moves: torch.Tensor) -> torch.Tensor:
        assert actor is not None
        return model.actions.mean(actor(states, to_direction(moves, model.config.arrival)))

    steering = model.routes.steering(training, rows, act, taken)
    yield (
        "steering",
        steering,
        steering >= 0.03,
        f"the policy's action barely depends on its direction ({steering:.3f}, where 0.03 is the "
        "least). Check that each row's action is the one taken from that row's observation, not "
        "shuffled or shifted; otherwise raise effort or policy_steps.",
    )
