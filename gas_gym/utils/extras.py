"""Saying which optional extra a job needs, before the job starts."""

import importlib.util

from gas_gym.errors import GASValueError


def need_extra(extra: str, job: str, *modules: str) -> None:
    """Raise unless each of `modules`, which `extra` installs, is there."""
    if not all(importlib.util.find_spec(module) for module in modules):
        raise GASValueError(f"{job} needs the {extra} extra: pip install 'gas_gym[{extra}]'.")
