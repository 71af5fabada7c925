"""Finding bags, and opening one of any format, whole or cut off."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from gas_gym.data import arrays, columns
from gas_gym.data.formats.limits import parsing
from gas_gym.data.ros import salvage
from gas_gym.data.ros.definitions import Kind, decoder
from gas_gym.data.ros.salvage import Message
from gas_gym.errors import GASFileError, GASValueError
from gas_gym.utils.checks import need_extra

_METADATA = "metadata.yaml"
_SUFFIXES = ".bag", ".mcap", ".db3", ".bag.active"
_SIGNATURES = {b"#ROSBAG V2": "ros1", b"\x89MCAP": "mcap", b"SQLite format 3": "sqlite"}
_SCANS = {"ros1": salvage.scan_ros1, "mcap": salvage.scan_mcap, "sqlite": salvage.scan_sqlite}


def find_bags(source: Any) -> list[Path]:
    """Return the runs that a path or a list of paths holds, or none if it is other data."""
    if isinstance(source, list | tuple):
        are_paths = all(isinstance(item, str | os.PathLike) for item in source)
        found = [find_bags(item) for item in source] if are_paths else []
        return [path for paths in found for path in paths] if all(found) else []
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        return []
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown ~user)
    with suppress(OSError, ValueError):  # Whatever reads other data reports those.
        if _is_bag(path) or (path.is_file() and _format_of(path) in ("ros1", "mcap")):
            return [path]
        for pattern in ("[!._]*", "[!._]*/[!._]*") if path.is_dir() else ():
            if paths := list(filter(_is_bag, path.glob(pattern))):
                # A recording that was killed leaves a folder with no metadata beside the others.
                others = [each for each in path.glob(pattern) if each not in paths]
                paths += [file for each in others if each.is_dir() for file in _files(each)]
                return sorted(paths, key=columns.natural)
    return []


def _is_bag(path: Path) -> bool:
    if path.is_dir():
        return (path / _METADATA).is_file() and bool(_files(path) or any(path.glob("*.zstd")))
    return path.name.lower().endswith(_SUFFIXES) and path.is_file()


def _files(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("[!.]*") if path.is_file() and _is_bag(path))
    return sorted(found, key=columns.natural)


def _format_of(path: Path) -> str | None:
    with path.open("rb") as file:
        start = file.read(16)
    return next((name for mark, name in _SIGNATURES.items() if start.startswith(mark)), None)


class Bag:
    """One run: a file, or a ROS 2 folder of files that follow one another."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.path = path
        self.kinds: dict[str, Kind] = {}
        self.counts: Counter[str] = Counter()
        """The messages on each topic that has any."""
        self.faults: list[str] = []
        self._sources: list[Callable[[Collection[str]], Iterator[Message]]] = []
        self._stack = stack
        is_folder = path.is_dir()
        if is_folder and self._open(path, "folder"):
            return
        for file in _files(path) if is_folder else [path]:
            if (form := _format_of(file)) and not self._open(file, form):
                self._salvage(file, form)
            elif not form:
                self.faults.append(f"{file} is empty, or does not start as a bag does")
        if is_folder and not self.faults:
            self.faults.append(f"{path / _METADATA} is damaged, or lists files that are missing")
        if self.faults and not self.counts:
            raise GASFileError(
                f"Cannot read this ROS bag: {self.faults[0]}, and no message is left. "
                "Copy or record it again."
            )

    def messages(self, topics: Collection[str]) -> Generator[Message, None, None]:
        """Yield the messages on some topics, in the order in which they were recorded."""
        for source in self._sources:
            yield from source(topics)

    def decoder(self, topic: str) -> Callable[[Any], Any]:
        if not self.counts[topic]:
            raise GASValueError(f"It has no message on {topic!r}.")
        try:
            return decoder(self.kinds[topic])
        except GASValueError as error:
            raise GASValueError(f"{topic!r} cannot be read. {error}") from error

    def _open(self, path: Path, form: str) -> bool:
        """Open a file or folder by its index, if it has a sound one."""
        from rosbags import rosbag1, rosbag2
        from rosbags.rosbag2.storage_mcap import McapReader
        from rosbags.rosbag2.storage_sqlite3 import Sqlite3Reader

        readers: dict[str, Any] = {"ros1": rosbag1.Reader, "folder": rosbag2.Reader}
        reader: Any = (readers | {"mcap": McapReader, "sqlite": Sqlite3Reader})[form](path)
        try:
            reader.open()
        except (PermissionError, MemoryError):
            raise
        except Exception:  # Its parsers and SQLite share no narrower base.
            return False
        self._stack.callback(reader.close)
        for each in filter(lambda each: each.msgcount, reader.connections):
            encoding = getattr(each.ext, "serialization_format", "ros1")
            kind = Kind(each.msgtype, each.msgdef.data, each.msgdef.format.name == "IDL", encoding)
            self.kinds.setdefault(each.topic, kind)
            self.counts[each.topic] += each.msgcount

        def read(topics: Collection[str]) -> Iterator[Message]:
            # A topic may have been published with two types. The first is the one that is read.
            names = {(topic, self.kinds[topic].name) for topic in topics}
            chosen = [each for each in reader.connections if (each.topic, each.msgtype) in names]
            for connection, time, data in reader.messages(chosen) if chosen else ():
                yield connection.topic, time, data

        self._sources.append(read)
        # SQLite keeps the latest messages beside its file until it is closed.
        logs = path.glob("*-wal") if form == "folder" else [Path(f"{path}-wal")]
        for log in (log for log in logs if log.is_file() and log.stat().st_size):
            self.faults.append(f"{path} was not closed, and its last messages are in {log.name}")
        return True

    def _salvage(self, path: Path, form: str) -> None:
        counts: Counter[str] = Counter()
        try:
            for topic, _, _ in _SCANS[form](path, self.kinds):
                counts[topic] += 1
        except MemoryError:
            raise
        except Exception:  # Whatever bad bytes cause.
            self.faults.append(f"{path} is cut off or damaged after {counts.total():,} messages")
        self.counts += counts

        def read(topics: Collection[str]) -> Iterator[Message]:
            sound = zip(range(counts.total()), _SCANS[form](path, {}), strict=False)
            return (message for _, message in sound if message[0] in topics)

        self._sources.append(read)


@contextmanager
def opened(path: Path) -> Iterator[Bag]:
    """Open a run. Bad bytes that are met while it is open are reported as a damaged file."""
    need_extra("ros", "Reading a ROS bag", "rosbags")
    with parsing(path, "a ROS bag"), ExitStack() as stack:
        bag = Bag(path, stack)
        for fault in bag.faults:
            arrays.warn(f"{fault}. What the bag still holds is read.")
        yield bag
