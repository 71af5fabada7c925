"""SB3's PPO on pointmaze-large: through the wrapper, and on the bare env with the same budget."""

from typing import Any

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from benchmarks import datasets
from benchmarks.measure import Result, agent_path, score, timed, trained
from gas_gym import GASPlannerWrapper, evaluate, make_env

DATA = "pointmaze-large-stitch"
STEPS = 120_000


class _Normalised:
    """A PPO model together with its input scaling."""

    def __init__(self, model: PPO, scaling: VecNormalize) -> None:
        self.model, self.scaling = model, scaling

    def predict(self, observation: Any, **options: Any) -> Any:
        return self.model.predict(self.scaling.normalize_obs(observation), **options)


def ppo(steered: bool, seed: int) -> Result:
    result, planner = {}, agent_path(DATA, seed)
    if steered:
        result["planner_seconds"] = trained(DATA, datasets.ogbench(DATA), seed)[1]["seconds"]

    def make() -> Any:
        env = make_env(DATA)
        return GASPlannerWrapper(env, planner, reward="direction") if steered else env

    envs = VecNormalize(DummyVecEnv([make] * 8), gamma=0.8)
    model = PPO(
        "MultiInputPolicy",
        envs,
        n_steps=256,
        batch_size=256,
        learning_rate=1e-3,
        gamma=0.8,
        seed=seed,
    )
    with timed(result):
        model.learn(STEPS)
    return result | score(evaluate(_Normalised(model, envs), make(), 20, seed))
