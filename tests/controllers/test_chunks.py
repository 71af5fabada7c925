"""The chunk actor on demonstrations with several modes, and with absolute actions."""

import numpy as np
import pytest

from gas_gym import GASAgent, GASConfig, GASError, load_dataset
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, QUICK, UNHEALTHY, act

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def step(state, target):
    """A hand is pulled halfway to its target, and shoves a tray that it touches."""
    hand = (state[:2] + target) / 2
    touches = abs(hand[0]) < 1 and hand[1] > state[2] - 1
    return np.array([*hand, hand[1] + 1 if touches else state[2]])


def demonstration(random):
    """Go round a post at (0, 4), on either side, and shove the tray some way."""
    side, state = random.choice([-3, 3]), np.array([*random.normal(0, 0.1, 2), 10])
    ys = np.arange(0.5, random.uniform(11, 14), random.uniform(0.35, 0.45))
    targets = np.column_stack([side * np.sin(np.pi * np.minimum(ys / 8, 1)) ** 2, ys])
    states = [state := step(state, target) for target in targets]
    return {"observations": np.array(states[:-1]), "actions": targets[1:]}


@pytest.fixture(scope="module")
def shover():
    data = [demonstration(np.random.default_rng(seed)) for seed in range(25)]
    config = QUICK.replace(policy_steps=700, samples=1, effort=0.1)
    return GASAgent(load_dataset(data, achieved_goal=[2]), config, seed=0).learn()


def track(agent, start):
    states, memory = [np.array([*start, 10.0])], None
    while states[-1][2] < 13 and len(states) < 60:
        action, memory = agent.predict(states[-1], memory, goal=np.array([13.0]))
        states.append(step(states[-1], action))
    return np.array(states)


def test_from_25_demonstrations_it_takes_either_side_and_never_their_mean(shover):
    assert shover.config.search and shover.config.chunk == 8
    tracks = [track(shover, (0, 0.2)) for _ in range(12)]
    passes = np.array([each[np.abs(each[:, 1] - 4).argmin(), 0] for each in tracks])
    assert all(each[-1, 2] >= 13 for each in tracks)
    assert np.abs(passes).min() > 1.5 and passes.min() < 0 < passes.max()


@pytest.mark.filterwarnings("ignore:The observation is far")
def test_a_state_off_the_data_is_led_back_onto_it(shover):
    assert all(track(shover, start)[-1, 2] >= 13 for start in [(3.7, 4), (-1.6, 7.5), (0.6, 8.5)])


def test_chunks_also_follow_a_graph_of_places(scraps):
    agent = GASAgent(scraps, INSTANT.replace(chunk=4, samples=2), seed=0).learn()
    action, state = agent.predict(np.array([2.0, 1]), goal=np.array([10.0, 1]))
    assert not agent.config.search and action.shape == (2,) and np.isfinite(action).all()
    assert agent.predict(np.array([2.0, 1.5]), state, goal=np.array([10.0, 1]))[0].shape == (2,)


def test_settings_that_do_not_go_together_are_refused(scraps):
    with pytest.raises(GASError, match="actor of one step"):
        GASConfig(chunk=8, objective="ddpg+bc")
    with pytest.raises(GASError, match="needs inputs='objects'"):
        GASAgent(scraps, INSTANT.replace(search=True)).learn()


def test_among_objects_the_forecast_is_high_for_a_sound_agent(shover):
    assert shover.forecast().success_rate >= 0.7


@pytest.mark.filterwarnings(UNHEALTHY)
def test_among_objects_learn_makes_a_forecast_that_is_low_for_an_untrained_policy():
    data, config = KINDS["search"]
    agent = GASAgent(data(), config.replace(policy_steps=1), seed=0).learn()
    assert agent.summary()["forecast"] < 0.3


@pytest.mark.filterwarnings("ignore:The .* is far")
@pytest.mark.parametrize("goal", [None, lambda rows: 2 * rows[:, -2:] + 1])
def test_objects_take_chunks_with_no_search(goal):
    data, config = KINDS["objects"]
    data = load_dataset(data(), achieved_goal=goal)
    config = config.replace(chunk=8, search=None if goal else False, inputs="objects")
    agent = GASAgent(data, config, seed=0).learn()
    wanted = (data.achieved_goals if goal else data.observations)[90]
    assert agent.config.chunk == 8 and np.isfinite(act(agent, data.observations[0], wanted)).all()
