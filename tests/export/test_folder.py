"""An export is written whole, or not at all."""

import errno
import os

import pytest

from gas_gym import GASAgent, GASError
from tests.rooms import UNHEALTHY
from tests.saving.test_released_agents import FIXTURES

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def test_a_full_disk_leaves_an_earlier_export_whole(novice, tmp_path, monkeypatch):
    for tracer in ("folder.as_onnx", "freezing.bridge_as_onnx"):
        monkeypatch.setattr(f"gas_gym.export.{tracer}", lambda _: os.urandom(8))
    (tmp_path / "notes.txt").write_text("mine")
    GASAgent.load(FIXTURES / "format-4" / "search.gas").export(tmp_path)
    before, synced = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}, []

    def full_after_two(descriptor):
        if synced.append(descriptor) or len(synced) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(GASError, match="No space left"):
        patch.setattr(os, "fsync", full_after_two)
        novice.export(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before
    assert {*novice.export(tmp_path), tmp_path / "notes.txt"} == {*tmp_path.iterdir()}
    assert len([*tmp_path.glob("_gas/*.onnx")]) == 2


def test_a_package_of_the_users_is_not_replaced(novice, tmp_path):
    (tmp_path / "__init__.py").write_text("mine = 1")
    with pytest.raises(GASError, match="already a Python package"):
        novice.export(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine = 1"]
