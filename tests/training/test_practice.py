"""Improving an agent in its env."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.chance.worlds import WindyCliff
from gas_gym import GASAgent, GASError, GASWarning, collect, evaluate
from gas_gym.errors import TooLittleDataError
from gas_gym.training.practice import rounds
from tests.encoders.test_images import filmed
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, QUICK, UNHEALTHY, across, moves_known, part_of, room
from tests.routes.test_objects import Meddled

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The (goal|observation) is far")
MAY_NOT_GAIN = pytest.mark.filterwarnings("ignore:Practice left")


@pytest.fixture(scope="module")
def half(scraps):
    return part_of(scraps, scraps.observations[:, 0] < 6)


@pytest.fixture(scope="module")
def half_file(half, tmp_path_factory):
    path = tmp_path_factory.mktemp("half") / "half.gas"
    GASAgent(half, QUICK, seed=0).learn().save(path)
    return path


@pytest.fixture(scope="module")
def novice_file(half, tmp_path_factory):
    path = tmp_path_factory.mktemp("novice") / "novice.gas"
    GASAgent(half, INSTANT, seed=0).learn().save(path)
    return path


def test_it_finds_the_rest_of_the_world_without_the_data_and_keeps_the_edits(half_file, tmp_path):
    agent = GASAgent.load(half_file)
    planner = agent.planner
    planner.avoid(lambda point: point[0] < 1.5 and point[1] > 10.5)
    assert not planner.plan(START, GOAL).reachable
    agent.practice(room(), 10_000).save(tmp_path / "better.gas")
    assert planner is agent.planner and planner.plan(START, GOAL).reachable
    loaded = GASAgent.load(tmp_path / "better.gas")
    assert evaluate(loaded, room(goal=GOAL), 20).success_rate >= 0.8
    assert "avoided" in loaded.planner.plan(START, [0.3, 11.7]).problem


def test_it_learns_of_failures_that_the_data_never_had():
    class Fenced(WindyCliff):
        def crashed(self, states):
            return np.zeros(len(states), bool)

    env = Fenced(roams=True)
    agent = GASAgent(
        collect(env, env.drive, 2000), QUICK.replace(policy_steps=150, effort=0.1), seed=0
    ).learn()
    before = evaluate(agent, WindyCliff, 20).success_rate
    agent.practice(WindyCliff(), 5000)
    assert evaluate(agent, WindyCliff, 20).success_rate > before + 0.2
    assert min(agent.planner.graph.es["chance"]) < 0.5


def test_it_makes_up_for_actuators_each_time_they_change(agent_file, scraps, tmp_path):
    def worn(gains):
        env = across()
        return gymnasium.wrappers.TransformAction(env, np.float32(gains).__mul__, env.action_space)

    for env in (partial(worn, [-1, 0.6]), partial(worn, [1, -1])):
        agent = GASAgent.load(agent_file, dataset=scraps)
        assert evaluate(agent, env, 5).success_rate == 0
        assert evaluate(agent.practice(env(), 2000), env, 5).success_rate == 1
        agent.save(agent_file := tmp_path / "practised.gas")


def test_it_hands_back_the_agent_as_it_was_if_what_it_learned_is_worse(agent_file):
    class Rewired(gymnasium.ActionWrapper):
        """After the first trial, each action does the opposite."""

        steps = 0

        def action(self, action):
            self.steps += 1
            return action if self.steps < 150 else -action

    agent = GASAgent.load(agent_file)
    before = agent.predict(START, goal=GOAL, deterministic=True)[0], repr(agent.planner)
    with pytest.warns(
        GASWarning, match=r"as it was.*agent reached \d+ of \d+ goals.*versions \d+ of"
    ):
        agent.practice(Rewired(across()), 1000)
    np.testing.assert_array_equal(agent.predict(START, goal=GOAL, deterministic=True)[0], before[0])
    assert repr(agent.planner) == before[1]


def test_a_refusal_that_a_later_round_got_past_is_not_the_reason_given(novice_file, monkeypatch):
    def refuse_once(self, log, planner):
        rounds_seen.append(log)
        if len(rounds_seen) == 1:
            raise TooLittleDataError("nothing has moved")
        return replace(self.given), log.dataset(self.given)

    rounds_seen = []
    monkeypatch.setattr(rounds.Learner, "next_version", refuse_once)
    monkeypatch.setattr(rounds, "matches", lambda *_: False)
    monkeypatch.setattr(rounds, "_STEPS_PER_ROUND", 200)
    with pytest.warns(GASWarning, match="as it was, since no (version|episode)"):
        GASAgent.load(novice_file).practice(room(), 400)
    assert len(rounds_seen) == 2


def counting(calls, most=np.inf):
    return lambda *_: not calls.append(1) and len(calls) < most


def with_a_later_sibling():
    env = SyncVectorEnv([room] * 2, autoreset_mode=AutoresetMode.SAME_STEP)
    # What making another one does, up to Gymnasium 1.3.
    env.metadata = env.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
    return env


ENVS = {
    "shared metadata": with_a_later_sibling,
    "id": lambda: "Room-v0",
    "goal in info": lambda: room("info"),
    "no goal": lambda: room("hidden"),
    "sb3": lambda: DummyVecEnv([room] * 2),
    **{
        mode.value: lambda mode=mode: SyncVectorEnv([room] * 2, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@MAY_NOT_GAIN
@pytest.mark.parametrize("kind", ENVS)
def test_every_kind_of_env_gives_true_episodes_within_the_steps(kind, novice_file, monkeypatch):
    logs, learn = [], rounds.Learner.next_version
    monkeypatch.setattr(
        rounds.Learner,
        "next_version",
        lambda self, log, planner: (
            logs.append(log.dataset(self.given)) or learn(self, log, planner)
        ),
    )
    GASAgent.load(novice_file).practice(env := ENVS[kind](), 600, callback=counting(calls := []))
    assert 400 < len(calls) * (4 if kind == "id" else getattr(env, "num_envs", 1)) <= 600
    moves = np.delete(np.diff(logs[0].observations, axis=0), logs[0].episode_ends[:-1] - 1, axis=0)
    assert len(moves) > 400 and np.abs(moves).max() <= 1.001


@MAY_NOT_GAIN
def test_a_callback_stops_it_and_a_checkpoint_carries_on(novice_file, tmp_path, monkeypatch):
    class Keys(KVWriter, set):
        def write(self, values, excluded, step=0):
            self.update(values)

    monkeypatch.setattr(rounds, "_STEPS_PER_ROUND", 400)
    agent, path, keys = GASAgent.load(novice_file), tmp_path / "practice.checkpoint", Keys()
    agent.set_logger(Logger(None, [keys]))
    agent.practice(room(), 800, checkpoint=path, callback=counting(calls := [], 600))
    assert len(calls) == 600 and "practice/success_rate" in keys
    assert GASAgent.load(path).predict(START, goal=GOAL)[0].shape == (2,)
    again = GASAgent.load(novice_file)
    with pytest.raises(GASError, match="not of 900 steps"):
        again.practice(room(), 900, checkpoint=path, resume=True)
    again.practice(room(), 800, checkpoint=path, resume=True, callback=counting(calls := []))
    assert 200 < len(calls) < 400


@MAY_NOT_GAIN
def test_the_logs_steps_count_practice_when_a_stage_is_redone(novice_file, half):
    class Steps(KVWriter, list):
        def write(self, values, excluded, step=0):
            self.append(step)

    agent = GASAgent.load(novice_file, dataset=half).practice(room(), 200)
    agent.set_logger(Logger(None, [steps := Steps()]))
    assert agent.learn_policy().num_timesteps == steps[-1] == steps[-2] > 200


class Dpad(gymnasium.ActionWrapper):
    def __init__(self):
        super().__init__(room())
        self.action_space = gymnasium.spaces.Discrete(4)

    def action(self, action):
        return np.float32([action % 2, action // 2]) - 0.5


WORLDS = {
    "search": lambda: TimeLimit(Meddled(), 40),
    "objects": lambda: TimeLimit(Meddled(), 40),
    "frame-stack": lambda: filmed("grey"),
    "impala": filmed,
    "paper": room,
    "discrete-actions": Dpad,
    "edited": room,
}


@pytest.mark.parametrize("kind", WORLDS)
def test_every_kind_of_agent_learns_from_practice_and_saves_it(kind, tmp_path, monkeypatch):
    # In so few steps, which version wins its trial is luck.
    monkeypatch.setattr(rounds, "matches", lambda *_: True)
    path, env = max(Path(__file__).parents[1].glob(f"fixtures/*/{kind}.gas")), WORLDS[kind]()
    agent = GASAgent.load(path, dataset=KINDS[kind].data())
    agent.practice(env, 300).save(tmp_path / "after.gas")
    before, after = GASAgent.load(path), GASAgent.load(tmp_path / "after.gas")
    assert after.num_timesteps > before.num_timesteps + 150
    assert moves_known(after) == moves_known(agent) > moves_known(before)
    old, new, kept = (each.policy.parameters_to_vector() for each in (before, agent, after))
    # Networks that were learned end to end from pixels are never fine-tuned.
    assert np.array_equal(new, kept) and np.array_equal(old, new) == (kind == "impala")
    assert after.predict(env.reset(seed=0)[0], episode_start=True)[0] in env.action_space


@MAY_NOT_GAIN
def test_it_explores_from_a_graph_that_has_no_edges(novice_file, half):
    agent = GASAgent.load(novice_file, dataset=half).build_graph(horizon=1000)
    assert not agent.planner.graph.ecount()
    agent.practice(room(), 300, callback=counting(calls := []))
    assert len(calls) > 150


@MAY_NOT_GAIN
def test_the_command(run, novice_file, tmp_path):
    out = tmp_path / "better.gas"
    status, _ = run("practice", novice_file, "--env", "Room-v0", "--steps", 400, "--out", out)
    assert not status and list(tmp_path.iterdir()) == [out]
    assert GASAgent.load(out).num_timesteps > GASAgent.load(novice_file).num_timesteps


@pytest.mark.parametrize(
    ("env", "steps", "message"),
    [
        ("Room-v0", 0, "whole number"),
        ("Room-v0", 10, "too few"),
        (room, 1000, "env must be"),
        ("CartPole-v1", 1000, "action|observation"),
    ],
)
def test_bad_arguments_are_refused(novice_file, env, steps, message):
    with pytest.raises(GASError, match=message):
        GASAgent.load(novice_file).practice(env, steps)
