"""Every kind of each slot and of action, crossed with every ability. A cell works or is refused.

Every refusal is tried, and enough working cells to hold each pair of kinds. Set GAS_EVERY_CELL=1
to try them all, which takes minutes.
"""

import io
import itertools
import os
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gas_gym import (
    GASAgent,
    GASConfig,
    GASError,
    GASPlannerWrapper,
    GASVectorPlannerWrapper,
    load_dataset,
)
from gas_gym.dynamics import forecast
from gas_gym.presets import END_TO_END
from gas_gym.training.practice import rounds
from tests.encoders.test_images import draw
from tests.rooms import Room, moves_known, saved
from tests.routes.test_objects import PADS, Meddled, Switches
from tests.test_policy import OWN

# Agents this small fail their health checks.
pytestmark = pytest.mark.filterwarnings("ignore::gas_gym.GASWarning")

TINY = {"tdr_width": 16, "policy_width": 16, "critic_width": 8, "latent_size": 6, "depth": 1}
TINY |= {"tdr_steps": 40, "policy_steps": 10, "image_steps": 2, "dynamics_steps": 0}
TINY |= {"batch_size": 32, "learning_rate": 0.01, "precision": "float32"}
FROM_PIXELS = {
    "tdr_steps": 2,
    "policy_steps": 2,
    "batch_size": 4,
    "learning_rate": 1e-4,
    "horizon": 1,
}

# Each kind's name in `summary()`, and the settings that ask for it.
ENCODERS = {
    "columns": ("columns", {}),
    "extractor": ("custom", {}),
    "history": ("history", {"history": 2}),
    "history_extractor": ("custom, with history", {"history": 2}),
    "light": ("light", {"image_details": 4}),
    "stack": ("light", {"image_details": 4, "frame_stack": 2}),
    "light_history": ("light, with history", {"image_details": 4, "history": 2}),
    "learned": ("learned", {"learned_encoder": True, "encoder_steps": 20}),
    "learned_history": ("learned, with history", {"learned_encoder": True, "history": 1}),
    "impala": ("end to end", FROM_PIXELS | END_TO_END),
    "image_extractor": ("end to end", FROM_PIXELS),
}
ROUTES = {
    "observed": ("observed", {}),
    "nearby": ("nearby", {"edges": "nearby"}),
    "events": ("events", {"inputs": "objects", "search": False}),
    "search": ("search", {"search": True}),
}
CONTROLLERS = {
    "ddpg": ("one step", {"objective": "ddpg+bc", "alpha": 1.0}),
    "cloning": ("one step", {"objective": "bc", "chunk": 1}),
    "chunks": ("chunks", {"chunk": 8, "samples": 2}),
    "odometry": ("odometry", {"odometry": True}),
    "manoeuvres": ("manoeuvres", {"manoeuvres": True, "objective": "bc", "dynamics_steps": 20}),
}
# Each kind's space, then how an action becomes a move and how a move becomes an action.
ACTIONS = {
    "box": (spaces.Box(-1, 1, (2,)), np.float32, np.float32),
    "discrete": (
        spaces.Discrete(4),
        lambda action: np.float32([action % 2, action // 2]) * 2 - 1,
        lambda move: (move > 0) @ [1, 2],
    ),
    "multidiscrete": (
        spaces.MultiDiscrete([3, 3]),
        lambda action: np.float32(action) - 1,
        lambda move: np.int64(move.round() + 1),
    ),
    "multibinary": (
        spaces.MultiBinary(2),
        lambda action: np.float32(action) * 2 - 1,
        lambda move: np.int8(move > 0),
    ),
}
PIXELS, LEARNED = {"impala", "image_extractor"}, {"learned", "learned_history"}
HISTORY = {"history", "history_extractor", "light_history", "learned_history"}
IMAGES, OBJECTS = {"light", "stack", "light_history", *PIXELS}, {"events", "search"}
# Each of these shares nearly all of its code with another kind, which it may stand for in a pair.
ALIKE = {
    "multibinary": "multidiscrete",
    "image_extractor": "impala",
    "history_extractor": "history",
    "light_history": "history",
    "learned_history": "history",
    "stack": "light",
}

# A cell is refused if it has one kind from each set of a row. All of the others must work.
REFUSALS = [
    ([IMAGES, OBJECTS], "need the encoder of things"),
    ([{"impala"}, {"events"}], "needs inputs='raw'"),
    ([{"chunks"}, {"discrete", "multidiscrete", "multibinary"}], "needs actions in a Box"),
    ([{"chunks"}, PIXELS], "encoder that is learned end to end"),
    ([{"odometry"}, {"columns", "extractor", *HISTORY}], "odometry=True needs images"),
    ([LEARNED, {"odometry", *OBJECTS}], "makes the whole state itself"),
    ([HISTORY, {"chunks", "odometry", *OBJECTS}], "history is for an agent that"),
    ([{"odometry"}, PIXELS], "from the light encoder's features"),
    (
        [{"manoeuvres"}, {*IMAGES, *LEARNED, *OBJECTS, "nearby", *ACTIONS} - {"box"}],
        "plain columns",
    ),
]
# The same for the abilities that a working cell lacks.
LACKS = {
    "fine_tune": (PIXELS, "cannot change an encoder that was learned end to end"),
}


class Cell(NamedTuple):
    encoder: str
    routes: str
    controller: str
    actions: str

    def __str__(self):
        return "-".join(self)

    @property
    def refusals(self):
        return [why for sets, why in REFUSALS if all(kinds & {*self} for kinds in sets)]

    @property
    def pairs(self):
        return {*itertools.combinations([ALIKE.get(kind, kind) for kind in self], 2), *self}

    @property
    def policy_kwargs(self):
        return OWN if "extractor" in self.encoder else None

    @property
    def world(self):
        """What the env and the data depend on."""
        world = "objects" if self.routes in OBJECTS else "room"
        return "images" if self.encoder in IMAGES else world, self.actions

    def untrained(self):
        settings = TINY | ENCODERS[self.encoder][1] | ROUTES[self.routes][1]
        config = GASConfig(**settings | CONTROLLERS[self.controller][1])
        data = recordings(*self.world)[0]
        return GASAgent(data, config, seed=0, device="cpu", policy_kwargs=self.policy_kwargs)

    def load(self, content, **options):
        given = {"device": "cpu", "policy_kwargs": self.policy_kwargs}
        return GASAgent.load(io.BytesIO(content), **given, **options)


CELLS = [Cell(*kinds) for kinds in itertools.product(ENCODERS, ROUTES, CONTROLLERS, ACTIONS)]
WORKING = [cell for cell in CELLS if not cell.refusals]
# Tracing takes seconds, so only the cells that no other test traces go through ONNX itself.
TRACED = [Cell("light", "observed", "chunks", "box"), Cell("extractor", "search", "chunks", "box")]


def covering(cells, chosen):
    """Add cells to the `chosen`, until these hold every pair of kinds that any cell does."""
    missing = set().union(*(cell.pairs for cell in cells)).difference(*(c.pairs for c in chosen))
    if not missing:
        return chosen
    return covering(cells, [*chosen, max(cells, key=lambda cell: len(cell.pairs & missing))])


TRIED = WORKING if os.environ.get("GAS_EVERY_CELL") else covering(WORKING, TRACED)


def new_env(world, actions, env=None):
    env = env or (Meddled() if world == "objects" else Room(terminate=False))
    if world == "images":
        frame = spaces.Box(0, 255, draw((0, 0), "grey").shape, np.uint8)
        env = gymnasium.wrappers.TransformObservation(
            env,
            lambda seen: {key: draw(point, "grey") for key, point in seen.items()},
            spaces.Dict(observation=frame, desired_goal=frame),
        )
    space, to_move, _ = ACTIONS[actions]
    return gymnasium.wrappers.TransformAction(env, to_move, space)


def wander(_, random):
    return (random.uniform(-1, 1, 2) for _ in range(15))


def flip_two(env, random):
    for place in (*PADS[random.permutation(3)[:2]], (0, 0)):
        while np.linalg.norm(gap := place - env.hand) > 1:
            yield np.clip(gap / np.abs(gap).max() + random.normal(0, 0.4, 2), -1, 1)


@cache
def recordings(world, actions):
    """Return the data to learn from, and more that goes where the first never does."""
    has_objects, (space, _, to_action) = world == "objects", ACTIONS[actions]
    env, parts = new_env(world, actions, Switches() if has_objects else None), ([], [])
    drive = flip_two if has_objects else wander
    for seed in range(60):
        states, taken, is_far = [env.reset(seed=seed)[0]["observation"]], [], False
        for move in drive(env.unwrapped, np.random.default_rng(seed)):
            is_far |= env.unwrapped.switches.all() if has_objects else env.unwrapped.point[0] > 8
            taken.append(to_action(move))
            states.append(env.step(taken[-1])[0]["observation"])
        parts[bool(is_far)].append({"observations": np.array(states), "actions": np.array(taken)})
    return [load_dataset(part, action_space=space) for part in parts]


@contextmanager
def refused(*reasons):
    """Expect an error that gives one of the reasons, with no update of any network before it."""
    updates = []
    with (
        register_optimizer_step_pre_hook(lambda *_: updates.append(1)),
        pytest.raises(GASError, match="|".join(reasons)),
    ):
        yield
    assert not updates


def lacks(cell, ability, agent, call):
    """Return whether the cell is meant to lack an ability. If so, check that it is refused."""
    kinds, reason = LACKS[ability]
    if kinds & {*cell}:
        before = saved(agent)
        with refused(reason):
            call()
        assert saved(agent) == before
    return bool(kinds & {*cell})


def episode(agent, env, seed=0):
    """Return the actions of a few steps, with the episode's memory passed on."""
    seen, state, actions = env.reset(seed=seed)[0], None, []
    for step in range(6):
        action, state = agent.predict(seen, state, np.array([step == 0]), deterministic=True)
        assert action in env.action_space
        seen = env.step(action)[0]
        actions.append(action)
    return np.array(actions)


def behaviour(agent, cell):
    return np.array([episode(agent, new_env(*cell.world), seed) for seed in range(3)])


def nodes(agent):
    return np.array(agent.planner.graph.vs["observation"])


def weights(agent):
    return agent.policy.parameters_to_vector()


@pytest.fixture(scope="module", autouse=True)
def brief_forecasts():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forecast, "EPISODES", 4)
        patch.setattr("gas_gym.dynamics.model._UPDATES", 20)
        yield


@pytest.fixture(scope="module", params=TRIED, ids=str)
def cell(request):
    return request.param


@pytest.fixture(scope="module")
def learned(cell):
    # At ψ's rate, so few updates would leave the actor with one action for every direction.
    agent = cell.untrained().learn_tdr().build_graph().learn_policy(learning_rate=1e-4)
    return SimpleNamespace(agent=agent, content=saved(agent))


@pytest.fixture
def twin(cell, learned):
    """A copy that a test may change. It has none of the data."""
    return cell.load(learned.content)


@pytest.mark.parametrize("kinds", [cell for cell in CELLS if cell.refusals], ids=str)
def test_what_cannot_work_is_refused_with_the_reason_before_any_update(kinds):
    with refused(*kinds.refusals):
        kinds.untrained().learn()


def test_a_refusal_that_comes_after_an_update_would_be_caught():
    with pytest.raises(AssertionError), refused("Call learn"):
        WORKING[0].untrained().learn_tdr(tdr_steps=1).forecast()


def test_it_has_the_kinds_that_were_asked_for(cell, learned):
    kinds = [pick["kind"] for pick in learned.agent.summary()["kinds"].values()]
    tables = ENCODERS, ROUTES, CONTROLLERS
    assert kinds == [table[kind][0] for table, kind in zip(tables, cell, strict=False)]
    assert learned.agent.config.objective == ("ddpg+bc" if cell.controller == "ddpg" else "bc")


def test_a_loaded_agent_acts_identically(cell, learned, twin):
    expected = behaviour(learned.agent, cell)
    assert cell.actions != "box" or len(np.unique(expected)) > len(expected)
    np.testing.assert_array_equal(behaviour(twin, cell), expected)
    np.testing.assert_array_equal(weights(twin), weights(learned.agent))
    assert twin.summary() == learned.agent.summary()


def test_either_wrapper_and_the_policy_act_as_predict_does(cell, twin):
    if cell.controller == "manoeuvres":  # The search needs the goal, so the actor alone is left.
        twin.planner._pilot = None
    make, expected = partial(new_env, *cell.world), behaviour(twin, cell)
    found = episode(twin.policy, GASPlannerWrapper(make(), twin.planner))
    np.testing.assert_allclose(found, expected[0], atol=1e-4)
    envs = GASVectorPlannerWrapper(SyncVectorEnv([make] * 3), twin.planner)
    seen, state = envs.reset(seed=0)[0], None
    for step in range(expected.shape[1]):
        actions, state = twin.policy.predict(seen, state, np.full(3, step == 0), True)
        np.testing.assert_allclose(actions, expected[:, step], atol=1e-4)
        seen = envs.step(actions)[0]


def test_a_forecast_is_made_and_saved(cell, learned):
    agent = cell.load(learned.content, dataset=recordings(*cell.world)[0])
    assert agent.forecast().episodes in (forecast.EPISODES, forecast.EPISODES // 2)
    assert cell.load(saved(agent)).forecast() == agent.forecast()
    np.testing.assert_array_equal(behaviour(agent, cell), behaviour(learned.agent, cell))


def test_it_has_arrived_at_a_goal_and_not_at_the_farthest_place_from_it(twin):
    places = nodes(twin)
    farthest = places[twin.planner.distance(places, places[0]).argmax()]
    assert twin.arrived(places[0], places[0]) is True
    if not twin._model.encoder.feature_size:
        assert twin.arrived([places[0], farthest], places[0], tolerance=1e-3).tolist() == [1, 0]


def test_an_avoided_goal_is_unreachable_until_the_edit_is_undone(cell, twin, tmp_path):
    places = nodes(twin)
    trips = (places[[edge.source, edge.target]] for edge in twin.planner.graph.es)
    start, goal = next(trip for trip in trips if twin.planner.plan(*trip).reachable)
    twin.planner.avoid(goal, radius=twin.planner.distance(start, goal) / 4)
    for agent in (twin, loaded := cell.load(saved(twin))):
        assert "avoided" in agent.planner.plan(start, goal).problem
    robot = pytest.importorskip("tests.export.packages").exported(twin, tmp_path, traced=False)
    assert "avoided" in robot.planner.plan(start, goal).problem
    loaded.planner.edits[0].undo()
    assert loaded.planner.plan(start, goal).reachable


@pytest.mark.parametrize("fine_tune", [False, True], ids=["frozen", "fine_tune"])
def test_more_data_extends_the_graph(cell, learned, twin, fine_tune):
    more = recordings(*cell.world)[1]
    extend = partial(twin.extend, more, fine_tune=fine_tune)
    if fine_tune and lacks(cell, "fine_tune", twin, extend):
        return
    agent, old = cell.load(saved(extend())), nodes(learned.agent)
    np.testing.assert_array_equal(nodes(agent)[: len(old)], old)
    assert moves_known(agent) > moves_known(learned.agent)
    assert np.array_equal(weights(agent), weights(learned.agent)) != fine_tune
    np.testing.assert_array_equal(behaviour(agent, cell), behaviour(twin, cell))


def test_practice_learns_from_the_env(cell, learned, twin, monkeypatch):
    # In so few steps, which version wins its trial is luck.
    monkeypatch.setattr(rounds, "matches", lambda *_: True)
    twin.practice(gymnasium.wrappers.TimeLimit(new_env(*cell.world), 20), 120)
    agent = cell.load(saved(twin))
    assert moves_known(agent) > moves_known(learned.agent)
    assert np.array_equal(weights(agent), weights(learned.agent)) == (cell.encoder in PIXELS)
    np.testing.assert_array_equal(behaviour(agent, cell), behaviour(twin, cell))


def test_the_export_acts_as_predict_does(cell, twin, tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    robot = exported(twin, tmp_path, traced=cell in TRACED)
    for seed in range(2):
        assert gaps(twin, robot, new_env(*cell.world), 6, seed=seed)[0].max() < 1e-3
