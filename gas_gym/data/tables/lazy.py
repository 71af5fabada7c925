"""Named arrays that are read only when they are asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Table = Mapping[str, Any]


class Lazy(Mapping[str, Any]):
    """A file's entries. Those that nobody chooses cost nothing, and cannot fail."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self._names = dict.fromkeys(names)
        self._read = read
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._values:
            self._values[name] = self._read(name)
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def has(table: Table, key: str) -> bool:
    # Not `get`, which would take a damaged file's KeyError for an absent entry.
    return key in table and table[key] is not None


def extended(table: Table, **more: Any) -> Lazy:
    return Lazy([*table, *more], lambda name: more[name] if name in more else table[name])
