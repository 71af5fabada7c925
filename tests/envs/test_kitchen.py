"""The kitchen: its env, its data in Minari's and D4RL's layouts, and recording it."""

import importlib.util
import json
from functools import partial
from types import SimpleNamespace

import gymnasium
import h5py
import minari
import mujoco
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array
from minari.data_collector import EpisodeBuffer
from stable_baselines3.common.vec_env import DummyVecEnv
from typer.testing import CliRunner

from gas_gym import (
    GASAgent,
    GASConfig,
    GASError,
    GASPlannerWrapper,
    GASVectorPlannerWrapper,
    collect,
    evaluate,
    load_dataset,
    make_env,
    record,
)
from gas_gym.cli import app
from gas_gym.reporting import text
from tests.rooms import UNHEALTHY

facts = pytest.importorskip("gymnasium_robotics.envs.franka_kitchen.kitchen_env")
pytestmark = pytest.mark.filterwarnings(
    UNHEALTHY,
    "ignore:The goal is far",
    "ignore:The env did not end",
    # The objects settle in the first step, which stands out in data where most never move.
    "ignore:The observations jump from row 0 ",
    "ignore:::minari",
)

FOUR = ["microwave", "kettle", "light switch", "slide cabinet"]
STEPS = 30


def d4rl_goal(subtasks):
    goal = np.zeros(30)
    for subtask in subtasks:
        goal[facts.OBS_ELEMENT_INDICES[subtask]] = facts.OBS_ELEMENT_GOALS[subtask]
    return goal


def count_done(positions):
    gaps = positions - d4rl_goal(FOUR)
    nearest = [np.linalg.norm(gaps[:, facts.OBS_ELEMENT_INDICES[s]], axis=1).min() for s in FOUR]
    return sum(gap < facts.BONUS_THRESH for gap in nearest)


@pytest.fixture(scope="module")
def raw():
    """As Minari's kitchen data was recorded, but with a short time limit."""
    return gymnasium.make(
        "FrankaKitchen-v1",
        tasks_to_complete=FOUR,
        remove_task_when_completed=False,
        terminate_on_tasks_completed=False,
        max_episode_steps=STEPS,
        disable_env_checker=True,
    )


@pytest.fixture(scope="module")
def env():
    return make_env("FrankaKitchen-v1", max_episode_steps=4)


@pytest.fixture(scope="module")
def files(raw, tmp_path_factory):
    """Two episodes, written as each project's own script writes them, and their true positions."""
    folder, random = tmp_path_factory.mktemp("kitchen"), np.random.default_rng(0)
    actions, positions = random.uniform(-0.999, 0.999, (2, STEPS, 9)), []
    buffers = []
    for seed, episode in enumerate(actions):
        seen = [raw.reset(seed=seed)[0]]
        for action in episode:
            positions.append(raw.unwrapped.data.qpos.copy())
            seen.append(raw.step(action)[0])
        space, unset = raw.observation_space, [False] * STEPS
        buffers.append(
            EpisodeBuffer(
                observations=concatenate(space, seen, create_empty_array(space, STEPS + 1)),
                actions=episode,
                rewards=[0.0] * STEPS,
                terminations=unset,
                truncations=[*unset[1:], True],
            )
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        minari.create_dataset_from_buffers("D4RL/kitchen/partial-v2", buffers, env=raw)
    rows = len(positions)
    table = {
        "observations": np.hstack([positions, np.tile(d4rl_goal(FOUR), (rows, 1))]),
        "actions": actions.reshape(rows, 9),
        "rewards": np.zeros(rows),
        "terminals": np.arange(rows) % STEPS == STEPS - 1,
        "infos": np.arange(rows) // STEPS,
    }
    with h5py.File(folder / "kitchen.hdf5", "w") as file:
        for key, array in table.items():
            file.create_dataset(key, data=array.astype(np.float32), compression="gzip")
    return SimpleNamespace(
        minari=folder / "D4RL/kitchen/partial-v2", d4rl=folder / "kitchen.hdf5", table=table
    )


def tiny_paper_agent(source, **options):
    sizes = dict.fromkeys(["tdr_width", "policy_width", "critic_width", "batch_size"], 16)
    config = GASConfig.preset("paper/kitchen-partial", tdr_steps=3, policy_steps=3, **sizes)
    return GASAgent(source, config.replace(horizon=2, te_threshold=-1), seed=0, **options).learn()


@pytest.fixture(scope="module")
def cook(files):
    return tiny_paper_agent(files.d4rl)


def test_the_env_gives_the_papers_inputs_and_goal(env):
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    np.testing.assert_allclose(observation["observation"], env.unwrapped.data.qpos, atol=2e-3)
    np.testing.assert_array_equal(observation["desired_goal"][9:], d4rl_goal(FOUR)[9:])
    np.testing.assert_allclose(observation["desired_goal"][:2], [-2.4308, -1.4440], atol=1e-4)


def test_what_no_subtask_names_stays_where_it_starts():
    observation, _ = make_env("kitchen-partial-v0", tasks_to_complete=["top burner"]).reset(seed=0)
    change = observation["desired_goal"] - observation["observation"]
    np.testing.assert_allclose(change[9:], d4rl_goal(["top burner"])[9:], atol=0.02)


def doing(env, subtasks):
    """An agent that puts each of these things in place, one at every step."""

    def predict(observation, state, episode_start, deterministic):
        step = 0 if episode_start[0] else state
        for subtask in subtasks[step : step + 1]:
            place = facts.OBS_ELEMENT_INDICES[subtask]
            env.unwrapped.data.qpos[place] = facts.OBS_ELEMENT_GOALS[subtask]
        return np.zeros((1, 9)), step + 1

    return SimpleNamespace(predict=predict)


def test_the_score_is_the_share_of_subtasks_done(env, raw):
    result = evaluate(doing(env, [*FOUR[:3], "top burner"]), env, 2)
    assert (result.score, result.success_rate) == (0.75, 0)
    assert "Score: 75.0%" in text.evaluation(result.summary())
    result = evaluate(doing(env, FOUR), env, 1)
    assert (result.score, result.success_rate) == (1, 1)
    assert evaluate(doing(raw, FOUR[:1]), raw, 1).score == 0.25


def test_an_episodes_outcome_outlives_a_vec_envs_reset(env):
    envs, agent, state = DummyVecEnv([lambda: env]), doing(env, FOUR[:2]), None
    observations = envs.reset()
    for step in range(4):
        actions, state = agent.predict(observations, state, [step == 0], True)
        observations, _, _, (info,) = envs.step(actions)
    assert info["episode_task_completions"] == FOUR[:2]
    assert (info["score"], info["is_success"]) == (0.5, False)


def test_both_layouts_give_the_positions_and_the_action_taken_on_each(files):
    positions = files.table["observations"][:, :30]
    from_d4rl, from_minari = load_dataset(files.d4rl), load_dataset(files.minari)
    assert from_d4rl.episode_ends.tolist() == [STEPS, 2 * STEPS]
    np.testing.assert_array_equal(from_d4rl.observations, positions.astype(np.float32))
    # Minari also has the state after the last action, and the env's sensor noise.
    acted = np.delete(np.arange(2 * STEPS + 2), from_minari.episode_ends - 1)
    np.testing.assert_allclose(from_minari.observations[acted], positions, atol=2e-3)
    np.testing.assert_allclose(from_minari.actions[acted], files.table["actions"], atol=1e-6)
    np.testing.assert_array_equal(from_d4rl.actions[: STEPS - 1], from_minari.actions[: STEPS - 1])
    assert from_minari.achieved_goals is None


def test_the_bare_59_values_and_collect_give_the_same_form(files, raw):
    stored = minari.MinariDataset(files.minari / "data")
    bare = [{"observations": e.observations["observation"], "actions": e.actions} for e in stored]
    assert load_dataset(bare) == load_dataset(files.minari)
    assert collect(raw, steps=3).observations.shape == (4, 30)


def test_other_data_keeps_its_columns(files):
    assert load_dataset(files.d4rl, trim_kitchen=False).observations.shape[1] == 60
    assert load_dataset(files.d4rl, achieved_goal=[22, 59]).observations.shape[1] == 60
    walk = np.random.default_rng(0).normal(size=(2 * STEPS, 60)).cumsum(axis=0)
    for other in (walk, walk[:, :59], walk * (np.arange(60) < 30)):
        assert load_dataset(files.table | {"observations": other}).observations.shape == other.shape


def test_an_agent_from_either_layout_runs_in_the_kitchen(cook, files, env, raw, tmp_path):
    assert evaluate(tiny_paper_agent(files.minari, env=raw), env, 1).score == 0
    cook.save(tmp_path / "cook.gas")
    arguments = f"eval {tmp_path}/cook.gas --env FrankaKitchen-v1 --episodes 1 --max-steps 2 --json"
    figures = json.loads(CliRunner().invoke(app, arguments.split()).stdout.splitlines()[-1])
    assert (figures["score"], figures["success_rate"]) == (0, 0)


def test_the_wrapper_steers_gymnasiums_kitchen_as_it_does_ours(cook, env, raw):
    ours, theirs = (GASPlannerWrapper(each, cook.planner) for each in (env, raw))
    observation, _ = theirs.reset(seed=1)
    assert observation in theirs.observation_space
    np.testing.assert_equal(observation, ours.reset(seed=1)[0])
    assert theirs.step(cook.policy.predict(observation)[0])[-1]["is_success"] is False
    with pytest.raises(GASError, match="make_env"):
        GASVectorPlannerWrapper(gymnasium.vector.SyncVectorEnv([lambda: raw]), cook.planner)


def test_a_recording_replays_and_never_does_all_four_even_by_a_bump(raw, monkeypatch, tmp_path):
    real_step, bumps = facts.KitchenEnv.step, [d4rl_goal(FOUR)[9:]]

    def step(self, action):
        if bumps:
            self.data.qpos[9:] = bumps.pop()
        return real_step(self, action)

    monkeypatch.setattr(facts.KitchenEnv, "step", step)
    path = record("kitchen-partial", tmp_path / "k.npz", episodes=1, workers=1, validation=False)
    data = load_dataset(path)
    assert not bumps and count_done(data.observations) == 3
    raw.reset(seed=0)
    for action in data.actions[:10]:
        raw.step(action)
    np.testing.assert_allclose(raw.unwrapped.data.qpos, data.observations[10], atol=0.01)


@pytest.mark.parametrize("subtasks", [["oven"], "kettle", [], 3])
def test_unknown_subtasks_are_refused(subtasks):
    with pytest.raises(GASError, match=r"list of some of .*slide cabinet"):
        make_env("FrankaKitchen-v1", tasks_to_complete=subtasks)


def test_a_missing_extra_or_a_new_mujoco_is_named(monkeypatch, tmp_path):
    def joint_type_check(**_):
        raise AssertionError

    monkeypatch.setattr(facts, "FrankaRobot", joint_type_check)
    monkeypatch.setattr(mujoco, "__version__", "4.2.0")
    with pytest.raises(GASError, match=r"mujoco<3\.12, and 4\.2\.0"):
        make_env("FrankaKitchen-v1")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for call in (make_env, partial(record, out=tmp_path / "k.npz")):
        with pytest.raises(GASError, match=r"gas_gym\[kitchen\]"):
            call("kitchen-partial")
