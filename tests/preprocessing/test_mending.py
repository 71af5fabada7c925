"""Logs with everyday flaws must teach what the clean ones do."""

import warnings

import numpy as np
import pytest
from scipy.signal import lfilter

from gas_gym import Dataset, GASAgent, GASPlannerWrapper, GASWarning
from tests.rooms import INSTANT, UNHEALTHY, across

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

START, GOAL = np.array([2.0, 1]), np.array([2.0, 6])


def changed(data, states=None, actions=None, **options):
    states = data.observations if states is None else states
    return Dataset(
        states, data.actions if actions is None else actions, data.episode_ends, **options
    )


def action_of(agent, start=START, goal=GOAL):
    return agent.predict(start, goal=goal, deterministic=True)[0]


@pytest.mark.parametrize("rows", [[1003], [1000, 1001, 1002, 1003], list(range(2, 24_000, 90))])
@pytest.mark.filterwarnings("ignore:The observations jump")
def test_wild_readings_are_set_aside_and_named(scraps, rows):
    states = scraps.observations.copy()
    states[rows, 0] = -9999
    with pytest.warns(GASWarning, match=f"observation in {len(rows)} row.*: row {rows[0]}"):
        agent = GASAgent(changed(scraps, states), INSTANT, seed=0)
    assert np.min(agent.learn().planner.graph.vs["observation"]) >= 0
    assert agent._dataset.n_rows >= scraps.n_rows - 2 * len(rows)


def test_a_reading_that_leaps_away_and_back_is_a_glitch():
    steps = np.random.default_rng(0).uniform(-1, 1, (5000, 1))
    states = (steps + 0.1).cumsum(axis=0) - steps
    states[4000] = 100
    with pytest.warns(GASWarning, match="row 4000"):
        GASAgent(Dataset(states, steps, [5000]))


def test_a_wild_action_does_not_set_the_range(scraps):
    actions = scraps.actions.copy()
    actions[77, 1] = 9999
    with pytest.warns(GASWarning, match="action in 1 row.*: row 77"):
        agent = GASAgent(changed(scraps, actions=actions), INSTANT, seed=0).learn()
    assert agent.policy.action_space.high.max() <= 1
    kept = GASAgent(changed(scraps, actions=actions), INSTANT.replace(mend=False)).learn()
    assert kept.policy.action_space.high.max() == 9999


@pytest.mark.parametrize(("lag", "words"), [(1, "1 row.s. later"), (-1, "1 row.s. back")])
def test_actions_in_the_wrong_rows_are_moved(lag, words):
    steps = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    data = Dataset(steps.cumsum(axis=0) - steps, np.roll(steps, lag, axis=0), [1000, 2000, 3000])
    with pytest.warns(GASWarning, match=words):
        mended = GASAgent(data)._dataset
    rows = np.delete(np.arange(mended.n_rows), mended.episode_ends - 1)
    moves = mended.observations[rows + 1] - mended.observations[rows]
    np.testing.assert_allclose(moves, mended.actions[rows], atol=1e-4)
    assert mended.n_rows == 3000 - 3 * abs(lag)


@pytest.mark.parametrize("delay", [2, 3, 6])
def test_a_late_motor_is_not_taken_for_actions_in_the_wrong_rows(delay):
    jolts = np.random.default_rng(0).uniform(-1, 1, (3000, 2))
    steps = lfilter([1], [1, -0.9], jolts, axis=0)
    data = Dataset(steps.cumsum(axis=0) - steps, np.roll(steps, -delay, axis=0), [1000, 2000, 3000])
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(GASAgent(data)._dataset.actions, data.actions)


def test_sound_data_is_left_alone(scraps):
    random = np.random.default_rng(0)
    pressed = (np.arange(scraps.n_rows) % 900 < 20) + random.normal(0, 1e-3, scraps.n_rows)
    jolts = random.normal(0, np.where(random.random(scraps.n_rows) < 0.01, 1, 1e-9))
    heavy_tails, flag = random.standard_t(3, scraps.n_rows), random.random(scraps.n_rows) < 0.002
    data = changed(
        scraps, np.column_stack([scraps.observations, pressed, jolts, heavy_tails, flag])
    )
    with warnings.catch_warnings(action="error"):
        assert GASAgent(data)._dataset.n_rows == scraps.n_rows


@pytest.mark.parametrize(("origin", "metre"), [([691e3, 5334e3], 0.2), ([48.137, 11.575], 2e-6)])
@pytest.mark.parametrize("partial", [False, True])
def test_far_off_coordinates_teach_what_near_ones_do(scraps, origin, metre, partial, tmp_path):
    def learned(states):
        goals = {"achieved_goals": states[:, :1]} if partial else {}
        return GASAgent(changed(scraps, states, **goals), INSTANT, seed=0).learn()

    def far(points):
        return origin + metre * np.float64(points)

    size = 1 if partial else 2
    learned(far(scraps.observations)).save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    expected = action_of(learned(scraps.observations), goal=GOAL[:size])
    np.testing.assert_allclose(action_of(agent, far(START), far(GOAL)[:size]), expected, atol=0.01)
    waypoints = (np.array(agent.planner.graph.vs["observation"]) - origin) / metre
    assert np.abs(scraps.observations - waypoints[3]).sum(axis=1).min() < 1e-4


def test_scaled_observations_warn_once(agent_file):
    agent = GASAgent.load(agent_file)
    with pytest.warns(GASWarning, match="far from all.*VecNormalize") as caught:
        for _ in range(40):
            action_of(agent, np.array([-9.0, -7]))
    assert len(caught) == 1
    steered = GASPlannerWrapper(across(), agent.planner).reset()[0]
    with pytest.warns(GASWarning, match="not a unit vector.*VecNormalize"):
        GASAgent.load(agent_file).predict(steered | {"direction": 5 * steered["direction"]})
