"""Checks that several public functions make before their work starts."""

import importlib.util
from numbers import Integral

from gas_gym.errors import GASValueError


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GASValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def need_extra(extra: str, job: str, *modules: str) -> None:
    """Raise unless each of `modules`, which `extra` installs, is there."""
    if not all(importlib.util.find_spec(module) for module in modules):
        raise GASValueError(f"{job} needs the {extra} extra: pip install 'gas_gym[{extra}]'.")
