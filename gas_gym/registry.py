"""Making an env from its id, with no need to import its package first."""

import importlib.util
from typing import Any

import gymnasium

from gas_gym.errors import GASValueError

_OGBENCH_DATA_KINDS = {"navigate", "stitch", "explore", "play", "noisy"}


def make_registered(id: str, **kwargs: Any) -> gymnasium.Env[Any, Any]:
    """Make an env as it is, first registering OGBench's or Gymnasium-Robotics' if need be."""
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
    try:
        return gymnasium.make(name, **kwargs)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise GASValueError(
            f"Cannot make the env {id!r}: {error} Give an OGBench name or a registered id "
            "('module:Name-v0' imports your module first; Gymnasium-Robotics' envs need the "
            "'robotics' extra)."
        ) from error
