import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from gas_gym import GASAgent, GASConfig, GASError, GASWarning, collect, evaluate, load_dataset
from tests.rooms import INSTANT, QUICK, UNHEALTHY, across, act, free, room

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])


def test_it_reaches_a_goal_that_no_trajectory_reaches(agent, scraps):
    for episode in np.split(scraps.observations, scraps.episode_ends[:-1]):
        assert not all((np.linalg.norm(episode - end, axis=1) < 2).any() for end in (START, GOAL))
    assert evaluate(agent, across(), episodes=1).success_rate == 1
    assert evaluate(agent, room(), episodes=30).success_rate >= 0.95
    assert all(check.ok for check in agent.health)


def test_a_plan_goes_round_the_wall_through_real_observations(agent, scraps):
    plan = agent.planner.plan(START, GOAL)
    taken = evaluate(agent, across(), episodes=1).mean_length
    assert plan.reachable and plan.steps == pytest.approx(taken, rel=0.15)
    assert plan.waypoints[:, 1].max() >= 8
    assert all((scraps.observations == point).all(axis=1).any() for point in plan.waypoints)
    assert all(map(free, plan.waypoints))
    assert agent.planner.distance(START, GOAL) > 2 * agent.planner.distance(START, [2, 5])
    assert agent.planner.graph.is_directed() and agent.planner.graph.is_connected("weak")


def test_single_and_batched_predictions_agree(agent):
    starts, goals = np.random.default_rng(0).uniform(0, 4, (2, 5, 2))
    batch, _ = agent.predict({"observation": starts, "desired_goal": goals}, deterministic=True)
    for start, goal, expected in zip(starts, goals, batch, strict=True):
        action, _ = agent.predict(start, goal=goal, deterministic=True)
        assert action.shape == (2,) and action.dtype == np.float32
        np.testing.assert_allclose(action, expected, atol=1e-4)
    assert agent.predict(starts[:1], goal=GOAL)[0].shape == (1, 2)
    assert isinstance(agent.policy, BasePolicy)


@pytest.mark.parametrize("keep_state", [True, False])
def test_the_goal_may_change_within_an_episode(agent, keep_state):
    env, state = across(terminate=False, steps=200), None
    observation, _ = env.reset()
    for goal in (GOAL, START, np.array([11.0, 11.0])):
        for _ in range(45):
            action, state = agent.predict(observation, state if keep_state else None, goal=goal)
            observation = env.step(action)[0]
        assert np.linalg.norm(observation["observation"] - goal) < 1


def test_it_stays_at_a_start_that_is_the_goal(agent):
    plan = agent.planner.plan(START, START)
    assert plan.reachable and plan.steps < 0.1
    result = evaluate(agent, room(start=(2, 3), goal=(2, 3), terminate=False), episodes=1)
    assert result.success_rate == 1


def test_a_stalled_env_side_steps_and_the_others_do_not(agent):
    held, goals = np.array([[2.0, 2], [2, 2], GOAL]), np.array([GOAL] * 3)
    usual, state, departed = agent.predict(held, goal=goals, deterministic=True)[0], None, []
    for _ in range(6 * round(agent.config.horizon)):
        # The first env is stuck, the second is forever starting, and the third has arrived.
        actions, state = agent.predict(held, state, np.array([0, 1, 0]), True, goal=goals)
        departed.append((actions != usual).any(axis=1))
    assert np.any(departed, axis=0).tolist() == [True, False, False]
    assert not departed[0].any() and not departed[-1].any()


def test_far_goals_and_states_are_flagged(agent):
    far = np.array([300.0, -80.0])
    assert "goal is far" in agent.planner.plan(START, far).problem
    assert "observation is far" in agent.planner.plan(far, START).problem
    assert not agent.planner.plan(START, far).reachable
    with pytest.warns(GASWarning, match="far from all"):
        action, _ = agent.predict(START, goal=far)
    assert action in room().action_space


def test_noise_is_small_seeded_and_within_bounds(agent_file):
    first, second = (GASAgent.load(agent_file) for _ in range(2))
    starts = np.tile([2.0, 10.0], (200, 1))
    noisy = first.predict(starts, goal=GOAL)[0]
    np.testing.assert_array_equal(noisy, second.predict(starts, goal=GOAL)[0])
    assert 0 < np.abs(noisy - first.predict(starts, goal=GOAL, deterministic=True)[0]).max() < 0.3
    assert np.abs(noisy).max() <= 1


@pytest.mark.parametrize(
    ("observation", "goal", "message"),
    [
        (np.zeros(3), GOAL, r"shape \(3,\).*shape \(2,\)"),
        (np.array([np.nan, 0]), GOAL, "NaN"),
        (START, np.array([np.inf, 0]), "goal holds NaN"),
        (START, np.zeros(5), "goal has shape"),
        (START, None, "no goal"),
        ((START, {}), GOAL, "Unpack"),
        ({"position": START}, GOAL, r"\['position'\].*\['observation'\]"),
        (np.zeros((3, 2)), np.zeros((2, 2)), "2 goals for 3"),
        ("north", GOAL, "array of numbers"),
    ],
)
def test_bad_input_to_predict_names_its_cause(agent, observation, goal, message):
    with pytest.raises(GASError, match=message):
        agent.predict(observation, goal=goal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "Pendulum-v1"}, "action"),
        ({"env": room("named")}, "keys"),
        ({"env": "NoSuchEnv-v0"}, "Cannot make the env"),
        ({"device": "cuda:99"}, "not available"),
        ({"seed": -1}, "seed"),
        ({"config": {"horizon": 3}}, "GASConfig"),
    ],
)
def test_bad_arguments_fail_before_training(scraps, arguments, message):
    with pytest.raises(GASError, match=message):
        GASAgent(scraps, **arguments)


def test_stages_out_of_order_say_what_to_call(scraps, agent_file):
    fresh = GASAgent(scraps)
    with pytest.raises(GASError, match="learn_tdr"):
        fresh.build_graph()
    with pytest.raises(GASError, match="learn"):
        fresh.predict(START, goal=GOAL)
    with pytest.raises(GASError, match="dataset="):
        GASAgent.load(agent_file).build_graph()


@pytest.mark.filterwarnings(UNHEALTHY)
def test_a_seed_fixes_the_result_and_leaves_global_generators_alone(scraps):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()  # noqa: NPY002
    agents = [GASAgent(scraps, INSTANT, seed=seed, device="cpu").learn() for seed in (1, 1, 2)]
    first, same, other = (each.predict(START, goal=GOAL, deterministic=True)[0] for each in agents)
    assert (first == same).all() and (first != other).any()
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()  # noqa: NPY002


@pytest.mark.filterwarnings(UNHEALTHY)
def test_saving_between_stages_changes_nothing(scraps, tmp_path):
    GASAgent(scraps, INSTANT, seed=0, device="cpu").learn().save(tmp_path / "whole")
    GASAgent(scraps, INSTANT, seed=0).save(tmp_path / "staged")
    for stage in (GASAgent.learn_tdr, GASAgent.build_graph, GASAgent.learn_policy):
        stage(GASAgent.load(tmp_path / "staged", device="cpu", dataset=scraps)).save(
            tmp_path / "staged"
        )
    assert (tmp_path / "whole").read_bytes() == (tmp_path / "staged").read_bytes()


def test_a_loaded_agent_redoes_its_graph_on_the_saved_tdr(agent, agent_file, scraps):
    loaded = GASAgent.load(agent_file, device="cpu", dataset=scraps).build_graph(horizon=4)
    assert loaded.planner.graph.vcount() < agent.planner.graph.vcount()
    assert loaded.planner.distance(START, GOAL) == agent.planner.distance(START, GOAL)
    with pytest.raises(GASError, match="cannot change latent_size"):
        loaded.build_graph(latent_size=8)
    assert loaded.planner.plan(START, GOAL).reachable


@pytest.mark.filterwarnings(UNHEALTHY)
def test_the_papers_preset_runs_with_a_hand_over_that_lasts_the_episode(scraps):
    small = {"tdr_width": 32, "policy_width": 32, "critic_width": 32, "batch_size": 32}
    config = GASConfig.preset("paper/antmaze-giant-stitch", tdr_steps=20, policy_steps=20, **small)
    agent = GASAgent(scraps, config, seed=0).learn()
    derived = agent.summary()["derived"]
    assert derived == {
        "dynamics_steps": derived["dynamics_steps"],
        "learned_encoder": False,
        "things": False,
        "history": 0,
        "search": False,
        "chunk": 1,
        "odometry": False,
        "manoeuvres": False,
    }
    agent.build_graph(horizon=1)
    near, state = agent.predict(GOAL, goal=GOAL)
    assert state.handed_over.all() and near.shape == (2,)
    far = np.array([0.0, 12.0])
    assert not agent.predict(far, goal=GOAL)[1].handed_over.any()
    here = state._replace(points=agent.planner.embed(far[None]))
    assert agent.predict(far, here, goal=GOAL)[1].handed_over.all()
    assert not agent.predict(far, here, np.array([True]), goal=GOAL)[1].handed_over.any()
    assert not agent.predict(far, here, goal=GOAL + 0.01)[1].handed_over.any()
    assert not agent.predict(far, state, goal=GOAL)[1].handed_over.any()  # A jump in ψ.


@pytest.mark.filterwarnings(UNHEALTHY)
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int16])
def test_actions_near_70_of_100_stay_near_70(scraps, tmp_path, dtype):
    space = spaces.Box(0, 100, (2,), dtype)
    flags = np.isin(np.arange(scraps.n_rows), scraps.episode_ends - 1)
    data = {
        "observations": scraps.observations,
        "actions": 70 + 2 * scraps.actions,
        "terminals": flags,
    }
    agent = GASAgent(data, INSTANT, env=room(action_space=space), seed=0).learn()
    agent.save(tmp_path / "a.gas")
    for each in (agent, GASAgent.load(tmp_path / "a.gas")):
        action, _ = each.predict(START, goal=GOAL)
        assert action in space and action.dtype == dtype
        assert np.abs(action - 70).max() <= 2


def test_partial_goals_dict_states_and_shifted_actions(tmp_path):
    space = spaces.Box(np.array([0.0, -300.0]), np.array([0.01, 100.0]), dtype=np.float64)
    data = collect(room("partial", steps=8, terminate=False, action_space=space), steps=24_000)
    GASAgent(data, QUICK, seed=0).learn().save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    assert evaluate(agent, room("partial", action_space=space), episodes=20).success_rate >= 0.9
    observation, _ = across("partial").reset()
    assert set(agent.planner.plan(observation).waypoints) == {"observation", "achieved_goal"}
    assert not agent.planner.plan(observation, np.array([90.0, 90.0])).reachable


def test_units_noise_and_constants_make_no_difference(scraps):
    random = np.random.default_rng(0)

    def distort(points):
        padding = random.normal(size=(*points.shape[:-1], 3)) * [1, 1e3, 0] + [0, 0, 7]
        return np.concatenate([points * [1e-3, 1e3], padding], axis=-1)

    flags = np.isin(np.arange(scraps.n_rows), scraps.episode_ends - 1)
    data = {
        "observations": distort(scraps.observations),
        "actions": scraps.actions,
        "timeouts": flags,
    }
    agent = GASAgent(data, QUICK, seed=0).learn()
    assert agent.summary()["ignored_by_tdr"] == [f"observation[{i}]" for i in (2, 3, 4)]
    env, goal = across("hidden"), distort(GOAL)
    observation, done = env.reset()[0], False
    while not done:
        action, _ = agent.predict(distort(observation), goal=goal, deterministic=True)
        observation, _, arrived, truncated, _ = env.step(action)
        done = arrived or truncated
    assert arrived


def test_discrete_actions_take_short_routes():
    from gymnasium.wrappers import TimeLimit, TransformAction

    from benchmarks.worlds import GridMaze

    def maze(steps):
        layout = "####### #..#..# #..#..# #..#..# #.....# #######"
        shifted = TransformAction(GridMaze(layout), lambda a: a - 5, spaces.Discrete(4, start=5))
        return TimeLimit(shifted, steps)

    agent = GASAgent(collect(maze(10), steps=10_000), QUICK, seed=0).learn()
    env = maze(30)
    result = evaluate(agent, env, episodes=20)
    assert result.success_rate == 1
    for episode in result.episodes:
        observation, _ = env.reset(seed=episode.seed)
        assert episode.length <= env.unwrapped.fewest_steps() + 2
    assert agent.predict(observation)[0] in env.action_space


@pytest.mark.filterwarnings(UNHEALTHY)
def test_flat_data_takes_its_achieved_goals_from_the_env():
    from gas_gym import make_env

    env = make_env("PointMaze_UMaze-v3")
    recorded = collect(env, steps=2000)
    flags = np.isin(np.arange(recorded.n_rows), recorded.episode_ends - 1)
    flat = {"observations": recorded.observations, "actions": recorded.actions, "timeouts": flags}
    observation, _ = env.reset(seed=0)
    with pytest.raises(GASError, match="achieved_goal="):
        GASAgent(flat, INSTANT, seed=0).learn().predict(observation)
    for agent in (
        GASAgent(flat, INSTANT, env=env, seed=0),
        GASAgent(load_dataset(flat, achieved_goal=[0, 1]), INSTANT, seed=0),
    ):
        with warnings.catch_warnings(action="ignore"):
            assert agent.learn().predict(observation)[0] in env.action_space
        assert agent.summary()["partial_goal_size"] == 2


@pytest.mark.cuda
def test_an_agent_trained_on_cuda_acts_on_a_cpu(scraps, tmp_path):
    agent = GASAgent(scraps, QUICK, seed=0).learn(checkpoint=tmp_path / "a.gas")
    assert agent.device.type == "cuda"
    for each in (agent, GASAgent.load(tmp_path / "a.gas", device="cpu")):
        assert evaluate(each, across(), episodes=1).success_rate == 1


def test_a_masked_value_is_refused_as_a_nan_is(agent):
    hidden = np.ma.array(START, mask=[False, True])
    for observation, goal in ((hidden, GOAL), (GOAL, hidden), ([hidden, hidden], GOAL)):
        with pytest.raises(GASError, match="masked"):
            act(agent, observation, goal)
    np.testing.assert_array_equal(act(agent, np.ma.array(START)), act(agent))
