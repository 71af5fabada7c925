import sys
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from gas_gym import (
    Dataset,
    GASAgent,
    GASFileError,
    GASPlannerWrapper,
    GASValueError,
    evaluate,
    view,
)
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, UNHEALTHY, across, named, room

chunks = pytest.importorskip("rerun.chunk")
# The SDK turns what it cannot convert into a warning, and leaves it out.
pytestmark = pytest.mark.filterwarnings(
    UNHEALTHY, "ignore:The .* is far", "error::rerun.error_utils.RerunWarning"
)
FIXTURES = Path(__file__).parents[1] / "fixtures"
CONTENT = "positions", "strips", "scalars", "text", "buffer", "values", "names"


def saved_agent(kind):
    return sorted(FIXTURES.glob(f"format-*/{kind}.gas"))[-1]


def read(path):
    """Return each entity's (step, content) pairs in order. Static content is under "entity!"."""
    found = defaultdict(list)
    for chunk in chunks.RrdReader(path).stream():
        table = chunk.to_record_batch().to_pydict()
        for column in (each for each in table if each.partition(":")[2] in CONTENT):
            name = chunk.entity_path[1:] + "!" * chunk.is_static
            found[name] += zip(table.get("step", [-1]), table[column], strict=True)
    return {name: sorted(rows, key=lambda row: row[0]) for name, rows in found.items()}


def values(recording, name):
    return [content for _, content in recording[name]]


def events(recording, start):
    return [(step, text) for step, (text,) in recording["events"] if text.startswith(start)]


def row(observations, at):
    if isinstance(observations, dict):
        return {key: entry[at] for key, entry in observations.items()}
    return observations[at]


def test_an_episode_shows_what_predict_and_plan_give(agent, tmp_path):
    found = read(view(agent, env := across("info"), tmp_path / "a.rrd"))
    nodes = np.array(agent.planner.graph.vs["observation"])
    np.testing.assert_array_equal(values(found, "map/nodes!")[0], nodes)
    edges = {frozenset(map(tuple, nodes[list(at)])) for at in agent.planner.graph.get_edgelist()}
    assert {frozenset(map(tuple, line)) for line in values(found, "map/edges!")[0]} == edges

    steered = GASPlannerWrapper(env, agent.planner)
    (seen, info), state, done, step = steered.reset(seed=0), None, False, 0
    while not done:
        here = seen["observation"]
        plan = agent.planner.plan(here, [10, 1], state=state)
        action, state = agent.predict(here, state, deterministic=True, goal=[10, 1])
        expected = {"map/agent": here, "columns": here, "map/goal": [10, 1]}
        expected |= {"map/route": plan.waypoints, "map/subgoal": info["subgoal"]}
        expected |= {"action/agent": action, "action/logged": action, "steps_left": plan.steps}
        for name, wanted in expected.items():
            at, shown = found[name][step]
            assert at == step
            np.testing.assert_allclose(np.ravel(shown), np.ravel(wanted), 1e-5, err_msg=name)
        seen, _, done, _, info = steered.step(action)
        step += 1
    assert values(found, "map/path") == [[[at for (at,) in values(found, "map/agent")]]]
    assert events(found, "")[0][1].endswith(f"reached in {step} steps") and step > 10


class Stuck(gymnasium.ActionWrapper):
    def action(self, action):
        return 0 * action


def test_each_stall_is_marked_when_the_agent_notes_it(agent, tmp_path):
    env = Stuck(across(steps=round(12 * agent.config.horizon)))
    found = read(view(agent, env, tmp_path / "a.rrd", episodes=2))
    length, state, counts = len(found["map/agent"]) // 2, None, [0]
    for _ in range(length):
        _, state = agent.predict([2, 1], state, deterministic=True, goal=[10, 1])
        counts.append(state.stalls.shape[1])
    steps = np.flatnonzero(np.diff(counts)).tolist()
    assert len(steps) > 1
    assert [at for at, _ in events(found, "Stall")] == steps + [length + at for at in steps]
    marks = dict(found["map/stalls"])
    assert marks[steps[-1]] == [[2, 1]] * len(steps) and marks[length] == []


def test_a_goal_with_no_route_says_why(agent, tmp_path):
    found = read(view(agent, room(steps=2, start=(2, 1), goal=(45, 1)), tmp_path / "a.rrd"))
    problem = agent.planner.plan([2, 1], [45, 1]).problem
    assert events(found, "No plan") == [(0, f"No plan: {problem}")]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "window"])
def test_every_kind_of_agent_replays_a_log(kind, tmp_path):
    agent, data = GASAgent.load(saved_agent(kind), device="cpu"), KINDS[kind].data()
    observations, actions = row(data.observations, slice(8)), data.actions[:8].copy()

    def predicted(first, last):
        state, goal = None, row(observations, last)
        for at in range(first, last + 1):
            seen, start = row(observations, at), at == first
            action, state = agent.predict(seen, state, start, deterministic=True, goal=goal)
            yield action

    # With the agent's own actions in the log, a history is the same as that of `predict`.
    actions[:4] = list(predicted(0, 3))
    log = Dataset(observations, actions, [4, 8])
    found = read(view(agent, data=log, out=tmp_path / "a.rrd"))
    shown, logged = (np.array(values(found, f"action/{whose}")) for whose in ("agent", "logged"))
    np.testing.assert_allclose(shown[:4], actions[:4].reshape(4, -1), atol=1e-5)
    own = np.reshape(list(predicted(4, 7)), (4, -1))
    np.testing.assert_allclose(shown[4], own[0], atol=1e-5)
    if kind == "history":  # It remembers the logged actions, which are not its own.
        assert not np.allclose(shown[4:], own, atol=1e-5)
    np.testing.assert_array_equal(logged[4:7], actions[4:7].reshape(3, -1))
    assert np.isnan(logged[[3, 7]]).all() and len(found["map/subgoal"]) == 8
    assert [at for at, _ in events(found, "Episode")] == [0, 4]
    if isinstance(observations, dict) and "image" in observations:
        frames = np.reshape(values(found, "sensor/image"), observations["image"].shape)
        np.testing.assert_array_equal(frames, observations["image"])
        assert "subgoal/image" in found


def test_a_scan_is_bars_and_names_stay_text(few, tmp_path):
    points = few.observations[:450]
    scan = np.linalg.norm(points[:, None] - np.linspace((0, 0), (12, 5), 20), axis=2)
    names = [*(f"/my scan[{at}]" for at in range(20)), "x\x07", "y"]
    log = Dataset(np.hstack([scan, points]), few.actions[:450], few.episode_ends[:50])
    log = Dataset(log.observations, log.actions, log.episode_ends, column_names=names)
    agent = GASAgent(log, INSTANT.replace(learned_encoder=False), seed=0).learn()
    found = read(view(agent, data=log, episodes=1, out=tmp_path / "a.rrd"))
    bars = [each["buffer"] for (each,) in values(found, r"sensor/\/my\ scan")]
    np.testing.assert_allclose(bars, scan[:9], 1e-6)
    np.testing.assert_array_equal(values(found, "columns"), points[:9])
    assert values(found, "columns!") == [[r"x\x07", "y"]]


def test_the_command_reads_a_log_by_its_columns_names(run, few, tmp_path):
    pytest.importorskip("pyarrow")
    GASAgent(named(few), INSTANT, seed=0).learn().save(file := tmp_path / "a.gas")
    table = np.hstack([few.observations, few.actions, np.arange(few.n_rows)[:, None] // 9])[:27]
    np.savetxt(log := tmp_path / "a.csv", table, delimiter=",", header="x,y,u,v,run", comments="")
    command = "view", file, "--data", log, "--episode=run", "--out", (out := tmp_path / "a.rrd")
    assert run(*command, "--observation=y,x", "--action=v,u", "--episodes=2")[0] == 0
    found = read(out)
    np.testing.assert_allclose(values(found, "columns"), table[:18, :2])
    np.testing.assert_allclose(values(found, "action/logged")[:8], table[:8, 2:4])
    np.testing.assert_allclose(values(found, "map/goal"), table[[8, 17], None, :2])
    before = out.read_bytes()
    assert "without 'y'" in run(*command, "--observation=x", "--action=u,v")[0]
    assert out.read_bytes() == before


def test_evaluate_keeps_only_its_failures_for_the_recording(run, agent, agent_file, tmp_path):
    with pytest.warns(match="cap of 6"):
        result = evaluate(agent, "Room-v0", 8, max_steps=6, keep_trajectories="failed")
        command = "eval", agent_file, "--env=Room-v0", "--episodes=8", "--max-steps=6"
        assert run(*command, "--failures", tmp_path / "a.rrd")[0] == 0
    assert 0 < result.success_rate < 1
    assert all((each.trajectory is None) == each.success for each in result.episodes)
    failed, found = [each for each in result.episodes if each.cause], read(tmp_path / "a.rrd")
    places = np.vstack([each.trajectory["observations"]["observation"] for each in failed])
    np.testing.assert_allclose(values(found, "columns"), places)
    for (_, text), each in zip(events(found, "Episode"), failed, strict=True):
        assert f"seed {each.seed}: {each.cause}" in text


def test_with_no_failure_there_is_the_graph_alone(agent, tmp_path):
    result = evaluate(agent, across(), 1, keep_trajectories="failed")
    found = read(view(agent, evaluation=result, out=tmp_path / "a.rrd"))
    assert set(found) == {"map/nodes!", "map/edges!"}
    assert len(chunks.RrdReader(tmp_path / "a.rrd").blueprints()) == 1


def test_bad_requests_leave_the_last_recording(agent, few, tmp_path, monkeypatch):
    (out := tmp_path / "a.rrd").write_text("old")
    steered = GASPlannerWrapper(across(steps=2), agent.planner)
    rows, ends = few.observations, few.episode_ends
    for options, message in [
        ({}, "nothing to view"),
        ({"env": few}, "data="),
        ({"env": steered}, "without GASPlannerWrapper"),
        ({"evaluation": evaluate(agent, steered, 1, keep_trajectories=True)}, "no goal"),
        ({"evaluation": evaluate(agent, across(steps=2), 1)}, "keep_trajectories"),
        ({"data": out}, "overwrite the input"),
        ({"data": few, "episodes": 0}, "episodes"),
        ({"data": few, "out": tmp_path / "a.png"}, r"\.rrd"),
        ({"data": Dataset(rows[:, :1], few.actions, ends)}, "shape"),
        ({"data": Dataset(rows, few.actions[:, :1], ends)}, "actions have 1"),
    ]:
        with pytest.raises(GASValueError, match=message):
            view(agent, **{"out": out} | options)
    with pytest.raises(GASValueError, match='"failed"'):
        evaluate(agent, "Room-v0", keep_trajectories="all")
    monkeypatch.setenv("RERUN", "off")
    with pytest.raises(GASValueError, match="RERUN"):
        view(agent, "Room-v0", out)
    assert out.read_text() == "old" and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("view a.gas", "--env ID"),
        ("view a.gas --env=Room-v0 --action=u", "--data"),
        ("view a.rrd --env=Room-v0 --out=a.rrd", "overwrite"),
        ("view a.gas --env=Room-v0", "gas_gym[view]"),
        ("eval a.gas --env=Room-v0 --failures=a.rrd", "gas_gym[view]"),
        ("eval a.gas --env=Room-v0 --failures=a.mp4", ".rrd"),
    ],
)
def test_a_bad_command_is_refused_first(run, arguments, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "rerun", None)
    assert message in run(*arguments.split())[0]


def test_a_full_disk_leaves_the_last_recording(agent, tmp_path):
    resource = pytest.importorskip("resource")
    before = view(agent, across(), out := tmp_path / "a.rrd").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(GASFileError, match="free space"):
            view(agent, across(), out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert out.read_bytes() == before and list(tmp_path.iterdir()) == [out]
