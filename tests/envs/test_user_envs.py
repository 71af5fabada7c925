"""Odd but plausible envs and logs."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformObservation
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from gas_gym import (
    Dataset,
    GASAgent,
    GASError,
    GASPlannerWrapper,
    GASWarning,
    collect,
    evaluate,
    make_env,
)
from tests.rooms import GOAL, INSTANT, QUICK, UNHEALTHY, room

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


class Line(gymnasium.Env):
    """Twelve cells in a row, observed as a Discrete or as a Box of one integer."""

    def __init__(self, boxed=False):
        self.shape = (1,) if boxed else ()
        cell = spaces.Box(0, 11, (1,), np.int64) if boxed else spaces.Discrete(12)
        self.observation_space = spaces.Dict(observation=cell, desired_goal=cell)
        self.action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.goal = self.np_random.choice(12, 2, replace=False)
        return self.observe(), {}

    def step(self, action):
        assert np.shape(action) == ()
        self.cell = np.clip(self.cell + 2 * action - 1, 0, 11)
        arrived = bool(self.cell == self.goal)
        return self.observe(), float(arrived), arrived, False, {"is_success": arrived}

    def observe(self):
        cell, goal = (np.reshape(value, self.shape)[()] for value in (self.cell, self.goal))
        return {"observation": cell, "desired_goal": goal}


gymnasium.register("Line-v0", Line, max_episode_steps=11)


def test_a_state_of_one_whole_number():
    agent = GASAgent(
        collect("Line-v0", steps=3000), QUICK.replace(tdr_steps=300, policy_steps=200), seed=0
    ).learn()
    assert evaluate(agent, "Line-v0", episodes=30).success_rate == 1
    for boxed in (False, True):
        env = gymnasium.make("Line-v0", boxed=boxed)
        env.step(agent.predict(env.reset(seed=0)[0])[0])
        assert evaluate_policy(agent, Monitor(env), 5)[0] == 1
        assert (
            evaluate_policy(agent.policy, Monitor(GASPlannerWrapper(env, agent.planner)), 5)[0] == 1
        )


def test_nested_dict_observations():
    inner = room()
    point = inner.observation_space["observation"]
    env = TransformObservation(
        inner,
        lambda o: {"robot": {"position": o["observation"]}, "desired_goal": o["desired_goal"]},
        spaces.Dict(robot=spaces.Dict(position=point), desired_goal=point),
    )
    agent = GASAgent(collect(env, steps=500), INSTANT, env=env, seed=0).learn()
    assert agent.predict(env.reset()[0])[0] in env.action_space
    assert set(GASPlannerWrapper(env, agent.planner).reset()[0]) == {"robot/position", "direction"}


def test_two_rows_are_enough_to_run():
    agent = GASAgent(
        Dataset([[0.0, 0], [1, 1]], [[1.0], [0]], [2]), INSTANT.replace(horizon=None, alpha=None)
    )
    assert agent.learn().predict([0, 0], goal=[1, 1])[0].tolist() == [1]


def test_a_goal_off_a_constant_input_is_far(scraps):
    flat = Dataset(
        np.pad(scraps.observations, ((0, 0), (0, 1))), scraps.actions, scraps.episode_ends
    )
    planner = GASAgent(flat, INSTANT, seed=0).learn_tdr().build_graph().planner
    assert planner.plan([2, 2, 0], [2, 2, 0]).reachable
    assert "far" in planner.plan([2, 2, 0], [2, 2, 5]).problem


def test_actions_in_other_units_than_the_envs_are_caught(agent, agent_file, scraps):
    percent = Dataset(scraps.observations, 50 + 50 * scraps.actions, scraps.episode_ends)
    with pytest.raises(GASError, match="do not fit the action space"):
        GASAgent(percent, env=room())
    with pytest.raises(GASError, match="takes actions"):
        evaluate(agent, room(action_space=spaces.Box(10, 100, (2,))))
    with pytest.warns(GASWarning, match="past the env's"):
        GASAgent.load(agent_file, env=room(action_space=spaces.Box(0, 100, (2,))))


def test_goals_that_could_never_work_fail_before_training(scraps):
    states, ends = scraps.observations, scraps.episode_ends
    with pytest.raises(GASError, match="achieved_goal="):
        GASAgent(Dataset(states[:, :1], scraps.actions, ends), env=room("partial"))


def test_an_env_that_never_says_success_warns(agent):
    class Silent(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {}

    with pytest.warns(GASWarning, match="neither 'is_success' nor 'success'"):
        evaluate(agent, TimeLimit(Silent(room(terminate=False)), 3), episodes=1)


@pytest.mark.parametrize("goal", ["the kitchen", {"place": GOAL, "name": "the kitchen"}])
def test_a_goal_that_holds_text_gets_a_clear_error(agent, goal):
    for call in (make_env, lambda env, **options: evaluate(agent, env, 1, **options)):
        with pytest.raises(GASError, match=r"'the kitchen'.*numbers"):
            call("Room-v0", goal_fn=lambda *_: goal)
