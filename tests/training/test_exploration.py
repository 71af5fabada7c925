from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from gas_gym.training.practice.exploration import Exploration


def test_it_does_not_correct_an_action_for_worn_actuators_a_second_time(agent):
    def explored(correction):
        lesson = Exploration(replace(agent._model, correction=correction), agent.planner, 1, 0)
        lesson.segments = [SimpleNamespace(style=None)]
        return lesson.actions(np.float32([[0.3, -0.2]]), np.float32([[2, 1]]))

    np.testing.assert_array_equal(explored(np.float32([[-2, 2], [0, 0]])), explored(None))
