"""What each hand-written kernel gains on a whole call, against torch or NumPy in its place."""

from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.measure import Result
from benchmarks.speed import synthetic
from benchmarks.speed.acting import Episode
from benchmarks.speed.timing import Options, ratio, time_each
from gas_gym import GASAgent, GASConfig
from gas_gym._kernels import jit
from gas_gym.networks import fused, inference
from gas_gym.networks.mlp import StackedMLP

_ROUNDS = 2


def _in_numpy(network: StackedMLP) -> list[tuple[np.ndarray, np.ndarray]]:
    layers = zip(*network.folded(frozen=True), strict=True)
    return [(weight[0].numpy(), bias[0].numpy()) for weight, bias in layers]


def _through(layers: list[Any], values: np.ndarray, norm: bool, kept: list[Any]) -> np.ndarray:
    """An MLP with GELU's usual approximation by tanh, which is NumPy's quickest."""
    for weight, bias in layers[:-1]:
        x = values @ weight + bias
        tanh = np.tanh(0.79788 * x * (1 + 0.044715 * x * x))
        values, slopes = 0.5 * x * (1 + tanh), None
        if norm:
            slopes = 0.5 * (1 + tanh + x * (1 - tanh * tanh) * (0.79788 + 0.10703 * x * x))
            values = values - values.mean(axis=1, keepdims=True)
            factor = 1 / np.sqrt(np.square(values).mean(axis=1, keepdims=True) + 1e-6)
            values, slopes = values * factor, slopes * factor
        kept.append((values, slopes))
    return values @ layers[-1][0] + layers[-1][1]


def _numpy_kernels(agent: GASAgent) -> dict[str, Any]:
    """Return stand-ins for `inference`'s two kernels, for a state with no encoded columns."""
    psi, actor = map(_in_numpy, (agent._model.tdr.network, agent._model.actor.network))

    def embed(states: np.ndarray, _: Any, scaling: np.ndarray, gain: float, *__: Any) -> Any:
        kept: list[Any] = []
        points = gain * _through(psi, (states - scaling[0]) * scaling[1], True, kept)
        return points, states, kept, True

    def act(inputs: np.ndarray, kept: Any, directions: np.ndarray, _: Any, *scales: Any) -> Any:
        way = directions[:, :-1] @ psi[-1][0].T
        for (weight, _), (values, slopes) in zip(psi[-2::-1], kept[::-1], strict=True):
            along = (way * values).mean(axis=1, keepdims=True)
            way = ((way - way.mean(axis=1, keepdims=True) - along * values) * slopes) @ weight.T
        way = way * scales[0][2]
        way *= 3 * np.linalg.norm(directions[:, :-1]) / np.linalg.norm(way)
        features = np.hstack([(inputs - scales[1][0]) * scales[1][1], directions, way])
        return _through(actor, features, False, [])

    return {"_embed": embed, "_act": act}


def kernels(options: Options) -> Result:
    jit.wait_for_compiler()
    data = synthetic.dataset(options.size(200_000, 4000))
    config = GASConfig(effort=0.002 if options.small else 1)
    seconds: dict[str, list[float]] = {}

    def measure(name: str, call: Any, arguments: Any) -> None:
        seconds.setdefault(name, []).append(np.median(time_each(call, arguments)))

    def learn(_: Any) -> GASAgent:
        return GASAgent(data, config, seed=100, device="cpu").learn()

    GASAgent(data, GASConfig(effort=0.002), seed=100, device="cpu").learn()
    agent = synthetic.with_stretched_psi(data, synthetic.DEFAULT, options.size(5000, 300)).learn()
    walk, goal = data.observations[: synthetic.EPISODE_ROWS], data.observations[-1]
    measure("fused", learn, [None])
    with patch.object(fused, "suits", lambda _: False):
        measure("unfused", learn, [None])
    for _ in range(options.size(_ROUNDS, 1)):
        measure("compiled", Episode(agent, goal), walk)
        with patch.multiple(inference, **_numpy_kernels(agent)):
            measure("numpy", Episode(agent, goal), walk)
        with patch.object(StackedMLP, "is_plain", False):
            agent._adopt(agent._model)
            measure("torch", Episode(agent, goal), walk)
        agent._adopt(agent._model)
    least = {name: min(each) for name, each in seconds.items()}
    ratios = [
        ratio("learn: torch's layers / fused", least["unfused"], least["fused"], "s", at_least=1.3)
    ]
    for name in ("numpy", "torch"):
        times = 1e6 * least[name], 1e6 * least["compiled"]
        ratios.append(ratio(f"predict: {name} / compiled", *times, "µs", at_least=1.3))
    return {"ratios": ratios, "precision": agent.config.precision}
