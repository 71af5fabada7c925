"""Saying which optional extra a job needs, before the job starts, and importing less."""

import importlib.machinery
import importlib.util
import sys
from typing import Any

from gas_gym.errors import GASValueError


def need_extra(extra: str, job: str, *modules: str) -> None:
    """Raise unless each of `modules`, which `extra` installs, is there."""
    if not all(importlib.util.find_spec(module) for module in modules):
        raise GASValueError(f"{job} needs the {extra} extra: pip install 'gas_gym[{extra}]'.")


def extension_of(package: str, name: str) -> Any:
    """Import a package's compiled module, without running the package's own `__init__.py`."""
    full: str = f"{package}.{name}"
    if full not in sys.modules:
        parent: Any = importlib.util.find_spec(package)
        spec: Any = importlib.machinery.PathFinder.find_spec(
            full, parent.submodule_search_locations
        )
        sys.modules[full] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[full])
    return sys.modules[full]
