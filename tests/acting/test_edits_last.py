"""An edit lasts until it is undone, whatever else is done to the agent."""

import io
import warnings
from copy import deepcopy

import gymnasium
import numpy as np
import pytest

from gas_gym import GASAgent, GASError, GASWarning
from gas_gym.training import fine_tuning
from tests.rooms import GOAL, INSTANT, QUICK, START, part_of, room, saved

pytestmark = pytest.mark.filterwarnings("ignore::gas_gym.GASWarning")

# Each closes the one way round the wall. No node lies in the thin one.
EDITS = {
    "wide test": lambda planner: planner.avoid(lambda point: 5 < point[0] < 7),
    "thin test": lambda planner: planner.avoid(lambda point: 5.85 < point[0] < 6.15),
    "examples": lambda planner: planner.avoid([[6, y] for y in np.arange(8, 12.1, 0.5)], radius=1),
}


def is_closed(planner):
    trips = (START, GOAL), (GOAL, START), ([5, 10], [7, 10]), ([7.2, 9], [4.8, 11])
    return not any(planner.plan(*trip).reachable for trip in trips)


def interrupt(*_):
    raise KeyboardInterrupt


def calls(scraps, random):
    first = random.integers(20_000)
    more = part_of(scraps, np.isin(np.arange(scraps.n_rows), first + np.arange(1500)))
    brief = {"policy_steps": 20, "alpha": 1.0}

    def through_the_policy(agent):
        agent.policy.save(stream := io.BytesIO())
        return GASAgent.load(stream, dataset=scraps)

    return {
        "build_graph": lambda agent: agent.build_graph(te_threshold=random.uniform(-1, 0.5)),
        "a typo": lambda agent: agent.build_graph(te_treshold=0.9),
        "learn_policy": lambda agent: agent.learn_policy(**brief),
        "ctrl-c": lambda agent: agent.learn_policy(callback=interrupt, **brief),
        "stopped": lambda agent: agent.learn_policy(callback=lambda *_: False, **brief),
        "learn_tdr": lambda agent: agent.learn_tdr(),
        "extend": lambda agent: agent.extend(more),
        "fine-tune": lambda agent: agent.extend(more, fine_tune=True),
        "bad data": lambda agent: agent.extend({"observations": [[0], [1]], "actions": [0, 0]}),
        "practice": lambda agent: agent.practice(room(), 200),
        "bad cost": lambda agent: agent.practice(room(), 200, cost="watts"),
        "save and load": lambda agent: GASAgent.load(io.BytesIO(saved(agent)), dataset=scraps),
        "policy.save": through_the_policy,
        "copy": deepcopy,
    }


@pytest.fixture(scope="module")
def small(scraps):
    return saved(GASAgent(scraps, QUICK.replace(policy_steps=40, alpha=1.0), seed=0).learn())


@pytest.mark.parametrize("seed", range(6))
def test_after_any_calls_the_way_stays_closed_and_a_failed_call_changes_nothing(
    seed, small, scraps, monkeypatch
):
    # Edits must follow ψ as it moves, and a tenth of the usual updates moves it by many steps.
    monkeypatch.setattr(fine_tuning, "_updates", lambda _: 50)
    random, agent = np.random.default_rng(seed), GASAgent.load(io.BytesIO(small), dataset=scraps)
    held = agent.planner
    assert not is_closed(held)
    list(EDITS.values())[seed % 3](held)
    done = []
    for name in random.permutation(list(calls(scraps, random))):
        before, done = saved(agent), [*done, str(name)]
        try:
            result = calls(scraps, random)[name](agent)
        except (GASError, KeyboardInterrupt):
            assert saved(agent) == before, done
        else:
            assert name != "stopped" or saved(agent) == before, done
            agent, held = result, held if result is agent else result.planner
        assert held is agent.planner and len(held.edits) == 1 and is_closed(held), done
    held.edits[0].undo()
    assert held.plan(START, GOAL).reachable, done


def test_a_policy_saves_the_edits_in_force(small):
    agent = GASAgent.load(io.BytesIO(small))
    EDITS["wide test"](agent.planner)
    agent = GASAgent.load(io.BytesIO(saved(agent)))
    policy = agent.policy
    agent.planner.edits[0].undo()
    policy.save(stream := io.BytesIO())
    assert not GASAgent.load(stream).planner.edits


def test_a_new_tdr_is_refused_with_the_reason_until_the_edit_is_undone(small, scraps):
    agent = GASAgent.load(io.BytesIO(small), dataset=scraps)
    held = agent.planner
    with EDITS["examples"](held), pytest.raises(GASError, match="Undo them"):
        agent.learn_tdr()
    agent.learn_tdr(tdr_steps=300)
    with EDITS["examples"](held), pytest.raises(GASError, match="Undo them"):
        agent.build_graph()
    assert agent.build_graph().planner is held


def test_a_saved_test_covers_the_ground_that_it_never_ran_on(small, scraps):
    x = scraps.observations[:, 0]
    agent = GASAgent.load(io.BytesIO(small), dataset=part_of(scraps, (x < 4) | (x > 8)))
    EDITS["wide test"](agent.build_graph().planner)
    agent = GASAgent.load(io.BytesIO(saved(agent)))
    with warnings.catch_warnings(action="always"), pytest.warns(GASWarning, match="never ran near"):
        agent.extend(scraps)
    assert is_closed(agent.planner) and agent.planner.plan(START, [2, 10]).reachable


def test_a_goal_just_inside_a_saved_test_is_still_avoided(small):
    agent = GASAgent.load(io.BytesIO(small))
    agent.planner.avoid(lambda point: point[0] < 1)
    planner = GASAgent.load(io.BytesIO(saved(agent))).planner
    for y in np.arange(0.5, 12, 0.5):
        assert not planner.plan(GOAL, [0.85, y]).reachable and planner.plan(GOAL, [2, y]).reachable


def test_a_checkpoint_holds_the_edits(scraps, tmp_path):
    agents = [GASAgent(scraps, INSTANT, seed=0) for _ in range(2)]
    EDITS["wide test"](agents[0].learn_tdr().build_graph().planner)
    agents[0].learn(checkpoint=tmp_path / "run", callback=lambda *_: False)
    assert len(agents[1].learn(checkpoint=tmp_path / "run", resume=True).planner.edits) == 1


@pytest.mark.parametrize(
    "inside",
    [lambda x, y: 5 < x < 7, lambda x, y: 4 < x < 8 and y > 10],
    ids=["closed", "narrowed"],
)
def test_practice_does_not_enter_what_is_avoided(agent_file, inside):
    class Watched(gymnasium.Wrapper):
        entries = steps = 0

        def step(self, action):
            was_inside, result = inside(*self.unwrapped.point), super().step(action)
            self.entries += inside(*self.unwrapped.point) and not was_inside
            self.steps += 1
            return result

    agent, env = GASAgent.load(agent_file), Watched(room())
    agent.planner.avoid(lambda point: inside(*point))
    agent.practice(env, 2000)
    assert env.steps > 1500 and env.entries == 0
