"""What released versions saved must open whole, and act and plan as it did."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from gas_gym import GASAgent
from tests.fixtures.kinds import CHECKPOINTS, KINDS, answers, untrained
from tests.rooms import UNHEALTHY

pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The goal is far")

FIXTURES = Path(__file__).parents[1] / "fixtures"


def each(pattern):
    paths = sorted(FIXTURES.glob(f"format-*/{pattern}"))
    return pytest.mark.parametrize(
        "path", paths, ids=lambda path: f"{path.parent.name}/{path.stem}"
    )


@each("*.gas")
def test_an_agent_acts_and_plans_as_it_did(path):
    found = answers(GASAgent.load(path, device="cpu"), path.stem)
    recorded = json.loads(path.with_suffix(".json").read_text())
    if path.match("format-4/edited.gas"):
        # That release planned ways to these two goals, which are inside what is avoided.
        assert (KINDS["edited"].data().observations[[599 - 63, 599 - 441], 0] < 1).all()
        recorded["steps"][1], recorded["waypoints"][1] = -1, 0
        del recorded["waypoints"][7], found["waypoints"][7]
    for name, expected in recorded.items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-4, atol=1e-3, err_msg=name)


@each("*.gas")
def test_saving_it_again_keeps_every_array_under_its_name(path, tmp_path):
    GASAgent.load(path).save(tmp_path / "again.gas")
    assert GASAgent.load(tmp_path / "again.gas").summary() == GASAgent.load(path).summary()
    before, after = map(safetensors.numpy.load_file, (path, tmp_path / "again.gas"))
    for name, array in before.items():
        np.testing.assert_array_equal(after[name], array, err_msg=name)


@each("*.checkpoint")
def test_a_checkpoint_resumes_where_it_stopped(path, tmp_path):
    (kind, stopped), seen = CHECKPOINTS[path.stem], []
    agent, copy = untrained(kind), shutil.copy(path, tmp_path)
    agent.learn(
        checkpoint=copy, resume=True, callback=lambda *_: not seen.append(agent.num_timesteps)
    )
    whole = GASAgent.load(path.with_name(f"{kind}.gas"))
    first = 1 + (stopped or KINDS[kind].config.tdr_steps)
    assert seen == list(range(first, whole.num_timesteps + 1))
    assert agent.summary()["stages"] == ["tdr", "graph", "policy"]
