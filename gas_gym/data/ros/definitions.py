"""Decoding messages by the definitions that a bag carries.

rosbags pastes a definition's names into Python source and runs it. So only plain names and whole
numbers are let through, and constants, which nothing here needs, are dropped.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from gas_gym.data.formats.limits import check_metadata
from gas_gym.errors import GASValueError

_NAME = re.compile(r"[A-Za-z]\w*(/[A-Za-z]\w*)*", re.ASCII)
_MAX_LENGTH = 2**16  # rosbags loops over a fixed array's length as it writes its code.
_IDL_HEADING = re.compile(r"^={80}\nIDL: .*\n", re.MULTILINE)


class Kind(NamedTuple):
    """A type of message, as a bag declares it."""

    name: str
    definition: str = ""
    is_idl: bool = False
    encoding: str = "cdr"


@lru_cache(maxsize=64)
def decoder(kind: Kind) -> Callable[[Any], Any]:
    """Return a function from a message's bytes to the message."""
    from rosbags.typesys import Stores, get_typestore

    if kind.encoding not in ("cdr", "ros1"):
        raise GASValueError(f"Its messages are in {kind.encoding!r}. Only those of ROS are read.")
    _check(kind.name)
    if kind.definition:
        store = get_typestore(Stores.EMPTY)
        store.register(_types(kind))
    else:  # Bags from before ROS 2 Iron hold no definitions.
        store = get_typestore(Stores.ROS1_NOETIC if kind.encoding == "ros1" else Stores.LATEST)
    if kind.name not in store.types:
        raise GASValueError(
            f"The bag does not define {kind.name!r}, which is no standard type. Choose another "
            "topic, or convert the bag to MCAP where the type is installed: ros2 bag convert."
        )
    decode = store.deserialize_ros1 if kind.encoding == "ros1" else store.deserialize_cdr
    return lambda data: decode(data, kind.name)


def _types(kind: Kind) -> dict[str, Any]:
    from rosbags.typesys import get_types_from_idl, get_types_from_msg

    check_metadata(f"The definition of {kind.name!r}", len(kind.definition))
    types: dict[str, Any] = {}
    if kind.is_idl:
        for text in filter(str.strip, _IDL_HEADING.split(kind.definition)):
            types |= get_types_from_idl(text)
    else:
        types |= get_types_from_msg(kind.definition, kind.name)
    _check([(name, fields) for name, (_, fields) in types.items()])
    return {name: ([], fields) for name, (_, fields) in types.items()}


def _check(item: Any) -> None:
    if isinstance(item, list | tuple):
        for each in item:
            _check(each)
    elif not (_NAME.fullmatch(item) if isinstance(item, str) else _is_length(item)):
        raise GASValueError(
            f"A message definition has {str(item)[:80]!r}, which is no plain name and no length "
            f"up to {_MAX_LENGTH:,}. It is not read, since it could run as code."
        )


def _is_length(item: Any) -> bool:
    return isinstance(item, int) and 0 <= item <= _MAX_LENGTH
