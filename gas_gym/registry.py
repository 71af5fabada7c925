"""Making an env from its id, with no need to import its package first."""

import importlib.util
from typing import Any

import gymnasium

from gas_gym.errors import GASValueError
from gas_gym.graphics import start_graphics

_OGBENCH_DATA_KINDS = {"navigate", "stitch", "explore", "play", "noisy"}


def make_registered(
    id: str, *, quick_render: bool | None = None, **kwargs: Any
) -> gymnasium.Env[Any, Any]:
    """Make an env as it is, first registering OGBench's or Gymnasium-Robotics' if need be.

    `quick_render` is for OGBench's visual envs. By default it is on unless a GPU draws them.
    """
    if not isinstance(id, str):
        raise GASValueError(f"An env id must be a string, not {type(id).__name__}.")
    name = id
    if name not in gymnasium.registry:
        importlib.import_module("ogbench")
        words = [word for word in id.removesuffix("-v0").split("-") if word != "oraclerep"]
        name = "-".join([*(word for word in words if word not in _OGBENCH_DATA_KINDS), "v0"])
        if name not in gymnasium.registry:
            name = id
        elif "oraclerep" in id:
            kwargs.setdefault("use_oracle_rep", True)
    if name not in gymnasium.registry and importlib.util.find_spec("gymnasium_robotics"):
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
    if visual and quick_render is not False:
        from gas_gym.data.recording.simulation.rendering import quicken

        quicken(env.unwrapped, always=bool(quick_render))
    return env
