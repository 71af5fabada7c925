import json
import signal
import subprocess
import sys
import time

import pytest

from gas_gym import GASAgent, load_dataset
from tests.rooms import UNHEALTHY

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

SMALL = [
    f"--set={pair}" for pair in ("tdr_width=32", "policy_width=32", "batch_size=32", "alpha=1")
]


@pytest.fixture(scope="module")
def data(scraps, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "scraps.npz"
    scraps.save(path)
    return path


def test_help_imports_neither_torch_nor_mujoco():
    command = [sys.executable, "-X", "importtime", "-m", "gas_gym", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "demo" in result.stdout and "typer" in result.stderr
    assert "torch" not in result.stderr and "mujoco" not in result.stderr


def test_record(run, tmp_path):
    out = tmp_path / "maze.npz"
    assert run("record", "pointmaze-medium-stitch", "--out", out, "--episodes", 3)[0] == 0
    assert load_dataset(out).n_transitions == 600


def test_train_applies_the_preset_then_the_settings(run, data, tmp_path):
    out = tmp_path / "new" / "a.gas"
    settings = ["--set", "tdr_steps=1e1", "--set", "policy_steps = 5", "--set", "pull-back=True"]
    code, _ = run("train", data, "--out", out, "--preset", "paper/scene-play", *SMALL, *settings)
    config = GASAgent.load(out).config
    assert code == 0 and list(out.parent.iterdir()) == [out]
    assert (config.horizon, config.tdr_steps, config.policy_steps, config.pull_back) == (
        48,
        10,
        5,
        True,
    )


def test_eval_prints_one_json_object(run, agent_file):
    code, out = run("eval", agent_file, "--env", "Room-v0", "--episodes", 4, "--json")
    shared = run("eval", agent_file, "--env", "Room-v0", "--episodes", 4, "--json", "--workers", 2)
    assert shared == (code, out)
    result = json.loads(out)
    assert code == 0 and result["success_rate"] == result["tasks"][0]["success_rate"] == 1
    assert result["interval"] == pytest.approx([0.5101, 1], abs=1e-4)


def test_inspect(run, agent, agent_file, data):
    assert json.loads(run("inspect", data, "--json")[1])["n_transitions"] == 24_000
    assert "n_episodes: 3000" in run("inspect", data)[1]
    assert (
        json.loads(run("inspect", agent_file, "--json")[1])["derived"]["horizon"]
        == agent.config.horizon
    )
    text = run("inspect", agent_file)[1]
    assert f"horizon: {agent.config.horizon} (derived)" in text and "steering" in text


@pytest.mark.parametrize("env", [[], ["--env", "Room-v0"]])
def test_plot(run, agent_file, tmp_path, env):
    assert run("plot", agent_file, "--out", tmp_path / "a.png", *env)[0] == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.npz --out {new}", "missing.npz"),
        ("train {data} --out {data}/a.gas", "Cannot write"),
        ("train {data} --out {data}", "overwrite"),
        ("train {data} --out {new} --set horizon", "KEY=VALUE"),
        ("train {data} --out {new} --set horizn=3", "horizon"),
        ("train {data} --out {new} --set horizon=soon", "must be a number"),
        ("train {data} --out {new} --load one_trajectry=true", "one_trajectry"),
        ("train {data} --out {new} --preset paper", "no preset"),
        ("train {data} --out {new} --env CartPole-v1", "action"),
        ("eval {data} --env Room-v0", "not a gas_gym agent"),
        ("eval {agent} --env Nowhere-v0", "Cannot make the env"),
        ("inspect missing.gas", "Cannot read"),
        ("plot {agent} --out {new}", ".png"),
        ("record maze --out {new}.npz", "pointmaze"),
    ],
)
def test_bad_input_exits_with_a_short_message(run, data, agent_file, tmp_path, arguments, message):
    places = {"data": data, "agent": agent_file, "new": tmp_path / "new"}
    code, out = run(*(word.format(**places) for word in arguments.split()))
    assert message in code and len(code) < 900 and out == ""


def test_resume_after_ctrl_c_and_kill(run, data, tmp_path):
    def arguments(out):
        steps = ["--set=tdr_steps=200", "--set=policy_steps=600", "--set=dynamics_steps=20"]
        return [
            "train",
            str(data),
            "--out",
            str(tmp_path / out),
            "--seed=1",
            "--device=cpu",
            *SMALL,
            *steps,
        ]

    checkpoint = tmp_path / "broken.checkpoint"
    often = (
        "from gas_gym import cli; from gas_gym.training import callbacks;"
        "callbacks.CHECKPOINT_SECONDS = 0; cli.main()"
    )
    for stop, code in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        written = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process = subprocess.Popen(
            [sys.executable, "-c", often, *arguments("broken"), "--resume"],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while (
            process.poll() is None
            and (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == written
        ):
            time.sleep(0.01)
        time.sleep(0.3)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1]
        assert process.returncode == code
    assert run(*arguments("broken"), "--resume")[0] == run(*arguments("unbroken"))[0] == 0
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()
