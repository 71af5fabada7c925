"""States that hold the past, for a robot whose speed is hidden or whose motors are late."""

import io
from collections import deque

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from benchmarks.generality.late import CrowdedTwoLate
from benchmarks.generality.mazes import Crowded, Puck
from gas_gym import (
    Dataset,
    GASAgent,
    GASError,
    GASPlannerWrapper,
    GASVectorPlannerWrapper,
    collect,
    evaluate,
)
from tests.rooms import GOAL, INSTANT, SHARED, START, UNHEALTHY, Room, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


class LateRoom(Room):
    """An action takes effect three steps after it is sent."""

    def reset(self, *, seed=None, options=None):
        self.sent = deque(np.zeros((3, 2), np.float32))
        return super().reset(seed=seed)

    def step(self, action):
        self.sent.append(np.array(action))
        return super().step(self.sent.popleft())


def late_room(steps=100, **options):
    return gymnasium.wrappers.TimeLimit(LateRoom(**options), steps)


@pytest.fixture(scope="module")
def walks():
    return collect(late_room(30, terminate=False), steps=24_000, seed=0)


@pytest.fixture(scope="module")
def late(walks):
    return GASAgent(walks, SHARED.replace(policy_steps=1000), seed=0).learn()


def played(agent, env, steps=8):
    seen, state, actions = env.reset(seed=0)[0], None, []
    for step in range(steps):
        action, state = agent.predict(seen, state, step == 0, True)
        seen = env.step(action)[0]
        actions.append(action)
    return np.array(actions)


def test_the_delay_is_found_and_the_agent_gets_round_the_wall(late):
    pick = late.summary()["kinds"]["encoder"]
    assert (late.config.history, pick["kind"]) == (3, "history") and "last 3 step" in pick["reason"]
    assert evaluate(late, late_room(start=START, goal=GOAL), 1).success_rate == 1
    truth = evaluate(late, late_room(), 50).success_rate
    assert truth >= 0.9 and late.forecast().success_rate == pytest.approx(truth, abs=0.2)


@pytest.mark.parametrize(("world", "steps"), [(Crowded, 0), (Puck, 0), (CrowdedTwoLate, 3)])
def test_neither_a_passer_by_nor_a_speed_that_is_observed_asks_for_one(world, steps):
    """Among walls, one action more than the delay tells whether the last step was blocked."""
    env = world()
    env.ends_at_goal = False
    agent = GASAgent(collect(env, env.drive, 15_000), INSTANT.replace(dynamics_steps=500), seed=0)
    assert agent.learn_tdr().config.history == steps
    roles = {column.name: column.role for column in agent.columns}
    assert roles["observation[0]"] == "state"
    passer_by = {role for name, role in roles.items() if name.endswith(("n[2]", "n[3]"))}
    assert world is Puck or passer_by == {"independent"}


def test_dropping_the_state_is_an_error_and_so_is_steering_without_a_history(late):
    with pytest.raises(GASError, match="episode_start=True"):
        late.predict(START, goal=GOAL)
    seen = GASPlannerWrapper(late_room(), late.planner).reset(seed=0)[0]
    with pytest.raises(GASError, match="needs the 'history'"):
        late.policy.predict({key: seen[key] for key in ("observation", "direction")})


def test_a_wrapper_remembers_the_actions_that_were_really_sent(late):
    env = GASPlannerWrapper(late_room(start=START), late.planner)
    env.reset(seed=0)
    for action in np.float32([(0.5, 1), (0, 0.25), (-1, 0), (1, 1)]):
        seen = env.step(action)[0]
    assert seen in env.observation_space
    np.testing.assert_allclose(seen["history"], [0.5, 1, 1, 1, -1, 0, 0, 0.25])


def test_each_sub_env_begins_its_episodes_with_no_history(late):
    envs = SyncVectorEnv([lambda: late_room(2, terminate=False), lambda: late_room(9)])
    envs = GASVectorPlannerWrapper(envs, late.planner)
    first = envs.reset(seed=0)[0]["history"]
    for _ in range(3):
        history = envs.step(np.ones((2, 2), np.float32))[0]["history"]
    np.testing.assert_array_equal(history, [first[0], [0, 0, 1, 1, 1, 1, 1, 1]])


def test_a_reset_that_nobody_announces_clears_it(late):
    _, state = late.predict(GOAL, None, True, True, goal=START)
    fresh, _ = late.predict(START, None, True, True, goal=GOAL)
    np.testing.assert_array_equal(late.predict(START, state, False, True, goal=GOAL)[0], fresh)


def test_plans_and_goals_are_observations_and_a_saved_agent_acts_alike(late):
    assert late.planner.plan(START, GOAL).waypoints.shape[1] == 2
    twin = GASAgent.load(io.BytesIO(saved(late)))
    np.testing.assert_array_equal(played(twin, late_room()), played(late, late_room()))


def test_learning_sees_the_states_that_acting_makes_even_where_an_angle_wraps():
    turns = np.random.default_rng(0).uniform(0, 0.5, (600, 1)).astype(np.float32)
    data = Dataset((turns.cumsum(axis=0) - turns) % (2 * np.pi), turns, [300, 600])
    agent = GASAgent(data, INSTANT.replace(history=2), seed=0).learn_tdr()
    encoder, memory, states = agent._model.encoder, (), []
    for row in range(600):
        seen = encoder.observe(data.observations[row], memory, row % 300 == 0)
        memory = encoder.acted(seen.history, turns[row])
        states.append(seen.states[0])
        if row % 300 > 1:
            np.testing.assert_allclose(memory[0][0], turns[row - np.r_[1, 1, 2], 0], atol=1e-4)
    np.testing.assert_allclose(agent._model.seen, states, atol=1e-6)


def test_the_export_keeps_the_same_history(late, tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    found, _info = gaps(late, exported(late, tmp_path), late_room())
    assert found.max() < 1e-3 and len(found) > 5
