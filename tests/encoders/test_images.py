from itertools import permutations

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage

from gas_gym import (
    Dataset,
    GASAgent,
    GASConfig,
    GASPlannerWrapper,
    GASPolicy,
    GASValueError,
    evaluate,
)
from gas_gym.encoders.images.cnns import LightCNN
from gas_gym.encoders.images.end_to_end import PixelPolicyTrainer
from tests.rooms import INSTANT, QUICK, UNHEALTHY, across, part_of

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

BRIEF = INSTANT.replace(image_steps=5, tdr_steps=5, policy_steps=5)
PAPER = GASConfig.preset(
    "paper/visual-antmaze-medium-stitch",
    **dict.fromkeys(["tdr_steps", "policy_steps", "batch_size"], 4),
    **dict.fromkeys(["tdr_width", "policy_width", "critic_width"], 16),
)
FORMS = {
    "grey": lambda grey: grey,
    "one channel": lambda grey: grey[..., None],
    "channels last": lambda grey: np.stack([grey, 255 - grey, grey // 2], axis=-1),
    "channels first": lambda grey: np.stack([grey, 255 - grey, grey // 2], axis=-3),
    "stacked by the env": lambda grey: np.stack([grey, grey], axis=-3)[..., None],
}


def draw(points, form="channels last"):
    """A blob at each point of the room, in a frame of 13 by 15."""
    x, y = np.asarray(points, float).T[..., None, None]
    squared = (np.arange(15) - 1 - x) ** 2 + (np.arange(13)[:, None] - y) ** 2
    return FORMS[form]((255 * np.exp(-squared / 2)).astype(np.uint8))


def filmed(form="channels last"):
    image = spaces.Box(0, 255, draw((0, 0), form).shape, np.uint8)
    return gymnasium.wrappers.TransformObservation(
        across(),
        lambda seen: {key: draw(point, form) for key, point in seen.items()},
        spaces.Dict(observation=image, desired_goal=image),
    )


def film(scraps, form="channels last", episodes=None):
    ends = scraps.episode_ends[:episodes]
    return Dataset(draw(scraps.observations[: ends[-1]], form), scraps.actions[: ends[-1]], ends)


def inset(data):
    """Squeeze the film into columns 12 to 27 of 8 by 40, amid each episode's own scenery."""
    scenery = np.random.default_rng(0).integers(256, size=(len(data.episode_ends), 8, 40))
    frames = np.uint8(scenery).repeat(np.diff(data.episode_ends, prepend=0), axis=0)
    frames[..., 12:28] = np.pad(draw(data.observations, "grey")[:, ::2], [(0, 0), (0, 1), (0, 1)])
    return Dataset(frames, data.actions, data.episode_ends)


@pytest.fixture(scope="module")
def clips(scraps):
    return film(scraps, episodes=30)


@pytest.fixture(scope="module")
def seeing(scraps):
    return GASAgent(film(scraps), QUICK.replace(image_steps=30), seed=0, device="cpu").learn()


def test_from_images_alone_it_goes_round_the_wall(seeing):
    assert evaluate(seeing, filmed(), episodes=1).success_rate == 1


def test_more_frames_extend_the_graph_and_its_album(seeing, scraps, tmp_path):
    seeing.save(tmp_path / "a.gas")
    x, y = scraps.observations.T
    agent = GASAgent.load(tmp_path / "a.gas", dataset=film(part_of(scraps, x < 4))).build_graph()
    start, goal = draw((2, 1)), draw((10, 1))
    assert not agent.planner.plan(start, goal).reachable
    agent.extend(film(part_of(scraps, (x > 4) | (y > 8)))).save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    last = agent.planner.plan(start, goal).waypoints[-1]
    assert last[..., 0].max(axis=0).argmax() > 9
    with agent.planner.avoid(goal):
        assert "avoided" in agent.planner.plan(start, goal).problem
    assert evaluate(agent, filmed(), episodes=1).success_rate == 1


def test_sb3_may_move_the_channels(seeing):
    env = VecTransposeImage(DummyVecEnv([lambda: Monitor(filmed())]))
    _, (length,) = evaluate_policy(seeing, env, 1, return_episode_rewards=True)
    assert length == evaluate(seeing, filmed(), episodes=1).episodes[0].length


@pytest.mark.parametrize("forms", list(permutations(["channels last", "channels first"])))
def test_an_attached_envs_goals_may_have_their_channels_elsewhere(forms, scraps):
    data = film(scraps, forms[0], 30)
    agent = GASAgent(data, BRIEF, env=filmed(forms[1]), seed=0, device="cpu").learn()
    ends = (draw([(2, 1), (10, 1)], form) for form in forms)
    usual, moved = (agent.predict(at, goal=to, deterministic=True) for at, to in ends)
    np.testing.assert_allclose(moved[0], usual[0], atol=1e-6)
    with pytest.raises(GASValueError, match="goals have shape"):
        GASAgent(data, BRIEF, env=filmed("grey"))


def test_waypoints_are_real_frames_even_after_saving(seeing, scraps, tmp_path):
    seeing.save(tmp_path / "eyes.gas")
    waypoints = (
        GASAgent.load(tmp_path / "eyes.gas").planner.plan(*draw([(2, 1), (10, 1)])).waypoints
    )
    recorded = {frame.tobytes() for frame in draw(scraps.observations)}
    assert waypoints.dtype == np.uint8
    assert all(frame.tobytes() in recorded for frame in waypoints)
    rows = waypoints[..., 0].max(axis=2).argmax(axis=1)
    assert rows.max() >= 8, "the route must pass the end of the wall"


@pytest.mark.parametrize(
    ("form", "config"), [*((form, BRIEF) for form in FORMS), ("channels first", PAPER)]
)
def test_every_layout_acts_alike_singly_batched_steered_and_saved(form, config, scraps, tmp_path):
    agent = GASAgent(film(scraps, form, 30), config, seed=0, device="cpu").learn()
    seen, _ = filmed(form).reset(seed=0)
    action, _ = agent.predict(seen, deterministic=True)
    batch, _ = agent.predict({k: np.stack([v, v]) for k, v in seen.items()}, deterministic=True)
    np.testing.assert_allclose(batch, [action, action], atol=1e-4)
    agent.save(tmp_path / "eyes.gas")
    env = GASPlannerWrapper(filmed(form), tmp_path / "eyes.gas")
    steered, info = env.reset(seed=0)
    policy = GASPolicy.load(tmp_path / "eyes.gas")
    assert steered in env.observation_space and steered in policy.observation_space
    assert info["subgoal"] in env.observation_space["observation"]
    np.testing.assert_allclose(policy.predict(steered, deterministic=True)[0], action, atol=1e-6)


@pytest.mark.parametrize("config", [BRIEF, PAPER])
def test_an_image_beside_vectors_takes_whole_and_image_goals(config, clips):
    clock = np.arange(clips.n_rows)[:, None] % 9.0
    data = Dataset({"camera": clips.observations, "t": clock}, clips.actions, clips.episode_ends)
    agent = GASAgent(data, config, seed=0, device="cpu").learn()
    start, end = ({"camera": clips.observations[row], "t": clock[row]} for row in (0, 8))
    for goal in (end, end["camera"]):
        assert agent.predict(start, goal=goal)[0].shape == (2,)
    node = agent.planner.graph.vs[0]["observation"]
    assert (node["camera"].shape, node["t"].shape) == ((13, 15, 3), (1,))


@pytest.mark.parametrize("config", [BRIEF, PAPER])
def test_a_frame_stack_lives_in_the_state_or_the_wrapper(config, clips):
    agent = GASAgent(clips, config.replace(frame_stack=2), seed=0, device="cpu").learn()
    env, wrapped = filmed(), GASPlannerWrapper(filmed(), agent.planner)
    (seen, _), (steered, _), state = env.reset(seed=0), wrapped.reset(seed=0), None
    with pytest.raises(GASValueError, match="stacks frames"):
        agent.predict(seen)
    for step in range(3):
        action, state = agent.predict(seen, state, np.array([step == 0]), deterministic=True)
        expected, _ = agent.policy.predict(steered, deterministic=True)
        np.testing.assert_allclose(action, expected, atol=1e-6)
        before, up = seen["observation"], np.float32([0, 1])
        seen, steered = env.step(up)[0], wrapped.step(up)[0]
        assert steered in wrapped.observation_space
        np.testing.assert_array_equal(
            steered["observation"], np.dstack([before, seen["observation"]])
        )


@pytest.mark.parametrize(("config", "stop"), [(BRIEF, 3), (BRIEF, 8), (PAPER, 2), (PAPER, 6)])
def test_resuming_gives_the_unbroken_run(config, stop, clips, tmp_path):
    first, second, unbroken = (GASAgent(clips, config, seed=0, device="cpu") for _ in range(3))
    first.learn(checkpoint=tmp_path / "run", callback=lambda *_: first.num_timesteps < stop)
    second.learn(checkpoint=tmp_path / "run", resume=True)
    seen, _ = filmed().reset(seed=0)
    actions = (each.predict(seen, deterministic=True)[0] for each in (second, unbroken.learn()))
    np.testing.assert_array_equal(*actions)


@pytest.mark.parametrize("roams", [False, True])
def test_details_come_from_a_window_only_if_the_body_stays_in_it(roams, scraps, tmp_path):
    data = inset(scraps)
    if roams:
        frames = np.zeros_like(data.observations)
        frames[..., 5:35] = draw(scraps.observations, "grey")[:, ::2].repeat(2, axis=2)[
            :, [*range(7), 6]
        ]
        data = Dataset(frames, data.actions, data.episode_ends)
    config, path = BRIEF.replace(image_steps=2000, batch_size=64), tmp_path / "run"
    config = config.replace(learned_encoder=False)  # The scenery would ask for it.
    for stop in (1, 2):  # The second run reads the choice from the checkpoint.
        agent = GASAgent(data, config, seed=0, device="cpu")
        agent.learn(checkpoint=path, resume=True, callback=lambda *_: False)
        saved = GASAgent.load(path)
        assert saved.num_timesteps == stop
        windows = saved._model.encoder.windows
        assert not windows if roams else windows["observation"] in [(0, 11), (0, 12)]


def test_the_window_centres_on_the_body_though_a_bright_edge_passes_below(monkeypatch):
    monkeypatch.setattr("gas_gym.encoders.images.light.outruns", lambda *_: True)
    random, frames = np.random.default_rng(0), np.zeros((200, 32, 32), np.uint8)
    frames[:, 11:19, 10:18] = random.integers(40, size=(200, 8, 8))
    frames[::20, 24] = 255
    agent = GASAgent(Dataset(frames, random.random((200, 2)), [200]), BRIEF, seed=0, device="cpu")
    agent.learn(callback=lambda *_: False)
    assert agent._model.encoder.windows == {"observation": (7, 6)}


def test_the_papers_policy_takes_its_moves_between_the_cropped_frames(clips, monkeypatch):
    moves, seen = PixelPolicyTrainer.moves, []

    def watched(trainer, rows, later):
        seen.append((rows, later, trainer.shifts, moves(trainer, rows, later)))
        return seen[-1][-1]

    monkeypatch.setattr(PixelPolicyTrainer, "moves", watched)
    agent = GASAgent(clips, PAPER.replace(policy_steps=6), seed=0, device="cpu").learn()
    assert {bool(shifts.any()) for _, _, shifts, _ in seen} == {False, True}
    padded = np.pad(clips.observations, [(0, 0), (3, 3), (3, 3), (0, 0)], "edge")
    for rows, later, shifts, found in seen:
        for *pair, (down, right), move in zip(rows, later, shifts + 3, found, strict=True):
            here, there = agent.planner.embed(padded[pair, down : down + 13, right : right + 15])
            np.testing.assert_allclose(move, there - here, atol=1e-4)


def test_each_image_is_embedded_once(clips, monkeypatch):
    forward, counts = LightCNN.forward, []
    monkeypatch.setattr(LightCNN, "forward", lambda s, x: counts.append(len(x)) or forward(s, x))
    GASAgent(clips, BRIEF, seed=0, device="cpu").learn()
    assert sum(counts) == clips.n_rows


@pytest.mark.parametrize(
    ("frame", "message"),
    [(draw((2, 1)) / 255, "from 0 to 255"), (draw((2, 1))[:9], r"images of shape \(13, 15, 3\)")],
)
def test_a_wrong_frame_is_refused(frame, message, seeing):
    with pytest.raises(GASValueError, match=message):
        seeing.predict(frame, goal=draw((10, 1)))


def test_image_settings_are_refused_where_they_cannot_work(scraps, clips):
    with pytest.raises(GASValueError, match="the data has none"):
        GASAgent(scraps, PAPER).learn()
    with pytest.raises(GASValueError, match="paper/visual"):
        GASConfig(image_encoder="impala")
    frozen = Dataset(np.zeros_like(clips.observations), clips.actions, clips.episode_ends)
    with pytest.raises(GASValueError, match="never change"):
        GASAgent(frozen, BRIEF).learn()
