"""No later training loses earlier work, or misreads what it is given."""

import io

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.vec_env import DummyVecEnv

from gas_gym import GASAgent, GASError, GASWarning, load_dataset
from gas_gym.errors import GASValueError
from gas_gym.training.practice import rounds
from tests.rooms import GOAL, INSTANT, START, UNHEALTHY, named, part_of, room, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:(Practice left|The .* is far)")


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
