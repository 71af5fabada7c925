"""Sequences of calls in which one must not spoil the next."""

import io

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TimeLimit

from gas_gym import Dataset, GASAgent, GASError, collect, load_dataset
from gas_gym.networks.distributed import ProcessGroup
from gas_gym.training.practice import learner, rounds
from tests.rooms import INSTANT, Room, part_of, room

START, GOAL = np.array([2.0, 1.0]), np.array([10.0, 1.0])
pytestmark = pytest.mark.filterwarnings("ignore::gas_gym.GASWarning")


def walks(seed, steps=1000):
    return collect(room(steps=8, terminate=False), steps=steps, seed=seed)


def reloaded(agent, **options):
    agent.save(stream := io.BytesIO())
    return GASAgent.load(stream, **options)


@pytest.fixture
def novice():
    return GASAgent(walks(0), INSTANT, seed=0).learn()


def test_a_callback_can_act_while_the_planner_is_still_on_an_earlier_graph(novice):
    held, actions = novice.planner, []
    novice.learn_tdr().learn(
        callback=lambda *_: not actions.append(novice.predict(START, goal=GOAL))
    )
    assert len(actions) == INSTANT.policy_steps and novice.planner is held


def test_data_without_goals_joins_data_whose_goals_are_its_states():
    agent = GASAgent(load_dataset(walks(0), achieved_goal=[0, 1]), INSTANT, seed=0).learn()
    agent.extend(walks(1)).build_graph()
    assert agent._dataset.n_transitions == 2000


def test_data_that_was_good_for_a_redo_is_still_good_after_extend(novice):
    agent = reloaded(novice, dataset=walks(0, steps=1200)).extend(walks(1)).build_graph()
    assert agent._dataset.n_transitions == 2200


def test_practice_does_not_start_again_from_a_part_of_the_data(monkeypatch):
    first = walks(0, steps=200)
    agent = GASAgent(first, INSTANT, seed=0).learn().extend(walks(1)).build_graph()
    monkeypatch.setattr(learner, "run_stages", lambda *_: pytest.fail("It forgets what was added."))
    reloaded(agent, dataset=first).practice(room(), 600)


def test_an_earlier_practice_is_not_resumed_over_data_added_since(novice, tmp_path):
    novice.practice(room(), 300, checkpoint=tmp_path / "run", resume=True)
    novice.extend(walks(1))
    with pytest.raises(GASError, match="has gained data"):
        novice.practice(room(), 300, checkpoint=tmp_path / "run", resume=True)


def test_a_stopped_agent_resumes_on_the_same_trials_and_counts_its_steps_once(
    novice, tmp_path, monkeypatch
):
    seeds, trial = [], rounds.Trial
    monkeypatch.setattr(rounds, "Trial", lambda *given: seeds.append(given[-1]) or trial(*given))
    options, steps = {"checkpoint": tmp_path / "run", "resume": True}, iter(range(1, 1000))
    novice.practice(room(), 600, callback=lambda *_: next(steps) < 400, **options)
    novice.practice(room(), 600, **options)
    assert len(seeds) == 2 and seeds[0] == seeds[1]
    assert novice._model.practice_steps <= 600


def test_processes_build_the_graph_with_the_goals_that_the_env_showed(monkeypatch):
    class Placed(Room):
        def __init__(self):
            super().__init__("partial")
            self.observation_space["observation"] = Box(-50, 50, (3,), float)

        def observe(self):
            return super().observe() | {"observation": np.append(self.point, self.speed)}

    # The other process only ever agrees.
    monkeypatch.setattr(ProcessGroup, "broadcast", lambda _, value: value)
    monkeypatch.setattr(ProcessGroup, "broadcast_tensors", lambda *_: None)
    monkeypatch.setattr(ProcessGroup, "average", lambda _, tensors: tensors)
    rows = collect(TimeLimit(Placed(), 8), steps=1000)
    data = Dataset(rows.observations, rows.actions, rows.episode_ends)
    agent = GASAgent(data, INSTANT, env=Placed(), seed=0)
    agent._join(ProcessGroup(0, 2, lambda: data))
    assert agent.learn_tdr().build_graph().summary()["partial_goal_size"] == 2


def test_data_that_was_whole_before_a_later_extension_is_no_longer_taken_for_whole(scraps):
    first, second, third = (
        part_of(scraps, np.arange(scraps.n_rows) // 900 == part) for part in range(3)
    )
    GASAgent(first, INSTANT, seed=0).learn().extend(second).save(once := io.BytesIO())
    GASAgent.load(once, dataset=[first, second]).extend(third).save(twice := io.BytesIO())
    with pytest.raises(GASError, match="forget the rest"):
        GASAgent.load(twice, dataset=[first, second]).build_graph()
    GASAgent.load(twice, dataset=[first, second, third]).build_graph()
