"""An export is written whole, or not at all."""

import errno
import os

import pytest

from gas_gym import GASAgent, GASError
from tests.rooms import UNHEALTHY
from tests.saving.test_released_agents import FIXTURES

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def test_a_full_disk_leaves_an_earlier_export_whole(novice, tmp_path, monkeypatch):
    monkeypatch.setattr("gas_gym.export.folder.as_onnx", lambda *_, **__: os.urandom(8))
    (tmp_path / "notes.txt").write_text("mine")
    GASAgent.load(FIXTURES / "format-4" / "search.gas").export(tmp_path)
    before, synced = {path: path.read_bytes() for path in tmp_path.iterdir()}, []

    def full_after_two(descriptor):
        if synced.append(descriptor) or len(synced) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(GASError, match="No space left"):
        patch.setattr(os, "fsync", full_after_two)
        novice.export(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert {*novice.export(tmp_path), tmp_path / "notes.txt"} == {*tmp_path.iterdir()}


def test_a_search_is_not_exported_without_its_edits(tmp_path):
    agent = GASAgent.load(FIXTURES / "format-4" / "search.gas")
    agent.planner.avoid(lambda state: state[-1] > 0.5)
    with pytest.raises(GASError, match="cannot hold the planner's edits"):
        agent.export(tmp_path)
