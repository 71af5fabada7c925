"""Objects from pixels, on a table that is drawn in NumPy."""

import io

import numpy as np
import pytest

from benchmarks.things import tabletop
from benchmarks.things.tabletop import SIDE, Tabletop
from gas_gym import Dataset, GASAgent, GASConfig, GASError, GASPlannerWrapper, evaluate, plot_things
from tests.encoders.test_images import film
from tests.rooms import INSTANT, UNHEALTHY, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The (goal|observation) is far")

QUICK = GASConfig(encoder_steps=2000, policy_steps=4000, dynamics_steps=0, samples=1)
BRIEF = INSTANT.replace(dynamics_steps=0)


def table():
    return Tabletop(1, lamp=True)


@pytest.fixture(scope="module")
def play():
    return table().play(60, 0)[0]


@pytest.fixture(scope="module")
def seer(play):
    return GASAgent(play, QUICK, seed=0).learn()


def columns(agent, observations):
    """Return the states of an episode's observations, by name."""
    encoder, history, states = agent._model.encoder, (), []
    for observation in observations:
        _, state, _, history = encoder.observe(observation, history, not history)
        states.append(state[0])
    return dict(zip(encoder.column_names(), np.transpose(states), strict=True))


def names(data, config=BRIEF):
    return [column.name for column in GASAgent(data, config, seed=0).learn_tdr().columns]


def test_it_is_picked_from_the_data_and_tells_the_body_from_the_objects(seer):
    kinds = [pick["kind"] for pick in seer.summary()["kinds"].values()]
    assert kinds == ["things", "search", "chunks"]
    things = dict.fromkeys(["thing 0 x", "thing 0 y", "switch 0"], "object")
    body = dict.fromkeys(["body 0", "body 1", "body 2"], "body")
    assert {column.name: column.role for column in seer.columns} == things | body
    assert all(check.ok for check in seer.health)


def test_the_columns_are_the_true_places_in_new_frames(seer):
    data, truth = table().play(1, 5)
    found = columns(seer, data.observations)
    block = np.column_stack([found["thing 0 x"], found["thing 0 y"]])
    assert np.quantile(np.abs(block + 0.5 - SIDE * truth[:, :2]), 0.9) < 1.5
    for name, column in (("switch 0", 2), ("body 0", 3), ("body 1", 4)):
        assert abs(np.corrcoef(found[name], truth[:, column])[0, 1]) > 0.95


def test_a_hidden_block_is_remembered():
    env, errors = Tabletop(2), []
    env.arm_radius = 0.09  # Wider than a block.
    seer = GASAgent(env.play(40, 0)[0], QUICK.replace(encoder_steps=1200), seed=0).learn_tdr()
    for height in np.linspace(0.35, 0.85, 6):
        env.blocks[:], env.is_shut, frames = [(0.5, height), (0.2, 0.2)], False, []
        for x in np.linspace(1.2, 0.5, 16):
            env.hand = np.array([x, 0.1])
            frames.append(env.render())
        thing = np.argmax([columns(seer, frames[:1])[f"thing {at} x"] for at in range(2)])
        found = [columns(seer, each)[f"thing {thing} y"][-1] for each in (frames, frames[-1:])]
        errors.append(np.abs(np.add(found, 0.5) - height * SIDE))
    remembered, alone = np.median(errors, axis=0)
    assert remembered < 1.5 and alone > 4


def test_it_arranges_the_table_as_a_photograph_has_it(seer):
    assert evaluate(seer, table(), 20, max_steps=300).success_rate >= 0.7


def test_a_goal_is_met_whatever_the_body_does_in_it(seer):
    env = table()
    seen = env.reset(seed=1)[0]
    assert not seer.arrived(seen)
    env.blocks, env.is_lit, env.hand, env.is_shut = (
        env.wanted,
        env.wants_lit,
        np.array([0.9, 0.9]),
        True,
    )
    assert seer.arrived(env.render(), seen["desired_goal"])


def played(agent, env):
    seen, state, actions = env.reset(seed=2)[0], None, []
    for step in range(12):
        action, state = agent.predict(seen, state, np.array([step == 0]), True)
        actions.append(action)
        seen = env.step(action)[0]
    return actions


def test_a_loaded_agent_and_the_policy_behind_a_wrapper_act_alike(seer):
    loaded, expected = GASAgent.load(io.BytesIO(saved(seer))), played(seer, table())
    np.testing.assert_array_equal(played(loaded, table()), expected)
    steered = GASPlannerWrapper(table(), loaded.planner)
    np.testing.assert_allclose(played(loaded.policy, steered), expected, atol=1e-4)


def test_the_export_acts_alike(seer, tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    # Rounding may tip which noise a state gets.
    assert np.median(gaps(seer, exported(seer, tmp_path), table(), 8)[0]) < 1e-3


def test_more_data_extends_it(seer):
    agent = GASAgent.load(io.BytesIO(saved(seer)))
    agent._model.requested = agent._model.requested.replace(policy_steps=10)
    known = agent.planner.graph.ecount()
    assert agent.extend(table().play(5, 7)[0]).planner.graph.ecount() > known
    assert agent.planner.plan(table().reset(seed=0)[0]).waypoints.shape[1:] == (SIDE, SIDE, 3)


def test_the_picture_marks_the_block(seer, run, tmp_path):
    env = table()
    figure = plot_things(seer, env.reset(seed=3)[0]["observation"])
    np.testing.assert_allclose(
        figure.axes[0].lines[0].get_xydata() + 0.5, SIDE * env.blocks, atol=1
    )
    seer.save(tmp_path / "a.gas")
    assert run("plot", tmp_path / "a.gas", "--things", "--out", tmp_path / "a.png")[0] == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_joint_readings_are_columns_and_large_frames_may_have_their_channels_first():
    data, truth = Tabletop(1).play(8, 0)
    large = data.observations.repeat(3, axis=1).repeat(3, axis=2).transpose(0, 3, 1, 2)
    both = data._replace(observations={"camera": large, "joints": truth[:, -2:]})
    agent = GASAgent(both, BRIEF, seed=0).learn()
    assert [column.name for column in agent.columns if column.role == "body"][-2:] == [
        "joints[0]",
        "joints[1]",
    ]
    seen = {"camera": large[0], "joints": truth[0, -2:]}
    assert agent.predict(seen, goal=large[90])[0].shape == (3,)


def test_a_gripper_that_no_frame_shows_is_followed_by_its_actions(monkeypatch):
    draw = tabletop._capsule
    monkeypatch.setattr(tabletop, "_capsule", lambda a, b, radius: draw(a, b, min(radius, 0.03)))
    data = Tabletop(1).play(30, 0)[0]
    agent = GASAgent(data, BRIEF.replace(encoder_steps=1000), seed=0).learn()
    check = next(check for check in agent.health if check.name == "body")
    assert not check.ok and check.value == pytest.approx(2 / 3)
    encoder, frame = agent._model.encoder, data.observations[0]
    for fingers, expected in ((1, 1), (-1, 0)):
        history = encoder.observe(frame, (), True).history
        for _ in range(5):
            history = encoder.acted(history, np.array([[0, 0, fingers]]))
        assert encoder.observe(frame, history, False).states[0, -1] == expected
    with pytest.raises(GASError, match="memory lives in `state`"):
        agent.predict(frame, goal=frame)


def test_a_slider_and_a_thing_that_turns_are_found_under_changing_light():
    data, truth = Tabletop(2).play(25, 0)
    frames, (down, across) = np.full_like(data.observations, 150), np.mgrid[:SIDE, :SIDE]
    for frame, (x, y, slide, _, _, *hand) in zip(frames, truth, strict=True):
        offsets = (across - 6 - 36 * x + 1j * (down - 12 - 30 * y)) * np.exp(-12j * x)
        frame[(abs(offsets.real) < 6) & (abs(offsets.imag) < 2)] = 200, 30, 30
        frame[1:6, : round(4 + 16 * slide)] = 30, 30, 30
        frame[np.hypot(across - SIDE * hand[0], down - SIDE * hand[1]) < 2] = 250, 250, 0
    light = np.random.default_rng(0).uniform(0.7, 1, 25).repeat(200)[:, None, None, None]
    found = names(data._replace(observations=np.uint8(frames * light)))
    assert found[:4] == ["thing 0 x", "thing 0 y", "thing 0 angle", "slider 0"]


def test_twins_and_an_untrained_encoder_are_warned_of(monkeypatch):
    monkeypatch.setattr(tabletop, "_COLOURS", [(220, 50, 40), *[(40, 90, 220)] * 2])
    agent = GASAgent(Tabletop(3).play(20, 0)[0], BRIEF.replace(encoder_steps=2), seed=0).learn_tdr()
    assert {check.name for check in agent.health if not check.ok} == {
        "things",
        "other_things",
        "body",
    }


def test_a_robot_alone_is_no_thing_even_if_it_often_waits(scraps):
    clips = film(scraps, episodes=100)
    rows = np.arange(clips.n_rows).repeat(np.where(np.arange(clips.n_rows) % 4, 1, 14))
    moves = (np.diff(rows, append=-1) != 0)[:, None]
    ends = np.searchsorted(rows, clips.episode_ends)
    waits = Dataset(clips.observations[rows], clips.actions[rows] * moves, ends)
    with pytest.raises(GASError, match="No thing was found"):
        GASAgent(waits, BRIEF.replace(things=True)).learn()


def test_walls_that_pass_a_camera_that_follows_the_robot_are_no_things():
    random, (down, across) = np.random.default_rng(0), np.indices((24, 24))
    actions = random.uniform(-1, 1, (200, 1, 2)).repeat(30, axis=1)
    places = (random.uniform(0, 160, (200, 1, 2)) + 0.3 * actions.cumsum(axis=1)).reshape(-1, 2)
    x, y = places.T[..., None, None]
    is_wall = ((x + across) // 40 + (y + down) // 40) % 2 == 0
    floor = np.stack([x, y, 255 + 0 * x], axis=-1).clip(0, 255)
    frames = np.where(is_wall[..., None], 40, floor).astype(np.uint8)
    frames[:, 9:15, 9:15] = random.integers(256, size=(len(frames), 6, 6, 3))  # Its legs.
    data = Dataset(frames, actions.reshape(-1, 2), 30 * np.arange(1, 201))
    with pytest.raises(GASError, match="No thing was found"):
        GASAgent(data, BRIEF.replace(things=True)).learn()


def test_it_can_be_turned_off_and_refuses_what_it_cannot_go_with(play, agent, scraps):
    off = GASAgent(
        play, BRIEF.replace(things=False, learned_encoder=False, image_steps=2)
    ).learn_tdr()
    assert off.summary()["kinds"]["encoder"]["kind"].startswith("light")
    for data, settings in ((play, {"frame_stack": 2}), (play, {"history": 2}), (scraps, {})):
        with pytest.raises(GASError, match="things=True needs"):
            GASAgent(data, BRIEF.replace(things=True, **settings)).learn()
    with pytest.raises(GASError, match="found things"):
        plot_things(agent)


def test_a_checkpoint_in_the_encoders_training_resumes_to_the_same_agent(tmp_path):
    data, path = Tabletop(1).play(8, 0)[0], tmp_path / "a.checkpoint"
    whole, stopped = (GASAgent(data, BRIEF, seed=0) for _ in range(2))
    stopped.learn(checkpoint=path, callback=lambda *_: stopped.num_timesteps < 12)
    resumed = GASAgent(data, BRIEF, seed=0).learn(checkpoint=path, resume=True)
    np.testing.assert_array_equal(played(resumed, Tabletop(1)), played(whole.learn(), Tabletop(1)))


def test_an_encoder_that_has_learned_nothing_says_so():
    with pytest.raises(GASError, match="Raise effort or encoder_steps"):
        GASAgent(Tabletop(1).play(8, 0)[0], BRIEF.replace(encoder_steps=1), seed=0).learn()
