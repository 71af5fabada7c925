"""Graph-Assisted Stitching for Gymnasium and Stable-Baselines3.

The names below are the public interface. They load on first use, so that the command line
starts without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gas_gym.config import GASConfig
from gas_gym.errors import GASDivergedError, GASError, GASFileError, GASValueError, GASWarning

if TYPE_CHECKING:
    from gas_gym.acting.edits import Edit
    from gas_gym.acting.goals import Goal, GoalSet
    from gas_gym.acting.planner import Plan, Planner
    from gas_gym.agent import GASAgent
    from gas_gym.data.dataset import Dataset
    from gas_gym.data.load import load_dataset
    from gas_gym.envs.make import make_env
    from gas_gym.envs.vector import GASVectorPlannerWrapper
    from gas_gym.envs.wrapper import GASPlannerWrapper
    from gas_gym.policies import GASPolicy
    from gas_gym.recording.collect import collect
    from gas_gym.recording.recorder import record
    from gas_gym.reporting.evaluation import Evaluation, evaluate
    from gas_gym.reporting.plots import plot
    from gas_gym.reporting.things import plot_things
    from gas_gym.reporting.viewing import view

__version__ = "0.3.0"

__all__ = [
    "Dataset",
    "Edit",
    "Evaluation",
    "GASAgent",
    "GASConfig",
    "GASDivergedError",
    "GASError",
    "GASFileError",
    "GASPlannerWrapper",
    "GASPolicy",
    "GASValueError",
    "GASVectorPlannerWrapper",
    "GASWarning",
    "Goal",
    "GoalSet",
    "Plan",
    "Planner",
    "collect",
    "evaluate",
    "load_dataset",
    "make_env",
    "plot",
    "plot_things",
    "record",
    "view",
]

_MODULES = {
    "Dataset": "data.dataset",
    "Edit": "acting.edits",
    "Evaluation": "reporting.evaluation",
    "GASAgent": "agent",
    "GASPlannerWrapper": "envs.wrapper",
    "GASPolicy": "policies",
    "GASVectorPlannerWrapper": "envs.vector",
    "Goal": "acting.goals",
    "GoalSet": "acting.goals",
    "Plan": "acting.planner",
    "Planner": "acting.planner",
    "collect": "recording.collect",
    "evaluate": "reporting.evaluation",
    "load_dataset": "data.load",
    "make_env": "envs.make",
    "plot": "reporting.plots",
    "plot_things": "reporting.things",
    "record": "recording.recorder",
    "view": "reporting.viewing",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'gas_gym' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gas_gym.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
