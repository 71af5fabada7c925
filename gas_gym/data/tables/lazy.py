"""Named arrays that are read only when they are asked for."""

from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

from gas_gym.data import columns
from gas_gym.data.options import Options
from gas_gym.errors import GASValueError

Table = Mapping[str, Any]


class Lazy(UserDict[str, Any]):
    """A file's entries. Those that nobody chooses cost nothing, and cannot fail."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Any]) -> None:
        self.data, self._read = dict.fromkeys(names), cache(read)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return self._read(name)

    @cached_property
    def _spellings(self) -> dict[str, set[str]]:
        """The names and the groups that they are in, by their folded form."""
        found: dict[str, set[str]] = {}
        for name in (name for name in self if isinstance(name, str)):
            for path in accumulate(name.split("/"), "{}/{}".format):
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

    def need(self, name: str, option: str, options: Options) -> Any:
        """`find`, for a name that an option gives and that must be there."""
        if (values := self.find(name)) is not None:
            return values
        problem = f"{option}= has {name!r}, which the data lacks"
        problem = problem if option in options.passed else f"The data lacks {name!r}"
        raise GASValueError(f"{problem}. Choose from: {listing(self)}.")

    def first(self, names: Iterable[str]) -> str | None:
        """Return the first of these names that has a value, as the source spells it."""
        return next((self.spelled(name) for name in names if self.find(name) is not None), None)


def lazy(table: Table, **more: Any) -> Lazy:
    """Return a table, and any further entries. An open .npz would read an entry at each look."""
    if isinstance(table, Lazy) and not more:
        return table
    return Lazy([*table, *more], lambda name: more[name] if name in more else table[name])


def listing(names: Iterable[Any]) -> str:
    """Return a source's names for a message, without those that a reader added."""
    added = "gas_gym_", "goal_key", "action_space"
    return columns.listing(name for name in names if not str(name).startswith(added)) or "none"
