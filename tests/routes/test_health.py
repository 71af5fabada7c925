import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, GASConfig, GASError, GASWarning, collect
from tests.rooms import QUICK, room


def failed(agent):
    return {check.name for check in agent.health if not check.ok}


def test_a_healthy_run_passes_every_check(agent):
    assert {check.stage for check in agent.health} == {"tdr", "graph", "policy", "forecast"}
    assert not failed(agent)


def test_a_collapsed_tdr_warns(scraps):
    config = QUICK.replace(tdr_expectile=0.999, inputs="raw")
    with pytest.warns(GASWarning, match="collapsed.*tdr_expectile"):
        assert failed(GASAgent(scraps, config, seed=0).learn_tdr()) == {"stretch"}


@pytest.mark.parametrize("edges", ["observed", "nearby"])
def test_data_in_two_halves_warns(scraps, edges):
    second_half = np.arange(scraps.n_rows) >= scraps.episode_ends[scraps.n_episodes // 2]
    states = scraps.observations + 30 * second_half[:, None]
    agent = GASAgent(Dataset(states, scraps.actions, scraps.episode_ends), QUICK, seed=0)
    with pytest.warns(GASWarning, match="unconnected components"):
        agent.learn_tdr().build_graph(edges=edges)
    assert "connected" in failed(agent)
    if edges == "observed":
        assert "no way" in agent.planner.plan([2, 2], [32, 32]).problem


def test_shuffled_actions_warn(scraps, agent_file):
    actions = np.random.default_rng(0).permutation(scraps.actions)
    agent = GASAgent.load(
        agent_file, dataset=Dataset(scraps.observations, actions, scraps.episode_ends)
    )
    with pytest.warns(GASWarning, match="barely depends on its direction"):
        assert failed(agent.learn_policy()) == {"steering", "forecast"}


def test_a_graph_that_misses_the_data_warns(agent_file):
    # A slow ellipse is nowhere straight, so only its last rows pass the filter.
    turns = np.linspace(0, 20, 1000)
    laps = np.stack([6 + 5 * np.cos(turns), 10 + np.sin(turns)], axis=1)
    agent = GASAgent.load(agent_file, dataset=Dataset(laps, np.zeros((1000, 2)), [1000]))
    with pytest.warns(GASWarning, match="Lower te_threshold"):
        assert "coverage" in failed(agent.build_graph(horizon=3, te_threshold=1))


def test_edges_that_no_data_supports_warn(agent_file):
    agent = GASAgent.load(agent_file, dataset=collect(room(steps=1), steps=300))
    with pytest.warns(GASWarning, match="never makes the move"):
        assert "unsupported_edges" in failed(agent.build_graph(edges="nearby", horizon=4))


def test_states_that_never_change_are_refused():
    with pytest.raises(GASError, match="never change"):
        GASAgent(Dataset(np.ones((50, 2)), np.ones((50, 2)), [25, 50]), GASConfig()).learn()
