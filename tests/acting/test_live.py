"""Changing a finished agent's routes: avoiding, recovering, and several goals at once."""

import itertools
import pickle
import warnings

import gymnasium
import numpy as np
import pytest

from gas_gym import GASAgent, GASError, GASPlannerWrapper, GASVectorPlannerWrapper, evaluate
from gas_gym.acting import router
from gas_gym.acting.tours import good_order
from tests.rooms import across, room

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
CORNERS = np.array([[11.0, 1], [1, 11], [1, 1], [11, 11]])


@pytest.fixture
def own(agent_file):
    """An agent that the test may edit."""
    return GASAgent.load(agent_file)


def on_the_bend(point):
    """The inner part of the way over the wall, which the shortest route takes."""
    return 4 < point[0] < 8 and 8 <= point[1] < 10.5


class Barred(gymnasium.Wrapper):
    """The room, once a crate that the data never met stands on the bend."""

    def step(self, action):
        room, before = self.unwrapped, self.unwrapped.point
        _, *rest = self.env.step(action)
        for point in (room.point, [before[0], room.point[1]], [room.point[0], before[1]], before):
            if not on_the_bend(point):
                room.point = np.array(point)
                return room.observe(), *rest
        raise AssertionError("the episode began inside the crate")


def walk(agent, env, goal=None, *, remember=True):
    """Play an episode. Returns the points, whether it ended at the env's goal, and the state."""
    observation, state, done = env.reset()[0], None, False
    points = [observation["observation"]]
    while not done:
        action, state = agent.predict(
            observation, state if remember else None, None, True, goal=goal
        )
        observation, _, arrived, truncated, _ = env.step(action)
        points.append(observation["observation"])
        done = arrived or truncated
    return np.array(points), arrived, state


def test_a_plans_steps_are_near_the_real_steps(agent):
    env, errors = room(), []
    for episode in evaluate(agent, env, episodes=40).episodes:
        if episode.length > 6:
            plan = agent.planner.plan(env.reset(seed=episode.seed)[0])
            errors.append(plan.steps / episode.length - 1)
    assert len(errors) > 10 and np.median(np.abs(errors)) < 0.2


def test_avoiding_by_a_test_goes_round_and_can_be_undone(own):
    usual = walk(own, across())[0]
    assert any(map(on_the_bend, usual))
    with own.planner.avoid(on_the_bend) as edit:
        points, arrived, _ = walk(own, across())
        assert arrived and not any(map(on_the_bend, points))
        assert not any(map(on_the_bend, own.planner.plan(START, GOAL).waypoints))
        assert own.planner.edits == (edit,) and "avoiding" in repr(own.planner)
        assert "avoided" in own.planner.plan(START, [6, 9]).problem
    np.testing.assert_array_equal(walk(own, across())[0], usual)
    assert own.planner.edits == ()


def test_avoiding_by_example_reaches_a_wrapper_that_is_under_way(own):
    env, examples = GASPlannerWrapper(across(), own.planner), np.array([[5, 8.5], [7, 8.5]])
    observation, gaps, done = env.reset()[0], [], False
    own.planner.avoid(examples, radius=1.5)
    while not done:
        observation, _, done, truncated, _ = env.step(
            own.policy.predict(observation, None, None, True)[0]
        )
        gaps.append(own.planner.distance(observation["observation"], examples).min())
        assert not truncated
    assert min(gaps) > 1.2


def test_with_every_way_avoided_it_says_so_and_stays_out(own):
    low, high = (
        own.planner.avoid(test) for test in (on_the_bend, lambda p: 4 < p[0] < 8 and p[1] > 10)
    )
    assert "outside what is avoided" in own.planner.plan(START, GOAL).problem
    assert walk(own, across())[0][:, 0].max() < 4.5
    high.undo()
    high.undo()
    assert own.planner.edits == (low,) and own.planner.plan(START, GOAL).reachable


def test_an_agent_inside_what_is_avoided_gets_out(own):
    own.planner.avoid(on_the_bend)
    assert walk(own, room(start=(5, 9), goal=GOAL))[1]


def test_recovery_gets_past_a_new_obstacle_and_is_forgotten_with_the_episode(agent):
    envs = [Barred(room(start=(x, 1), goal=GOAL, steps=300)) for x in range(4)]
    assert sum(walk(agent, env, remember=False)[1] for env in envs) <= 1
    walks = [walk(agent, env) for env in envs]
    assert sum(arrived for _, arrived, _ in walks) >= 3
    np.testing.assert_array_equal(walk(agent, envs[0])[0], walks[0][0])


def test_stalls_change_their_own_envs_route_alone_unless_they_are_kept(own):
    def route():
        return own.planner.plan([1, 4], GOAL).waypoints.tolist()

    # A door in the wall's foot makes a second way.
    through = np.linspace(START, GOAL, 65)
    with warnings.catch_warnings(action="ignore"):
        own.extend([{"observations": through, "actions": np.tile([0.125, 0], (65, 1))}])
    usual, state = route(), None
    held = np.array([usual[len(usual) // 3]] * 2)
    for _ in range(40 * round(own.config.horizon)):
        # The first env is stuck, and the second is forever starting.
        _, state = own.predict(held, state, np.array([False, True]), goal=GOAL)
    stuck, fresh = (
        own.planner.plan(held[0], GOAL, state=[rows[[env]] for rows in state]) for env in (0, 1)
    )
    assert fresh.steps == own.planner.plan(held[0], GOAL).steps < stuck.steps
    by_door = [
        ((abs(x - 6) < 2) & (y < 7)).any() for x, y in (fresh.waypoints.T, stuck.waypoints.T)
    ]
    assert by_door[0] != by_door[1]
    assert route() == usual
    with own.planner.keep(state):
        assert route() != usual and "keeping" in repr(own.planner)
    assert route() == usual
    _, state = own.predict(held, state, np.array([True, True]), goal=GOAL)
    assert repr(own.planner.keep(state)) == "Edit(keeping 0 stalls)"


def test_wrappers_give_their_episodes_stalls(own):
    envs = gymnasium.vector.SyncVectorEnv([across, across])
    envs, env = GASVectorPlannerWrapper(envs, own.planner), GASPlannerWrapper(across(), own.planner)
    assert env.planner_state is None
    env.reset(), envs.reset()
    for step in range(15 * round(own.config.horizon)):
        env.step(np.zeros(2, np.float32))
        envs.step(np.float32([[0, 0], [0, 0.3 * (step < 30)]]))
    states = env.planner_state, *envs.planner_states
    kept = [repr(own.planner.keep(state)) for state in states]
    assert kept[0] == kept[1] != kept[2]


def test_the_nearest_goal_is_by_route_and_not_as_the_crow_flies(agent):
    start, goals = np.array([3.5, 1]), np.array([[8.5, 1], [2, 9], [90, 90]])
    nearest = agent.planner.nearest_of(goals)
    assert agent.planner.plan(start, nearest).order == (1,)
    points = walk(agent, room(start=start, goal=GOAL, steps=25), nearest, remember=False)[0]
    assert np.linalg.norm(points[-1] - goals[1]) < 1


def test_a_tour_visits_every_goal_in_a_good_order(agent):
    tour = agent.planner.tour(CORNERS, within=1)
    plan = agent.planner.plan([2, 3], tour)
    assert plan.order == (2, 1, 3, 0) and "to goal 2 then 1 then 3 then 0" in repr(plan)
    env, state, firsts = room(start=(2, 3), goal=GOAL, terminate=False, steps=99), None, {}
    observation, _ = env.reset()
    with pytest.raises(GASError, match="episode_start=True"):
        agent.predict(observation, goal=tour)
    for step in range(60):
        action, state = agent.predict(observation, state, np.array([step == 0]), True, goal=tour)
        observation = env.step(action)[0]
        for goal in np.flatnonzero(
            np.linalg.norm(CORNERS - observation["observation"], axis=1) < 1
        ):
            firsts.setdefault(goal, step + 1)
    assert tuple(firsts) == plan.order and firsts[0] == pytest.approx(plan.steps, rel=0.4)
    assert agent.planner.plan(observation, tour, state=state).order == ()


def test_a_wrapper_follows_a_tour(agent):
    tour = agent.planner.tour(CORNERS[1:], within=1)
    env = GASPlannerWrapper(across(terminate=False), agent.planner, goal_fn=lambda *_: tour)
    observation, info = env.reset()
    assert info["reachable"] and info["steps_left"] > 15
    for _ in range(45):
        observation, *_, info = env.step(agent.policy.predict(observation, deterministic=True)[0])
    assert np.linalg.norm(observation["observation"] - CORNERS[3]) < 1 and info["steps_left"] < 2


def test_a_tour_with_a_goal_out_of_reach_says_which(agent):
    plan = agent.planner.plan(START, agent.planner.tour([[90, 90], GOAL]))
    assert not plan.reachable and "goal 0" in plan.problem


def test_orders_are_nearly_the_best():
    random, excess = np.random.default_rng(0), []
    orders = np.array(list(itertools.permutations(range(6))))
    for _ in range(20):
        points = random.uniform(0, 10, (7, 2))
        costs = np.linalg.norm(points[:, None] - points, axis=-1) * random.uniform(1, 1.3, (7, 7))
        tried = np.vstack([good_order(costs[6, :6], costs[:6, :6]), orders])
        totals = costs[6, tried[:, 0]] + costs[tried[:, :-1], tried[:, 1:]].sum(axis=1)
        assert sorted(tried[0]) == list(range(6))
        excess.append(totals[0] / totals.min())
    assert np.mean(excess) < 1.03


def test_the_cache_of_routes_is_bounded(own, monkeypatch):
    monkeypatch.setattr(router, "CACHE_BYTES", 50_000)
    goals = np.random.default_rng(0).uniform(0, 4, (60, 2))
    actions = own.predict(np.tile(GOAL, (60, 1)), goal=goals, deterministic=True)[0]
    for goal, action in zip(goals, actions, strict=True):
        np.testing.assert_array_equal(own.predict(GOAL, goal=goal, deterministic=True)[0], action)
        assert 0 < own.planner._router.cached_bytes <= 50_000


def test_a_planner_sent_to_another_process_keeps_its_edits(own):
    own.planner.avoid(on_the_bend)
    plan = own.planner.plan(START, GOAL)
    copy = pickle.loads(pickle.dumps(own.planner))
    np.testing.assert_array_equal(copy.plan(START, GOAL).waypoints, plan.waypoints)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda planner: planner.avoid([]), "empty"),
        (lambda planner: planner.avoid([[500, 500]]), "far from all"),
        (lambda planner: planner.avoid(np.zeros(3)), "example has shape"),
        (lambda planner: planner.avoid(START, radius=-1), "radius must be"),
        (lambda planner: planner.avoid(on_the_bend, radius=1), "radius is for examples"),
        (lambda planner: planner.avoid(lambda point: point > 3), "True or False"),
        (lambda planner: planner.keep(None), "needs a state"),
        (lambda planner: planner.keep("state"), "what predict returned"),
        (lambda planner: planner.nearest_of([]), "empty"),
        (lambda planner: planner.tour(np.ones((200, 2))), "up to 128"),
        (lambda planner: planner.tour(CORNERS, within=np.nan), "within must be"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(agent, call, message):
    with pytest.raises(GASError, match=message):
        call(agent.planner)
    assert agent.planner.edits == ()
