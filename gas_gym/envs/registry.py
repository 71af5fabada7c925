"""Making an env from its id, with no need to import its package first."""

import importlib.util
from typing import Any

import gymnasium

from gas_gym.data.formats.ogbench import parse_name
from gas_gym.envs.graphics import start_graphics
from gas_gym.envs.kitchen import KITCHEN_ID, kitchen_subtasks, with_flat_goals
from gas_gym.errors import GASValueError


def make_registered(
    id: str, *, quick_render: bool | None = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """Make an env, first registering OGBench's or Gymnasium-Robotics' if need be.

    It is left as it is, but for the kitchen, which gets the paper's inputs and goal.
    `quick_render` is for OGBench's visual envs. By default it is on unless a GPU draws them.
    """
    if not isinstance(id, str):
        raise GASValueError(f"An env id must be a string, not {type(id).__name__}.")
    name = id
    if subtasks := kitchen_subtasks(id, kwargs.get("tasks_to_complete")):
        name, kwargs = KITCHEN_ID, kwargs | {"tasks_to_complete": subtasks}
        kwargs.setdefault("disable_env_checker", True)  # It warns of a goal that we copy.
        if not importlib.util.find_spec("gymnasium_robotics"):
            raise GASValueError("The kitchen needs an extra: pip install 'gas_gym[kitchen]'")
    elif name not in gymnasium.registry:
        importlib.import_module("ogbench")
        parts = parse_name(id)
        name = f"{parts['env']}{parts['task']}-{parts['version'] or 'v0'}"
        if name not in gymnasium.registry:
            name = id
        elif parts["oracle"]:
            kwargs.setdefault("use_oracle_rep", True)
    is_unknown = name not in gymnasium.registry and ":" not in name
    if is_unknown and importlib.util.find_spec("gymnasium_robotics"):
        importlib.import_module("gymnasium_robotics")
    entry_point = getattr(gymnasium.registry.get(name), "entry_point", None)
    visual = name.startswith("visual-") and str(entry_point).startswith("ogbench")
    if visual:
        start_graphics()
    try:
        env = gymnasium.make(name, **kwargs)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise GASValueError(
            f"Cannot make the env {id!r}: {error} Give an OGBench name or a registered id "
            "('module:Name-v0' imports your module first; Gymnasium-Robotics' envs need the "
            "'robotics' extra)."
        ) from error
    except AssertionError as error:
        if str(entry_point).startswith("gymnasium_robotics"):
            _check_mujoco(id, error)
        raise
    if visual and quick_render is not False:
        from gas_gym.envs.rendering import quicken

        quicken(env.unwrapped, always=bool(quick_render))
    return with_flat_goals(env)


def _check_mujoco(id: str, error: AssertionError) -> None:
    """Raise if MuJoCo is one on which Gymnasium-Robotics' check of joint types fails."""
    version = importlib.import_module("mujoco").__version__
    if tuple(map(int, version.split(".")[:2])) >= (3, 12):
        raise GASValueError(
            f"Cannot make the env {id!r}: it needs mujoco<3.12, and {version} is installed. "
            "This installs one that fits: pip install 'gas_gym[robotics]'"
        ) from error
