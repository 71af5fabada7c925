"""Named arrays that are read only when they are asked for."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from gas_gym.data import columns
from gas_gym.errors import GASValueError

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

    @cached_property
    def _spellings(self) -> dict[str, set[str]]:
        """The names and the groups that they are in, by their folded form."""
        found: dict[str, set[str]] = {}
        for name in (name for name in self if isinstance(name, str)):
            parts = name.split("/")
            for path in ("/".join(parts[: depth + 1]) for depth in range(len(parts))):
                found.setdefault(columns.folded(path), set()).add(path)
        return found

    def spelled(self, name: str) -> str:
        """Return the source's own spelling of a name that it has in another letter case."""
        alike = {name} if name in self else self._spellings.get(columns.folded(name), {name})
        if name not in alike and len(alike) > 1:
            raise GASValueError(f"{name!r} could be {columns.listing(sorted(alike))}. Say which.")
        return name if name in alike else min(alike)

    def find(self, name: str) -> Any:
        """Return an entry, a group of them, or one at a path such as "infos/energy". Else None."""
        # Not `get`, which would take a damaged file's KeyError for an absent entry.
        if (name := self.spelled(name)) in self:
            return self[name]
        if columns.folded(name) in self._spellings:
            inner = [key[len(name) + 1 :] for key in self if str(key).startswith(f"{name}/")]
            return Lazy(inner, lambda key: self[f"{name}/{key}"])
        outer, _, path = name.partition("/")
        holder = self.find(outer) if path else None
        return lazy(holder).find(path) if isinstance(holder, Mapping) else None

    def first(self, names: Iterable[str]) -> str | None:
        """Return the first of these names that has a value, as the source spells it."""
        return next((self.spelled(name) for name in names if self.find(name) is not None), None)


def lazy(table: Table) -> Lazy:
    # An open .npz would read an entry at each look.
    return table if isinstance(table, Lazy) else Lazy(table, table.__getitem__)


def listing(names: Iterable[Any]) -> str:
    """Return a source's names for a message, without those that a reader added."""
    added = "gas_gym_", "goal_key", "action_space"
    return columns.listing(name for name in names if not str(name).startswith(added)) or "none"


def lacking(name: str, option: str | None, known: Iterable[Any]) -> GASValueError:
    """Return the error for a name that is not found. `option` is the user's, if it came from one."""
    problem = (
        f"{option}= has {name!r}, which the data lacks" if option else f"The data lacks {name!r}"
    )
    return GASValueError(f"{problem}. Choose from: {listing(known)}.")


def extended(table: Table, **more: Any) -> Lazy:
    return Lazy([*table, *more], lambda name: more[name] if name in more else table[name])
