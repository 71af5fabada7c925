"""Data in which a body moves objects that otherwise lie still."""

from itertools import compress

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from gas_gym import GASAgent, GASError, GASWarning, collect, evaluate, load_dataset
from tests.rooms import INSTANT, QUICK, UNHEALTHY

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

    def __init__(self, task=False):
        self.task = task

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hand, self.dial = self.np_random.uniform(-1, 1, 2), self.np_random.uniform(0, 1)
        self.switches = np.zeros(3) if self.task else self.np_random.integers(2, size=3) * 1.0
        return self.observe(), {}

    def step(self, action):
        before, self.hand = self.hand, self.hand + 0.5 * np.clip(action, -1, 1)
        was, now = (np.linalg.norm(PADS - at, axis=1) < 1.5 for at in (before, self.hand))
        flips = now & ~was & (True, True, self.switches[0] == 1)
        self.switches = np.abs(self.switches - flips)
        self.dial += flips.any() * self.np_random.normal(0, 0.05)
        success = self.switches.tolist() == [0, 0, 1]
        return self.observe(), 0.0, success and self.task, False, {"success": success}

    def observe(self):
        body = [*self.hand, *np.sin(self.hand / 5), *self.hand @ [[1, 1], [1, -1]]]
        goal = np.array([0, 0, 0, 0, 0, 0, 0, 0, 1, 0.5])
        return {"observation": np.array([*body, *self.switches, self.dial]), "desired_goal": goal}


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
    GASAgent(play, QUICK.replace(tdr_steps=1000, policy_steps=2000), seed=0).learn().save(path)
    return GASAgent.load(path)


def seen(agent):
    names = agent._model.layout.column_names()
    return [i for i, name in enumerate(names) if name not in agent.summary()["ignored_by_tdr"]]


def test_psi_sees_the_objects_but_not_the_body_or_what_only_drifts(handler):
    assert handler.summary()["derived"]["inputs"] == "objects"
    assert seen(handler) == list(SWITCHES)
    assert all(check.ok for check in handler.health)


def test_the_plan_unlocks_flips_and_locks(handler):
    plan = handler.planner.plan(Switches(task=True).reset(seed=0)[0])
    assert plan.waypoints[:, SWITCHES].tolist() == [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]]


def test_it_stitches_more_events_than_any_episode_has(handler):
    env = gymnasium.wrappers.TimeLimit(Switches(task=True), 150)
    assert evaluate(handler, env, 10).success_rate >= 0.9


def test_more_data_adds_a_missing_event(handler, play, tmp_path):
    handler.save(tmp_path / "a.gas")
    unlocks = [each["observations"][:, SWITCHES[-1]].std() > 0 for each in play]
    without = [each for each, wanted in zip(play, unlocks, strict=True) if not wanted]
    with pytest.warns(GASWarning, match="connected"):
        agent = GASAgent.load(tmp_path / "a.gas", dataset=without).build_graph()
    observation, _ = Switches(task=True).reset(seed=0)
    assert not agent.planner.plan(observation).reachable
    plan = agent.extend(list(compress(play, unlocks))).planner.plan(observation)
    assert plan.waypoints[:, SWITCHES].tolist() == [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]]


def test_the_exported_example_aims_at_the_same_rests(handler, tmp_path):
    from tests.test_export import assert_same_aims  # It skips without the export extra.

    assert_same_aims(handler, gymnasium.wrappers.TimeLimit(Switches(task=True), 150), tmp_path)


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
