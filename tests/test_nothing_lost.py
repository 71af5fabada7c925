"""No call loses earlier work, and none misreads what it is given."""

import errno
import io
import os
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
import safetensors.numpy
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.tables import _Extractor
from gas_gym import (
    Dataset,
    GASAgent,
    GASError,
    GASWarning,
    collect,
    evaluate,
    load_dataset,
    make_env,
    plot,
)
from gas_gym.errors import GASValueError
from gas_gym.saving import container
from gas_gym.training.practice import rounds
from tests.encoders.test_images import draw
from tests.fixtures.kinds import FROM_IMAGES, KINDS
from tests.rooms import INSTANT, QUICK, UNHEALTHY, part_of, room

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
SECRET = np.float32(731_594)
pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:(Practice left|The .* is far)")


@pytest.fixture(scope="module")
def few():
    return collect(room(steps=8, terminate=False), steps=2000, seed=0)


@pytest.fixture
def novice(few):
    return GASAgent(few, INSTANT, seed=0).learn()


def saved(agent):
    agent.save(stream := io.BytesIO())
    return stream.getvalue()


def act(agent, observation=START, goal=GOAL):
    return agent.predict(observation, goal=goal, deterministic=True)[0]


def named(data, columns=(0, 1), actions=(0, 1), **options):
    names = {
        "column_names": ["xy"[at] for at in columns],
        "action_names": ["uv"[at] for at in actions],
    }
    rows = data.observations[:, columns], data.actions[:, actions], data.episode_ends
    return Dataset(*rows, **names | options)


def test_a_fresh_run_keeps_every_earlier_file_at_its_checkpoint(novice, few, tmp_path):
    novice.save(path := tmp_path / "agent.gas")
    contents = set()
    for seed in (1, 2):
        contents.add(path.read_bytes())
        with pytest.warns(GASWarning, match="was moved to"):
            GASAgent(few, INSTANT, seed=seed).learn(checkpoint=path)
    assert {each.read_bytes() for each in tmp_path.glob("*.old*")} == contents


@pytest.mark.parametrize(
    ("option", "value"),
    [("failure", lambda points, _: points[:, 1] > 11), ("ignore", [1]), ("angles", [1])],
)
def test_resuming_is_refused_when_a_mark_has_changed(few, tmp_path, option, value):
    GASAgent(few, INSTANT, seed=0).learn(checkpoint=tmp_path / "run")
    changed = GASAgent(load_dataset(few, **{option: value}), INSTANT, seed=0)
    with pytest.raises(GASError, match=f"{option}= was"):
        changed.learn(checkpoint=tmp_path / "run", resume=True)


@pytest.mark.parametrize("stage", ["learn_tdr", "learn_policy"])
def test_a_stopped_redo_keeps_the_working_agent(novice, stage):
    before = saved(novice)
    with pytest.warns(GASWarning, match="keeps what it had"):
        getattr(novice, stage)(callback=lambda *_: False)
    assert saved(novice) == before


def test_a_redo_after_extend_has_the_added_data_or_is_refused(agent_file, scraps):
    x = scraps.observations[:, 0]
    sides, middle = part_of(scraps, (x < 4) | (x > 8)), part_of(scraps, (x > 2) & (x < 10))
    agent = GASAgent.load(agent_file, dataset=sides).build_graph().extend(middle)
    content = saved(agent)
    assert agent.build_graph().planner.plan(START, GOAL).reachable
    with pytest.raises(GASError, match=r"forget the rest.*dataset=\[first, added\]"):
        GASAgent.load(io.BytesIO(content), dataset=sides).build_graph()
    whole = GASAgent.load(io.BytesIO(content), dataset=[sides, middle]).build_graph()
    assert whole.planner.plan(START, GOAL).reachable


def test_extend_pools_new_costs_with_the_old_and_a_redo_keeps_them(agent_file, scraps):
    def priced(watts):
        return load_dataset(scraps, cost=lambda points, _: np.full(len(points), watts))

    def rate():
        plan = agent.planner.plan(START, GOAL)
        return plan.cost / plan.steps

    agent = GASAgent.load(agent_file, dataset=priced(1.0)).build_graph()
    assert rate() == pytest.approx(1)
    agent.extend(priced(9.0))
    assert rate() == pytest.approx(5, rel=0.1)
    agent.extend(scraps).build_graph()
    assert rate() == pytest.approx(5, rel=0.15)


def test_practice_learns_the_costs_that_it_is_told_of(novice, monkeypatch):
    monkeypatch.setattr(rounds, "matches", lambda *_: True)
    env = gymnasium.wrappers.TransformReward(room(), lambda _: -3.0)
    graph = novice.practice(env, 600, cost="-reward").planner.graph
    pace = novice._model.graph.pace
    np.testing.assert_allclose(graph.es["cost"], 3 * pace * np.array(graph.es["length"]), rtol=1e-3)


def test_practice_raises_an_error_that_more_steps_would_not_cure(novice, monkeypatch):
    def refuse(*_):
        raise GASValueError("a real fault")

    monkeypatch.setattr(rounds.Learner, "next_version", refuse)
    before = saved(novice)
    with pytest.raises(GASError, match="a real fault"):
        novice.practice(room(), 300)
    assert saved(novice) == before


@pytest.mark.parametrize(
    "make",
    [room, lambda: DummyVecEnv([room] * 2), lambda: gymnasium.vector.SyncVectorEnv([room] * 2)],
)
def test_sb3_can_stop_practice_after_so_many_episodes(novice, make):
    novice.practice(env := make(), 5000, callback=(callback := StopTrainingOnMaxEpisodes(2)))
    count = getattr(env, "num_envs", 1)
    assert 2 * count <= callback.n_episodes <= 3 * count - 1 and callback.n_calls <= 125


def test_a_full_disk_leaves_an_earlier_export_whole(novice, tmp_path, monkeypatch):
    monkeypatch.setattr("gas_gym.export.folder.as_onnx", lambda *_, **__: os.urandom(8))
    (tmp_path / "notes.txt").write_text("mine")
    GASAgent.load("tests/fixtures/format-4/search.gas").export(tmp_path)
    before, synced = {path: path.read_bytes() for path in tmp_path.iterdir()}, []

    def full_after_two(descriptor):
        if synced.append(descriptor) or len(synced) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(GASError, match="No space left"):
        patch.setattr(os, "fsync", full_after_two)
        novice.export(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert {*novice.export(tmp_path), tmp_path / "notes.txt"} == {*tmp_path.iterdir()}


def test_a_search_is_not_exported_without_its_edits(tmp_path):
    agent = GASAgent.load("tests/fixtures/format-4/search.gas")
    agent.planner.avoid(lambda state: state[-1] > 0.5)
    with pytest.raises(GASError, match="cannot hold the planner's edits"):
        agent.export(tmp_path)


def test_a_file_that_is_saved_can_be_loaded_however_long_its_header(few, tmp_path, monkeypatch):
    names = ["ü" * 500_000, "y"]
    agent = GASAgent(named(few, column_names=names), INSTANT, seed=0).learn()
    agent.save(path := tmp_path / "agent.gas")
    assert [column.name for column in GASAgent.load(path).columns] == names
    monkeypatch.setattr(container, "MAX_FILE_BYTES", 1000)
    with pytest.raises(GASError, match="could not be loaded"):
        agent.save(tmp_path / "large.gas")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("images", [False, True])
def test_an_ignored_column_never_leaves_the_dataset(few, images):
    operators = (SECRET + np.arange(few.n_rows) // 900)[:, None].astype(np.float32)
    rows = np.hstack([few.observations, operators])
    if images:
        rows = {"image": draw(few.observations), "xy": rows}
    data = Dataset(rows, few.actions, few.episode_ends, ignore=[2])
    agent = GASAgent(data, FROM_IMAGES if images else INSTANT, seed=0).learn()
    agent.extend(data._replace(ignore=()))
    content = saved(agent)
    assert b"73159" not in content[: int.from_bytes(content[:8], "little")]
    for name, array in safetensors.numpy.load(content).items():
        assert not (np.abs(array.astype(float) - SECRET) < 10).any(), name

    def seen(point, operator):
        state = np.append(point, operator)
        return {"image": draw(point[None])[0], "xy": state} if images else state

    agent = GASAgent.load(io.BytesIO(content))
    actions = [act(agent, seen(START, who), seen(GOAL, who)) for who in (0, SECRET, np.nan)]
    assert np.ptp(actions, axis=0).max() == 0
    nodes = agent.planner.graph.vs["observation"]
    assert not any((each["xy"] if images else each)[2] for each in nodes)


def test_later_data_is_matched_by_name(few):
    content = saved(GASAgent(named(few), INSTANT, seed=0).learn())
    results = []
    for order in ((0, 1), (1, 0)):
        data = named(few, order, order)
        redone = GASAgent.load(io.BytesIO(content), dataset=data).learn_policy()
        results.append([saved(redone), saved(GASAgent.load(io.BytesIO(content)).extend(data))])
    assert results[0] == results[1]
    for other in ({"column_names": ["x", "z"]}, {"action_names": ["u", "w"]}):
        with pytest.raises(GASError, match=r"without '[yv]'"):
            GASAgent.load(io.BytesIO(content)).extend(named(few, **other))


def test_a_joint_in_degrees_that_never_wraps_reaches_its_goals():
    random, walks = np.random.default_rng(0), []
    for start in random.uniform(-85, 85, 300):
        actions, angles = random.uniform(-1, 1, (20, 1)), [start]
        for action in actions[:-1, 0]:
            angles.append(np.clip(angles[-1] + 8 * action, -85, 85))
        walks.append({"observations": np.array(angles)[:, None], "actions": actions})
    agent = GASAgent(load_dataset(walks, angles=[0]), QUICK, seed=0).learn()
    assert "degrees" in agent.columns[0].evidence
    for angle, goal in ((-80, 70), (60, -45), (0, 80)):
        for _ in range(40):
            angle = np.clip(angle + 8 * act(agent, [angle], [goal])[0], -85, 85)
        assert abs(angle - goal) < 8


def test_a_heading_in_radians_that_is_never_wrapped_is_still_in_radians():
    turns = np.random.default_rng(0).uniform(-0.5, 1, (40, 50, 1))
    yaw = turns.cumsum(axis=1) - turns
    states = np.dstack([np.cos(yaw).cumsum(axis=1), yaw])
    walks = [
        {"observations": each, "actions": own} for each, own in zip(states, turns, strict=True)
    ]
    agent = GASAgent(load_dataset(walks, angles=[1]), INSTANT, seed=0).learn_tdr()
    assert "radians" in agent.columns[1].evidence


@pytest.mark.parametrize("kind", ["extractor", "impala", "objects"])
def test_a_marked_angle_is_the_same_a_turn_later_for_every_kind_of_agent(kind):
    own = {"features_extractor_class": _Extractor} if kind == "extractor" else None
    data, config = KINDS["vectors" if own else kind]
    data = data()
    rows = data.observations
    yaw = np.float32(3 * np.sin(np.arange(data.n_rows) / 9))[:, None]

    def with_yaw(rows, yaw):
        return {"image": rows, "yaw": yaw} if kind == "impala" else np.hstack([rows, yaw])

    column = 0 if kind == "impala" else rows.shape[1]
    data = Dataset(with_yaw(rows, yaw), data.actions, data.episode_ends, angles=[column])
    agent = GASAgent(data, config, seed=0, policy_kwargs=own).learn()
    agent = GASAgent.load(io.BytesIO(saved(agent)), policy_kwargs=own)
    goal = with_yaw(rows[90:91], yaw[90:91])
    same, later, opposite = (
        act(agent, with_yaw(rows[:5], yaw[:5] + turns * 2 * np.pi), goal) for turns in (0, 1, 0.5)
    )
    assert np.abs(later - same).max() < 0.1 * np.abs(opposite - same).max()


def test_a_masked_value_is_refused_as_a_nan_is(agent):
    hidden = np.ma.array(START, mask=[False, True])
    for observation, goal in ((hidden, GOAL), (GOAL, hidden), ([hidden, hidden], GOAL)):
        with pytest.raises(GASError, match="masked"):
            act(agent, observation, goal)
    np.testing.assert_array_equal(act(agent, np.ma.array(START)), act(agent))


@pytest.mark.parametrize("goal", [None, lambda rows: 2 * rows[:, -2:] + 1])
def test_objects_take_chunks_with_no_search(goal):
    data, config = KINDS["objects"]
    data = load_dataset(data(), achieved_goal=goal)
    config = config.replace(chunk=8, search=None if goal else False, inputs="objects")
    agent = GASAgent(data, config, seed=0).learn()
    wanted = (data.achieved_goals if goal else data.observations)[90]
    assert agent.config.chunk == 8 and np.isfinite(act(agent, data.observations[0], wanted)).all()


@pytest.mark.parametrize("goal", ["the kitchen", {"place": GOAL, "name": "the kitchen"}])
def test_a_goal_that_holds_text_gets_a_clear_error(agent, goal):
    for call in (make_env, lambda env, **options: evaluate(agent, env, 1, **options)):
        with pytest.raises(GASError, match=r"'the kitchen'.*numbers"):
            call("Room-v0", goal_fn=lambda *_: goal)


def test_a_control_character_in_a_name_leaves_the_svg_well_formed(few, tmp_path):
    agent = GASAgent(named(few, column_names=["x\x07", "y"]), INSTANT, seed=0).learn()
    plot(agent, out=tmp_path / "graph.svg")
    assert ElementTree.parse(tmp_path / "graph.svg").getroot().tag.endswith("svg")
