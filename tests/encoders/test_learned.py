"""Robots with a sensor and no pose."""

import io

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from benchmarks.generality import sensors
from benchmarks.generality.late import Late
from benchmarks.generality.mazes import cells_of
from gas_gym import Dataset, GASAgent, GASConfig, GASError, GASWarning, collect, evaluate, plot
from tests.encoders.test_images import draw
from tests.rooms import INSTANT, QUICK, UNHEALTHY, saved

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

BRIEF = INSTANT.replace(encoder_steps=3)


class Scanning(sensors.Scanning):
    longest_trip, limit = 3, 200
    cells = cells_of("""
        ########
        #..#...#
        #..#.#.#
        #....#.#
        ##.###.#
        ########
    """)


class Looking(sensors.Looking):
    cells, longest_trip = Scanning.cells, Scanning.longest_trip


class ScanningWithPose(Scanning):
    has_pose = True


class ScanningLate(Late, Scanning):
    delay = 3


class Ring(gymnasium.Env):
    """Twelve tiles in a ring. Most are blank, and look alike."""

    action_space, marks = spaces.Discrete(2), np.float32([1, 0, 0, 0, 0, 2, 0, 0, 3, 0, 0, 0])
    observation_space = spaces.Box(0, 3, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tile = self.np_random.integers(12)
        return self.marks[[self.tile]], {}

    def step(self, action):
        self.tile = (self.tile + 2 * action - 1) % 12
        return self.marks[[self.tile]], 0.0, False, False, {}


def log(world, rows):
    env = world()
    env.ends_at_goal, env.limit = False, 100
    return collect(env, env.drive, rows, seed=0)


def encoder_of(agent):
    return agent.summary()["kinds"]["encoder"]


@pytest.fixture(scope="module")
def posed():
    return log(ScanningWithPose, 15_000)


@pytest.fixture(scope="module")
def scans(posed):
    return Dataset(posed.observations["observation"], posed.actions, posed.episode_ends)


@pytest.fixture(scope="module")
def scanner(scans):
    config = QUICK.replace(
        encoder_steps=1200, tdr_steps=800, policy_steps=1200, dynamics_steps=None
    )
    return GASAgent(scans, config, seed=0).learn()


def test_scans_get_the_learned_encoder_which_reaches_goals_as_forecast(scanner):
    assert encoder_of(scanner)["kind"] == "learned" and "jumps" in encoder_of(scanner)["reason"]
    truth = evaluate(scanner, Scanning(), 40, max_steps=Scanning.limit).success_rate
    assert truth >= 0.8 and scanner.forecast().success_rate == pytest.approx(truth, abs=0.2)


def test_plans_say_about_how_long_a_trip_takes(scanner):
    env, ratios = Scanning(), []
    for episode in evaluate(scanner, env, 15, max_steps=env.limit).episodes:
        ratios.append(episode.length / scanner.planner.plan(env.reset(seed=episode.seed)[0]).steps)
    assert 0.6 < np.median(ratios) < 1.5


def test_a_robot_that_is_carried_off_finds_itself_again(scanner):
    env, arrived = Scanning(), []
    for seed in range(10):
        state = None
        for step in range(10):
            seen = env.reset(seed=100 + seed)[0]
            _, state = scanner.predict(seen, state, step == 0, True)
        seen, over = env.reset(seed=seed)[0], False
        while not over:
            action, state = scanner.predict(seen, state, False, True)
            seen, _, met, late, _ = env.step(action)
            over = met or late
        arrived.append(met)
    assert sum(arrived) >= 8


def test_the_export_tracks_the_robot_as_predict_does(scanner, tmp_path):
    from tests.export.packages import exported, gaps  # It skips without the export extra.

    assert gaps(scanner, exported(scanner, tmp_path), Scanning(), 10)[0].max() < 1e-3


def test_a_logged_pose_serves_as_a_goal_and_as_the_plots_axes(posed):
    rows = posed.observations["observation"], posed.actions, posed.episode_ends
    data = Dataset(*rows, achieved_goals=posed.achieved_goals)
    agent = GASAgent(data, QUICK.replace(encoder_steps=500, policy_steps=1000), seed=0).learn()
    assert evaluate(agent, ScanningWithPose(), 20, max_steps=Scanning.limit).success_rate >= 0.8
    nodes = plot(agent).axes[0].lines[0].get_xydata()
    cells = {tuple(cell) for cell in nodes.astype(int).tolist()}
    assert cells == {tuple(cell) for cell in np.argwhere(Scanning.cells == ".").tolist()}


def test_late_motors_are_found_behind_a_scanner(scanner):
    agent = GASAgent(
        log(ScanningLate, 12_000), BRIEF.replace(encoder_steps=300), seed=0
    ).learn_tdr()
    assert (encoder_of(agent)["kind"], agent.config.history) == ("learned, with history", 3)
    assert scanner.config.history == 0


def test_an_encoder_that_confuses_places_is_named(scans, scanner):
    blurred = np.random.default_rng(0).normal(scans.observations, 3)
    data = Dataset(blurred, scans.actions, scans.episode_ends)
    config = QUICK.replace(learned_encoder=True, encoder_steps=100, dynamics_steps=None)
    with pytest.warns(GASWarning, match="forecast.*mistook one place.*encoder is at fault"):
        agent = GASAgent(data, config, seed=0).learn()
    for each, is_sound in ((agent, False), (scanner, True)):
        assert (each.health[0].name, each.health[0].ok) == ("places", is_sound)


def test_a_camera_that_looks_ahead_gets_it_and_one_above_does_not(scraps):
    above = Dataset(draw(scraps.observations), scraps.actions, scraps.episode_ends)
    for data, kind in ((log(Looking, 6000), "learned"), (above, "light")):
        agent = GASAgent(data, BRIEF.replace(image_steps=2), seed=0).learn_tdr()
        assert encoder_of(agent)["kind"] == kind


def test_many_columns_are_no_evidence_by_themselves(scraps):
    wide = scraps.observations @ np.random.default_rng(0).normal(size=(2, 64))
    agent = GASAgent(Dataset(wide, scraps.actions, scraps.episode_ends), BRIEF, seed=0)
    assert encoder_of(agent.learn_tdr())["kind"] == "columns"


def test_what_drifts_by_itself_is_no_part_of_a_place():
    env = gymnasium.make("Room-v0", max_episode_steps=200, terminate=False)
    walks, random = collect(env, steps=15_000, seed=0), np.random.default_rng(0)
    light = 6 * np.sin(np.arange(walks.n_rows) / 15 + random.normal(0, 0.02, walks.n_rows).cumsum())
    data = Dataset(np.column_stack([walks.observations, light]), walks.actions, walks.episode_ends)
    config = QUICK.replace(learned_encoder=True, encoder_steps=500)
    planner = GASAgent(data, config, seed=0).learn_tdr().build_graph().planner
    dark, lit = (np.insert(walks.observations[::100], 2, level, axis=1) for level in (-5, 5))
    assert (
        np.median(planner.distance(dark, lit)) < np.median(planner.distance(dark, dark[::-1])) / 5
    )


def test_places_that_look_alike_stay_apart_and_need_the_state():
    data = collect(gymnasium.wrappers.TimeLimit(Ring(), 100), steps=6000, seed=0)
    learned = GASAgent(data, QUICK.replace(encoder_steps=100), seed=0).learn()
    agent, env = GASAgent.load(io.BytesIO(saved(learned))), Ring()
    assert "only the past tells" in encoder_of(agent)["reason"]
    for goal in (0, 5, 8):
        for seed in range(4):
            seen, state, tiles = env.reset(seed=seed)[0], None, []
            for step in range(25):
                action, state = agent.predict(seen, state, step == 0, True, goal=Ring.marks[[goal]])
                seen = env.step(action)[0]
                tiles.append(env.tile)
            assert goal in tiles
    with pytest.raises(GASError, match="tracks where it is"):
        agent.predict(seen, goal=seen)


@pytest.mark.parametrize("slips", [0.005, 0.03, 0.2])
def test_chance_is_not_taken_for_places_that_look_alike(slips):
    random = np.random.default_rng(0)
    actions = random.integers(2, size=(80, 100))
    moves = (2 * actions - 1) * (random.random(actions.shape) > slips)
    tiles = np.float32((moves.cumsum(axis=1) - moves) % 12)
    data = Dataset(tiles.reshape(-1, 1), actions.ravel(), np.arange(100, 8001, 100))
    assert encoder_of(GASAgent(data, BRIEF, seed=0).learn_tdr())["kind"] == "columns"


def test_depth_pixels_and_columns_mix_and_the_main_sensor_alone_is_a_goal(few):
    depth = np.float32(np.kron(draw(few.observations, "grey"), np.ones((3, 3)))) / 50
    seen = {"depth": depth, "colour": draw(few.observations), "x": few.observations[:, :1]}
    agent = GASAgent(Dataset(seen, few.actions, few.episode_ends), BRIEF, seed=0).learn()
    assert "depth" in encoder_of(agent)["reason"]
    first, loaded = {key: seen[key][0] for key in seen}, GASAgent.load(io.BytesIO(saved(agent)))
    for goal in (depth[500], {key: seen[key][500] for key in seen}):
        actions = (each.predict(first, None, True, True, goal=goal)[0] for each in (agent, loaded))
        np.testing.assert_array_equal(*actions)
    assert agent.planner.plan(first, depth[500]).waypoints["depth"].shape[1:] == depth.shape[1:]


def test_it_is_refused_beside_another_encoders_settings(few):
    with pytest.raises(GASError, match="makes the whole state itself"):
        GASAgent(few, GASConfig(learned_encoder=True, inputs="raw")).learn()


@pytest.mark.parametrize("stop", [10, 35])
def test_a_run_that_is_stopped_resumes_to_the_same_agent(few, stop, tmp_path):
    config = BRIEF.replace(learned_encoder=True, encoder_steps=20, history=1)
    whole, broken, resumed = (GASAgent(few, config, seed=0) for _ in range(3))
    broken.learn(checkpoint=tmp_path / "run", callback=lambda *_: broken.num_timesteps < stop)
    assert saved(resumed.learn(checkpoint=tmp_path / "run", resume=True)) == saved(whole.learn())
