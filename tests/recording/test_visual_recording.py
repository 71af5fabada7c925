import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest

from gas_gym import make_env, record
from gas_gym.recording.simulation.recipes import RECIPES


def short_episode(name, rows, out, monkeypatch):
    monkeypatch.setitem(RECIPES, name, dataclasses.replace(RECIPES[name], rows=rows))
    return np.load(record(name, out, episodes=1, validation=False, workers=1))


@pytest.mark.parametrize("name", ["antmaze-medium-stitch", "scene-play"])
def test_a_visual_recording_shows_the_episode_of_the_plain_one(name, tmp_path, monkeypatch):
    plain, visual = (
        short_episode(each, 4, tmp_path / f"{each}.npz", monkeypatch)
        for each in (name, f"visual-{name}")
    )
    np.testing.assert_allclose(visual["actions"], plain["actions"], atol=1e-5)
    frames = visual["observations"]
    assert (frames.shape, frames.dtype) == ((4, 64, 64, 3), np.uint8)
    assert len(np.unique(frames, axis=0)) == 4


@pytest.mark.parametrize("name", ["visual-antmaze-medium-v0", "visual-scene-v0"])
def test_quick_frames_are_nearly_ogbenchs_own(name):
    seen = []
    for quick in (True, False):
        with make_env(name, task_id=4, quick_render=quick) as env:
            seen.append(env.reset(seed=0)[0])
    for key in ("observation", "desired_goal"):
        error = np.abs(seen[0][key].astype(int) - seen[1][key])
        assert 0 < error.mean() < 1


def test_a_program_that_leaves_its_envs_open_exits_quietly():
    program = "import gas_gym; env = gas_gym.make_env('visual-antmaze-medium-v0'); env.reset()"
    ran = subprocess.run(
        [sys.executable, "-c", f"{program}; import dm_control.mujoco"], capture_output=True
    )
    assert ran.returncode == 0 and b"Traceback" not in ran.stderr


def test_with_no_gl_library_the_error_says_what_to_install(tmp_path):
    out = tmp_path / "frames.npz"
    command = [sys.executable, "-m", "gas_gym", "record", "visual-scene-play", "--episodes", "1"]
    # An EGL loader that is given no driver.
    broken = {"MUJOCO_GL": "egl", "__EGL_VENDOR_LIBRARY_FILENAMES": str(tmp_path / "none.json")}
    ran = subprocess.run(
        [*command, "--out", out], env=os.environ | broken, capture_output=True, text=True
    )
    assert ran.returncode == 1
    assert "apt install libegl1" in ran.stderr
    assert not list(tmp_path.iterdir())
