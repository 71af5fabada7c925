"""Adding data to an agent whose own data is gone."""

import warnings
from pathlib import Path

import numpy as np
import pytest

from gas_gym import (
    Dataset,
    GASAgent,
    GASError,
    GASPlannerWrapper,
    GASWarning,
    collect,
    evaluate,
    load_dataset,
)
from gas_gym.graph import merge as merging
from tests.rooms import INSTANT, UNHEALTHY, across, free, part_of, room

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
FAR_END = np.array([23.0, 10.0])


def step(point, action):
    """Move in the room, and in a corridor that has since been opened from its top right."""
    for move in np.diag(action):
        x, y = point + move
        point = point + move if free((x, y)) or (12 <= x <= 24 and 8 <= y <= 12) else point
    return point


@pytest.fixture(scope="module")
def corridor():
    random, walks = np.random.default_rng(0), []
    for start in random.uniform((9, 8), (24, 12), (600, 2)):
        actions, points = random.uniform(-1, 1, (9, 2)), [start]
        for action in actions[:-1]:
            points.append(step(points[-1], action))
        walks.append({"observations": np.array(points), "actions": actions})
    return walks


def arrives(agent, point, goal):
    state = None
    for _ in range(70):
        action, state = agent.predict(point, state, deterministic=True, goal=goal)
        point = step(point, action)
    return np.linalg.norm(point - goal) < 1


@pytest.mark.parametrize("edges", ["observed", "nearby"])
def test_a_missing_corridor_is_unreachable_until_its_data_is_added(
    agent_file, scraps, tmp_path, edges
):
    x, y = scraps.observations.T
    agent = GASAgent.load(agent_file, dataset=part_of(scraps, (x < 4) | (x > 8)))
    with pytest.warns(GASWarning, match="connected"):
        agent.build_graph(edges=edges).save(tmp_path / "halves.gas")
    agent = GASAgent.load(tmp_path / "halves.gas")
    env = GASPlannerWrapper(across(), agent.planner)
    plan = agent.planner.plan(START, GOAL)
    assert not (plan.reachable or env.reset()[1]["reachable"]) and plan.steps == np.inf
    assert repr(plan).startswith("Plan(unreachable: the data shows no way")

    nodes, edit = agent.planner.graph.vcount(), agent.planner.avoid(lambda point: point[1] > 11)
    with warnings.catch_warnings(action="error"):
        agent.extend(part_of(scraps, (x > 2) & (x < 10) & (y > 7)))
    assert agent.planner.graph.vcount() > nodes and all(check.ok for check in agent.health)
    assert env.reset()[1]["reachable"] and agent.planner.edits == (edit,)
    assert not agent.planner.plan(START, [6, 11.7]).reachable
    edit.undo()
    agent.save(tmp_path / "whole.gas")
    for each in (agent, GASAgent.load(tmp_path / "whole.gas")):
        route = each.planner.plan(START, GOAL).waypoints
        assert np.linalg.norm(np.diff([START, *route, GOAL], axis=0), axis=1).max() < 3
        # The paper's planner can park this braking policy on a node, with or without extend.
        assert edges == "nearby" or evaluate(each, across(), episodes=1).success_rate == 1


def test_one_trajectory_opens_a_way_in_its_own_direction(agent_file, scraps):
    x = scraps.observations[:, 0]
    with pytest.warns(GASWarning, match="connected"):
        agent = GASAgent.load(agent_file, dataset=part_of(scraps, (x < 4) | (x > 8))).build_graph()
    points = np.linspace((2, 10), (10, 10), 17)
    agent.extend([{"observations": points, "actions": np.tile([0.5, 0], (17, 1))}])
    assert agent.planner.plan(START, GOAL).reachable


def test_data_that_is_known_already_changes_little(agent, agent_file, scraps):
    again = GASAgent.load(agent_file).extend(part_of(scraps, np.arange(scraps.n_rows) < 2000))
    assert again.planner.graph.vcount() < 1.05 * agent.planner.graph.vcount()
    assert sum(again.planner.graph.es["support"]) > sum(agent.planner.graph.es["support"])
    steps = (each.planner.plan(START, GOAL).steps for each in (agent, again))
    assert next(steps) == pytest.approx(next(steps), rel=0.1)


def test_new_ground_warns_and_fine_tuning_learns_it_without_forgetting(
    agent_file, corridor, tmp_path
):
    agent = GASAgent.load(agent_file)
    assert "far from all" in agent.planner.plan(START, FAR_END).problem
    with pytest.warns(GASWarning, match="outside what ψ has seen.*fine_tune=True"):
        agent.extend(corridor).save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    assert [check.name for check in agent.health if not check.ok] == ["familiar"]
    before = agent.planner.embed(np.array([START, GOAL]))
    with warnings.catch_warnings(action="error"):
        agent.extend(corridor, fine_tune=True).save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    assert np.linalg.norm(agent.planner.embed(np.array([START, GOAL])) - before, axis=1).max() < 1
    assert arrives(agent, START, FAR_END) and arrives(agent, FAR_END, GOAL)
    assert arrives(agent, GOAL, START)


@pytest.mark.filterwarnings(UNHEALTHY)
def test_partial_goals_reach_the_new_data_and_their_index_stays_bounded(scraps, monkeypatch):
    x = scraps.observations[:, 0]
    left = load_dataset(part_of(scraps, x < 4), achieved_goal=[0])
    agent = GASAgent(left, INSTANT.replace(horizon=2), seed=0).learn()
    assert "goal is far" in agent.planner.plan(START, [11.5]).problem
    monkeypatch.setattr(merging, "MAX_INDEXED_GOALS", 2000)
    agent.extend(part_of(scraps, x > 3), fine_tune=True)
    assert "goal is far" not in str(agent.planner.plan(START, [11.5]).problem)
    assert len(agent._model.goal_index.goals) == 2000


def test_a_file_of_the_first_format_can_be_extended():
    agent = GASAgent.load(Path(__file__).parents[1] / "fixtures" / "format-1.gas")
    nodes, more = (
        agent.planner.graph.vcount(),
        collect(room("partial", terminate=False), steps=2000),
    )
    assert agent.extend(more).planner.graph.vcount() > nodes
    assert agent.planner.plan(across("partial").reset()[0]).reachable


def test_bad_data_leaves_the_agent_as_it_was(agent_file, scraps, tmp_path):
    agent = GASAgent.load(agent_file)
    wide = np.pad(scraps.observations, ((0, 0), (0, 1)))
    with pytest.raises(GASError, match="data like the one"):
        agent.extend(Dataset(wide, scraps.actions, scraps.episode_ends))
    agent.save(tmp_path / "a.gas")
    assert (tmp_path / "a.gas").read_bytes() == agent_file.read_bytes()
    with pytest.raises(GASError, match="no graph yet"):
        GASAgent(scraps).extend(scraps)
