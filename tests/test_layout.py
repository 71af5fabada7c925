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
