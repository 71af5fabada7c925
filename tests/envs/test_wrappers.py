import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from gas_gym import (
    GASAgent,
    GASError,
    GASPlannerWrapper,
    GASVectorPlannerWrapper,
    collect,
    evaluate,
    make_env,
)
from tests.rooms import INSTANT, UNHEALTHY, across, room

CORNERS = [(2, 1), (10, 1), (11, 11), (1, 11)]


def corner_envs(style):
    return [partial(room, style, start=(6, 10), goal=goal) for goal in CORNERS]


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("from_file", [False, True])
@pytest.mark.parametrize("style", ["dict", "info"])
def test_check_env_passes(agent, agent_file, style, from_file):
    env = GASPlannerWrapper(room(style), agent_file if from_file else agent.planner)
    check_env(env, skip_render_check=True)
    assert set(env.observation_space) == {"observation", "direction"}
    if from_file:
        assert agent_file.name in env.spec.to_json()
    else:
        assert copy.deepcopy(env).planner is agent.planner


@pytest.mark.parametrize("style", ["dict", "info", "hidden"])
def test_the_policy_alone_follows_the_wrapper(agent, style):
    inner = across(style)
    goal_fn = (lambda observation, info: inner.unwrapped.goal) if style == "hidden" else None
    env = GASPlannerWrapper(inner, agent.planner, reward="direction", goal_fn=goal_fn)
    observation, info = env.reset(seed=0)
    planned, rewards, done = info["steps_left"], [], False
    while not done:
        assert np.linalg.norm(observation["direction"]) == pytest.approx(1, abs=1e-5)
        assert info["reachable"] and not info["off_graph"] and info["subgoal"].shape == (2,)
        action, _ = agent.policy.predict(observation, deterministic=True)
        direct, _ = agent.predict(observation["observation"], None, None, True, goal=[10, 1])
        np.testing.assert_array_equal(action, direct)
        np.testing.assert_array_equal(action, agent.predict(observation, deterministic=True)[0])
        observation, reward, arrived, truncated, info = env.step(action)
        rewards.append(reward)
        done = arrived or truncated
    assert arrived and info["steps_left"] < 2
    assert planned == pytest.approx(len(rewards), rel=0.3) and 0.7 < np.mean(rewards) < 1.7


def test_going_against_the_direction_costs(agent):
    env = GASPlannerWrapper(room(start=(2, 4), goal=(10, 1)), agent.planner, reward="direction")
    env.reset()
    assert env.step(np.float32([0, -1]))[1] < 0
    plain = GASPlannerWrapper(across(), agent.planner)
    plain.reset()
    assert plain.step(np.float32([0, 1]))[1] == 0


def test_the_wrapper_follows_a_goal_that_moves(agent):
    env = GASPlannerWrapper(room(start=(6, 10), goal=(1, 10)), agent.planner)
    before, _ = env.reset()
    env.unwrapped.goal = np.array([11.0, 10.0])
    after = env.step(np.zeros(2, np.float32))[0]
    assert agent.predict(before)[0][0] < 0 < agent.predict(after)[0][0]


@pytest.mark.filterwarnings(UNHEALTHY)
def test_named_keys_work_once_they_are_named():
    unnamed = GASAgent(collect(room("named"), steps=500), INSTANT, seed=0).learn()
    with pytest.raises(GASError, match=r"\['agent', 'target'\].*desired_goal.*goal_key"):
        GASPlannerWrapper(room("named"), unnamed.planner).reset()
    with pytest.raises(GASError, match=r"desired_goal.*\['agent', 'target'\].*goal_key"):
        unnamed.predict(room("named").reset()[0])
    with pytest.raises(GASError, match="learned 'target' as part of the state"):
        GASPlannerWrapper(room("named"), unnamed.planner, goal_key="target")

    named = GASAgent(collect(room("named"), steps=500, goal_key="target"), INSTANT, seed=0).learn()
    observation, _ = room("named").reset(seed=0)
    steered, _ = GASPlannerWrapper(room("named"), named.planner).reset(seed=0)
    made, _ = make_env("Room-v0", style="named", goal_key="target").reset(seed=0)
    assert set(steered) == {"agent", "direction"} and set(made) == {"agent", "desired_goal"}
    actions = [named.predict(each, deterministic=True)[0] for each in (observation, steered, made)]
    assert (actions[0] == actions[1]).all() and (actions[0] == actions[2]).all()
    assert len(evaluate(named, room("named"), episodes=2).episodes) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: GASPlannerWrapper(gymnasium.make("CartPole-v1"), p), r"\(4,\).*\(2,\)"),
        (lambda p: GASPlannerWrapper(room(), p, reward="dense"), "reward must be"),
        (lambda p: GASPlannerWrapper(room(), object()), "agent.planner"),
        (lambda p: GASPlannerWrapper(room("hidden"), p).reset(), "gives no goal"),
        (lambda p: GASPlannerWrapper(SyncVectorEnv([room]), p), "GASVectorPlannerWrapper"),
        (lambda p: GASVectorPlannerWrapper(room(), p), "GASPlannerWrapper"),
    ],
)
def test_misuse_is_explained(agent, make, message):
    with pytest.raises(GASError, match=message):
        make(agent.planner)


@pytest.mark.parametrize("style", ["dict", "info"])
@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_the_vector_wrapper_equals_wrapping_each_env(agent, mode, style):
    def wrapped():
        return GASPlannerWrapper(room(style), agent.planner, reward="direction")

    inner = SyncVectorEnv([partial(room, style)] * 3, autoreset_mode=mode)
    ours = GASVectorPlannerWrapper(inner, agent.planner, reward="direction")
    reference = SyncVectorEnv([wrapped] * 3, autoreset_mode=mode)
    observations, expected = ours.reset(seed=0)[0], reference.reset(seed=0)[0]
    arrivals = np.zeros(3)
    for _ in range(70):
        assert observations in ours.observation_space
        np.testing.assert_equal(observations, expected)
        actions, _ = agent.policy.predict(observations, deterministic=True)
        observations, rewards, terminated, truncated, infos = ours.step(actions)
        expected, expected_rewards, _, _, expected_infos = reference.step(actions)
        np.testing.assert_equal(rewards, expected_rewards)
        np.testing.assert_equal(
            *(list(each.pop("final_obs", [])) for each in (infos, expected_infos))
        )
        np.testing.assert_equal(infos, expected_infos)
        arrivals += terminated
        if mode == AutoresetMode.DISABLED and (ended := terminated | truncated).any():
            observations, _ = ours.reset(options={"reset_mask": ended})
            expected, _ = reference.reset(options={"reset_mask": ended})
    assert (arrivals >= 2).all()


@pytest.mark.parametrize(
    ("vec_env", "steered"), [(DummyVecEnv, False), (DummyVecEnv, True), (SubprocVecEnv, True)]
)
def test_each_sb3_sub_env_follows_its_own_goal(agent, vec_env, steered):
    planner = agent.planner

    def make(factory):
        return Monitor(GASPlannerWrapper(factory(), planner) if steered else factory())

    factories = corner_envs("dict")[: 2 if vec_env is SubprocVecEnv else 4]
    envs = vec_env([partial(make, factory) for factory in factories])
    _, lengths = evaluate_policy(
        agent.policy if steered else agent, envs, 2 * envs.num_envs, return_episode_rewards=True
    )
    envs.close()
    assert len(lengths) == 2 * envs.num_envs and max(lengths) < 25
