"""Data in which a body moves objects that otherwise lie still."""

import warnings
from itertools import compress

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from gas_gym import (
    GASAgent,
    GASError,
    GASPlannerWrapper,
    GASWarning,
    collect,
    evaluate,
    load_dataset,
)
from tests.rooms import INSTANT, QUICK, UNHEALTHY, OneLayer

PADS = np.array([(-6.0, -4), (6, -4), (0, 6)])
SWITCHES, DIAL = range(6, 9), 9


class Switches(gymnasium.Env):
    """A hand flips a switch by entering its pad. The last one is locked unless the first is on.

    The hand's place is given three times over, as by an arm's joints, and each flip jogs a dial.
    With `task`, the goal needs three flips: unlock, flip, lock.
    """

    action_space = spaces.Box(-1, 1, (2,), np.float32)
    state = spaces.Box(-np.inf, np.inf, (10,), np.float64)
    observation_space = spaces.Dict(observation=state, desired_goal=state)

    def __init__(self, task=False, pose=(0, 0), misses=0):
        self.task, self.pose, self.misses = task, np.array(pose, float), misses

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.dial = self.np_random.uniform(-1, 1, 2), self.np_random.uniform(0, 1)
        self.switches = np.zeros(3) if self.task else self.np_random.integers(2, size=3) * 1.0
        return self.observe(), {}

    def step(self, action):
        before, self.hand = self.hand, self.hand + 0.5 * np.clip(action, -1, 1)
        was, now = (np.linalg.norm(PADS - at, axis=1) < 1.5 for at in (before, self.hand))
        flips = now & ~was & (True, True, self.switches[0] == 1)
        if flips.any() and self.misses:
            flips, self.misses = 0 * flips, self.misses - 1
        self.switches = np.abs(self.switches - flips)
        self.dial += flips.any() * self.np_random.normal(0, 0.05)
        success = self.switches.tolist() == [0, 0, 1]
        return self.observe(), 0.0, success and self.task, False, {"success": success}

    def observe(self):
        return {
            "observation": np.array([*joints(self.hand), *self.switches, self.dial]),
            "desired_goal": np.array([*joints(self.pose), 0, 0, 1, 0.5]),
        }


class Meddled(Switches):
    """Someone else flips a switch in each episode, so that even a poor agent sees events."""

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.steps += 1
        self.switches[1] = abs(self.switches[1] - (self.steps == 10))
        return super().step(action)


def joints(hand):
    return [*hand, *np.sin(hand / 5), *hand @ [[1, 1], [1, -1]]]


def task(steps=150, **options):
    return gymnasium.wrappers.TimeLimit(Switches(task=True, **options), steps)


def two_flips(seed):
    env, states, actions = Switches(), [], []
    state, random = env.reset(seed=seed)[0]["observation"], np.random.default_rng(seed)
    first, second = PADS[random.permutation(3)[:2]]
    for place in (random.uniform(-3, 3, 2), first, second, (0, 0)):
        while np.linalg.norm(gap := place - state[:2]) > 1:
            states.append(state)
            actions.append(np.clip(gap / np.abs(gap).max() + random.normal(0, 0.4, 2), -1, 1))
            state = env.step(actions[-1])[0]["observation"]
    return {"observations": np.array(states), "actions": np.array(actions, np.float32)}


@pytest.fixture(scope="module")
def play():
    return [two_flips(seed) for seed in range(400)]


@pytest.fixture(scope="module")
def handler(play, tmp_path_factory):
    path = tmp_path_factory.mktemp("objects") / "switches.gas"
    GASAgent(play, QUICK.replace(policy_steps=1200, samples=4), seed=0).learn().save(path)
    return GASAgent.load(path)


def seen(agent):
    names = agent._model.encoder.column_names()
    return [i for i, name in enumerate(names) if name not in agent.summary()["ignored_by_tdr"]]


def test_psi_sees_the_objects_but_not_the_body_or_what_only_drifts(handler):
    assert handler.summary()["derived"]["inputs"] == "objects"
    assert seen(handler) == list(SWITCHES)
    assert all(check.ok for check in handler.health)


def test_the_plan_unlocks_flips_and_locks(handler):
    plan = handler.planner.plan(Switches(task=True).reset(seed=0)[0])
    assert plan.waypoints[:, SWITCHES].tolist() == [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]]


def test_it_stitches_more_events_than_any_episode_has(handler):
    assert handler.config.chunk == 8 and evaluate(handler, task(), 10).success_rate >= 0.9


def test_a_users_extractor_does_so_too_by_the_search_and_chunks(play):
    config, own = (
        QUICK.replace(policy_steps=1200, samples=4),
        {"features_extractor_class": OneLayer},
    )
    own["features_extractor_kwargs"] = {"features_dim": 32}
    agent = GASAgent(play, config, seed=0, policy_kwargs=own).learn()
    kinds = [pick["kind"] for pick in agent.summary()["kinds"].values()]
    assert kinds == ["custom", "search", "chunks"]
    assert evaluate(agent, task(), 10).success_rate >= 0.9


def test_a_missed_flip_is_tried_again(handler):
    assert evaluate(handler, lambda: task(400, misses=2), 5).success_rate == 1


def test_the_body_goes_to_its_pose_once_the_objects_are_in_place_and_stays(handler):
    env, state, gaps = Switches(task=True, pose=(-2, -1)), None, []
    seen, _ = env.reset(seed=0)
    for _ in range(160):
        action, state = handler.predict(seen, state, deterministic=True)
        seen, *_, info = env.step(action)
        gaps.append(np.linalg.norm(env.hand - env.pose))
    assert info["success"] and max(gaps[-30:]) < 1


def test_the_rest_of_a_chunk_lives_in_the_state(handler, play):
    first, second = play[0]["observations"][:2]
    nearby, goal = second + 0.01, play[0]["observations"][-1]

    def act(observation, state=None, start=None, deterministic=True):
        return handler.predict(observation, state, start, deterministic, goal=goal)

    action, state = act(first)
    assert (act(first)[0] == action).all() and (act(first, None, None, False)[0] != action).any()
    assert (act(second, state)[0] == act(nearby, state)[0]).all()
    assert (act(second)[0] != act(nearby)[0]).any()
    assert (act(second, state, np.array([True]))[0] == act(second)[0]).all()
    # A reset that nobody signals.
    far = np.array([*joints(np.array([5.0, 5.0])), *first[6:]])
    assert (act(far, state)[0] == act(far)[0]).all()
    both = act(np.array([second, second]), tuple(np.repeat(rows, 2, 0) for rows in state), [0, 1])[
        0
    ]
    np.testing.assert_allclose(both, [act(second, state)[0], act(second)[0]], atol=1e-5)


def test_the_policy_acts_alike_through_the_wrapper(handler):
    env, steered = task(), GASPlannerWrapper(task(), handler.planner)
    seen, (wrapped, info), own, other = env.reset(seed=1)[0], steered.reset(seed=1), None, None
    assert info["reachable"] and info["subgoal"][SWITCHES].tolist() == [1, 0, 0]
    steps, done = [info["steps_left"]], False
    while not done:
        action, own = handler.predict(seen, own, deterministic=True)
        same, other = handler.policy.predict(wrapped, other, deterministic=True)
        assert (action == same).all()
        seen, (wrapped, _, done, late, info) = env.step(action)[0], steered.step(action)
        steps.append(info["steps_left"])
        assert not late
    assert steps[0] == pytest.approx(len(steps), rel=0.5) and steps[-1] == 0


def test_more_data_adds_a_missing_event(handler, play, tmp_path):
    handler.save(tmp_path / "a.gas")
    unlocks = [each["observations"][:, SWITCHES[-1]].std() > 0 for each in play]
    without = [each for each, wanted in zip(play, unlocks, strict=True) if not wanted]
    agent = GASAgent.load(tmp_path / "a.gas", dataset=without).build_graph()
    observation, _ = Switches(task=True).reset(seed=0)
    assert not agent.planner.plan(observation).reachable
    plan = agent.extend(list(compress(play, unlocks)), fine_tune=True).planner.plan(observation)
    assert plan.waypoints[:, SWITCHES].tolist() == [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]]
    assert evaluate(agent, task(), 5).success_rate >= 0.8


def test_the_export_searches_and_plays_chunks_alike(handler, tmp_path):
    from tests.export.packages import exported  # It skips without the export extra.

    robot, env = exported(handler, tmp_path), task()
    seen, state, errors, done = env.reset(seed=0)[0], None, [], False
    while not done:
        expected = handler.predict(seen, state, deterministic=True)[0]
        action, state = robot.predict(seen, state, deterministic=True)
        errors.append(np.abs(action - expected).max())
        seen, _, done, late, _ = env.step(action)
        assert not late
    # Rounding may tip which noise a state gets.
    assert np.quantile(errors, 0.9) < 1e-4


def test_without_the_search_routes_keep_to_recorded_arrangements(play, tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    config = QUICK.replace(search=False, tdr_steps=600, policy_steps=30)
    with warnings.catch_warnings(action="ignore", category=GASWarning):
        agent = GASAgent(play, config, seed=0).learn()
    plan = agent.planner.plan(task().reset(seed=0)[0])
    assert plan.waypoints[:, SWITCHES].tolist() == [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]]
    assert gaps(agent, exported(agent, tmp_path, traced=False), task(30))[0].max() < 1e-3


@pytest.mark.filterwarnings(UNHEALTHY)
def test_discrete_actions_get_the_search_and_the_actor_of_one_step(play):
    choices = [each | {"actions": (each["actions"] > 0) @ [1, 2]} for each in play[:100]]
    agent = GASAgent(choices, INSTANT, seed=0).learn()
    assert agent.config.search and agent.config.chunk == 1
    assert agent.predict(task().reset(seed=0)[0])[0] in range(4)
    with pytest.raises(GASError, match="needs actions in a Box"):
        agent.learn_policy(chunk=8)


@pytest.mark.filterwarnings(UNHEALTHY)
@pytest.mark.parametrize(
    ("columns", "inputs", "kept"), [([0, 1], "slow", 0), ([*SWITCHES, DIAL], "objects", DIAL)]
)
def test_what_a_partial_goal_holds_is_never_ignored(play, columns, inputs, kept):
    agent = GASAgent(load_dataset(play, achieved_goal=columns), INSTANT, seed=0).learn()
    assert agent.config.inputs == inputs and kept in seen(agent)
    start, goal = play[0]["observations"][[0, -1]]
    assert agent.planner.plan(start, goal[columns]).reachable


@pytest.mark.filterwarnings(UNHEALTHY)
@pytest.mark.parametrize("columns", [[0, 1, *SWITCHES], range(7)], ids=["small body", "one flag"])
def test_the_body_stays_in_the_graph_unless_objects_outweigh_it(play, columns):
    fewer = [each | {"observations": each["observations"][:, columns]} for each in play]
    assert len(seen(GASAgent(fewer, INSTANT, seed=0).learn_tdr())) == len(columns)


def test_objects_are_refused_where_nothing_rests():
    data = collect(gymnasium.make("Pendulum-v1"), steps=600)
    with pytest.raises(GASError, match="Leave inputs unset"):
        GASAgent(data, INSTANT.replace(inputs="objects")).learn()


def stop_and_go(random):
    """A robot that keeps turning, and drives half of the time."""
    speeds, turns = random.integers(2, size=10).repeat(15), random.uniform(-1, 1, 30).repeat(5)
    headings = 0.1 * turns.cumsum() + random.uniform(-2, 2)
    places = (speeds * np.exp(1j * headings)).cumsum()
    states = np.column_stack([places.real, places.imag, headings])[:-1]
    return {"observations": states, "actions": np.column_stack([speeds, turns])[1:]}


@pytest.mark.filterwarnings(UNHEALTHY)
def test_a_robot_that_turns_on_the_spot_is_no_object():
    data = [stop_and_go(np.random.default_rng(seed)) for seed in range(40)]
    assert GASAgent(data, INSTANT, seed=0).learn_tdr().config.inputs == "slow"
