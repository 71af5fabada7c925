"""Control by the model, on a car that must park to a pose."""

import io

import numpy as np
import pytest

from benchmarks.generality.docking import Yard
from benchmarks.generality.machines import wrapped
from gas_gym import GASAgent, GASConfig, GASError, Goal, collect, evaluate
from gas_gym.dynamics import forecast
from tests.rooms import INSTANT, UNHEALTHY, part_of, saved

BRIEF = GASConfig(tdr_steps=1000, policy_steps=300, objective="bc", precision="float32")
pytestmark = pytest.mark.filterwarnings(UNHEALTHY)
START = np.array([3.0, 6.0, 0.0])


@pytest.fixture(scope="module")
def drives():
    env = Yard()
    return collect(env, env.drive, 30_000)


@pytest.fixture(scope="module")
def content(drives):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forecast, "EPISODES", 30)
        return saved(GASAgent(drives, BRIEF, seed=0).learn())


@pytest.fixture
def car(content):
    return GASAgent.load(io.BytesIO(content))


def drive(agent, goal, steps, start=START):
    world, states, state = Yard(), [start], None
    for _ in range(steps):
        action, state = agent.predict(states[-1], state, deterministic=True, goal=goal)
        states.append(world.advance(states[-1][None], action[None])[0])
    return np.array(states)


def test_it_is_chosen_from_the_evidence_and_parks_as_forecast(car):
    controller = car.summary()["kinds"]["controller"]
    assert controller["kind"] == "manoeuvres" and "and the actor" in controller["reason"]
    success = evaluate(car, Yard, 20, max_steps=Yard.limit).success_rate
    assert success >= 0.9
    assert car.forecast(Yard.tolerance).success_rate == pytest.approx(success, abs=0.15)


def test_it_moves_sideways_says_that_it_has_arrived_and_stays(car):
    goal = Goal([3.0, 7.0, 0.0], [0.15, 0.15, 0.1])
    arrived = car.arrived(drive(car, goal, 110), goal)
    assert not arrived[0] and arrived[-30:].all()


def test_a_sideways_offset_is_farther_than_the_same_way_ahead(car):
    ahead, beside = (car.planner.plan(START, START + way).steps for way in np.eye(3)[:2])
    assert beside > 2 * ahead


def test_edges_keep_to_the_heading(car):
    graph = car.planner.graph
    first, second = np.array(graph.vs["observation"])[np.array(graph.get_edgelist()).T]
    turn = first[:, 2] + wrapped(second[:, 2] - first[:, 2]) / 2
    move = ((second - first)[:, :2] @ [1, 1j]) * np.exp(-1j * turn)
    assert np.abs(move.imag).mean() < 0.5 * np.abs(move.real).mean()


def test_a_column_that_is_left_out_is_free(car):
    end = drive(car, {"observation[0]": 8.0, "observation[2]": 2.5 * np.pi}, 60)[-1]
    np.testing.assert_allclose(end[[0, 2]], [8, np.pi / 2], atol=0.15)


def test_it_keeps_out_of_what_is_avoided(car):
    def gaps():
        return np.linalg.norm(
            drive(car, [10.0, 6.0, 0.0], 40, START - [1, 0, 0])[:, :2] - 6, axis=1
        )

    assert gaps().min() < 0.7
    car.planner.avoid(lambda state: np.linalg.norm(state[:2] - 6) < 1.5)
    assert gaps().min() > 1


def test_the_actor_drives_in_places_that_were_added_later(drives):
    config = INSTANT.replace(manoeuvres=True, dynamics_steps=20, tdr_steps=200)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forecast, "EPISODES", 2)
        agent = GASAgent(part_of(drives, drives.observations[:, 0] < 5), config, seed=0).learn()
    known = agent.planner.graph.vcount()
    planner = agent.extend(part_of(drives, drives.observations[:, 0] > 4), fine_tune=True).planner
    start, goal = planner.graph.vs["observation"][-2:]
    assert planner.graph.vcount() > known + 2
    searching = agent.predict(start, deterministic=True, goal=goal)[0]
    planner._pilot = None
    np.testing.assert_array_equal(agent.predict(start, deterministic=True, goal=goal)[0], searching)


def test_the_export_searches_as_predict_does(car, tmp_path):
    from tests.export.packages import exported  # It skips without the export extra.

    robot, goal = exported(car, tmp_path), np.array([8, 8, 1.0])
    state, found = None, []
    for seen in drive(car, goal, 30):
        action = robot.predict(seen, state, deterministic=True, goal=goal)[0]
        expected, state = car.predict(seen, state, deterministic=True, goal=goal)
        found.append(np.abs(action - expected).max())
    assert (
        np.mean(np.less(found, 1e-3)) >= 0.9
    )  # Rounding may tip the choice between two manoeuvres.


def test_an_actor_that_arrives_exactly_keeps_its_speed(agent):
    assert agent.summary()["kinds"]["controller"]["kind"] == "one step"


def test_it_needs_the_dynamics(drives):
    with pytest.raises(GASError, match="manoeuvres=True needs"):
        GASAgent(drives, INSTANT.replace(manoeuvres=True)).learn()
