import gymnasium
import gymnasium_robotics
import numpy as np
import pytest

from gas_gym.data.load import load_dataset
from gas_gym.errors import GASWarning
from gas_gym.recording.collect import collect

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")
gymnasium.register_envs(gymnasium_robotics)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def walk(rows, width=2, seed=0):
    return 0.1 * noise(rows, width, seed=seed).cumsum(axis=0)


def table(observations, timeouts=()):
    rows = np.arange(len(observations))
    return {
        "observations": observations,
        "actions": rows * 1.0,
        "timeouts": np.isin(rows, timeouts),
    }


def bouncing(rows):
    """A ball that gathers speed slowly and stops or turns at once, on both axes."""
    position, velocity, states = np.zeros(2), np.zeros(2), []
    for push in 0.01 * (1 + noise(rows, 2)):
        velocity = velocity + push
        if np.abs(position + velocity).max() > 50:
            velocity = -0.3 * velocity
        position = position + velocity
        states.append([*position, *velocity])
    return np.array(states)


def laps(rows=3000):
    """A car on an oval: position, heading and speed. Each position follows the other's steps."""
    speed = 1 + 0.3 * np.sin(np.arange(rows) / 37)
    turned = 0.02 * speed.cumsum()
    return np.c_[90 * np.cos(turned), 50 * np.sin(turned), turned % (2 * np.pi), speed]


def crashing_car():
    speed = np.minimum(0.01 * (TIME % 700), 1 + 0.2 * np.sin(TIME / 40))
    return np.c_[(speed * [np.cos(TIME / 60), np.sin(TIME / 60)]).T.cumsum(axis=0), speed]


TIME = np.arange(2000)
TWO_WALKS = np.concatenate([walk(50), walk(50, seed=1) + 50])
LINE = np.outer(np.arange(50), [0.1, 0])
FAR_APART = {
    "walks": TWO_WALKS,
    "one column": TWO_WALKS[:, 0],
    "apart in x only": np.concatenate([walk(50), walk(50, seed=1) + np.array([50, 0])]),
    "mirrored": np.concatenate([walk(50) - 50, walk(50, seed=1) + 50]),
    "straight lines": np.concatenate([LINE, LINE[:, ::-1] + 100]),
    "odd units and noise": np.c_[TWO_WALKS * [1e-3, 1e3], 1e4 * noise(100, 8), np.ones(100)],
}
HEALTHY = {
    "walk": walk(20_000, 8),
    "grid": np.eye(2)[np.random.default_rng(0).integers(2, size=2000)].cumsum(axis=0),
    "noise": np.c_[walk(2000), noise(2000, 4, seed=1) / noise(2000, 4, seed=2)],
    "units": walk(2000, 3) * [1e-6, 1, 1e6],
    "collisions": bouncing(5000),
    "laps": laps(),
    "speed at a crash": crashing_car(),
    "angle in turns": np.c_[walk(2000), (TIME / 300) % 1],
    "contact": np.c_[walk(2000), (TIME > 1985) * (1 + 0.01 * noise(2000))],
    "toggles": np.c_[walk(2000), TIME > 900, TIME > 900, TIME % 150 > 100],
    "wrapping angle": np.c_[walk(2000), (0.02 * TIME) % (2 * np.pi)],
    "angle resting near zero": np.c_[walk(2000), 0.3 * np.sin(TIME / 50) % (2 * np.pi)],
    "quaternion signs": (walk(2000, 4) / 50 + 0.5) * np.where(TIME % 700 > 300, 1, -1)[:, None],
    "goals in the observation": np.c_[walk(2000), noise(20, 2).repeat(100, axis=0)],
    "mostly at rest": walk(100).repeat(20, axis=0),
    "constant": np.ones((2000, 2)),
}


@pytest.mark.parametrize("name", FAR_APART)
@pytest.mark.parametrize(("flag", "ends"), [(46, [47, 50, 100]), (52, [50, 53, 100])])
def test_a_flag_three_rows_from_the_join(name, flag, ends):
    logs = table(FAR_APART[name], [flag])
    with pytest.warns(GASWarning, match="row 49 to row 50.*split_at_jumps=True"):
        unsplit = load_dataset(logs)
    assert load_dataset(logs, split_at_jumps=False) == unsplit
    assert load_dataset(logs, split_at_jumps=True).episode_ends.tolist() == ends
    assert load_dataset(unsplit, split_at_jumps=True).episode_ends.tolist() == ends
    rebuilt = load_dataset(logs, one_trajectory=True, split_at_jumps=True)
    assert rebuilt == load_dataset(table(FAR_APART[name], [49]))


def test_many_resets_in_one_area_of_a_large_file():
    starts = np.c_[np.arange(1500) * 7 % 30, np.arange(1500) * 11 % 29]
    steps = np.random.default_rng(0).uniform(-0.05, 0.05, (1500, 200, 2))
    positions = (starts[:, None] + steps.cumsum(axis=1)).reshape(-1, 2)
    logs = table(np.c_[positions, noise(300_000, 4)])
    with pytest.warns(GASWarning, match="row 199 to row 200.*1498 more"):
        load_dataset(logs)
    ends = load_dataset(logs, split_at_jumps=True).episode_ends
    np.testing.assert_array_equal(ends, np.arange(200, 300_001, 200))


@pytest.mark.parametrize(("shortest", "longest"), [(5, 5), (8, 8), (20, 20), (5, 20)])
def test_resets_after_short_episodes(shortest, longest):
    lengths = np.random.default_rng(0).integers(shortest, longest + 1, size=200)
    starts = np.c_[np.arange(200) * 7 % 30, np.arange(200) * 11 % 29]
    logs = table(starts.repeat(lengths, axis=0) + walk(lengths.sum()) / 2)
    with pytest.warns(GASWarning, match="198 more.*split_at_jumps=True"):
        load_dataset(logs)
    ends = load_dataset(logs, split_at_jumps=True).episode_ends
    np.testing.assert_array_equal(ends, lengths.cumsum())


def test_the_row_is_the_sources_own_with_next_observations():
    kept = np.delete(np.arange(99), [10, 20])
    logs = table(TWO_WALKS[kept]) | {"next_observations": TWO_WALKS[kept + 1]}
    with pytest.warns(GASWarning, match="from row 47 "):
        load_dataset(logs)


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_is_quiet(name):
    assert load_dataset(table(HEALTHY[name]), split_at_jumps=True).n_episodes == 1


@pytest.mark.parametrize(
    "env_id", ["PointMaze_UMaze-v3", "MountainCar-v0", "Taxi-v4", "FetchPush-v4"]
)
def test_real_envs_are_quiet(env_id):
    data = collect(env_id, steps=600)
    assert load_dataset(data, split_at_jumps=True) == data


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("row", [200, 398], ids=["first", "last"])
def test_a_leap_next_to_a_reset(row, width):
    states = np.concatenate([walk(200, seed=seed) + 20 * (seed % 2) for seed in range(4)])
    states[row + 1 : 400, :width] += 38 * 0.1
    with pytest.warns(GASWarning, match=f"row {row} to row {row + 1} inside an episode\\."):
        load_dataset(table(states, [199, 399, 599]))


def test_flags_that_are_all_a_row_early():
    states = np.concatenate([walk(100, seed=seed) + 7 * (seed % 3) for seed in range(6)])
    with pytest.warns(GASWarning, match="row 99 to row 100.*4 more"):
        load_dataset(table(states, np.arange(98, 500, 100)))


def test_teleports_on_a_track_in_one_column_or_in_two():
    states, rows = laps(), [400, 900, 1300, 1800, 2200, 2700]
    for row, shift in zip(rows, [40, -35, 30, -45, 35, -30], strict=True):
        states[row + 1 :, 0] += shift
    assert (load_dataset(table(states), split_at_jumps=True).episode_ends[:-1] - 1).tolist() == rows
    states[401:, 1] += 30
    assert load_dataset(table(states), split_at_jumps=True).n_episodes == 7


def test_a_thing_that_drops_into_place_is_quiet():
    lying = 1e-4 * noise(2000, 2) + 0.01 * (TIME % 200 == 0)[:, None]
    assert load_dataset(table(np.c_[walk(2000), lying], TIME[199::200])).n_episodes == 10
