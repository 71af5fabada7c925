"""Learning from images: the defaults, and GCBC on the same frames for the same time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks import datasets
from benchmarks.baselines.base import ACTOR_WIDTH, CPU, minimise
from benchmarks.measure import Result, score, timed, trained
from gas_gym import Dataset, evaluate
from gas_gym.data.sampling import Trajectories, choose, evenly, uniform
from gas_gym.encoders.images.cnns import LightCNN
from gas_gym.networks.mlp import StackedMLP
from gas_gym.torch_utils import fastest_precision, seeded
from gas_gym.utils.frames import FrameFormat

EPISODES_PER_TASK = 10  # Rendering is slow.
_BATCH, _FEATURES = (128,), 128


class PixelGCBC:
    """Clones actions from a frame and a later one, stacked, through the defaults' own CNN."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self.frames, self.random = np.asarray(dataset.observations), seeded(seed)
        actions, ends = dataset.actions, dataset.episode_ends
        self.data = Trajectories.split(actions, actions, ends, 0, CPU)
        self.cnn = LightCNN(FrameFormat(self.frames.shape[1:], 2), _FEATURES, self.random)
        sample = torch.tensor(self.frames[evenly(self.data.rows, 2048).numpy()]).float()
        self.cnn.mean.copy_(sample.mean(dim=0).repeat(1, 1, 2))
        self.cnn.gain.copy_(sample.var(dim=0).mean().rsqrt())
        sizes = [_FEATURES, *[ACTOR_WIDTH] * 2, actions.shape[1]]
        self.actor = StackedMLP(1, sizes, self.random, layer_norm=False, last_scale=0.01)
        self.dtype = getattr(torch, fastest_precision(CPU))

    def act(self, frames: np.ndarray, goals: np.ndarray) -> Tensor:
        both = torch.cat([torch.tensor(frames), torch.tensor(goals)], dim=-1)
        return self.actor(self.cnn.local_features(both, self.dtype), self.dtype)[0]

    def learn(self, seconds: float) -> int:
        def loss() -> Tensor:
            rows = choose(self.data.rows, _BATCH, self.random)
            left = self.data.last_rows[rows] - rows
            later = rows + 1 + (uniform(_BATCH, self.random) * left).long()
            actions = self.act(self.frames[rows.numpy()], self.frames[later.numpy()])
            return functional.mse_loss(actions, self.data.actions[rows])

        return minimise(loss, nn.ModuleList([self.cnn, self.actor]), seconds)

    @torch.no_grad()
    def predict(self, observation: Any, **_: Any) -> tuple[np.ndarray, None]:
        frames, goals = observation["observation"], observation["desired_goal"]
        actions = self.act(*(each.reshape(-1, *self.frames.shape[1:]) for each in (frames, goals)))
        return actions.clamp(-1, 1).numpy().reshape(*frames.shape[:-3], -1), None


def visual(name: str, episodes: int, seed: int) -> Result:
    data = datasets.ogbench(name)
    agent, result = trained(name, data, seed)
    return result | {"frames": data.n_rows} | score(evaluate(agent, name, episodes, seed))


def visual_gcbc(name: str, seed: int) -> Result:
    data, result = datasets.ogbench(name), {}
    seconds, agent = trained(name, data, seed)[1]["cpu_seconds"], PixelGCBC(data, seed)
    with timed(result):
        result["updates"] = agent.learn(seconds)
    return result | score(evaluate(agent, name, EPISODES_PER_TASK, seed))
