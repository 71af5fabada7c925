"""The whole path on OGBench's own envs, at a small size."""

import io
import re
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import pytest
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from gas_gym import GASAgent, GASError, cli, evaluate, make_env
from gas_gym.recording.simulation.recipes import RECIPES


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    arguments = ["demo", "--out", folder, "--maze", "medium", "--episodes", "2", "--effort", "0.2"]
    name, output = "pointmaze-medium-stitch", io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(output):
        patch.setitem(RECIPES, name, replace(RECIPES[name], episodes=2000))
        cli.app(list(map(str, arguments)), standalone_mode=False)
    return folder, output.getvalue()


def test_the_demo_solves_its_maze_and_draws_it(demo):
    folder, output = demo
    assert float(re.search(r"Success rate: ([\d.]+)%", output.splitlines()[-1])[1]) >= 90
    assert (folder / "routes.png").read_bytes().startswith(b"\x89PNG")


def test_evaluate_policy_with_one_env_and_with_four_tasks(demo):
    agent = GASAgent.load(demo[0] / "maze.gas")
    assert evaluate_policy(agent, Monitor(make_env("pointmaze-medium-v0", task_id=3)), 2)[0] == 1
    envs = DummyVecEnv(
        [lambda task=task: Monitor(make_env("pointmaze-medium-v0", task)) for task in range(1, 5)]
    )
    assert evaluate_policy(agent, envs, 4)[0] == 1


def test_evaluate_runs_every_task_unless_one_is_held(demo):
    agent = GASAgent.load(demo[0] / "maze.gas")
    assert list(evaluate(agent, "pointmaze-medium-stitch-v0", 1).tasks) == [1, 2, 3, 4, 5]
    assert list(evaluate(agent, Monitor(make_env("pointmaze-medium-v0", 3)), 1).tasks) == [3]


@pytest.mark.parametrize("name", ["pointmaze-teleport-stitch-v0", "antmaze-medium-navigate"])
def test_make_env_is_reproducible_and_leaves_numpy_alone(name):
    before = np.random.get_state()[1].copy()  # noqa: NPY002
    first, second = make_env(name), make_env(name)
    np.testing.assert_equal(first.reset(seed=5)[0], second.reset(seed=5)[0])
    np.testing.assert_equal(first.reset()[0], second.reset()[0])
    assert (first.reset(seed=6)[0]["desired_goal"] != second.reset(seed=5)[0]["desired_goal"]).any()
    observation, _, _, _, info = first.step(first.action_space.sample())
    assert observation in first.observation_space and info["is_success"] is False
    assert (before == np.random.get_state()[1]).all()  # noqa: NPY002


def test_make_env_holds_its_task_across_resets():
    env = make_env("pointmaze-giant-v0", task_id=2)
    goals = np.array([env.reset()[0]["desired_goal"] for _ in range(6)])
    assert np.ptp(goals, axis=0).max() <= 2
    with pytest.raises(GASError, match="Choose from 1 to 5"):
        make_env("pointmaze-giant-v0", task_id=0)
