import importlib
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import igraph
import numpy as np
import pytest
from gymnasium import spaces

import gas_gym
from gas_gym import Dataset, GASAgent, GASError, GASPlannerWrapper
from gas_gym.export.graphml import as_graphml
from tests.encoders.test_images import BRIEF, PAPER, draw, film, filmed
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, UNHEALTHY, across, room
from tests.saving.test_released_agents import FIXTURES

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
example = importlib.import_module("examples.act_from_export")


@pytest.fixture(scope="module")
def folder(agent, tmp_path_factory):
    return agent.export(tmp_path_factory.mktemp("exported"))[0].parent


def assert_alike(agent, exported, pairs):
    """Compare the actions for (observation, goal) pairs."""
    expected = np.array([agent.predict(o, goal=g, deterministic=True)[0] for o, g in pairs])
    found = np.array([exported.act(*pair) for pair in pairs])
    assert found.dtype == expected.dtype and len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


def test_the_example_acts_as_predict_does_for_a_whole_episode(agent, folder):
    command = [sys.executable, "-I", "-X", "importtime", example.__file__, folder]
    env, lines, expected, state = across(), [], [], None
    observation, done = env.reset(seed=0)[0], False
    while not done:
        action, state = agent.predict(observation, state, deterministic=True)
        lines.append(json.dumps(observation, default=np.ndarray.tolist))
        expected.append(action)
        observation, _, done, truncated, _ = env.step(action)
        assert not truncated
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    found = [json.loads(line) for line in result.stdout.splitlines()]
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "onnxruntime" in imported and not imported & {"torch", "gas_gym", "gymnasium", "onnx"}


def test_it_does_so_between_any_two_states(agent, scraps, folder):
    pairs = np.random.default_rng(0).choice(scraps.observations, (100, 2))
    assert_alike(agent, example.ExportedAgent(folder), pairs)


def assert_same_aims(agent, env, folder):
    """Follow an episode, and compare the example's directions with the wrapper's."""
    (folder / "graph").write_bytes(as_graphml(agent._model, {}))
    graph = igraph.Graph.Read_GraphML(str(folder / "graph"))
    goal = env.reset(seed=0)[0]["desired_goal"]
    routes = example.Routes(graph, agent.planner.embed(goal[None]))
    env = GASPlannerWrapper(env, agent.planner)
    steered, done = env.reset(seed=0)[0], False
    while not done:
        here = agent.planner.embed(steered)
        move = np.append(routes.aim(here) - here, agent.config.arrival)
        np.testing.assert_allclose(move / np.linalg.norm(move), steered["direction"], atol=1e-5)
        steered, _, *endings, _ = env.step(agent.predict(steered, deterministic=True)[0])
        done = any(endings)


def test_it_follows_the_papers_graph(agent_file, scraps, tmp_path):
    agent = GASAgent.load(agent_file, dataset=scraps).build_graph(edges="nearby", hand_over=2)
    for env in (across(), room(start=(2, 1), goal=(3, 11))):
        assert_same_aims(agent, env, tmp_path)


def test_the_networks_take_a_batch_and_name_no_local_path(agent, scraps, folder):
    states = scraps.observations[:7]
    (points,) = example.ExportedAgent(folder).psi.run(["embedding"], {"observation": states})
    np.testing.assert_allclose(points, agent.planner.embed(states), atol=1e-4)
    package = str(Path(gas_gym.__file__).parent).encode()
    assert not any(package in path.read_bytes() for path in folder.iterdir())


def test_another_library_reads_the_graph(agent, folder):
    graph = pytest.importorskip("networkx").read_graphml(folder / "graph.graphml")
    mine = agent.planner.graph
    assert graph.is_directed() and len(graph.edges) == mine.ecount()
    edge = mine.es[-1]
    wanted = pytest.approx(edge.attributes() | {"outcomes": "[]"})
    assert graph.edges[f"n{edge.source}", f"n{edge.target}"] == wanted
    for name in ("embedding", "observation"):
        assert json.loads(graph.nodes["n3"][name]) == mine.vs[3][name].tolist()


def test_a_dict_with_a_quaternion_partial_goals_and_discrete_actions(scraps, run, tmp_path):
    ends = scraps.episode_ends[:150]
    points, moves = scraps.observations[: ends[-1]], scraps.actions[: ends[-1]]
    turn = np.hstack([points, np.ones((len(points), 2))])
    # Keys are the user's text, and may be what the networks call their own values.
    state = {"action": points, "value_0": turn / np.linalg.norm(turn, axis=1, keepdims=True)}
    choices = 3 + (moves > 0) @ [1, 2]
    options = {"achieved_goals": points, "action_space": spaces.Discrete(4, start=3)}
    data = Dataset(state, choices, ends, goal_key="<to> & \x01", **options)
    agent = GASAgent(data, INSTANT, seed=0, device="cpu").learn()
    assert agent._model.tdr.encoding.quaternions == (2,)
    agent.save(tmp_path / "a.gas")
    code, out = run("export", tmp_path / "a.gas", "--out", tmp_path / "new")
    assert code == 0 and "goal.onnx" in out
    rows = [{key: value[row] for key, value in state.items()} for row in range(0, ends[-1], 45)]
    pairs = [(row | {data.goal_key: points[n]}, None) for n, row in enumerate(rows)]
    exported = example.ExportedAgent(tmp_path / "new")
    assert_alike(agent, exported, [*pairs, *zip(rows, rows[::-1], strict=True)])


def test_an_image_beside_a_vector_with_image_goals_and_wide_bounds(scraps, tmp_path):
    clips = film(scraps, "channels first", 30)
    state = {"arm": np.arange(clips.n_rows)[:, None] % 9.0, "camera": clips.observations}
    space = spaces.Box(np.array([[0], [-9]]), np.array([[2], [-3]]), dtype=np.float64)
    actions = clips.actions * (1, 3) + (1, -6)
    data = Dataset(state, actions, clips.episode_ends, action_space=space)
    agent = GASAgent(data, BRIEF, seed=0, device="cpu").learn()
    rows = [{key: value[row] for key, value in state.items()} for row in range(0, 270, 31)]
    pairs = [(row, goal) for row in rows for goal in (rows[0], rows[1]["camera"])]
    assert_alike(agent, example.ExportedAgent(agent.export(tmp_path)[0].parent), pairs)


def test_the_papers_method_on_a_frame_stack(scraps, tmp_path):
    config = PAPER.replace(frame_stack=2, horizon=1)
    agent = GASAgent(film(scraps, episodes=30), config, seed=0, device="cpu").learn()
    exported = example.ExportedAgent(agent.export(tmp_path)[0].parent)
    env = GASPlannerWrapper(gymnasium.wrappers.TimeLimit(filmed(), 5), agent.planner)
    steered, goal = env.reset(seed=0)[0], np.tile(draw((10, 1)), 2)
    for _ in range(4):
        action, _ = agent.policy.predict(steered, deterministic=True)
        np.testing.assert_allclose(exported.act(steered["observation"], goal), action, atol=1e-5)
        steered = env.step(np.float32([0, 1]))[0]


@pytest.mark.parametrize("kind", ["window", "odometry"])
def test_an_agent_that_looks_through_a_window_or_follows_headings(kind, tmp_path):
    agent = GASAgent.load(FIXTURES / "format-4" / f"{kind}.gas")
    exported = example.ExportedAgent(agent.export(tmp_path)[0].parent)
    seen, goal = KINDS[kind].data().observations[[3, 90]]
    action, _ = agent.predict(seen, deterministic=True, goal=goal)
    np.testing.assert_allclose(exported.act(seen, goal), action, atol=1e-5)


def test_what_cannot_be_exported_leaves_nothing(agent, scraps, tmp_path, monkeypatch):
    with pytest.raises(GASError, match="Call learn"):
        GASAgent(scraps).export(tmp_path)
    (tmp_path / "actor.onnx").mkdir()
    with pytest.raises(GASError, match="Cannot write"):
        agent.export(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(GASError, match=r"pip install 'gas_gym\[export\]'"):
        agent.export(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["actor.onnx"]


def test_angles_categories_and_far_off_coordinates(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    agent = GASAgent.load(FIXTURES / "format-3" / "log.gas")
    assert [each.role for each in agent.columns] == ["state", "angle", "category", "ignored"]
    agent.export(tmp_path)
    states = KINDS["log"].data().observations[::50]
    (points,) = runtime.InferenceSession(tmp_path / "psi.onnx").run(None, {"observation": states})
    np.testing.assert_allclose(points, agent.planner.embed(states), atol=1e-3)
