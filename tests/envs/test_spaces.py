"""Keys, goals and actions that differ from the usual."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TransformAction, TransformObservation
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from gas_gym import (
    GASAgent,
    GASError,
    GASPlannerWrapper,
    GASPolicy,
    GASVectorPlannerWrapper,
    GASWarning,
    collect,
    evaluate,
    make_env,
)
from tests.rooms import INSTANT, QUICK, UNHEALTHY, room

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def renamed(env, **names):
    """Give each new name the entry of an old one."""

    def rename(entries):
        return {new: entries[old] for new, old in names.items()}

    return TransformObservation(env, rename, spaces.Dict(rename(env.observation_space)))


def with_a_direction(**options):
    names = {"direction": "observation", "desired_goal": "desired_goal"}
    return renamed(room(**options), **names)


@pytest.fixture(scope="module")
def directed():
    return GASAgent(collect(with_a_direction(), steps=500), INSTANT, seed=0).learn()


@pytest.mark.parametrize(("given", "key"), [(None, "direction_"), ("way", "way")])
def test_a_state_may_have_its_own_direction(directed, given, key):
    raw = with_a_direction().reset(seed=0)[0]
    wanted = directed.predict(raw, deterministic=True)[0]
    env = GASPlannerWrapper(with_a_direction(), directed.planner, direction_key=given)
    steered = env.reset(seed=0)[0]
    assert set(steered) == {"direction", key} and steered in env.observation_space
    np.testing.assert_array_equal(steered["direction"], raw["direction"])
    policy = directed.policy
    for model in (directed, policy):
        np.testing.assert_array_equal(model.predict(steered, deterministic=True)[0], wanted)
    batch = GASVectorPlannerWrapper(
        SyncVectorEnv([with_a_direction]), directed.planner, direction_key=given
    ).reset(seed=0)[0]
    np.testing.assert_array_equal(policy.predict(batch, deterministic=True)[0], [wanted])
    fresh = GASPolicy(env.observation_space, env.action_space, direction_key=given)
    tensors = fresh.to(policy.device).obs_to_tensor(steered)[0]
    np.testing.assert_allclose(policy(tensors, True).detach().cpu(), [wanted], atol=1e-5)
    assert evaluate(policy, env, 1).episodes == evaluate(directed, with_a_direction(), 1).episodes


def test_a_direction_needs_a_name_of_its_own(directed):
    with pytest.raises(GASError, match="direction_key must"):
        GASPlannerWrapper(with_a_direction(), directed.planner, direction_key="direction")
    with pytest.raises(GASError, match="no goal"):
        directed.predict({"direction": np.ones(2)})


def test_a_goal_under_another_key_fails_before_training(scraps):
    env = room("named", steps=10)
    with pytest.raises(GASError, match="goal_key='target'"):
        GASAgent(collect(env, steps=50), env=env)
    GASAgent(collect(env, steps=50, goal_key="target"), env=env)
    with pytest.warns(GASWarning, match="gives no goal"):
        GASAgent(scraps, env=renamed(room(), observation="observation"))
    with pytest.raises(GASError, match="EvalCallback's env has no goal"):
        GASAgent(scraps).learn(callback=EvalCallback(room("hidden")))


@pytest.mark.filterwarnings("error")
def test_goals_from_elsewhere_are_enough(scraps):
    def in_info():
        space = spaces.Dict(observation=room("info").observation_space)
        return TransformObservation(room("info"), lambda point: {"observation": point}, space)

    from_function = make_env("Room-v0", style="hidden", goal_fn=lambda point, info: point + 1)
    for env in (in_info(), VecMonitor(DummyVecEnv([in_info])), from_function):
        GASAgent(scraps, env=env)


@pytest.mark.parametrize(
    ("space", "move"),
    [
        (spaces.MultiDiscrete([3, 5], np.int32, start=[-1, 2]), lambda a: [a[0], a[1] / 2 - 2]),
        (spaces.MultiBinary([2, 2]), lambda pressed: pressed[0] - pressed[1]),
    ],
    ids=["discrete", "binary"],
)
def test_several_choices_at_once(space, move, tmp_path):
    def make(**options):
        def checked(action):
            assert action in space and action.dtype == space.dtype
            return np.float32(move(action))

        return TransformAction(room(**options), checked, space)

    data = collect(make(steps=20, terminate=False), steps=4000, seed=0)
    config = QUICK.replace(tdr_steps=400, policy_steps=200, batch_size=128)
    GASAgent(data, config, seed=0).learn().save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas", env=make())
    assert agent.policy.action_space == space
    assert evaluate(agent, make, 20).success_rate >= 0.8
    env = GASPlannerWrapper(make(), agent.planner)
    steered = env.reset(seed=0)[0]
    for policy in (agent.policy, GASPolicy(env.observation_space, space)):
        action = policy.predict(steered, deterministic=True)[0]
        np.testing.assert_array_equal(
            policy(policy.obs_to_tensor(steered)[0], True).cpu(), [action]
        )
        assert policy.predict(steered)[0] in space
    with pytest.raises(GASError, match="takes actions"):
        evaluate(agent, room(action_space=spaces.MultiDiscrete([2, 2])))


def test_the_export_takes_a_states_own_direction_and_gives_several_choices(tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    space = spaces.MultiDiscrete([3, 3], start=[-1, -1])
    env = TransformAction(with_a_direction(), np.float32, space)
    agent = GASAgent(collect(env, steps=500, seed=0), INSTANT, seed=0).learn()
    assert not gaps(agent, exported(agent, tmp_path), env, 5)[0].any()


def test_her_trains_or_says_what_it_lacks():
    def learn(env):
        options = {"buffer_size": 100, "learning_starts": 8, "batch_size": 8}
        options["policy_kwargs"] = {"net_arch": [8]}
        SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **options).learn(12)

    with pytest.raises(GASError, match="her=True"):
        learn(make_env("pointmaze-medium-v0", max_episode_steps=5))
    learn(env := make_env("pointmaze-medium-v0", max_episode_steps=5, her=True))
    for offset, wanted in ((0.3, 1), (1.5, 0)):
        env.unwrapped.set_xy(env.reset(seed=0)[0]["desired_goal"] + offset)
        seen, reward, *_, info = env.step(np.zeros(2))
        assert env.compute_reward(seen["achieved_goal"], seen["desired_goal"], info) == wanted
        assert reward == wanted
    with pytest.raises(GASError, match="wrapper of your own"):
        make_env("Room-v0", her=True)


def test_a_vector_env_is_followed_in_its_own_autoreset_mode(agent):
    inner = SyncVectorEnv([lambda: room(steps=1)], autoreset_mode=AutoresetMode.SAME_STEP)
    # What making another one does, up to Gymnasium 1.3.
    inner.metadata = inner.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    env = GASVectorPlannerWrapper(gymnasium.vector.VectorWrapper(inner), agent.planner)
    env.reset(seed=0)
    assert "direction" in env.step(np.zeros((1, 2), np.float32))[-1]["final_obs"][0]
