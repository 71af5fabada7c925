"""Reading a bag from its start, with no index. A recording that was cut off has none.

Each scan notes the topics that it meets in `kinds`, yields the messages in the file's order, and
raises where the file stops making sense.
"""

import bz2
import importlib
import io
import sqlite3
import struct
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from gas_gym.data.ros.definitions import Kind

Message = tuple[str, int, bytes]  # Its topic, when it was recorded in nanoseconds, and its bytes.

_MAX_RECORD = 2**30


def scan_ros1(path: Path, kinds: dict[str, Kind]) -> Iterator[Message]:
    topics: dict[bytes, str] = {}

    def records(file: IO[bytes]) -> Iterator[Message]:
        while size := file.read(4):
            header = _fields(_exactly(file, *struct.unpack("<I", size)))
            (length,), op = _unpack(file, "<I"), header["op"][0]
            if op == 5:  # A chunk. The records of a plain one simply follow.
                if file is not whole:
                    raise ValueError("a chunk is inside a chunk")
                if (method := header["compression"].decode()) != "none":
                    yield from records(_unpacked(file, length, method))
                continue
            data = _exactly(file, length)
            if op == 7:
                about, topic = _fields(data), header["topic"].decode()
                name = about["type"].decode().replace("/", "/msg/", 1)
                topics[header["conn"]] = topic
                kinds[topic] = Kind(name, about["message_definition"].decode(), encoding="ros1")
            elif op == 2:
                seconds, nanoseconds = struct.unpack("<II", header["time"])
                yield topics[header["conn"]], seconds * 10**9 + nanoseconds, data

    with path.open("rb") as whole:
        whole.readline(16)
        yield from records(whole)
    raise EOFError("it has no index")


def scan_mcap(path: Path, kinds: dict[str, Kind]) -> Iterator[Message]:
    schemas, topics = {0: Kind("")}, dict[int, str]()

    def records(file: IO[bytes]) -> Iterator[Message]:
        while (start := file.read(9)) or file is whole:
            op, length = struct.unpack("<BQ", start)
            if op == 0 or (op == 6 and file is not whole):
                raise ValueError("a record is out of place")
            if op == 6:  # A chunk. The records of a plain one simply follow.
                _exactly(file, 28)
                method, (length,) = _text(file), _unpack(file, "<Q")
                yield from records(_unpacked(file, length, method)) if method else ()
                continue
            record = io.BytesIO(_exactly(file, length))
            if op == 2:  # The footer.
                return
            if op == 3:
                (key,), name, language = _unpack(record, "<H"), _text(record), _text(record)
                name = name if name.count("/") > 1 else name.replace("/", "/msg/")
                definition = _text(record) if language.endswith(("msg", "idl")) else ""
                schemas[key] = Kind(name, definition, language.endswith("idl"))
            elif op == 4:
                key, schema = _unpack(record, "<HH")
                topics[key] = _text(record)
                kinds[topics[key]] = schemas[schema]._replace(encoding=_text(record))
            elif op == 5:
                key, _, time, _ = _unpack(record, "<HIQQ")
                yield topics[key], time, record.read()

    with path.open("rb") as whole:
        whole.seek(8)
        yield from records(whole)


def scan_sqlite(path: Path, kinds: dict[str, Kind]) -> Iterator[Message]:
    with closing(sqlite3.connect(f"{path.resolve().as_uri()}?immutable=1", uri=True)) as base:
        # SQLite otherwise refuses a file that is shorter than its header says. Nothing is written.
        base.execute("PRAGMA writable_schema=ON")
        tables = {name for (name,) in base.execute("SELECT name FROM sqlite_master")}
        known = {}
        if "message_definitions" in tables:
            query = "SELECT topic_type, encoded_message_definition, encoding"
            for name, text, language in base.execute(f"{query} FROM message_definitions"):
                known[name] = Kind(name, text, language.endswith("idl"))
        topics = {}
        for key, topic, name, encoding in base.execute(
            "SELECT id, name, type, serialization_format FROM topics"
        ):
            topics[key] = topic
            kinds[topic] = known.get(name, Kind(name))._replace(encoding=encoding)
        for key, time, data in base.execute("SELECT topic_id, timestamp, data FROM messages"):
            yield topics[key], time, data
        (n_pages,), (size,) = (next(base.execute(f"PRAGMA page_{n}")) for n in ("count", "size"))
    with path.open("rb") as file:
        declared = int.from_bytes(file.read(32)[28:], "big")
    if max(n_pages, declared) * size > path.stat().st_size:
        raise EOFError("its last pages are missing")


def _exactly(file: IO[bytes], length: int) -> bytes:
    if length > _MAX_RECORD or len(data := file.read(length)) < length:
        raise EOFError("it ends within a record")
    return data


def _unpack(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, _exactly(file, struct.calcsize(layout)))


def _text(file: IO[bytes]) -> str:
    return _exactly(file, *_unpack(file, "<I")).decode()


def _fields(header: bytes) -> dict[str, bytes]:
    fields, file = {}, io.BytesIO(header)
    while file.tell() < len(header):
        name, _, value = _exactly(file, *_unpack(file, "<I")).partition(b"=")
        fields[name.decode()] = value
    return fields


def _unpacked(file: IO[bytes], length: int, method: str) -> IO[bytes]:
    """Return as much of a compressed chunk as is there. rosbags brings these modules."""
    zstd = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    makers = {
        "bz2": bz2.BZ2Decompressor,
        "lz4": importlib.import_module("lz4.frame").LZ4FrameDecompressor,
        "zstd": importlib.import_module(zstd).ZstdDecompressor,
    }
    # A chunk that was still being written does not know its length.
    packed = file.read(min(length or _MAX_RECORD, _MAX_RECORD))
    unpacker, pieces = makers[method](), io.BytesIO()
    while pieces.tell() < _MAX_RECORD and not unpacker.eof:
        if not pieces.write(unpacker.decompress(packed, 2**22)):
            break
        packed = b""
    pieces.seek(0)
    return pieces
