import os
import random
import subprocess
import sys
import threading

import gymnasium
import numpy as np
import pytest

from gas_gym import GASError, GASPlannerWrapper, GASWarning, evaluate, make_env
from gas_gym.utils.intervals import wilson_interval
from tests.rooms import Room, across, room


def test_success_is_counted_when_the_reward_is_always_zero(agent):
    result = evaluate(agent, across("info"), episodes=3)
    assert result.success_rate == 1
    assert all(15 <= episode.length < 40 for episode in result.episodes)
    assert evaluate(agent, across(steps=5), episodes=3).success_rate == 0


def test_an_id_and_an_env_play_the_same_seeded_episodes(agent):
    by_id = evaluate(agent, "Room-v0", episodes=30, seed=1)
    assert by_id == evaluate(agent, room(), episodes=30, seed=1)
    assert len({episode.seed for episode in by_id.episodes}) == 30
    assert by_id != evaluate(agent, "Room-v0", episodes=30, seed=2)


def test_a_steered_env_evaluates_the_policy_alone(agent):
    assert evaluate(agent.policy, GASPlannerWrapper(across(), agent.planner), 1).success_rate == 1


def test_an_env_that_never_ends_is_capped(agent):
    with pytest.warns(GASWarning, match="cap of 2000 steps"):
        (episode,) = evaluate(agent, Room(terminate=False), episodes=1).episodes
    assert episode.capped and episode.length == 2000
    with pytest.warns(GASWarning, match="cap of 7 steps"):
        assert evaluate(agent, Room(terminate=False), 1, max_steps=7).episodes[0].length == 7


def test_termination_counts_with_a_warning_when_info_is_silent(agent):
    class Silent(gymnasium.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {}

    with pytest.warns(GASWarning, match="termination counts as success"):
        assert evaluate(agent, Silent(across()), episodes=1).success_rate == 1


def test_the_number_of_workers_does_not_change_the_episodes(agent):
    class Windy(gymnasium.Wrapper):
        """Draws on both global generators, and prints."""

        def step(self, action):
            print("gust")
            gust = np.random.uniform(-1, 1, 2) * random.random()  # noqa: NPY002
            return self.env.step(np.clip(action + gust, -1, 1).astype(np.float32))

    callers = random.getstate()
    alone, shared = (evaluate(agent, lambda: Windy(room()), 30, workers=n) for n in (1, 3))
    assert alone == shared and alone.score is None
    assert alone != evaluate(agent, "Room-v0", 30)
    assert random.getstate() == callers


def test_the_callers_own_env_draws_on_the_callers_generator(agent):
    class Noting(gymnasium.Wrapper):
        def step(self, action):
            drawn.append(random.random())
            return self.env.step(action)

    drawn, expected = [], random.Random()
    expected.setstate(random.getstate())
    evaluate(agent, Noting(across(steps=2)), episodes=2)
    assert drawn == [expected.random() for _ in range(4)]


def test_workers_run_a_plain_scripts_own_env_and_agent(tmp_path):
    script = tmp_path / "plain.py"
    script.write_text("""
import os, types, warnings, gymnasium, numpy as np
from gas_gym import evaluate

class Where(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(-1, 1, (1,))
    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {"goal": np.zeros(1)}
    def step(self, action):
        if away := os.getpid() != PARENT:
            warnings.warn("from a worker")
        return np.zeros(1, np.float32), 0.0, True, False, {"success": away}

PARENT = os.getpid()
gymnasium.register("Where-v0", "__main__:Where")
agent = types.SimpleNamespace(predict=lambda seen, **_: (seen["observation"], None))
with warnings.catch_warnings(record=True) as caught:
    print(evaluate(agent, "Where-v0", 4, workers=2).success_rate, caught[-1].message)
""")
    assert subprocess.check_output([sys.executable, script], text=True) == "0.5 from a worker\n"


@pytest.mark.parametrize(
    ("fail", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(7), "status 7")]
)
def test_a_workers_failure_is_reported(agent, fail, message):
    parent = os.getpid()
    with pytest.raises(GASError, match=message):
        evaluate(agent, lambda: room() if os.getpid() == parent else fail(), 2, workers=2)


def test_a_seed_fixes_the_goal_of_ogbenchs_arms():
    env = make_env("cube-single-v0", task_id=1)
    first, again = (env.reset(seed=3)[0]["desired_goal"] for _ in range(2))
    np.testing.assert_array_equal(first, again)


@pytest.mark.parametrize(
    ("rate", "count", "expected"),
    [(0.5, 100, (0.4038, 0.5962)), (1.0, 250, (0.9849, 1.0)), (0.0, 10, (0.0, 0.2775))],
)
def test_the_interval_is_wilsons(rate, count, expected):
    assert wilson_interval(rate, count) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": "Room-v0", "episodes": 0}, "episodes"),
        ({"env": "antmaze-medium-v0"}, r"\(29,\).*\(2,\)"),
        ({"env": room(action_space=gymnasium.spaces.Discrete(3))}, "takes actions"),
        ({"env": "CartPole-v1"}, "no goal"),
        ({"env": "Room-v0", "workers": 0}, "workers"),
        ({"env": room(), "workers": 2}, "function that makes it"),
        ({"env": lambda lock=threading.Lock(): room(), "workers": 2}, "workers=1"),  # noqa: B008
        ({"env": 3}, "id or one Gymnasium env"),
    ],
)
def test_bad_arguments(agent, arguments, message):
    with pytest.raises(GASError, match=message):
        evaluate(agent, **arguments)
