"""Human demonstrations, and noisy scripts for Fetch.

`GAS_HUMAN_DATA` names a folder with Diffusion Policy's `pusht_human.zarr.zip` (Chi et al., 2023,
MIT) and Minari's `minari/D4RL/door/human-v2` (Rajeswaran et al., 2018, Apache-2.0).
"""

import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np

from benchmarks import datasets
from benchmarks.measure import Result, score, trained
from benchmarks.worlds import Step
from gas_gym import Dataset, collect, evaluate, load_dataset, make_env

PUSH_T = "gym_pusht:gym_pusht/PushT-v0"
EPISODES = 100
EPISODES_PER_TASK = 10
_DOOR_EPISODES = 50
_HINGE, _OPEN = 28, 1.5


def human_data() -> Path:
    return Path(os.environ.get("GAS_HUMAN_DATA", datasets.WORK / "human"))


def push_t_data() -> Dataset:
    path = human_data() / "pusht_human.zarr.zip"
    return load_dataset(path, observation="state", achieved_goal=[2, 3, 4])


class PushT(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Push-T with a goal drawn from `poses`. An episode's score is its best reward."""

    def __init__(self, poses: np.ndarray, scores: list[float], seen: str = "state") -> None:
        super().__init__(gymnasium.make(PUSH_T, obs_type=seen))
        self.poses, self.scores, self.best = poses, scores, 0.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed)
        goal = self.unwrapped.goal_pose = self.np_random.choice(self.poses)
        self.best = 0.0
        return observation, info | {"goal": goal}

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.best = max(self.best, float(reward))
        if terminated or truncated:
            self.scores.append(self.best)
        return observation, reward, terminated, truncated, info


def push_t(seed: int) -> Result:
    agent, result = trained("push-t", push_t_data(), seed)
    scores, goal = list[float](), np.array([[256, 256, np.pi / 4]])
    result |= score(evaluate(agent, partial(PushT, goal, scores), EPISODES, seed))
    return result | {"scores": np.round(scores, 3).tolist(), "note": f"score {np.mean(scores):.3f}"}


def clocked(agent: Any, env: Any, episodes: int, seed: int) -> Result:
    """Evaluate in one env, and keep the median, 99th percentile and longest of `predict`'s time."""
    seconds = []

    def predict(*arguments: Any, **options: Any) -> Any:
        start = time.thread_time()
        answer = agent.predict(*arguments, **options)
        seconds.append(time.thread_time() - start)
        return answer

    result = score(evaluate(SimpleNamespace(predict=predict), env, episodes, seed))
    return result | {"predict_ms": (1e3 * np.quantile(seconds, [0.5, 0.99, 1])).round(1).tolist()}


def door(seed: int) -> Result:
    data = load_dataset(human_data() / "minari/D4RL/door/human-v2", achieved_goal=[_HINGE])
    agent, result = trained("door", data, seed)
    make = partial(make_env, "AdroitHandDoor-v1", goal_fn=lambda *_: np.array([_OPEN]))
    evaluation = evaluate(agent, make, _DOOR_EPISODES, seed)
    opened = sum(episode.reached for episode in evaluation.episodes)
    return result | score(evaluation) | {"successes": opened}


def _picking(seen: dict[str, np.ndarray]) -> np.ndarray:
    """Hover over the block, go down, close the fingers, and carry it."""
    to_block, is_shut = seen["observation"][6:9], seen["observation"][9:11].sum() < 0.055
    is_around = np.linalg.norm(to_block) < 0.025
    if is_around and is_shut:
        way = seen["desired_goal"] - seen["achieved_goal"]
    else:
        hovers = not is_around and np.linalg.norm(to_block[:2]) > 0.02
        way = to_block + np.array([0, 0, 0.06 * hovers])
    return np.append(12 * way, -1 if is_around else 1)


def _pushing(seen: dict[str, np.ndarray]) -> np.ndarray:
    """Go over the block to its far side from the goal, drop, and push along the line."""
    hand = seen["observation"][:3] - seen["achieved_goal"]
    to_goal = complex(*(seen["desired_goal"] - seen["achieved_goal"])[:2])
    if abs(to_goal) < 0.02:
        return np.zeros(4)
    # In the line's own frame, the goal lies along the real axis.
    heading = to_goal / abs(to_goal)
    place, height = complex(*hand[:2]) / heading, hand[2]
    if place.real < -0.02 and abs(place.imag) < 0.025 and height < 0.025:
        move, lift = min(0.6, 0.15 + 5 * abs(to_goal)) - 15j * place.imag, 0.0
    else:
        is_far = abs(place + 0.07) > 0.025
        would_bump = is_far and height < 0.04 and place.real > -0.045
        move, lift = 0 if would_bump else -15 * (place + 0.07), 0.065 * is_far
    return np.array([(move * heading).real, (move * heading).imag, 15 * (lift - height), 0])


SCRIPTS: dict[str, Callable[[Any], np.ndarray]] = {
    "FetchPush-v4": _pushing,
    "FetchPickAndPlace-v4": _picking,
}


def fetch(env: str, seed: int) -> Result:
    """Learn from 20,000 rows of the script, with noise of 0.2 on its actions."""
    random = np.random.default_rng(0)

    def noisy(seen: Any) -> np.ndarray:
        return np.float32(random.normal(SCRIPTS[env](seen).clip(-1, 1), 0.2).clip(-1, 1))

    data = datasets.kept(env, lambda: collect(make_env(env), noisy, 20_000))
    agent, result = trained(env, data, seed)
    return result | score(evaluate(agent, env, EPISODES, seed))


def play(name: str, seed: int) -> Result:
    agent, result = trained(name, datasets.ogbench(name), seed)
    return result | clocked(agent, make_env(name), EPISODES_PER_TASK, seed)
