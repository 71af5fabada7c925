"""The rows for objects from pixels, and how well the true places can be told from the columns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from benchmarks import datasets, manipulation
from benchmarks.measure import Result, trained
from benchmarks.things.tabletop import Tabletop
from gas_gym import Dataset, GASAgent, make_env
from gas_gym.recording.simulation.recipes import RECIPES
from gas_gym.recording.simulation.simulator import Chunk, Simulator

SEEDS = 21, 22
EPISODES, PLAYED, HELD_OUT = 100, 200, 20
DEMONSTRATIONS = 206
TABLES: dict[str, Callable[[], Tabletop]] = {
    "two-blocks": partial(Tabletop, 2),
    "three-blocks-textured": partial(Tabletop, 3, textured=True),
    "three-blocks-lamp-noise": partial(Tabletop, 3, textured=True, lamp=True, noise=3),
}
# Where a state has the hand and the objects, and how many centimetres a unit of each is.
_HAND, _CUBE = {"hand": ([12, 13, 14], 10)}, {"cube": ([19, 20, 21], 10)}
TRUTHS = {
    "cube-single-play": _HAND | _CUBE,
    "puzzle-3x3-play": _HAND | {"buttons": (list(range(19, 55, 4)), 1)},
    "scene-play": _HAND
    | _CUBE
    | {"drawer": ([36], 100 / 18), "window": ([38], 100 / 15), "buttons": ([28, 32], 1)},
}


def fit_errors(agent: GASAgent, data: Dataset, truths: dict[str, np.ndarray]) -> Result:
    """Fit each truth by a quadratic in the columns, on new episodes. Hidden objects count too.

    Returns the median and the 95th percentile of each one's distance.
    """
    encoder, states = agent._model.encoder, []
    for frames, actions in zip(
        *(np.split(each, data.episode_ends[:-1]) for each in (data.observations, data.actions)),
        strict=True,
    ):
        history: Any = ()
        for frame, action in zip(frames, actions, strict=True):
            seen = encoder.observe(frame, history, not history)
            history = encoder.acted(seen.history, action)
            states.append(seen.states[0])
    columns = (states - np.mean(states, axis=0)) / (np.std(states, axis=0) + 1e-6)
    terms = np.pad(columns, [(0, 0), (0, 1)], constant_values=1)
    terms = (terms[:, :, None] * terms[:, None])[:, *np.triu_indices(terms.shape[1])]
    errors = {
        name: np.linalg.norm(terms @ np.linalg.lstsq(terms, each, 1e-6)[0] - each, axis=1)
        for name, each in truths.items()
    }
    return {
        "fit": {
            name: np.quantile(each, [0.5, 0.95]).round(2).tolist() for name, each in errors.items()
        }
    }


def _measured(agent: GASAgent, result: Result, env: Any, episodes: int, seed: int) -> Result:
    result |= manipulation.clocked(agent, env, episodes, seed)
    note = f"forecast {agent.forecast().success_rate}, predict {result['predict_ms']} ms"
    return result | {"forecast": agent.forecast().success_rate, "note": note}


def tabletop(name: str, seed: int) -> Result:
    """The errors of the fit are in pixels."""
    env = TABLES[name]()
    agent, result = trained(name, datasets.kept(name, lambda: env.play(PLAYED, seed)[0]), seed)
    data, truth = env.play(HELD_OUT, seed + 1)
    truths = {"block": 48 * truth[:, :2], "hand": 48 * truth[:, -2:]}
    return _measured(agent, result | fit_errors(agent, data, truths), env, EPISODES, seed)


def rendered(name: str, seed: int) -> Result:
    """The errors of the fit are in centimetres, on two episodes that a seed of their own gives."""
    agent, result = trained(f"visual-{name}", datasets.ogbench(f"visual-{name}"), seed)
    env, episodes = make_env(f"visual-{name}"), manipulation.EPISODES_PER_TASK
    recipe = RECIPES[name]
    seen, known = (
        Simulator(each).play(Chunk(seed, 1, 0, 2)).ravel()
        for each in (replace(recipe, env=f"visual-{recipe.env}"), recipe)
    )
    data = Dataset(seen["observations"], seen["actions"], [recipe.rows, 2 * recipe.rows])
    truths = {key: known["observations"][:, at] * unit for key, (at, unit) in TRUTHS[name].items()}
    return _measured(agent, result | fit_errors(agent, data, truths), env, episodes, seed)


def _drawn(env: Any, state: np.ndarray) -> np.ndarray:
    # Turning the block moves it about its centre of mass, so the angle is set first.
    env.agent.position, env.block.angle, env.block.position = [*state[:2]], state[4], [*state[2:4]]
    for body in (env.agent, env.block):
        env.space.reindex_shapes_for_body(body)
    return env.get_obs()


class _PushT(manipulation.PushT):
    """The goal is a photograph, with the pusher anywhere."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        pose = super().reset(seed=seed)[1]["goal"]
        goal = _drawn(self.unwrapped, np.append(self.np_random.uniform(50, 150, 2), pose))
        observation, info = super().reset(seed=seed)
        return observation, info | {"goal": goal}


def push_t(seed: int) -> Result:
    def redraw() -> Dataset:
        data, env = (
            manipulation.push_t_data(),
            gymnasium.make(manipulation.PUSH_T, obs_type="pixels"),
        )
        env.reset(seed=0)
        frames = [
            _drawn(env.unwrapped, state) for state in np.float64(data.observations[: ends[-1]])
        ]
        return Dataset(np.array(frames), data.actions[: ends[-1]], ends)

    scores, ends = list[float](), manipulation.push_t_data().episode_ends[:DEMONSTRATIONS]
    agent, result = trained("push-t-pixels", datasets.kept("push-t-pixels", redraw), seed)
    env = _PushT(np.array([[256, 256, np.pi / 4]]), scores, "pixels")
    result = _measured(agent, result, env, EPISODES, seed)
    return result | {
        "scores": np.round(scores, 3).tolist(),
        "note": f"score {np.mean(scores):.3f}, {result['note']}",
    }
