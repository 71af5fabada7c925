"""Which kinds are picked from the data, and the reasons that a summary and `inspect` give."""

import json
import re

import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, load_dataset
from tests.fixtures.kinds import FROM_IMAGES, KINDS, SMALL
from tests.rooms import UNHEALTHY
from tests.test_policy import OWN

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

BRIEF = {"tdr_steps": 20, "policy_steps": 2, "dynamics_steps": 0}
COLUMNS, PLACES = ("columns", "holds no images"), ("observed", "no objects lie still")
CRITICS = "one step", r"DDPG\+BC,? (since|if) the actions explain"


def with_actions(change):
    data = KINDS["vectors"].data()
    return Dataset(data.observations, change(data.actions), data.episode_ends)


def noisy(actions):
    return actions + np.random.default_rng(0).normal(0, 1.5, actions.shape)


def with_discrete_actions():
    data = KINDS["search"].data()
    return Dataset(data.observations, (data.actions > 0) @ [1, 2], data.episode_ends)


# The data, then each slot's kind and reason when no setting asks for any.
PICKS = {
    "walks": (KINDS["vectors"].data, [COLUMNS, PLACES, CRITICS]),
    "wide actions": (lambda: with_actions(lambda a: np.tile(a, 3)), [COLUMNS, PLACES, CRITICS]),
    "actions that say little of a step": (
        lambda: with_actions(noisy),
        [COLUMNS, PLACES, ("one step", "cloning, since the actions explain")],
    ),
    "objects": (
        KINDS["search"].data,
        [COLUMNS, ("search", r"3 column\(s\) lie still"), ("chunks", "handles objects")],
    ),
    "objects, discrete": (
        with_discrete_actions,
        [COLUMNS, ("search", "lie still"), ("one step", "cloning.*ψ stands still")],
    ),
    "images": (
        KINDS["light"].data,
        [("light", "holds images"), ("observed", "shows no things that lie still"), CRITICS],
    ),
}


def assert_picks(found, wanted):
    assert list(found) == ["encoder", "routes", "controller"]
    for pick, (kind, reason) in zip(found.values(), wanted, strict=True):
        assert pick["kind"] == kind and re.search(reason, pick["reason"]), pick


def inspected(run, path):
    """Return the picks in the JSON, having checked that the text gives the same."""
    kinds, text = json.loads(run("inspect", path, "--json")[1])["kinds"], run("inspect", path)[1]
    for slot, pick in kinds.items():
        assert f"{slot}: {pick['kind']} ({pick['reason']})" in text.splitlines()
    return kinds


@pytest.mark.parametrize("name", PICKS)
def test_inspect_foretells_the_picks_and_a_saved_agent_keeps_their_reasons(name, run, tmp_path):
    make, wanted = PICKS[name]
    (data := make()).save(tmp_path / "data.npz")
    assert_picks(inspected(run, tmp_path / "data.npz"), wanted)
    config = (FROM_IMAGES if name == "images" else SMALL).replace(**BRIEF)
    agent = GASAgent(data, config, seed=0).learn()
    assert_picks(agent.summary()["kinds"], wanted)
    agent.save(tmp_path / "agent.gas")
    assert inspected(run, tmp_path / "agent.gas") == agent.summary()["kinds"]


@pytest.mark.parametrize(
    ("data", "settings", "slot", "kind", "reason"),
    [
        ("vectors", {"edges": "nearby"}, "routes", "nearby", "edges='nearby'"),
        ("vectors", {"objective": "bc"}, "controller", "one step", "objective='bc'"),
        ("vectors", {"horizon": 1}, "controller", "one step", "every state is a node"),
        ("vectors", {"chunk": 4}, "controller", "chunks", "chunk is set"),
        ("search", {"search": False}, "routes", "events", "search=False"),
        ("search", {"inputs": "slow"}, "routes", "observed", "inputs='slow'"),
        ("odometry", {}, "controller", "odometry", "odometry=True"),
        ("impala", {"tdr_steps": 2}, "encoder", "end to end", "image_encoder='impala'"),
    ],
)
def test_a_setting_that_decides_is_given_as_the_reason(data, settings, slot, kind, reason):
    make, config = KINDS[data]
    agent = GASAgent(make(), config.replace(**BRIEF | settings), seed=0).learn()
    pick = agent.summary()["kinds"][slot]
    assert pick["kind"] == kind and reason in pick["reason"]


def test_a_users_extractor_changes_the_encoder_and_no_other_pick():
    make, wanted = PICKS["objects"]
    agent = GASAgent(make(), SMALL.replace(**BRIEF), seed=0, policy_kwargs=OWN).learn()
    assert_picks(agent.summary()["kinds"], [("custom", "features extractor"), *wanted[1:]])


def test_goals_that_are_not_columns_rule_the_search_out():
    data = load_dataset(KINDS["search"].data(), achieved_goal=lambda rows: 2 * rows[:, 6:9] + 1)
    agent = GASAgent(data, SMALL.replace(**BRIEF, inputs="objects"), seed=0).learn_tdr()
    pick = agent.summary()["kinds"]["routes"]
    assert pick["kind"] == "events" and "goals are not columns" in pick["reason"]


def test_a_redone_stage_gives_its_new_reason():
    agent = GASAgent(KINDS["vectors"].data(), SMALL.replace(**BRIEF), seed=0).learn()
    agent.build_graph(edges="nearby").learn_policy(chunk=4)
    wanted = [COLUMNS, ("nearby", "edges='nearby'"), ("chunks", "chunk is set")]
    assert_picks(agent.summary()["kinds"], wanted)
    agent.build_graph(edges="observed").learn_policy(chunk=None)
    assert_picks(agent.summary()["kinds"], PICKS["walks"][1])
