from typing import ClassVar

import gymnasium
import gymnasium_robotics
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO

from gas_gym.errors import GASValueError
from gas_gym.recording.collect import collect

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")
gymnasium.register_envs(gymnasium_robotics)


class Line(gymnasium.Env):
    """Moves by its action for five steps, and hands out the same buffers every time."""

    observation_space: ClassVar = spaces.Dict(
        agent=spaces.Box(-np.inf, np.inf, (1,)), target=spaces.Box(0, 1, (1,))
    )
    action_space: ClassVar = spaces.Box(0, 100, (1,), np.int32)

    def __init__(self):
        self.observation = {"agent": np.zeros(1, "f"), "target": np.ones(1, "f")}
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        self.observation["agent"][:] = 0
        return self.observation, {}

    def step(self, action):
        self.observation["agent"] += action
        self.steps += 1
        return self.observation, 0.0, self.steps % 5 == 0, False, {}


@pytest.mark.parametrize(("steps", "ends"), [(1, [2]), (10, [6, 12]), (12, [6, 12, 15])])
def test_records_exactly_the_steps_asked_for(steps, ends):
    env = Line()
    data = collect(env, steps=steps)
    assert (data.n_transitions, env.steps, data.n_skipped) == (steps, steps, 0)
    assert data.episode_ends.tolist() == ends


def test_copies_observations_and_keeps_the_space_and_keys():
    data = collect(Line(), lambda observation: 70, 6, goal_key="target", achieved_key="agent")
    assert data.achieved_goals.ravel().tolist() == [0, 70, 140, 210, 280, 350, 0, 70]
    assert data.actions.ravel().tolist() == [70] * 5 + [0, 70, 0]
    assert (list(data.observations), data.goal_key) == (["agent"], "target")
    assert data.action_space == Line.action_space


def test_a_seed_gives_one_dataset_and_leaves_the_envs_sampler_alone():
    env = gymnasium.make("CartPole-v1")
    env.action_space.seed(0)
    before = env.action_space.np_random.bit_generator.state
    data = collect(env, steps=100, seed=3)
    assert env.action_space.np_random.bit_generator.state == before
    assert data == collect("CartPole-v1", steps=100, seed=3) != collect(env, steps=100, seed=4)
    assert data.actions.dtype == np.int64
    assert len(np.unique(data.observations[data.episode_ends[:-1]], axis=0)) == data.n_episodes - 1


def test_an_sb3_model():
    model = PPO("MlpPolicy", "FrozenLake-v1", device="cpu")
    assert collect("FrozenLake-v1", model, steps=20).n_transitions == 20


def test_predict_gets_its_state_back_until_the_episode_ends():
    class Counter:
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            assert episode_start[0] == (state is None)
            return (state or 0) + 1, (state or 0) + 1

    assert collect(Line(), Counter(), steps=7).actions.ravel().tolist() == [
        1,
        2,
        3,
        4,
        5,
        0,
        1,
        2,
        0,
    ]


def test_robotics_mazes():
    point = collect("PointMaze_UMaze-v3", steps=5)
    np.testing.assert_array_equal(point.achieved_goals, point.observations[:, :2])
    assert list(collect("AntMaze_UMaze-v5", steps=5).observations) == [
        "achieved_goal",
        "observation",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "at least 1"),
        ({"seed": -1}, "seed"),
        ({"policy": "random"}, "policy must be"),
        ({"policy": lambda observation: [1, 2]}, "does not fit"),
        ({"policy": lambda observation: np.nan}, "outside"),
        ({"goal_key": "goal"}, r"'goal'.*\['agent', 'target'\]"),
        ({"achieved_key": "robot"}, r"'robot'.*\['agent', 'target'\]"),
        ({"env": "Blackjack-v1"}, "arrays or a Dict"),
        ({"env": gymnasium.make_vec("CartPole-v1")}, "one Gymnasium env"),
    ],
)
def test_bad_input_is_refused_before_the_long_part(arguments, message):
    env = Line()
    with pytest.raises(GASValueError, match=message):
        collect(**{"env": env, "steps": 50} | arguments)
    assert env.steps <= 1
