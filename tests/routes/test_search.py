"""Plans through arrangements that the data never shows."""

import numpy as np
import pytest

from gas_gym import GASAgent, GASConfig, load_dataset
from tests.rooms import UNHEALTHY

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

LIGHTS = 15
# Each button flips its own light and the two beside it, in a ring.
FLIPS = sum(np.roll(np.eye(LIGHTS, dtype=int), shift, axis=1) for shift in (-1, 0, 1))
CONFIG = GASConfig(inputs="objects", dynamics_steps=0, effort=0.2)


def episode(hands, objects):
    hands = np.array(hands)
    actions = np.diff(hands, axis=0, append=hands[-1:])
    return {"observations": np.hstack([hands, objects]), "actions": actions}


def presses(random):
    hands, lights = [random.normal(size=2)], [random.integers(2, size=LIGHTS)]
    for button in random.integers(LIGHTS, size=12):
        hands += [*np.linspace(hands[-1], random.normal(size=2), 13)[1:]]
        lights += [lights[-1]] * 11 + [lights[-1] ^ FLIPS[button]]
    return episode(hands[:-1], lights[:-1])


def pressed(*buttons):
    return np.append([0, 0], FLIPS[list(buttons)].sum(axis=0) % 2)


def buttons_of(plan):
    changes = np.abs(np.diff(plan.waypoints[:, 2:], axis=0))
    return [FLIPS.tolist().index(change) for change in changes.tolist()]


@pytest.fixture(scope="module")
def puzzle():
    data = [presses(np.random.default_rng(seed)) for seed in range(40)]
    return GASAgent(data, CONFIG, seed=0).learn_tdr().build_graph()


def test_a_puzzle_of_32768_arrangements_is_solved_in_the_fewest_presses_from_440(puzzle):
    plan = puzzle.planner.plan(pressed(), pressed(0, 2, 4, 7, 11))
    assert plan.reachable and sorted(buttons_of(plan)) == [0, 2, 4, 7, 11]
    assert plan.steps == 5 * 12
    # These ten together flip nothing, so eight of them do what the other two do.
    idle = [button for button in range(LIGHTS) if button % 3]
    assert sorted(buttons_of(puzzle.planner.plan(pressed(), pressed(*idle[2:])))) == idle[:2]


def test_a_goal_of_the_wrong_parity_or_far_from_the_data_is_unreachable(puzzle):
    assert "no way" in puzzle.planner.plan(pressed(), np.eye(2 + LIGHTS)[5]).problem
    assert "far from" in puzzle.planner.plan(pressed(), 5 * pressed(1)).problem


def test_routes_keep_out_of_what_is_avoided(puzzle):
    planner, goal = puzzle.planner, pressed(3, 9)
    first, second = buttons_of(planner.plan(pressed(), goal))
    with planner.avoid([pressed(first)]):
        assert buttons_of(planner.plan(pressed(), goal)) == [second, first]
    with planner.avoid(lambda state: state[2 + 3] == 1):
        assert "avoided" in planner.plan(pressed(), goal).problem
    assert buttons_of(planner.plan(pressed(), goal)) == [first, second]


def test_several_goals(puzzle):
    planner, goals = puzzle.planner, [pressed(1, 5, 9), pressed(1), pressed(1, 5)]
    assert planner.plan(pressed(), planner.nearest_of(goals)).order == (1,)
    plan = planner.plan(pressed(), planner.tour(goals))
    assert plan.order == (1, 2, 0) and buttons_of(plan) == [1, 5, 9]


def test_after_a_failure_another_event_goes_first_and_that_can_be_kept(puzzle):
    agent, goal, state = puzzle.learn_policy(policy_steps=1, samples=1), pressed(3, 9), None
    first, second = buttons_of(agent.planner.plan(pressed(), goal))
    for _ in range(30):
        state = agent.predict(pressed(), state, goal=goal)[1]
    assert buttons_of(agent.planner.plan(pressed(), goal, state=state)) == [second, first]
    with agent.planner.keep(state):
        assert buttons_of(agent.planner.plan(pressed(), goal)) == [second, first]


def test_an_event_that_nobody_asked_for_is_undone(puzzle):
    agent, goal = puzzle.learn_policy(policy_steps=1, samples=1), pressed(3)
    state = agent.predict(pressed(), goal=goal)[1]
    assert sorted(buttons_of(agent.planner.plan(pressed(8), goal, state=state))) == [3, 8]


def carries(random):
    """A hand carries either of two blocks to anywhere that the other is not."""
    hands, blocks = [random.uniform(-1, 1, 2)], [np.array([[-0.5, 0], [0.5, 0]])]
    for block in random.integers(2, size=12):
        while np.linalg.norm((end := random.uniform(-1, 1, 2)) - blocks[-1][1 - block]) < 0.4:
            pass
        hands += [*np.linspace(hands[-1], blocks[-1][block], 15)[1:]]
        blocks += [blocks[-1]] * 14
        for hand in np.linspace(hands[-1], end, 7)[1:]:
            hands.append(hand)
            blocks.append(np.where(np.arange(2)[:, None] == block, hand, blocks[-1]))
    return episode(hands, np.reshape(blocks, (-1, 4)))


def test_two_blocks_change_places_by_way_of_a_free_spot():
    data = load_dataset(
        [carries(np.random.default_rng(seed)) for seed in range(80)], achieved_goal=[2, 3, 4, 5]
    )
    agent = (
        GASAgent(data, GASConfig(dynamics_steps=0, effort=0.4), seed=0).learn_tdr().build_graph()
    )
    start, swapped = np.array([0, 0, -0.5, 0.3, 0.5, 0.3]), np.array([0.5, 0.3, -0.5, 0.3])
    assert len(agent.planner.plan(start, start[2:] - [0, 0.8, 0, 0.8]).waypoints) == 3
    blocks = agent.planner.plan(start, swapped).waypoints[:, 2:]
    assert len(blocks) == 4 and blocks[-1] == pytest.approx(swapped)
    assert np.linalg.norm(blocks[:, :2] - blocks[:, 2:], axis=1).min() > 0.3
