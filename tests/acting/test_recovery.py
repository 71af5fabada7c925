"""What the episode's memory changes after a stall or a miss."""

import numpy as np
import pytest

from gas_gym.acting.recovery import carried_to, recover
from gas_gym.graph.goal_index import in_any_pose
from gas_gym.graph.graph import NodeGraph

HORIZON = 4.0
NODES = np.float32([[0, 0, 0], [3, 0, 0], [0, 3, 0]])
# Node 2 lies over a drop.
GRAPH = NodeGraph(NODES, NODES, np.array([[0, 1], [0, 2], [1, 0]]), np.ones(3), np.ones(3))


def follow(route_lengths, clearance=(99, 99, 99)):
    """Return the subgoals, whether any pose will do, and the number of penalties, step by step."""
    memory, subgoals, loose, penalties = None, [], [], []
    for step, length in enumerate(route_lengths):
        here, chosen = np.float32([[step / 1000, 0, 0]]), np.array([[9, 0]])
        memory = carried_to(here, NODES[:1], memory, None, HORIZON)
        memory = recover(
            memory, here + 1, chosen, np.float64([length]), GRAPH, np.float32(clearance), HORIZON
        )
        subgoals.append(chosen[0, 0])
        loose.append(bool(memory.loose[0]))
        penalties.append(len(memory.penalties(0)))
    return subgoals, loose, penalties


@pytest.mark.parametrize("lengths", [np.linspace(100, 0, 200), [2] * 100], ids=["slow", "arrived"])
def test_progress_changes_nothing(lengths):
    subgoals, loose, penalties = follow(lengths)
    assert set(subgoals) == {9} and not any(loose) and not any(penalties)


def test_a_side_step_never_goes_over_a_drop_or_into_what_is_avoided():
    subgoals, loose, _ = follow([100] * 400)
    assert set(subgoals) == {9, 1} and not any(loose)
    assert 1 not in follow([100] * 400, clearance=(1, 0, 1))[0]


def test_one_stumble_raises_no_cost_and_a_lasting_stall_does():
    subgoals, _, penalties = follow([100] * 20 + list(range(100, 0, -1)))
    assert 1 in subgoals and not any(penalties)
    assert follow([100] * 60)[2][-1] >= 1


def test_the_memory_of_an_endless_stall_is_bounded():
    penalties = follow([100] * 1800)[2]
    assert penalties[-1] == penalties[-200]


def test_after_a_miss_any_pose_will_do_until_the_place_is_reached():
    loose = follow([9, 7, 5, 10, 14] + [1] * 40)[1]
    assert not any(loose[:4]) and loose[4] and not loose[-1]


def test_a_pose_is_what_takes_few_steps_to_cross():
    states = np.float32([[0, 0, 1], [1, 0, -1], [50, 0, 0], [0, 30, 0]])
    poses = in_any_pose(np.float32([0.5, 0, 0]), states, np.ones(3, np.float32), HORIZON)
    assert poses.tolist() == [[0.5, 0, 0], [0.5, 0, 1], [0.5, 0, -1]]
