"""Writing ROS bags of each format from plain lists of messages, for tests and benchmarks.

    write_bag("run.mcap", [(0.0, "/odom", odometry(1, 2, 0)), (0.01, "/cmd_vel", twist(0.5, 0))])

A message is its type's name and a dict of its fields. Fields that are left out are zero or empty.
"""

import io
import math
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

Message = tuple[str, dict[str, Any]]

START = 1_700_000_000  # The seconds since 1970 at a bag's time 0.
_TRANSFORMS = "tf2_msgs/msg/TFMessage"
_DTYPES = {"byte": "uint8", "char": "uint8"}


def write_bag(
    path: str | Path,
    messages: Iterable[tuple[float, str, Message]],
    *,
    storage: str = "mcap",
    compress: bool = False,
    definitions: Mapping[str, str] | None = None,
) -> Path:
    """Write (seconds, topic, message) items. A list is sorted; an iterator must be in order.

    A path that ends in .bag, .mcap or .db3 gives that one file, and any other a ROS 2 folder of
    `storage`, "mcap" or "db3". `definitions` has the .msg text of types that are not standard.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".mcap", ".db3"):
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            more = {"storage": path.suffix[1:], "compress": compress, "definitions": definitions}
            whole = write_bag(Path(folder) / "bag", messages, **more)
            return Path(shutil.move(next(whole.glob(f"*{path.suffix}")), path))
    is_ros1 = path.suffix == ".bag"
    store = _store(is_ros1, tuple((definitions or {}).items()))
    if is_ros1:
        writer = rosbag1.Writer(path)
        if compress:
            writer.set_compression(writer.CompressionFormat.LZ4)
    else:
        plugin = rosbag2.StoragePlugin.MCAP if storage == "mcap" else rosbag2.StoragePlugin.SQLITE3
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if compress:
            mode = rosbag2.CompressionMode["STORAGE" if storage == "mcap" else "FILE"]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    serialize, connections = store.serialize_ros1 if is_ros1 else store.serialize_cdr, {}
    if isinstance(messages, Sequence):
        messages = sorted(messages, key=lambda item: item[0])
    with writer:
        for seconds, topic, (kind, fields) in messages:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, kind, typestore=store)
            data = serialize(_built(store, kind, fields), kind)
            writer.write(connections[topic], START * 10**9 + round(seconds * 1e9), data)
    return path


def as_object(message: Message) -> Any:
    """Return a message as a ROS 2 subscriber would get it, with its fields as attributes."""
    return _built(_store(False, ()), *message)


def odometry(
    x: float, y: float, yaw: float, speed: float = 0, turn: float = 0, frame: str = "odom"
) -> Message:
    fields = {"pose": {"pose": _pose(x, y, yaw)}, "twist": {"twist": twist(speed, turn)[1]}}
    return "nav_msgs/msg/Odometry", _header(frame) | fields | {"child_frame_id": "base_link"}


def pose(x: float, y: float, yaw: float, frame: str = "map") -> Message:
    """As /amcl_pose has it."""
    fields = _header(frame) | {"pose": {"pose": _pose(x, y, yaw)}}
    return "geometry_msgs/msg/PoseWithCovarianceStamped", fields


def twist(speed: float, turn: float, *, stamped: bool = False) -> Message:
    fields = {"linear": {"x": speed}, "angular": {"z": turn}}
    if stamped:
        return "geometry_msgs/msg/TwistStamped", {"twist": fields}
    return "geometry_msgs/msg/Twist", fields


def scan(ranges: Any, range_min: float = 0.1, range_max: float = 10) -> Message:
    limits = {"range_min": range_min, "range_max": range_max}
    sweep = {"angle_max": 2 * math.pi, "angle_increment": 2 * math.pi / len(ranges)}
    return "sensor_msgs/msg/LaserScan", {"ranges": ranges} | limits | sweep


def joints(positions: Mapping[str, float], velocities: Sequence[float] = ()) -> Message:
    fields = {"name": [*positions], "position": [*positions.values()], "velocity": velocities}
    return "sensor_msgs/msg/JointState", fields


def imu(yaw: float, turn: float) -> Message:
    rates = {"angular_velocity": {"z": turn}, "linear_acceleration": {"z": 9.81}}
    return "sensor_msgs/msg/Imu", {"orientation": _pose(0, 0, yaw)["orientation"]} | rates


def image(pixels: np.ndarray, encoding: str = "rgb8", padding: int = 0) -> Message:
    """`padding` is the spare bytes after each row."""
    rows = np.ascontiguousarray(pixels).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, padding)])
    sizes = {"height": pixels.shape[0], "width": pixels.shape[1], "step": rows.shape[1]}
    return "sensor_msgs/msg/Image", sizes | {"encoding": encoding, "data": rows.ravel()}


def compressed_image(pixels: np.ndarray, form: str = "png") -> Message:
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), form)
    data = np.frombuffer(file.getvalue(), np.uint8)
    return "sensor_msgs/msg/CompressedImage", {"format": form, "data": data}


def transforms(*links: tuple[str, str, float, float, float]) -> Message:
    """Each link is a parent frame, a child frame, x, y and yaw."""
    every = []
    for parent, child, *place in links:
        link = dict(zip(("translation", "rotation"), _pose(*place).values(), strict=True))
        every.append(_header(parent) | {"child_frame_id": child, "transform": link})
    return _TRANSFORMS, {"transforms": every}


def _header(frame: str) -> dict[str, Any]:
    return {"header": {"frame_id": frame}}


def _pose(x: float, y: float, yaw: float) -> dict[str, Any]:
    turned = {"z": math.sin(yaw / 2), "w": math.cos(yaw / 2)}
    return {"position": {"x": x, "y": y}, "orientation": turned}


@cache
def _store(is_ros1: bool, definitions: tuple[tuple[str, str], ...]) -> Any:
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.LATEST)
    for name, text in [(_TRANSFORMS, "geometry_msgs/TransformStamped[] transforms"), *definitions]:
        if name not in store.types:
            store.register(get_types_from_msg(text, name))
    return store


def _built(store: Any, kind: str, given: Mapping[str, Any]) -> Any:
    def value(form: Nodetype, detail: Any, own: Any) -> Any:
        if form == Nodetype.NAME:
            return _built(store, detail, own or {})
        if form == Nodetype.BASE:
            return own if own is not None else "" if detail[0] == "string" else 0
        (inner, about), length = detail
        if inner == Nodetype.NAME or about[0] == "string":
            return [value(inner, about, each) for each in own or ()]
        dtype = _DTYPES.get(about[0], about[0])
        empty = np.zeros(length if form == Nodetype.ARRAY else 0, dtype)
        return empty if own is None else np.asarray(own, dtype)

    fields = dict(store.fielddefs[kind][1])
    if unknown := given.keys() - fields.keys():
        raise KeyError(f"{kind} has no field {sorted(unknown)}")
    return store.types[kind](*(value(*form, given.get(name)) for name, form in fields.items()))
