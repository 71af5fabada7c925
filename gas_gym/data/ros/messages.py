"""Between ROS messages and a dataset's rows, for reading a bag and for acting on a robot alike.

An export ships this file as it is, so it needs only NumPy. Messages may be rosbags' or rclpy's.

`topics` is `Dataset.topics`: a list of parts under each of "observation", "action" and
"achieved_goal". A part is what one topic gives: see docs/bags.md for its keys.
"""

import io
import math
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter, itemgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from gas_gym.errors import GASError, GASValueError
from gas_gym.utils.types import detached

Part = Mapping[str, Any]
Topics = Mapping[str, Any]
_Pose = tuple[tuple[float, ...], tuple[float, ...]]  # A translation, and a quaternion as x y z w.

# Each encoding's type of value, its channels, and those that are kept, in the order red first.
_ENCODINGS: dict[str, tuple[str, int, Any]] = {
    "rgb8": ("u1", 3, slice(3)),
    "rgba8": ("u1", 4, slice(3)),
    "bgr8": ("u1", 3, slice(2, None, -1)),
    "bgra8": ("u1", 4, slice(2, None, -1)),
    "8UC3": ("u1", 3, slice(3)),
    "mono8": ("u1", 1, slice(1)),
    "8UC1": ("u1", 1, slice(1)),
    "mono16": ("u2", 1, slice(1)),
    "16UC1": ("u2", 1, slice(1)),
    "32FC1": ("f4", 1, slice(1)),
}
_STILL: _Pose = (0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 1.0)
_XYZ, _XYZW = attrgetter("x", "y", "z"), attrgetter("x", "y", "z", "w")


class Transforms:
    """The latest transform between each pair of frames. Add what /tf and /tf_static give."""

    def __init__(self, *messages: Any) -> None:
        self._links: dict[str, tuple[str, Any]] = {}
        for message in messages:
            self.add(message)

    def add(self, message: Any) -> list[str]:
        """Take in a TFMessage, and return the frames that it moves."""
        moved = []
        for each in message.transforms:
            moved.append(child := each.child_frame_id.lstrip("/"))
            self._links[child] = each.header.frame_id.lstrip("/"), each.transform
        return moved

    def frames(self) -> list[str]:
        return sorted({*self._links, *(parent for parent, _ in self._links.values())})

    def lineage(self, frame: str) -> list[str]:
        """Return a frame, its parent, and so on up to the root."""
        line = [frame]
        while line[-1] in self._links and self._links[line[-1]][0] not in line:
            line.append(self._links[line[-1]][0])
        return line

    def path(self, parent: str, child: str) -> tuple[list[str], list[str]] | None:
        """Return each frame's lineage below the frame where they meet, or None if they do not."""
        up, down = self.lineage(parent), self.lineage(child)
        shared = next((frame for frame in up if frame in down), None)
        return None if shared is None else (up[: up.index(shared)], down[: down.index(shared)])

    def lookup(self, parent: str, child: str) -> Any:
        """Return the pose of `child` in `parent`, with the fields of a Transform."""
        if (path := self.path(parent, child)) is None:
            raise GASValueError(
                f"No transform leads from {parent!r} to {child!r} yet. The frames so far are "
                f"{self.frames()}. Add the messages of both /tf and /tf_static."
            )
        (origin, (x, y, z, w)), pose = map(self._pose, path)
        back = -x, -y, -z, w
        if path[0]:
            pose = _composed((_turned(back, tuple(-value for value in origin)), back), pose)
        return SimpleNamespace(
            translation=SimpleNamespace(**dict(zip("xyz", pose[0], strict=True))),
            rotation=SimpleNamespace(**dict(zip("xyzw", pose[1], strict=True))),
        )

    def _pose(self, lineage: list[str]) -> _Pose:
        pose = _STILL
        for frame in lineage:
            link = self._links[frame][1]
            outer = _XYZ(link.translation), _XYZW(link.rotation)
            pose = outer if pose is _STILL else _composed(outer, pose)
        return pose


def needed(topics: Topics) -> list[str]:
    """Return the topics that an observation is made from."""
    return list(dict.fromkeys(name for part in topics["observation"] for name in sources(part)))


def sources(part: Part) -> list[str]:
    return [part["topic"], *([part["static"]] if part.get("static") else [])]


def observation_from(topics: Topics, given: Mapping[str, Any]) -> Any:
    """Return a dataset's row, from each topic's latest message or the bare value that it holds.

    A bare value is a scan's ranges, a frame in the topic's own size and channel order, or the
    numbers of a part's columns. It may be under the part's name, if a topic gives several parts.
    """
    parts = topics["observation"]
    rows = {part["name"]: _row(part, given) for part in parts}
    if _is_dict(topics):
        return dict(sorted(rows.items()))
    return np.concatenate([*rows.values()]) if len(rows) > 1 else rows[parts[0]["name"]]


def cleaned(topics: Topics, observation: Any) -> Any:
    """Return observations in a dataset's layout, with raw ranges filled and full frames shrunk.

    A frame that has the dataset's shape counts as clean. What does not fit the layout is left
    as it is, for the agent to refuse.
    """
    for part, place in places(topics):
        if part["kind"] not in ("scan", "image"):
            continue
        if isinstance(place, str):
            if isinstance(observation, Mapping) and place in observation:
                observation = {**observation, place: _cleaned(part, observation[place])}
        elif len(topics["observation"]) == 1:
            observation = _cleaned(part, observation)
        elif (array := _numbers(observation)) is not None and array.ndim:
            observation = array.astype(np.result_type(array, np.float32))
            observation[..., place] = _cleaned(part, array[..., place])
    return observation


def command_from(topics: Topics, action: Any) -> dict[str, float]:
    """Return an action's values by name, such as "/cmd_vel/linear/x". Other fields were zero."""
    names = [name for part in topics["action"] for name in part["columns"]]
    values = _numbers(action)
    if values is None or values.size != len(names) or not np.isfinite(values).all():
        raise GASValueError(f"An action is a finite number for each of {names}, not {action!r}.")
    return dict(zip(names, map(float, values.ravel()), strict=True))


def places(topics: Topics) -> Iterator[tuple[Part, str | slice]]:
    """Yield each part of an observation, with its key in a dict or its columns in an array."""
    start = 0
    for part in topics["observation"]:
        stop = start + part["shape"][0]
        yield part, part["name"] if _is_dict(topics) else slice(start, stop)
        start = stop


def reader(part: Part) -> Callable[[Any], Any]:
    """Return a function from a message to a part's values, which `finished` then takes."""
    kind = part["kind"]
    if kind == "image":
        return lambda message: _frame(part, *decoded(message, part["topic"]))
    if kind == "scan":
        return lambda message: _beams(part, np.asarray(message.ranges, np.float32))
    if kind == "joints":
        wanted = [field.split("/", 1) for field in part["fields"]]
        return lambda message: _joints(message, wanted)
    read = _fields(tuple(part["fields"]))
    if kind == "transform":
        return lambda tree: read(tree.lookup(part["frame"], part["child"]))
    return read


def finished(part: Part, values: np.ndarray) -> np.ndarray:
    """Return one row of a part's values, or many, as a dataset holds them."""
    if part["kind"] == "scan":
        values = np.asarray(values, np.float32)
        low, fill = np.float32(max(part["range_min"], 1e-6)), np.float32(part["fill"])
        filled = np.fmin(values, fill, order="C")  # The fill is range_max. It replaces NaN too.
        near = np.flatnonzero(filled < low)
        # By REP 117, -inf is something too near to measure.
        filled.flat[near] = np.where(filled.flat[near] == -np.inf, low, fill)
        return filled
    with np.errstate(over="ignore"):
        return values.astype(part["dtype"], copy=False)


def decoded(message: Any, topic: str) -> tuple[np.ndarray, str]:
    """Return the pixels of an Image or a CompressedImage, shape (H, W, C), and their encoding."""
    if not hasattr(message, "encoding"):
        return _decompressed(bytes(message.data), topic)
    if message.encoding not in _ENCODINGS:
        raise GASValueError(
            f"{topic!r} has the encoding {message.encoding!r}. Convert it, as image_proc does, to "
            f"one of {', '.join(_ENCODINGS)}."
        )
    code, channels, _ = _ENCODINGS[message.encoding]
    dtype = np.dtype((">" if message.is_bigendian else "<") + code)
    data = message.data
    data = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else np.asarray(data, np.uint8)
    # Each row may be padded.
    rows = data.reshape(message.height, -1)[:, : message.width * channels * dtype.itemsize]
    return rows.view(dtype).reshape(message.height, message.width, channels), message.encoding


def _decompressed(file: bytes, topic: str) -> tuple[np.ndarray, str]:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(file), formats=["JPEG", "PNG"]) as image:
            encoding = {"L": "mono8", "I;16": "mono16", "I": "mono16"}.get(image.mode, "rgb8")
            pixels = np.asarray(image.convert("RGB") if encoding == "rgb8" else image)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise GASValueError(f"A frame of {topic!r} is no whole JPEG or PNG image.") from error
    return np.atleast_3d(pixels), encoding


def _is_dict(topics: Topics) -> bool:
    parts = topics["observation"]
    return len(parts) > 1 and any(part["kind"] == "image" for part in parts)


def _numbers(value: Any) -> np.ndarray | None:
    try:
        array = np.asarray(detached(value))
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def _row(part: Part, given: Mapping[str, Any]) -> np.ndarray:
    topic, kind = part["topic"], part["kind"]
    value = given.get(part["name"], given.get(topic))
    if value is None:
        raise GASValueError(f"{topic!r} is missing. Give its latest message under that name.")
    try:
        if isinstance(value, bytes) and kind == "image":
            value = SimpleNamespace(data=value)
        if (bare := _numbers(value)) is None:
            if kind == "transform" and not isinstance(value, Transforms):
                value = Transforms(*filter(None, [given.get(part["static"]), value]))
            values = np.asarray(reader(part)(value))
        elif kind == "image":
            values = _frame(part, np.atleast_3d(bare), part["encoding"])
        else:
            values = _beams(part, bare) if kind == "scan" else np.atleast_1d(bare)
        row = finished(part, values)
    except GASError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise GASValueError(
            f"{topic!r} is not like the {part['type']} messages that were recorded: "
            f"{type(error).__name__}: {error}"
        ) from error
    if list(row.shape) != part["shape"]:
        raise GASValueError(f"{topic!r} gives shape {row.shape}, not {tuple(part['shape'])}.")
    if not np.isfinite(row).all():
        raise GASValueError(f"{topic!r} holds NaN or inf. Wait for a sound message.")
    return row


def _cleaned(part: Part, value: Any) -> Any:
    if (array := _numbers(value)) is None:
        return value
    shape = list(array.shape)
    if part["kind"] == "scan":
        return finished(part, array) if shape[-1:] == part["shape"] else value
    if shape[-len(part["shape"]) :] == part["shape"]:
        return _measured(array) if array.dtype.kind == "f" else value
    height, width, channels = full = part["source_shape"]
    if channels == 1 and shape[-2:] == [height, width]:
        array = array[..., None]
    if list(array.shape[-3:]) != full:
        return value
    frames = [_frame(part, frame, part["encoding"]) for frame in array.reshape(-1, *full)]
    return np.reshape(frames, (*array.shape[:-3], *part["shape"]))


def _beams(part: Part, ranges: np.ndarray) -> np.ndarray:
    if ranges.shape != (part["n_beams"],):
        raise GASValueError(
            f"{part['topic']!r} has ranges of shape {ranges.shape}, where {part['n_beams']} were "
            "first recorded. Every scan needs the same beams."
        )
    return ranges if part["beams"] is None else ranges[part["beams"]]


def _frame(part: Part, pixels: np.ndarray, encoding: str) -> np.ndarray:
    kept = _ENCODINGS[encoding][2]
    is_bytes = part["dtype"] == "uint8"
    if list(pixels.shape) != part["source_shape"] or is_bytes != (pixels.dtype == np.uint8):
        raise GASValueError(
            f"{part['topic']!r} has a {pixels.dtype} frame of shape {pixels.shape}, where "
            f"{part['encoding']} of shape {tuple(part['source_shape'])} was first recorded. "
            "Every frame needs the same size and encoding."
        )
    height, width = part["shape"][:2]
    if pixels.shape[:2] == (height, width):
        frame = pixels if is_bytes else _measured(pixels)
    else:
        # Four samples a pixel: the mean of a whole area would take far longer than reading it.
        samples = pixels.ravel().take(_samples(*pixels.shape, height, width))
        if is_bytes:
            frame = (samples.sum(axis=0, dtype=np.uint16) + 2) >> 2
        else:
            frame = _measured(samples).mean(axis=0)
    return np.array(frame[..., kept], part["dtype"], order="C").reshape(part["shape"])


def _measured(depths: np.ndarray) -> np.ndarray:
    """Return depths with 0 where there is none, as whole-number depth images have."""
    return np.where(np.isfinite(depths), depths, 0).astype(np.float32)


@lru_cache(maxsize=8)
def _samples(rows: int, columns: int, channels: int, height: int, width: int) -> np.ndarray:
    """Return where each small pixel's samples lie in a flat frame, shape (4, height, width, C)."""
    down = ((np.arange(height) + np.array([[0.25], [0.75]])) * rows / height).astype(int)
    across = ((np.arange(width) + np.array([[0.25], [0.75]])) * columns / width).astype(int)
    pixels = down[:, None, :, None] * columns + across[None, :, None, :]
    return pixels.reshape(4, height, width, 1) * channels + np.arange(channels)


def _joints(message: Any, wanted: list[list[str]]) -> list[float]:
    """Go by name, since the order may change from one message to the next."""
    order = {name: at for at, name in enumerate(message.name)}
    return [getattr(message, quantity)[order[joint]] for quantity, joint in wanted]


def _roll(q: Any) -> float:
    return math.atan2(2 * (q.w * q.x + q.y * q.z), q.w * q.w - q.x * q.x - q.y * q.y + q.z * q.z)


def _pitch(q: Any) -> float:
    size = q.w * q.w + q.x * q.x + q.y * q.y + q.z * q.z
    return math.asin(max(min(2 * (q.w * q.y - q.z * q.x) / size, 1), -1)) if size else 0.0


def _yaw(q: Any) -> float:
    return math.atan2(2 * (q.w * q.z + q.x * q.y), q.w * q.w + q.x * q.x - q.y * q.y - q.z * q.z)


# A field's path may end in one of these, after a quaternion.
ANGLES = {"roll()": _roll, "pitch()": _pitch, "yaw()": _yaw}


@lru_cache(maxsize=64)
def _fields(fields: tuple[str, ...]) -> Callable[[Any], list[Any]]:
    """Return a reader of some fields. One call fetches what it can of all, as that is quickest."""
    plain, rest = [], []
    for at, field in enumerate(fields):
        steps = field.split("/")
        count = len(list(takewhile(str.isidentifier, steps)))
        plain.append(".".join(steps[:count]))
        rest += [(at, _step(step)) for step in steps[count:]]
    fetch = attrgetter(*plain)

    def read(message: Any) -> list[Any]:
        values = list(fetch(message)) if len(plain) > 1 else [fetch(message)]
        for at, step in rest:
            values[at] = step(values[at])
        return values

    return read


def _step(name: str) -> Callable[[Any], Any]:
    return itemgetter(int(name)) if name.isdecimal() else ANGLES.get(name) or attrgetter(name)


def _turned(rotation: tuple[float, ...], point: tuple[float, ...]) -> tuple[float, ...]:
    (x, y, z, w), (a, b, c) = rotation, point
    p, q, r = 2 * (y * c - z * b), 2 * (z * a - x * c), 2 * (x * b - y * a)
    return a + w * p + y * r - z * q, b + w * q + z * p - x * r, c + w * r + x * q - y * p


def _composed(outer: _Pose, inner: _Pose) -> _Pose:
    (x, y, z, w), (a, b, c, d) = outer[1], inner[1]
    (p, q, r), (s, t, u) = outer[0], _turned(outer[1], inner[0])
    return (p + s, q + t, r + u), (
        w * a + x * d + y * c - z * b,
        w * b - x * c + y * d + z * a,
        w * c + x * b - y * a + z * d,
        w * d - x * a - y * b - z * c,
    )
