import gymnasium
import pytest

from gas_gym import GASError, GASPlannerWrapper, GASWarning, evaluate
from gas_gym.reporting.evaluation import wilson_interval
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
        ({"env": 3}, "id or one Gymnasium env"),
    ],
)
def test_bad_arguments(agent, arguments, message):
    with pytest.raises(GASError, match=message):
        evaluate(agent, **arguments)
