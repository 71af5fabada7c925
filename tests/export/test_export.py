import importlib
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformAction

import gas_gym
from gas_gym import Dataset, GASAgent, GASError
from tests.encoders.test_images import BRIEF, PAPER, film, filmed
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, UNHEALTHY, across, named, room, saved
from tests.saving.test_released_agents import FIXTURES

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)
packages = importlib.import_module("tests.export.packages")  # It skips without the export extra.
exported, gaps, assert_alike = packages.exported, packages.gaps, packages.assert_alike

# The program of a robot on which none of these is installed.
ROBOT = """
import json, sys
sys.modules |= dict.fromkeys(["torch", "numba", "igraph", "gas_gym", "gymnasium", "onnx", "PIL"])
sys.path.insert(0, sys.argv[1])
from robot import Agent

agent, state = Agent(), None
for line in sys.stdin:
    action, state = agent.predict(json.loads(line), state, deterministic=True)
    print(json.dumps(action.tolist()), flush=True)
"""


@pytest.fixture(scope="module")
def folder(agent, tmp_path_factory):
    return agent.export(tmp_path_factory.mktemp("exported") / "robot")[0].parent


@pytest.fixture(scope="module")
def package(folder):
    return packages.imported(folder)


def test_it_drives_a_whole_episode_as_predict_does_with_no_torch(agent, folder):
    command = [sys.executable, "-I", "-B", "-c", ROBOT, folder.parent]
    env, state, done = across(), None, False
    observation = env.reset(seed=0)[0]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as robot:
        while not done:
            print(json.dumps(observation, default=np.ndarray.tolist), file=robot.stdin, flush=True)
            action = json.loads(robot.stdout.readline())
            expected, state = agent.predict(observation, state, deterministic=True)
            np.testing.assert_allclose(action, expected, atol=1e-4, rtol=0)
            observation, _, done, truncated, _ = env.step(np.float32(action))
            assert not truncated


def test_it_holds_the_librarys_own_step(folder):
    own = Path(gas_gym.__file__).with_name("acting") / "step.py"
    shipped = (folder / "_gas" / "acting" / "step.py").read_text()
    assert shipped.replace("from ..", "from gas_gym.") == own.read_text()


def test_it_acts_and_plans_alike_between_any_two_states(agent, scraps, package):
    robot, pairs = package.Agent(), np.random.default_rng(0).choice(scraps.observations, (60, 2))
    assert_alike(agent, robot, pairs)
    for start, goal in pairs[:10]:
        plan, expected = (each.planner.plan(start, goal) for each in (robot, agent))
        np.testing.assert_array_equal(plan.waypoints, expected.waypoints)
        assert plan.steps == pytest.approx(expected.steps, rel=1e-3)
    batch = [
        each.predict(pairs[:, 0], deterministic=True, goal=pairs[:, 1])[0]
        for each in (robot, agent)
    ]
    np.testing.assert_allclose(*batch, atol=1e-4)


def test_it_recovers_from_a_stall_as_predict_does(agent, package):
    env = TransformAction(across(steps=80), np.zeros_like, None)
    robot, seen, state = package.Agent(), env.reset(seed=0)[0], None
    assert gaps(agent, robot, env)[0].max() < 1e-4
    for _ in range(80):
        state = robot.predict(seen, state, deterministic=True)[1]
    assert state.stalls.size


def test_it_makes_a_tour_as_predict_does(agent, package):
    robot, stops = package.Agent(), [[10, 1], [2, 9], [6, 10]]
    tours = {"goal": agent.planner.tour(stops), "own_goal": robot.planner.tour(stops)}
    found, _ = gaps(agent, robot, across(terminate=False, steps=60), **tours)
    assert len(found) == 60 and found.max() < 1e-3


def test_it_says_when_it_has_arrived_and_when_there_is_no_route(agent_file, tmp_path):
    agent = GASAgent.load(agent_file)
    agent.planner.avoid(lambda point: 4 < point[0] < 8)
    robot = exported(agent, tmp_path, traced=False)
    assert "avoided" in robot.planner.plan([2, 1], [10, 1]).problem
    env = across(steps=60)
    assert gaps(GASAgent.load(io.BytesIO(saved(agent))), robot, env)[0].max() < 1e-3
    assert env.unwrapped.point[0] < 4.5
    robot.planner.edits[0].undo()
    assert robot.planner.plan([2, 1], [10, 1]).reachable
    assert robot.arrived([[2, 1], [2, 1.5]], [2, 1.1], tolerance=0.2).tolist() == [True, False]


@pytest.mark.parametrize("bad", [[np.nan, 1], [np.inf, 1], [1, 2, 3], "here"])
def test_it_refuses_a_bad_observation_or_goal(package, bad):
    for observation, goal in ((bad, [2, 1]), ([2, 1], bad)):
        with pytest.raises(package.GASError, match=r"NaN|shape|numbers"):
            package.Agent().predict(observation, goal=goal)


def test_the_file_and_the_export_keep_the_period_the_names_and_the_notes(few, tmp_path):
    agent = GASAgent(named(few)._replace(period=0.25), INSTANT, seed=0).learn()
    agent.notes = notes = {"robot": "no. 7 ''' \N{SNOWMAN}", "wheels": [0.1, 0.1]}
    agent = GASAgent.load(io.BytesIO(saved(agent)))
    robot = exported(agent, tmp_path, traced=False)
    assert (agent.period, agent.notes) == (robot.period, robot.notes) == (0.25, notes)
    assert (robot.column_names, robot.action_names) == (
        named(few).column_names,
        named(few).action_names,
    )
    for unfit in ({1: 2}, {"gain": np.nan}, {"set": {1}}, "text", {"deep": [[[[[[[]]]]]]]}):
        with pytest.raises(GASError, match="notes must be"):
            agent.notes = unfit


def test_it_follows_the_papers_graph(agent_file, scraps, tmp_path):
    agent = GASAgent.load(agent_file, dataset=scraps).build_graph(edges="nearby", hand_over=2)
    robot = exported(agent, tmp_path, traced=False)
    for env in (across(), room(start=(2, 1), goal=(3, 11))):
        assert gaps(agent, robot, env)[0].max() < 1e-3


def test_the_networks_take_a_batch_and_no_file_names_a_local_path(agent, scraps, folder):
    states, session = scraps.observations[:7], packages.onnxruntime.InferenceSession
    (points,) = session(folder / "psi.onnx").run(["embedding"], {"observation": states})
    np.testing.assert_allclose(points, agent.planner.embed(states), atol=1e-4)
    steered = {"observation": states, "direction": np.eye(7, agent.config.latent_size, dtype="f")}
    (actions,) = session(folder / "actor.onnx").run(["action"], steered)
    np.testing.assert_allclose(
        actions, agent.policy.predict(steered, deterministic=True)[0], atol=1e-4
    )
    library = str(Path(gas_gym.__file__).parent).encode()
    assert not any(library in path.read_bytes() for path in folder.rglob("*.*"))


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
    assert code == 0 and "__init__.py" in out
    rows = [{key: value[row] for key, value in state.items()} for row in range(0, ends[-1], 45)]
    pairs = [(row | {data.goal_key: points[n]}, None) for n, row in enumerate(rows)]
    assert_alike(
        agent,
        packages.imported(tmp_path / "new").Agent(),
        [*pairs, *zip(rows, rows[::-1], strict=True)],
    )


def test_an_image_beside_a_vector_with_image_goals_and_wide_bounds(scraps, tmp_path):
    clips = film(scraps, "channels first", 30)
    state = {"arm": np.arange(clips.n_rows)[:, None] % 9.0, "camera": clips.observations}
    space = spaces.Box(np.array([[0], [-9]]), np.array([[2], [-3]]), dtype=np.float64)
    actions = clips.actions * (1, 3) + (1, -6)
    data = Dataset(state, actions, clips.episode_ends, action_space=space)
    agent = GASAgent(data, BRIEF, seed=0, device="cpu").learn()
    rows = [{key: value[row] for key, value in state.items()} for row in range(0, 270, 31)]
    pairs = [(row, goal) for row in rows for goal in (rows[0], rows[1]["camera"])]
    assert_alike(agent, exported(agent, tmp_path), pairs)


def test_the_papers_method_on_a_frame_stack(scraps, tmp_path):
    config = PAPER.replace(frame_stack=2, horizon=1)
    agent = GASAgent(film(scraps, episodes=30), config, seed=0, device="cpu").learn()
    assert gaps(agent, exported(agent, tmp_path), filmed(), 4)[0].max() < 1e-4


@pytest.mark.parametrize("kind", ["window", "odometry"])
def test_an_agent_that_looks_through_a_window_or_follows_headings(kind, tmp_path):
    agent = GASAgent.load(FIXTURES / "format-4" / f"{kind}.gas")
    assert_alike(
        agent, exported(agent, tmp_path), KINDS[kind].data().observations[[[3, 90], [50, 7]]]
    )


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
