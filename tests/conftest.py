import gc
import sys
import warnings
from pathlib import Path

import pytest
import torch

from gas_gym import GASAgent, cli, collect
from gas_gym._kernels.jit import wait_for_compiler
from tests.rooms import INSTANT, SHARED, room

# The tests' networks are too small to gain from threads, and results depend on their number.
torch.set_num_threads(1)
# Tests compare actions to the last digit.
wait_for_compiler()
# Compiling and exporting make objects by the million, and each full collection walks all of torch.
gc.set_threshold(50_000, 20, 100)


@pytest.fixture(scope="session", autouse=True)
def one_thread_in_child_processes():
    """Beside another test, a child's threads spend their time waiting for each other."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def scraps():
    """Random walks of 8 steps: none can get round the wall."""
    return collect(room(steps=8, terminate=False), steps=24_000, seed=0)


@pytest.fixture(scope="session")
def agent(scraps):
    return GASAgent(scraps, SHARED, seed=0, device="cpu").learn()


@pytest.fixture(scope="session")
def agent_file(agent, tmp_path_factory):
    path = tmp_path_factory.mktemp("agent") / "room.gas"
    agent.save(path)
    return path


@pytest.fixture(scope="session")
def few():
    return collect(room(steps=8, terminate=False), steps=2000, seed=0)


@pytest.fixture
def novice(few):
    return GASAgent(few, INSTANT, seed=0).learn()


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command line, and returns its exit status and its output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gas-gym", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped, warnings.catch_warnings():
            cli.main()
        return stopped.value.code, capsys.readouterr().out

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left with one at the end."""
    first = [
        "dynamics/test_forecast",
        # These need no kernels, which the other worker is compiling meanwhile.
        "recording/test_recording",
        "recording/test_visual_recording",
        "data/test_load_forms",
        "test_benchmarks",
        "training/test_torchrun",
        "export/test_export",
        "test_cli",
        "training/test_practice",
        "routes/test_objects",
        "training/test_training",
        "test_manual",
        "envs/test_ogbench",
    ]
    places = {Path(__file__).parent / f"{name}.py": place for place, name in enumerate(first)}
    assert all(path.exists() for path in places)
    items.sort(key=lambda item: places.get(item.path, len(first)))
