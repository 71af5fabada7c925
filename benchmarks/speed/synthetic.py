"""Inputs that cost what an ant's do, with no simulator and no long training."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np
import torch

from benchmarks.plain import acting
from benchmarks.plain.networks import copy_weights, mlp
from gas_gym import Dataset, GASAgent, GASConfig
from gas_gym.paper.clustering import cluster

PAPER = GASConfig.preset("paper/antmaze-giant-stitch")
# The largest sizes that the defaults derive.
DEFAULT = GASConfig(tdr_width=256, policy_width=256, horizon=8, alpha=1)
STATE_SIZE, ACTION_SIZE, EPISODE_ROWS = 29, 8, 200

# In steps: about the length of the giant maze's longest route, by the width of two corridors.
_FIELD = np.array([600.0, 50.0])
_EPISODES_AT_ONCE = 500


def _walks(rows: int, area: float) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """Yield blocks of rows, with their places in a field and the gait of a body that walks there.

    The body veers as it goes, and idles for the last part of most episodes, as in stitch data.
    """
    random, field, time = np.random.default_rng(100), _FIELD * area**0.5, np.arange(EPISODE_ROWS)
    for first in range(0, rows // EPISODE_ROWS, _EPISODES_AT_ONCE):
        count = min(_EPISODES_AT_ONCE, rows // EPISODE_ROWS - first)
        shape, each = (count, EPISODE_ROWS), (count, 1)
        heading = random.uniform(0, 2 * np.pi, each) + random.normal(0, 0.1, shape).cumsum(axis=1)
        speed = np.where(time < random.uniform(80, 240, each), random.uniform(0.4, 1, each), 0.05)
        facing = np.stack([np.cos(heading), np.sin(heading)], axis=-1)
        places = random.uniform(0, field, (*each, 2)) + (speed[..., None] * facing).cumsum(axis=1)
        places = field - np.abs(places % (2 * field) - field)
        phase = random.uniform(0, 2 * np.pi, each) + random.normal(0.6, 0.15, shape).cumsum(axis=1)
        gait = np.dstack([facing, np.cos(phase), np.sin(phase), random.normal(0, 0.4, (*shape, 4))])
        block = slice(first * EPISODE_ROWS, (first + count) * EPISODE_ROWS)
        yield block, (places - field / 2).reshape(-1, 2), gait.reshape(-1, 8)


def episode_ends(rows: int) -> np.ndarray:
    return np.arange(EPISODE_ROWS, rows + 1, EPISODE_ROWS)


def embeddings(rows: int, area: float = 1.0) -> np.ndarray:
    """Return walks on a sheet that curls through 32 dimensions, shaken by the gait.

    The noise lets about a tenth of the rows through the paper's TE filter, as on antmaze.
    """
    random = np.random.default_rng(101)
    # Each pair of axes is a circle, so a step has much the same length all over the sheet.
    radii = np.geomspace(15, 400 * area**0.5, 16)
    angles = np.arange(16) * 2.4
    waves = np.stack([np.cos(angles), np.sin(angles)]) / radii
    rotation = np.linalg.qr(random.normal(size=(32, 32)))[0]
    shaking = random.normal(0, 32**-0.5, (8, 32)) * np.array([1.5, 1.5, *[0.4] * 6])[:, None]
    points = np.empty((rows, 32), np.float32)
    for block, places, gait in _walks(rows, area):
        turns = (places @ waves).astype(np.float32)
        sheet = np.hstack([radii * np.cos(turns), radii * np.sin(turns)]) / 8**0.5
        points[block] = sheet @ rotation + gait @ shaking
        points[block] += 0.14 * random.standard_normal(sheet.shape, np.float32)
    return points


def dataset(rows: int, area: float = 1.0) -> Dataset:
    """Return the same walks as states of an ant's size: a place, then a swaying pose."""
    random = np.random.default_rng(102)
    pose, sway = random.normal(size=STATE_SIZE - 2), random.normal(0, 1e-3, (8, STATE_SIZE - 2))
    sway[:2] /= 2
    states = np.empty((rows, STATE_SIZE), np.float32)
    actions = np.empty((rows, ACTION_SIZE), np.float32)
    for block, places, gait in _walks(rows, area):
        states[block] = np.hstack([places / 50, pose + 2 * gait @ sway]) / area**0.5
        actions[block] = gait.clip(-1, 1)
    actions[episode_ends(rows) - 1] = 0
    return Dataset(states, actions, episode_ends(rows))


def write_states(path: Path, rows: int) -> None:
    """Write `dataset`, with a quaternion for the heading in place of four of the pose's inputs."""
    data = dataset(rows)
    half_turn = np.arctan2(data.actions[:, 1], data.actions[:, 0]) / 2
    data.observations[:, 3:7] = 0
    data.observations[:, 3], data.observations[:, 6] = np.cos(half_turn), np.sin(half_turn)
    data.save(path)


def write_frames(path: Path, rows: int) -> None:
    """Write the walks as OGBench stores pixels: a square on a 64 x 64 floor, compressed."""
    header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 64, 64, 3)}
    actions, side = np.empty((rows, ACTION_SIZE), np.float32), np.arange(64)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("observations.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array_header_1_0(file, header)
            for block, places, gait in _walks(rows, 1.0):
                actions[block], pixels = gait.clip(-1, 1), 32 + 56 * places / _FIELD
                for episode in pixels.reshape(-1, EPISODE_ROWS, 2):
                    down, across = (5 - np.abs(side - episode.T[..., None])).clip(0, 1)
                    down, across = np.uint8(15 * down), np.uint8(17 * across).repeat(3, axis=1)
                    file.write((down[:, :, None] * across[:, None]).data)
        terminals = np.arange(1, rows + 1) % EPISODE_ROWS == 0
        for name, array in {"actions": actions, "terminals": terminals}.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.lib.format.write_array(file, array)


def with_stretched_psi(data: Dataset, config: GASConfig, nodes: int, **options: Any) -> GASAgent:
    """Return an agent whose ψ is all but untrained, and scaled to give about this many nodes.

    Any smooth network bends the field into a sheet, and its weights do not change what it costs.
    """
    brief = config.replace(tdr_steps=1, policy_steps=1, batch_size=32, te_threshold=-1)
    agent = GASAgent(data, brief, seed=100, **options).learn_tdr()
    tdr = agent._model.tdr
    points = tdr.embed(data.observations)
    gain = 1 / np.linalg.norm(np.diff(points[:EPISODE_ROWS], axis=0), axis=1).max()
    for _ in range(4):
        gain *= (nodes / len(cluster(gain * points, config.horizon)[0])) ** 0.45
    with torch.no_grad():
        for name, tensor in tdr.state_dict().items():
            if name.endswith((f"weights.{config.depth}", f"biases.{config.depth}")):
                tensor *= gain
    return agent


def plain_twin(agent: GASAgent) -> acting.Agent:
    """Return the baseline with the weights and the graph of an agent in `paper` mode."""
    config, tensors = agent.config, agent._model.actor.state_dict()
    size, graph = len(tensors["shift"]), agent.planner.graph
    tdr = mlp(size, config.tdr_width, config.depth, config.latent_size)
    sizes = size + config.latent_size, config.policy_width, config.depth
    actor = mlp(*sizes, agent.policy.action_space.shape[0], actor=True)
    copy_weights(tdr, tensors, "tdr.network.")
    copy_weights(actor, tensors, "network.")
    plain = nx.empty_graph(graph.vcount())
    plain.add_weighted_edges_from((*edge.tuple, edge["weight"]) for edge in graph.es)
    return acting.Agent(tdr, actor, np.array(graph.vs["embedding"]), plain, config)
