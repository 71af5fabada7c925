"""Whole-number actions: amounts, or numbered choices."""

import numpy as np
import pytest
from gymnasium import spaces

from gas_gym import Dataset, GASAgent, collect, load_dataset
from gas_gym.training.held_data import conformed

COMPASS = np.array([(1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0), (-1, -1), (0, -1), (1, -1)])


def draw(values, rows=2000, hold=1):
    return np.random.default_rng(0).choice(values, rows // hold).repeat(hold)


def log(actions, steps):
    """Each row's action causes the step from it."""
    noise = np.random.default_rng(1).normal(0, 0.02, np.shape(steps))
    states = np.cumsum(steps + noise, axis=0) - steps
    return {"observations": states, "actions": actions, "timeouts": 0 * actions}


def car(throttle, seen=("x", "y", "speed")):
    speeds = [0.0]
    for each in throttle[:-1]:
        speeds.append(0.9 * speeds[-1] + max(each - 10, 0) ** 1.5 / 5000)
    turned = np.arange(len(throttle)) / 30
    state = {"x": np.cumsum(speeds * np.cos(turned)), "y": np.cumsum(speeds * np.sin(turned))}
    state |= {"speed": speeds, "odometer": np.cumsum(speeds)}
    observations = np.column_stack([state[name] for name in seen])
    return {"observations": observations, "actions": throttle, "timeouts": 0 * throttle}


def moves(table, actions):
    return log(actions, np.asarray(table, float)[actions])


AMOUNTS = {
    "throttle": car(draw(101)),
    "short log": car(draw(101, 60)),
    "held": car(draw(101, hold=20)),
    "smooth": car((50 + 50 * np.sin(np.arange(2000) / 23)).astype(int)),
    "tens": car(10 * draw(11)),
    "position only": car(draw(101), ["odometer"]),
    "speed along a heading": log(a := draw(101), a[:, None] / 50 * COMPASS[draw(8)[::-1]]),
    "steering": log(a := draw(21) - 10, a / 10),
    "quarters": log(a := 25 * draw(5), a / 100),
}
CHOICES = {
    "grid": moves(COMPASS[::2], draw(4)),
    "compass": moves(COMPASS, draw(8)),
    "compass or stay": moves([*COMPASS, (0, 0)], draw(9)),
    "3 x 3": moves(np.argwhere(np.ones((3, 3))) - 1, draw(9)),
    "7 x 7": moves(np.argwhere(np.ones((7, 7))) - 3, draw(49)),
    "many in no order": moves(np.random.default_rng(2).normal(size=(101, 2)), draw(101)),
    "no effect": moves(np.zeros((101, 8)), draw(101)),
    "on or off": log(a := 100 * draw(2), a / 100),
    "left, stay or right": moves([-1, 0, 1], draw(3)),
}


@pytest.mark.parametrize("name", AMOUNTS | CHOICES)
def test_the_effects_tell_amounts_from_choices(name):
    source = (AMOUNTS | CHOICES)[name]
    actions = load_dataset(source, split_at_jumps=False).actions
    assert actions.dtype == (np.float32 if name in AMOUNTS else np.int64)
    np.testing.assert_array_equal(actions.ravel()[:-1], source["actions"][:-1])


def test_taxi_has_choices():
    data = collect("Taxi-v4", steps=1000)
    ends = np.isin(np.arange(data.n_rows) + 1, data.episode_ends)
    logs = {"observations": data.observations, "actions": data.actions, "timeouts": ends}
    assert load_dataset(logs) == data


def test_what_is_known_of_the_actions_wins(tmp_path):
    source = AMOUNTS["throttle"]
    assert load_dataset(source, action_space=spaces.Discrete(101)).actions.dtype == np.int64
    choices, amounts = (
        Dataset(source["observations"], source["actions"], [2000]),
        load_dataset(source),
    )
    for data in (choices, amounts):
        data.save(tmp_path / "data.npz")
        assert load_dataset(tmp_path / "data.npz") == load_dataset([data]) == data


def test_a_second_log_fits_the_agent_whichever_way_it_was_read():
    tiny, long = load_dataset(car(np.array([20, 20, 70, 70]))), load_dataset(AMOUNTS["throttle"])
    assert (tiny.actions.dtype, long.actions.dtype) == (np.int64, np.float32)
    discrete = load_dataset(long, action_space=spaces.Discrete(101))
    for first, second, kind in ((long, tiny, spaces.Box), (discrete, long, spaces.Discrete)):
        model = GASAgent(first, device="cpu")._model
        second = conformed(second, model)
        assert isinstance(model.actions.space, kind)
        assert np.isfinite(model.actions.normalise(second.actions)).all()
