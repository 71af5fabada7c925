"""The forecast, and what the model of the dynamics lets the agent do."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binomtest

from benchmarks.generality.flaws import Blinkered
from benchmarks.generality.machines import Pendulum
from benchmarks.generality.mazes import Maze, Spiral, ThinWalls
from benchmarks.measure import forgetful
from gas_gym import (
    Dataset,
    GASAgent,
    GASConfig,
    GASError,
    GASWarning,
    collect,
    evaluate,
    load_dataset,
)
from gas_gym.controllers.one_step import OneStep
from tests.rooms import INSTANT, QUICK, UNHEALTHY, room
from tests.saving.test_released_agents import FIXTURES

MAZE2D = Path(__file__).parents[3] / "shared" / "d4rl" / "maze2d-large-20k.hdf5"
SHORT = GASConfig(tdr_steps=1500, policy_steps=800, objective="bc", precision="float32")


def learned(world, config=SHORT, rows=60_000):
    env = world()
    env.ends_at_goal = False
    return GASAgent(collect(env, env.drive, rows), config, seed=0).learn()


def success(agent, world):
    return evaluate(agent, world, 40, max_steps=world.limit).success_rate


def test_it_is_near_the_truth_and_is_saved(agent, agent_file):
    forecast = GASAgent.load(agent_file).forecast()
    assert forecast == agent.forecast()
    assert forecast.success_rate == pytest.approx(evaluate(agent, room(), 50).success_rate, abs=0.2)
    assert f"forecast {forecast.success_rate:.0%}" in repr(agent)


@pytest.mark.filterwarnings(UNHEALTHY)
def test_it_follows_an_agent_that_fails_in_a_part_of_the_world(scraps, agent_file, monkeypatch):
    def frozen_beyond_the_wall(controller, actor):
        def play(states, *rest):
            actions, memory = sound(states, *rest)
            return actions * (states[:, :1] < 9), memory

        sound = player(controller, actor)
        return play

    player = OneStep.player
    monkeypatch.setattr(OneStep, "player", frozen_beyond_the_wall)
    agent = GASAgent.load(agent_file, dataset=scraps)
    agent.build_graph(horizon=3).learn_policy(objective="bc", policy_steps=200, manoeuvres=False)
    assert agent.planner.graph.is_connected("strong")  # So that only the policy can be at fault.
    forecast, truth = agent.forecast(), evaluate(agent, room(), 100).success_rate
    assert 0.35 < truth < 0.65 and forecast.success_rate == pytest.approx(truth, abs=0.15)
    assert forecast.failures == {"ran out of time": 200 - forecast.successes}
    wilson = binomtest(forecast.successes, 200).proportion_ci(method="wilson")
    assert forecast.interval == pytest.approx(tuple(wilson), abs=1e-4)


@pytest.mark.filterwarnings(UNHEALTHY)
def test_a_run_that_will_fail_says_so_and_names_the_stage(scraps, agent_file):
    actions = np.random.default_rng(0).permutation(scraps.actions)
    shuffled = Dataset(scraps.observations, actions, scraps.episode_ends)
    with pytest.warns(GASWarning, match="forecast.*reaches only.*policy stage is at fault"):
        agent = GASAgent.load(agent_file, dataset=shuffled).learn_policy()
    assert agent.forecast().success_rate < 0.4 > evaluate(agent, room(), 50).success_rate


class Stopping(Maze):
    """Someone keeps pressing its stop button."""

    def advance(self, states, actions):
        return states if self.steps // 20 % 4 == 1 else super().advance(states, actions)


@pytest.mark.filterwarnings(UNHEALTHY)
@pytest.mark.parametrize("world", [Blinkered, ThinWalls, Stopping])
def test_goals_are_not_counted_as_met_where_places_look_alike(world, tmp_path):
    config = SHORT.replace(tdr_steps=600, policy_steps=300, horizon=4, manoeuvres=False)
    learned(world, config, 100_000).save(tmp_path / "agent.gas")
    agent = GASAgent.load(tmp_path / "agent.gas")
    forecast = agent.forecast(tolerance=0.4)
    assert ("mistook one place for another" in forecast.failures) == (world is Blinkered)
    if world is Blinkered:
        assert forecast.success_rate == pytest.approx(success(agent, world), abs=0.25)
        assert "places look alike" in agent.health[-1].problem


@pytest.mark.filterwarnings(UNHEALTHY)
def test_one_is_made_on_request_or_refused_with_the_reason(scraps):
    agent = GASAgent(scraps, INSTANT, seed=0)
    with pytest.raises(GASError, match="Call learn"):
        agent.forecast()
    assert agent.learn().summary()["forecast"] is None
    assert agent.forecast().episodes == 200
    for kind in ("vectors", "light"):
        with pytest.raises(GASError, match="dataset="):
            GASAgent.load(FIXTURES / "format-2" / f"{kind}.gas").forecast()


@pytest.mark.filterwarnings(UNHEALTHY)
def test_a_goal_inside_the_wall_is_not_reachable(scraps):
    states = np.hstack([scraps.observations, scraps.actions[:, :1]])
    for data in (
        scraps,
        Dataset(states, scraps.actions, scraps.episode_ends, achieved_goals=states[:, :2]),
    ):
        planner = GASAgent(data, QUICK.replace(horizon=2), seed=0).learn_tdr().build_graph().planner
        start = data.observations[0]
        assert "far from all" in planner.plan(start, [6, 3]).problem
        assert planner.plan(start, [10, 3]).reachable


def test_with_no_state_it_gets_round_a_spirals_corners():
    assert success(forgetful(learned(Spiral)), Spiral) >= 0.9


def test_it_finds_walls_that_have_no_thickness(monkeypatch):
    monkeypatch.setattr("gas_gym.dynamics.forecast._SEARCHED_STEPS", 1000)
    assert success(forgetful(learned(ThinWalls)), ThinWalls) >= 0.9


def test_it_swings_a_pendulum_up_and_stays(monkeypatch):
    monkeypatch.setattr("gas_gym.dynamics.forecast._SEARCHED_STEPS", 1000)
    assert evaluate(learned(Pendulum), Pendulum(), 10, max_steps=200).success_rate >= 0.9


@pytest.mark.skipif(not MAZE2D.exists(), reason="needs D4RL's file")
def test_thin_data_from_an_expert_raises_no_false_alarm():
    with pytest.warns(GASWarning, match="2 row.s. are left out"):
        data = load_dataset(MAZE2D)
    with warnings.catch_warnings(action="error", category=GASWarning):
        agent = GASAgent(data, SHORT, seed=0).learn()
    for cell in ((1, 6), (7, 9), (5, 4), (3, 8)):
        assert agent.planner.plan([3, 6, 0, 0], [*cell, 0, 0]).reachable
    assert not agent.planner.plan([3, 6, 0, 0], [2, 2, 0, 0]).reachable
