"""Tolerances in the user's units, goals that leave columns free, and what is said of both."""

import io

import gymnasium
import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, GASError, Goal, collect, evaluate, load_dataset
from tests.rooms import GOAL, INSTANT, START, UNHEALTHY, Room, named, room, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)
X, Y = "observation[0]", "observation[1]"


@pytest.mark.parametrize(
    ("tolerance", "expected"),
    [(0.5, False), (0.6, True), ([0.5, 0.5], True), ([0.5, 0.3], False), ({X: 0.5}, True)],
)
def test_one_number_is_a_radius_and_several_are_a_box(agent, tolerance, expected):
    beside = GOAL + 0.4
    assert agent.arrived(beside, GOAL, tolerance=tolerance) is expected
    assert (
        agent.arrived({"observation": beside, "desired_goal": GOAL}, tolerance=tolerance)
        is expected
    )
    assert agent.arrived([beside, START], Goal(GOAL, tolerance)).tolist() == [expected, False]


@pytest.mark.parametrize(
    "bad", [0, -1, np.nan, np.inf, [1, 2, 3], {"z": 1}, {}, "near", True, [1, None]]
)
def test_a_bad_tolerance_is_refused_wherever_it_goes(agent, bad):
    for call in (
        lambda: agent.forecast(bad),
        lambda: agent.planner.plan(START, GOAL, tolerance=bad),
        lambda: agent.predict(START, goal=GOAL, tolerance=bad),
    ):
        with pytest.raises(GASError, match="tolerance"):
            call()


def test_the_forecast_states_its_tolerance_and_takes_another_with_no_data(agent_file):
    agent = GASAgent.load(agent_file)
    stated = agent.forecast().tolerance
    assert stated.keys() == {X, Y} and f"within {X} {stated[X]:.3g}" in repr(agent.forecast())
    assert agent.arrived(GOAL - [0.9 * stated[X], 0], GOAL)
    assert not agent.arrived(GOAL - [1.1 * stated[X], 0], GOAL)
    rates = [agent.forecast(each).success_rate for each in (0.001, 0.15, 2)]
    assert rates[0] < 0.1 < rates[2] and rates == sorted(rates)
    assert agent.forecast({Y: 0.001}).tolerance == {Y: 0.001}
    assert "missed the tolerance" in agent.forecast(0.001).failures


def test_a_plans_chance_follows_the_forecast_at_its_tolerance(agent):
    for tolerance in (0.1, 1):
        chance = agent.planner.plan(START, [2, 6], tolerance=tolerance).chance
        assert chance == pytest.approx(agent.forecast(tolerance).success_rate, abs=0.05)
    assert agent.forecast(0.1).success_rate < 0.9


def test_a_goal_that_no_data_meets_within_its_tolerance_is_flagged(agent):
    in_the_wall = [4.5, 3]
    assert agent.planner.plan(START, in_the_wall, tolerance=0.6).reachable
    assert "within its tolerance" in agent.planner.plan(START, in_the_wall, tolerance=0.05).problem
    assert agent.planner.plan(START, [2, 6], tolerance=0.001).reachable


def test_columns_that_a_goal_leaves_out_are_free(agent):
    env, state = room(start=START).unwrapped, None
    seen = env.reset()[0]["observation"]
    for _ in range(30):
        action, state = agent.predict(seen, state, deterministic=True, goal={Y: 7.0})
        seen = env.step(action)[0]["observation"]
    assert seen[0] < 4 and agent.arrived(seen, {Y: 7.0}, tolerance=0.7)
    assert agent.planner.plan(START, {Y: 1.0}).steps < 2
    assert not agent.planner.plan(START, {Y: 40.0}).reachable
    assert agent.planner.plan(START, agent.planner.nearest_of([{Y: 11}, {Y: 3}])).order == (1,)
    with pytest.raises(GASError, match="columns are"):
        agent.predict(START, goal={Y: 7.0, "z": 1.0})


def test_named_columns_far_from_zero_keep_their_precision(few):
    data = named(few)
    far = data._replace(observations=np.float64(data.observations) / 3 + 5e6)
    agent = GASAgent(far, INSTANT, seed=0).learn()
    seen = {"x": 5e6 + 1.0, "y": 5e6 + 1.0}
    assert agent.arrived(seen, {"y": 5e6 + 1.04}, tolerance=0.05)
    assert not agent.arrived(seen, {"y": 5e6 + 1.06}, tolerance=0.05)
    assert agent.arrived(seen, {"y": 5e6 + 1.5, "x": 5e6 + 1.0}, tolerance=[0.6, 0.1])


class Judged(Room):
    def __init__(self, reward):
        super().__init__("partial")
        self.compute_reward = lambda achieved, desired, info: reward(achieved - desired)


@pytest.mark.parametrize(
    ("reward", "widths", "order"),
    [
        (lambda off: -float(np.linalg.norm(off) > 0.7), (0.7, 0.7), 2),
        (lambda off: float(np.abs(off) @ [1, 4] < 2), (2, 0.5), 1),
        (lambda off: float(abs(off[0]) < 0.3), (0.3, np.inf), np.inf),
        (lambda off: -np.linalg.norm(off), None, None),
    ],
)
def test_an_envs_own_test_is_measured_and_kept(reward, widths, order, tmp_path):
    env = gymnasium.wrappers.TimeLimit(Judged(reward), 20)
    collect(env, steps=600).save(tmp_path / "walks.npz")
    data = load_dataset(tmp_path / "walks.npz")
    if widths is None:
        assert data.tolerance is None
        return
    assert (data.tolerance.widths, data.tolerance.order) == (pytest.approx(widths), order)
    bare = Dataset(
        data.observations, data.actions, data.episode_ends, achieved_goals=data.achieved_goals
    )
    for given in ({"dataset": data}, {"dataset": bare, "env": env}):
        agent = GASAgent(config=INSTANT, seed=0, **given).learn()
        agent = GASAgent.load(io.BytesIO(saved(agent)))
        for offset in np.random.default_rng(0).normal(0, 0.5, (20, 2)):
            seen = {"observation": [0.0], "achieved_goal": GOAL + offset, "desired_goal": GOAL}
            assert agent.arrived(seen) == (reward(offset) == reward(np.zeros(2)))


def test_an_agent_that_freezes_beside_its_goal_has_stalled(agent):
    stuck = gymnasium.wrappers.TransformAction(room(start=(2, 1), goal=(2, 3)), np.zeros_like, None)
    assert evaluate(agent, stuck, 1).causes == {"stalled": 1.0}
