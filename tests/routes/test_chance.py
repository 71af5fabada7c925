"""Outcomes, costs, edits that last, goals as tests, and the causes of failure."""

import io
import json
from itertools import pairwise

import gymnasium
import numpy as np
import pytest

from benchmarks.chance.worlds import Cliff
from gas_gym import GASAgent, GASError, collect, evaluate, load_dataset, plot
from tests.rooms import QUICK, UNHEALTHY, across, room

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def reloaded(agent):
    file = io.BytesIO()
    agent.save(file)
    return GASAgent.load(io.BytesIO(file.getvalue()))


def on_the_bend(point):
    return 3 < point[0] < 9 and 7 <= point[1] < 10


def highest(plan):
    return plan.waypoints[:, 1].max()


@pytest.fixture
def own(agent_file):
    return GASAgent.load(agent_file)


@pytest.fixture(scope="module")
def cliff():
    data = collect(Cliff(roams=True), steps=20_000, seed=0)
    return GASAgent(data, QUICK, seed=0).learn()


def test_a_sure_long_way_beats_a_lucky_short_one_and_its_chance_is_the_truth(cliff):
    plan = cliff.planner.plan(Cliff().reset(seed=0)[0])
    assert plan.waypoints[np.isin(plan.waypoints[:, 0], [2, 3, 4, 5, 6]), 1].min() >= 2
    success = evaluate(cliff, Cliff, 200).success_rate
    assert success > 0.85 and plan.chance == pytest.approx(success, abs=0.08) and plan.chance < 1
    assert reloaded(cliff).planner.plan(Cliff().reset(seed=0)[0]).chance == plan.chance


def test_sure_edges_are_sure_and_an_unreachable_goal_has_no_chance(agent):
    plan, none = agent.planner.plan(START, GOAL), agent.planner.plan(START, [40, 40])
    assert (plan.chance, plan.cost) == (1, 0) and set(agent.planner.graph.es["chance"]) == {1}
    assert (none.chance, none.cost) == (0, np.inf)


class Hatch(gymnasium.Wrapper):
    """The room, slowed down, with a hatch that leads to the far leg or to the top."""

    def __init__(self):
        super().__init__(room(steps=30, terminate=False))

    def step(self, action):
        _, *rest = self.env.step(0.3 * action)
        own = self.unwrapped
        if np.linalg.norm(own.point - [2, 1]) < 1:
            own.point = np.array([10.0, 5] if own.np_random.random() < 0.5 else [8.0, 11])
        return own.observe(), *rest


@pytest.mark.filterwarnings("ignore:The observations jump")
def test_a_teleport_is_taken_where_it_pays_and_passed_where_it_does_not():
    data = collect(Hatch(), steps=40_000, seed=0)
    planner = GASAgent(data, QUICK, seed=0).learn_tdr().build_graph().planner
    assert min(planner.graph.es["chance"]) < 0.6
    assert planner.plan([2, 3], GOAL).steps < planner.plan([2, 7], GOAL).steps
    # Going by, it keeps off the hatch.
    passing = planner.plan([0.3, 3], [3.7, 3])
    assert np.linalg.norm(passing.waypoints - [2, 1], axis=1).min() > 1.3


@pytest.mark.filterwarnings("ignore:The observations jump")
def test_there_is_a_way_back_from_where_the_data_only_ever_went_on_to_jump():
    def episode(*stops, landing=()):
        legs = [np.linspace(a, b, 4 * abs(b - a), endpoint=False) for a, b in pairwise(stops)]
        along = np.concatenate([*legs, landing])
        along += random.normal(0, 0.02, len(along))
        points = np.column_stack([along, along])
        return {"observations": points, "actions": np.diff(points, axis=0).clip(-0.3, 0.3)}

    random = np.random.default_rng(0)
    data = [episode(0, 20, 0) for _ in range(20)]
    data += [episode(15, 30, landing=[60, 60.1, 60.2]) for _ in range(20)]
    planner = GASAgent(data, QUICK.replace(horizon=4), seed=0).learn_tdr().build_graph().planner
    plan = planner.plan([25, 25], [2, 2])
    assert plan.reachable and plan.chance > 0.95


def test_the_weight_trades_cost_against_time_and_is_saved(agent_file, scraps):
    def mud(points, _):
        return np.array([1 + 20 * on_the_bend(point) for point in points])

    agent = GASAgent(load_dataset(scraps, cost=mud), QUICK, seed=0).learn_tdr().build_graph()
    agent.planner.cost_weight = 0
    quick = agent.planner.plan(START, GOAL)
    agent.planner.cost_weight = 3
    cheap = agent.planner.plan(START, GOAL)
    assert quick.steps < cheap.steps and cheap.cost < quick.cost / 1.5 and highest(cheap) >= 10
    near = agent.planner.plan([1, 1], [1, 6])
    assert near.cost == pytest.approx(near.steps, rel=0.15)
    assert reloaded(agent).planner.plan(START, GOAL).cost == cheap.cost
    for planner, weight in ((agent.planner, -1), (GASAgent.load(agent_file).planner, 1)):
        with pytest.raises(GASError, match=r"from 0 up|knows no costs"):
            planner.cost_weight = weight


def test_a_penalty_turns_a_route_only_if_it_is_worth_the_detour(own):
    usual = own.planner.plan(START, GOAL)
    with own.planner.penalize(on_the_bend, 20):
        assert highest(own.planner.plan(START, GOAL)) >= 10 > highest(usual)
    with own.planner.penalize(lambda point: 4 < point[0] < 8, 20):
        assert own.planner.plan(START, GOAL).reachable
    with own.planner.penalize(on_the_bend, 0):
        np.testing.assert_array_equal(own.planner.plan(START, GOAL).waypoints, usual.waypoints)


@pytest.mark.parametrize(
    "edit",
    [
        lambda planner: planner.avoid(on_the_bend),
        lambda planner: planner.avoid([[6, 8.5]], radius=1.5),
        lambda planner: planner.penalize(on_the_bend, 20),
    ],
)
def test_an_edit_is_saved_and_can_be_undone_after_loading(own, edit):
    usual = own.planner.plan(START, GOAL).waypoints
    edit(own.planner)
    wanted, loaded = own.planner.plan(START, GOAL).waypoints, reloaded(reloaded(own)).planner
    np.testing.assert_array_equal(loaded.plan(START, GOAL).waypoints, wanted)
    assert wanted[:, 1].max() > usual[:, 1].max()
    loaded.edits[0].undo()
    np.testing.assert_array_equal(loaded.plan(START, GOAL).waypoints, usual)


def test_an_export_acts_on_the_edits_and_the_outcomes(own, cliff, tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    own.planner.avoid(on_the_bend)
    for agent, env in ((own, across()), (cliff, Cliff())):
        robot, seen = exported(agent, tmp_path, traced=False), env.reset(seed=0)[0]
        assert gaps(agent, robot, env, 12)[0].max() < 1e-3
        assert robot.planner.plan(seen).chance == pytest.approx(agent.planner.plan(seen).chance)


def test_a_goal_may_be_a_test(own):
    def in_the_far_leg(point):
        return point[0] > 8 and point[1] < 4

    env, state, goal = across(terminate=False), None, own.planner.nearest_of(in_the_far_leg)
    observation = env.reset()[0]
    for _ in range(40):
        action, state = own.predict(observation, state, deterministic=True, goal=goal)
        observation = env.step(action)[0]
    assert in_the_far_leg(observation["observation"])
    assert 10 < own.planner.plan(START, in_the_far_leg).steps < own.planner.plan(START, GOAL).steps
    with pytest.raises(GASError, match="No recorded state passes"):
        own.planner.plan(START, lambda point: point[0] > 99)


class Glued(gymnasium.Wrapper):
    def step(self, action):
        return self.env.step(0 * action)


class Swept(gymnasium.Wrapper):
    def step(self, action):
        self.unwrapped.point = np.array([30.0, 30])
        return self.env.step(action)


class Fragile(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, _, truncated, info = self.env.step(action)
        return observation, reward, True, truncated, info | {"broke": np.float32(2)}


class Fussy(gymnasium.Wrapper):
    def step(self, action):
        return *self.env.step(action)[:4], {"success": False}


@pytest.mark.filterwarnings("ignore:The (goal|observation) is far")
@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("no route", lambda: room(start=START, goal=(40, 40))),
        ("strayed", lambda: Swept(across())),
        ("stalled", lambda: Glued(across())),
        ("ended by the env", lambda: Fragile(across())),
        ("missed the goal", lambda: Fussy(across(terminate=False, steps=80))),
        ("out of time", lambda: across(steps=8)),
    ],
)
def test_a_failure_has_its_cause(agent, cause, make):
    result = evaluate(agent, make(), 1)
    (episode,) = result.episodes
    assert episode.cause == cause and result.causes == {cause: 1} and cause in repr(result)
    assert episode.info["success"] is False and episode.info.get("broke", 2) == 2
    assert ("broke" in episode.info) == (cause == "ended by the env")
    json.dumps(result.summary())


def test_trajectories_are_kept_as_data_and_failures_are_drawn(agent):
    result = evaluate(agent, across(steps=8), 2, keep_trajectories=True)
    data = load_dataset([episode.trajectory for episode in result.episodes])
    assert data.n_transitions == 16 and evaluate(agent, across(), 1).episodes[0].cause is None
    lines = plot(agent, evaluation=result).axes[0].lines
    (marks,) = [line for line in lines if line.get_label() == "out of time: 2"]
    np.testing.assert_allclose(marks.get_xydata(), data.observations[[8, 17]], atol=1e-5)
