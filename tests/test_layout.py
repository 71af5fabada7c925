import re
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from gymnasium.envs.registration import load_env_creator

import gas_gym


def test_no_folder_is_crowded():
    top = Path(gas_gym.__file__).parent
    counts = Counter(path.parent for path in top.rglob("*.py"))
    assert counts[top] <= 12 and max(counts.values()) <= 14


def test_the_version_is_the_distributions():
    assert gas_gym.__version__ == version("gas_gym")


def test_the_paths_that_saved_specs_and_the_manual_name_still_import():
    wrappers = "envs.wrapper:GASPlannerWrapper", "envs.make:GoalEnv", "envs.kitchen:Kitchen"
    for path in (*wrappers, "model:Check", "reporting.evaluation:Episode"):
        assert load_env_creator(f"gas_gym.{path}").__name__ == path.partition(":")[2]


def test_few_lines_outside_resolve_ask_which_kind_they_have():
    top = Path(gas_gym.__file__).parent
    asks = re.compile(
        r"config\.(inputs|search|edges|odometry|image_encoder|objective)\b|encoder\.images\b"
        r"|\.(is_modelled|is_frozen|learns_psi|can_refine|keeps_memory)\b|\bjoins_nearby\b(?! =)"
        r"|isinstance\([\w.]*(encoder|routes|controller)\b"
    )
    files = [path for path in top.rglob("*.py") if path.name != "resolve.py"]
    found = [line for path in files for line in path.read_text().splitlines() if asks.search(line)]
    assert 0 < len(found) <= 30, found
