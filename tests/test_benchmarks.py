import functools
import itertools
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import ablations, datasets, measure, presets
from benchmarks.baselines import base, qrl
from benchmarks.baselines import table as baselines
from benchmarks.generality import table as generality
from benchmarks.small import run_small
from benchmarks.tables import TABLES
from gas_gym import Dataset, evaluate
from tests.fixtures.kinds import KINDS

RESULTS = Path(__file__).parents[1] / "benchmarks" / "results"
# These run the code of some other row, and differ from it only in their data.
ALIKE = re.compile(
    r"generality/(hovercraft|pendulum-|rover-)|sensors/(scan-|camera)|broken/(?!dead-action)"
    r"|against-time/(?!GAS-0.3|HIQL-1x)|presets/(?!.*100k-(f|no-te))"
    r"|paper-tasks/(?!antmaze-giant-stitch|kitchen|visual-antmaze-giant)"
    r"|manipulation/puzzle|chance/(windy|.*by-time)|arriving/yard"
    r"|things/(three|visual-(puzzle|scene))"
)
ROWS = {f"{table}/{row.name}": row for table, rows in TABLES.items() for row in rows}
ROWS = {name: row for name, row in ROWS.items() if not ALIKE.match(name)}
HUMAN_DATA = Path(__file__).parents[2] / "shared" / "real"
EXTRAS = {
    "push-t": "gym_pusht",
    "manipulation/door": "gymnasium_robotics",
    "kitchen": "gymnasium_robotics",
    "fetch": "gymnasium_robotics",
    "parking": "highway_env",
    "ir-sim": "irsim",
    "minigrid": "minigrid",
    "miniworld": "pyglet",  # Importing MiniWorld itself would look for a display.
}

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("benchmarks")


@pytest.fixture
def played(monkeypatch):
    """Count each episode as two successes and a failure, since agents this small never arrive.

    Returns the list that gets the number of episodes in each evaluation.
    """

    @functools.wraps(evaluate)
    def two_in_three(*arguments, **options):
        evaluation = evaluate(*arguments, **options)
        episodes = [
            replace(episode, success=won, reached=won, score=float(won))
            for episode in evaluation.episodes
            for won in (True, False, True)
        ]
        counts.append(len(episodes))
        return replace(evaluation, episodes=tuple(episodes))

    counts = []
    for name, module in list(sys.modules.items()):
        if name.startswith("benchmarks.") and getattr(module, "evaluate", None) is evaluate:
            monkeypatch.setattr(module, "evaluate", two_in_three)
    return counts


@pytest.mark.parametrize("name", ROWS)
def test_every_row_runs_and_measures_what_its_kept_result_holds(name, work, played, monkeypatch):
    if (
        name.startswith(("manipulation/push-t", "manipulation/door", "things/push"))
        and not HUMAN_DATA.exists()
    ):
        pytest.skip("needs the human demonstrations")
    monkeypatch.setenv("GAS_HUMAN_DATA", str(HUMAN_DATA))
    for word, module in EXTRAS.items():
        if word in name:
            pytest.importorskip(module)
    row = ROWS[name]
    result = json.loads(json.dumps(run_small(row, row.seeds[0], work)))
    assert result["episodes"] in (sum(played), *played)
    assert 3 * result["successes"] == 2 * result["episodes"] > 0
    assert "| 66.7 |" in command._line(row, [result])
    if (path := RESULTS / f"{name}-{row.seeds[0]}.json").exists():
        added = {"row", "seed", "recorded_by_commit", "commit", *command._machine()}
        assert json.loads(path.read_text()).keys() - added <= result.keys()


def test_the_command_prints_a_table_and_keeps_small_results_apart(tmp_path, monkeypatch, capsys):
    arguments = "chance", "--small", "--only", "windy", "--results", str(tmp_path)
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    command.main()
    path, _ = sorted(tmp_path.rglob("*.json"))
    assert path == tmp_path / "chance-small" / "windy-cliff-10.json"
    result = json.loads(path.read_text())
    assert result["commit"] == result["agent_commit"] == measure.COMMIT
    printed = capsys.readouterr().out
    assert re.search(rf"windy-cliff .* \| {100 * result['successes']:.1f}, ", printed)
    assert "| cliff | not run |" in printed


@pytest.mark.parametrize("name", [name for name, case in generality.CASES.items() if case.flaw])
def test_every_flaw_changes_its_data(name, work, monkeypatch):
    monkeypatch.setattr(datasets, "WORK", work)
    monkeypatch.setattr(generality, "ROWS", 2200)
    case = generality.CASES[name]
    assert generality.data_of(case, 10) != generality.data_of(case._replace(flaw=None), 10)


@pytest.mark.parametrize("method", baselines.METHODS)
def test_every_baseline_learns_to_head_for_a_goal_on_a_line(method, monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(base, "time", SimpleNamespace(process_time=lambda: next(clock)))
    monkeypatch.setattr(base, "ACTOR_WIDTH", 32)
    monkeypatch.setattr(base, "CRITIC_WIDTH", 32)
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (1000, 8))
    states = random.uniform(-2, 2, (1000, 1)) + actions.cumsum(axis=1) - actions
    data = Dataset(states.reshape(-1, 1), actions.reshape(-1, 1), np.arange(1, 1001) * 8)
    agent = baselines.METHODS[method](data, 0, base.Settings(alpha=0.3, discount=0.8))
    agent.learn(400)
    here, way = np.linspace(-1, 1, 20)[:, None], np.resize([1, -1], (20, 1))
    taken, _ = agent.predict({"observation": here, "desired_goal": here + 2 * way})
    assert (taken * way).min() > 0


def test_an_interval_is_over_all_of_the_seeds_episodes():
    results = [{"successes": each, "episodes": 100} for each in (40, 50, 60)]
    assert measure.pooled(results) == pytest.approx((0.5, 0.4438, 0.5562), abs=1e-4)


def test_the_plot_draws_a_table_that_is_partly_run(tmp_path):
    path = shutil.copy(RESULTS / "against-time" / "HIQL-10x-20.json", tmp_path)
    result, figure = json.loads(Path(path).read_text()), baselines.plot(tmp_path)
    figure.savefig(tmp_path / "partial.png")
    points = [point for line in figure.axes[0].lines for point in line.get_xydata().tolist()]
    assert points == [[result["cpu_seconds"], pytest.approx(result["successes"])]]


def test_a_preset_that_carries_on_from_a_shorter_run_is_the_longer_run(tmp_path, monkeypatch):
    data = KINDS["paper"].data()
    monkeypatch.setattr(datasets, "ogbench", lambda _: data)
    monkeypatch.setattr(presets, "_KEPT_EVERY", 10)

    def weights(folder, *counts):
        monkeypatch.setattr(datasets, "WORK", tmp_path / folder)
        runs = [presets.learned("antmaze-medium-stitch", *each, "", 0)[0] for each in counts]
        return runs[-1].num_timesteps, runs[-1].policy.parameters_to_vector()

    carried, ours = weights("a", (10, 10), (20, 10), (20, 20))
    whole, theirs = weights("b", (20, 20))
    assert (carried, whole) == (30, 40) and np.array_equal(ours, theirs)


def test_the_quasimetric_measures_the_union_of_intervals():
    starts, ends = torch.tensor([[5.0, 0, 1, 9, 2], [7, 3, 2, 8, 4]])
    assert qrl.covered(starts, ends) == 6  # From 0 to 4, and from 5 to 7.


def test_farthest_points_are_chosen_among_the_kept_rows():
    points = np.array([[100], [0], [1], [9], [5]], np.float32)
    nodes, rows = ablations.farthest_points(3, points, 4.0, np.array([1, 2, 3, 4]))
    assert rows.tolist() == [1, 3, 4] and nodes.tolist() == [[0], [9], [5]]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_commit_is_marked_when_the_tree_differs_from_it(tmp_path):
    def git(*arguments):
        author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        return subprocess.check_output(["git", *author, *arguments], cwd=tmp_path, text=True)

    assert measure.commit_of(tmp_path) == "unknown"
    git("init")
    (tmp_path / "code.py").write_text("one")
    git("add", ".")
    git("commit", "-m", "Start")
    head = git("rev-parse", "HEAD")[:12]
    assert measure.commit_of(tmp_path) == head
    (tmp_path / "code.py").write_text("another")
    assert measure.commit_of(tmp_path) == f"{head}-dirty"


def test_every_kept_result_names_a_commit():
    results = [json.loads(path.read_text()) for path in RESULTS.rglob("*.json")]
    assert results and all(each.keys() & {"commit", "recorded_by_commit"} for each in results)
