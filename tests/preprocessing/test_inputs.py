"""The statistics of the inputs, which are gathered in blocks, against whole arrays."""

import numpy as np
import torch

from gas_gym.data.sampling import Trajectories
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.statistics import InputStatistics


def test_statistics_over_several_blocks():
    random, rows = np.random.default_rng(0), 40_000
    states = random.normal(size=(rows, 9)).astype(np.float32)
    states[:, 4] = 1e4 + 0.01 * states[:, 4]
    states[:, 5], states[:, 6] = states[:, 5] > 0, 7
    # Two values in all, and three in all of which no block holds more than two.
    states[:, 7], states[:, 8] = np.arange(rows) > 30_000, np.arange(rows) // 15_000
    ends = np.append(np.arange(333, rows, 333), rows)
    data = Trajectories.split(states, states, ends, 0, torch.device("cpu"))
    measured = InputStatistics.measure(data.states, data, Encoding(9, [0]))

    values = Encoding(9, [0])(data.states).double()
    torch.testing.assert_close(measured.mean, values.mean(dim=0).float())
    torch.testing.assert_close(measured.spread, values.std(dim=0, correction=0).float())
    for lag, step in ((1, measured.step), (4, measured.lagged_step)):
        squares = (values[data.later(torch.arange(rows), lag)] - values).square().sum(dim=0)
        torch.testing.assert_close(step, (squares / len(data.rows)).sqrt().float())
    assert measured.two_valued.tolist() == [len(column.unique()) <= 2 for column in values.T]
