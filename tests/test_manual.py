import re
import subprocess
import sys
import textwrap
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import gas_gym
from benchmarks.things.tabletop import Tabletop
from tests.rooms import INSTANT, room
from tests.small import UNTRAINED, execute, turn_down

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SAMPLE = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
RECORDING = re.compile(r"gas-gym record ([a-z0-9-]+) --out ([\w.-]+\.npz)")


@pytest.mark.filterwarnings(UNTRAINED)
@pytest.mark.parametrize("page", [name for name, text in PAGES.items() if SAMPLE.search(text)])
def test_the_samples_run(page, agent_file, scraps, tmp_path, monkeypatch):
    samples = [textwrap.dedent(sample) for sample in SAMPLE.findall(PAGES[page])]
    if any(".export(" in sample for sample in samples):
        pytest.importorskip("onnxscript")
    if any('"tensorboard"' in sample for sample in samples):
        pytest.importorskip("tensorboard")
    if any("kitchen" in sample.lower() for sample in samples):
        pytest.importorskip("gymnasium_robotics")
    env = room()
    names = {"env": env, "observation": env.reset(seed=0)[0], "dataset": scraps, "np": np}
    names["agent"] = gas_gym.GASAgent.load(agent_file, dataset=scraps, device="cpu")
    turn_down(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(urllib.request, "urlopen", lambda *_: pytest.fail("A sample downloads."))
    # A page may first tell its reader to record the file that a sample reads.
    for name, file in RECORDING.findall(PAGES[page]):
        if any(file in sample for sample in samples):
            gas_gym.record(name, file)
    for number, sample in enumerate(samples, start=1):
        execute(sample, f"{page}, sample {number}", names)
    if page == "README.md":
        assert names["action"] in names["env"].action_space


def test_it_builds_with_no_warning_and_covers_the_public_names(tmp_path):
    pytest.importorskip("mkdocstrings")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "WARNING" not in result.stderr, result.stderr
    reference = (tmp_path / "api.html").read_text(encoding="utf-8")
    assert [name for name in gas_gym.__all__ if f'id="gas_gym.{name}"' not in reference] == []


@pytest.mark.filterwarnings(UNTRAINED)
def test_every_health_check_has_its_section(agent_file, scraps):
    agent = gas_gym.GASAgent.load(agent_file)
    learned = gas_gym.GASAgent(scraps, INSTANT.replace(learned_encoder=True)).learn_tdr()
    names = {check.name for check in (*agent.health, *learned.health)}
    table = gas_gym.GASAgent(Tabletop(2).play(8, 0)[0], INSTANT)
    names |= {check.name for check in table.learn_tdr().health}
    walk = {"observations": scraps.observations[:9], "actions": scraps.actions[:9]}
    names |= {check.name for check in agent.extend([walk]).health}
    assert set(re.findall(r"^### `(\w+)`", PAGES["troubleshooting.md"], re.MULTILINE)) == names


def test_the_manual_is_short_and_holds_no_mark_of_a_merge():
    assert not re.search(r"^(<{7}|={7}|>{7})", "\n".join(PAGES.values()), re.MULTILINE)
    assert len(PAGES["results.md"].split()) <= 2500
    assert sum(len(text.split()) for text in PAGES.values()) <= 20_000
