"""Pushing in the goal's frame, on Push-T's demonstrations."""

import io
from pathlib import Path

import numpy as np
import pytest

from gas_gym import GASAgent, GASConfig, GASError, load_dataset
from tests.rooms import INSTANT, UNHEALTHY, saved

HUMAN = Path(__file__).parents[3] / "shared" / "real" / "pusht_human.zarr.zip"
BRIEF = GASConfig(policy_steps=30, policy_width=32, dynamics_steps=0, inputs="objects")
pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The .* is far")
needs_data = pytest.mark.skipif(not HUMAN.exists(), reason="needs the human demonstrations")


def pushes(angle=lambda angles: angles):
    pytest.importorskip("zarr")
    data = load_dataset(HUMAN, observation="state")
    states = np.column_stack([data.observations[:, :4], angle(data.observations[:, 4])])
    return data._replace(observations=states, achieved_goals=states[:, 2:])


@needs_data
@pytest.mark.parametrize("way", [1, -1], ids=["anticlockwise", "clockwise"])
def test_a_scene_that_is_turned_and_moved_gets_the_same_push(way):
    agent = GASAgent(pushes(lambda angles: way * angles % (2 * np.pi)), BRIEF, seed=0).learn()
    agent = GASAgent.load(io.BytesIO(saved(agent)))
    assert agent.config.goal_frame

    def push(turn, shift):
        hand, block, goal = np.array([-40 + 10j, 5 - 20j, 30j]) * np.exp(1j * turn) + shift
        state = np.array([hand.real, hand.imag, block.real, block.imag, way * (1 + turn)])
        targets = [[goal.real, goal.imag, way * (heading + turn)] for heading in (0.2, 2.5)]
        first, second = agent.predict([state, state], deterministic=True, goal=targets)[0] @ [1, 1j]
        return (first - second) * np.exp(-1j * turn)

    first = push(0, 250 + 250j)
    assert abs(first) > 1 and abs(push(2, 220 + 290j) - first) < 0.02 * abs(first)


@needs_data
def test_an_angle_that_is_not_the_things_heading_gives_no_frame():
    data = pushes(lambda angles: 3 * angles % (2 * np.pi))
    assert GASAgent(data, BRIEF, seed=0).learn().config.goal_frame is False


def test_asking_for_one_where_there_is_none_is_refused(few):
    with pytest.raises(GASError, match="goal_frame=True needs"):
        GASAgent(few, INSTANT.replace(chunk=4, goal_frame=True)).learn()
