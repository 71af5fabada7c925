"""The library's own modules, as an exported package holds them."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_ROOT = Path(__file__).parents[2]
# It needs numba.
_REPLACED = {"gas_gym._kernels.jit": "gas_gym._kernels.plain"}


def _path(module: str) -> Path:
    return _ROOT / f"{module.replace('.', '/')}.py"


def _imported(source: str) -> Iterator[str]:
    """Yield the library's modules that a module imports as it loads."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.ImportFrom) and (module := node.module or "").startswith("gas_gym"):
            is_file = _path(module).exists()
            yield from [module] if is_file else (f"{module}.{each.name}" for each in node.names)


def sources(modules: Iterable[str]) -> dict[str, bytes]:
    """Return these modules and all that they import, by path. Only their imports are changed."""
    files, wanted = dict[str, bytes](), list(modules)
    for module in wanted:
        *folders, name = module.split(".")[1:]
        if (path := "/".join([*folders, f"{name}.py"])) in files:
            continue
        source = _path(_REPLACED.get(module, module)).read_text(encoding="utf-8")
        wanted += _imported(source)
        relative = rf"\1from {'.' * (1 + len(folders))}"
        files[path] = re.sub(r"^( *)from gas_gym\.", relative, source, flags=re.MULTILINE).encode()
        for depth in range(1 + len(folders)):
            files["/".join([*folders[:depth], "__init__.py"])] = b""
    return dict(sorted(files.items()))
