"""What a saved file must hold, and what it must not."""

import io

import numpy as np
import pytest
import safetensors.numpy

from gas_gym import Dataset, GASAgent, GASError
from gas_gym.saving import container
from tests.encoders.test_images import draw
from tests.fixtures.kinds import FROM_IMAGES
from tests.rooms import GOAL, INSTANT, START, UNHEALTHY, act, named, saved

SECRET = np.float32(731_594)
pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The .* is far")


def test_a_file_that_is_saved_can_be_loaded_however_long_its_header(few, tmp_path, monkeypatch):
    names = ["ü" * 500_000, "y"]
    agent = GASAgent(named(few, column_names=names), INSTANT, seed=0).learn()
    agent.save(path := tmp_path / "agent.gas")
    assert [column.name for column in GASAgent.load(path).columns] == names
    monkeypatch.setattr(container, "MAX_FILE_BYTES", 1000)
    with pytest.raises(GASError, match="could not be loaded"):
        agent.save(tmp_path / "large.gas")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("images", [False, True])
def test_an_ignored_column_never_leaves_the_dataset(few, images):
    operators = (SECRET + np.arange(few.n_rows) // 900)[:, None].astype(np.float32)
    rows = np.hstack([few.observations, operators])
    if images:
        rows = {"image": draw(few.observations), "xy": rows}
    data = Dataset(rows, few.actions, few.episode_ends, ignore=[2])
    agent = GASAgent(data, FROM_IMAGES if images else INSTANT, seed=0).learn()
    agent.extend(data._replace(ignore=()))
    content = saved(agent)
    assert b"73159" not in content[: int.from_bytes(content[:8], "little")]
    for name, array in safetensors.numpy.load(content).items():
        assert not (np.abs(array.astype(float) - SECRET) < 10).any(), name

    def seen(point, operator):
        state = np.append(point, operator)
        return {"image": draw(point[None])[0], "xy": state} if images else state

    agent = GASAgent.load(io.BytesIO(content))
    actions = [act(agent, seen(START, who), seen(GOAL, who)) for who in (0, SECRET, np.nan)]
    assert np.ptp(actions, axis=0).max() == 0
    nodes = agent.planner.graph.vs["observation"]
    assert not any((each["xy"] if images else each)[2] for each in nodes)
