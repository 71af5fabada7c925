"""From the names that the user gives, such as "/odom" or "/cmd_vel/linear/x", to parts."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from gas_gym.data import columns
from gas_gym.data.arrays import warn
from gas_gym.data.options import Options
from gas_gym.data.ros import messages
from gas_gym.data.ros.storage import Bag
from gas_gym.errors import GASValueError

# A column's name leaves these out, so that x is x in a pose, an Odometry and a transform.
_WRAPPERS = {"pose", "twist", "transform", "position", "translation", "orientation", "rotation"}
# These are read only when they are named.
_ASIDES = "header", "layout", "covariance", "stamp"
_BODIES = "base_link", "base_footprint"
_MAX_FIELDS = 4096
_FIRST_JOINTS, _FIRST_TRANSFORMS = 20, 500  # Messages to look at, to hear from each publisher.


class Column(NamedTuple):
    name: str
    field: str
    is_named: bool
    """Whether the user asked for this very column, which is then kept even if it is all zero."""
    is_whole: bool = False

    @property
    def is_angle(self) -> bool:
        return self.field.rpartition("/")[2] in (*messages.ANGLES, "theta")


@dataclasses.dataclass
class Choice:
    """A part, before the data has shown which of its columns to keep."""

    about: dict[str, Any]
    columns: list[Column] = dataclasses.field(default_factory=list)

    def part(self) -> dict[str, Any]:
        if not self.columns:
            return self.about
        names, fields = ([each[at] for each in self.columns] for at in (0, 1))
        return self.about | {"shape": [len(names)], "columns": names, "fields": fields}


def topic_of(name: str, bag: Bag) -> tuple[str, str] | None:
    """Return the topic that a name begins with, and the rest of the name."""
    for topic in sorted(bag.counts, key=len, reverse=True):
        start, path = f"{topic.strip('/')}/", f"{name.strip('/')}/"
        if path.startswith(start):
            return topic, path[len(start) : -1]
    return None


def choose(names: Sequence[str], option: str, bag: Bag, options: Options) -> list[Choice]:
    """Return the parts that an option names. Neighbouring fields of one topic make one part."""
    chosen: list[Choice] = []
    for name in names:
        if (found := topic_of(name, bag)) is None:
            raise GASValueError(
                f"{option}= has {name!r}, which is no topic with messages and no field of one. "
                f"Choose from: {columns.listing(sorted(bag.counts))}."
            )
        choice = _choice(name, *found, bag, option, options)
        if option == "action" and choice.about["kind"] not in ("fields", "joints"):
            raise GASValueError(f"action= has {name!r}, which is a sensor. Name the commands.")
        if option == "achieved_goal" and choice.about["kind"] == "image":
            raise GASValueError(f"achieved_goal= has {name!r}, an image. Name a pose instead.")
        # Each joint may come from a publisher of its own.
        if chosen and chosen[-1].about == choice.about and choice.about["kind"] != "joints":
            chosen[-1].columns += choice.columns
            continue
        taken = {each.about["name"] for each in chosen}
        keys = choice.about["name"], name, f"{name}/{len(chosen)}"
        choice.about["name"] = next(key for key in keys if key not in taken)
        chosen.append(choice)
    every = [column.name for each in chosen for column in each.columns]
    if twice := [name for at, name in enumerate(every) if name in every[:at]]:
        raise GASValueError(f"{option}= gives {twice[0]!r} twice. Name it or its topic, not both.")
    return chosen


def frame_in(bag: Bag, part: messages.Part) -> str:
    """Return the frame that a further bag gives a part in. Raise if it cannot give that part."""
    for topic in messages.sources(part):
        bag.decoder(topic)
    if (own := bag.kinds[part["topic"]].name) != part["type"]:
        raise GASValueError(f"Its {part['topic']!r} is a {own!r}, and not a {part['type']!r}.")
    is_stated = part["kind"] == "fields" and part["frame"]
    return _frame_id(*_first(bag, part["topic"], 1)) if is_stated else part.get("frame", "")


def _choice(name: str, topic: str, rest: str, bag: Bag, option: str, options: Options) -> Choice:
    about: dict[str, Any] = {"name": topic, "topic": topic, "type": bag.kinds[topic].name}
    (first,) = _first(bag, topic, 1)
    kind = about["type"].rpartition("/")[2]
    if hasattr(first, "transforms"):
        return _transform(about, name, rest, bag)
    if kind in ("Image", "CompressedImage") and rest in ("", "data"):
        return Choice(about | _image(first, topic, options.image_size))
    if kind == "LaserScan" and rest.partition("/")[0] in ("", "ranges"):
        return _scan(about, first, name, rest.partition("/")[2])
    if kind == "JointState":
        return _joints(about, name, rest, _first(bag, topic, _FIRST_JOINTS), option)
    if kind == "Odometry" and option == "action":
        rest = rest or "twist"
    about |= {"kind": "fields", "dtype": "float64", "frame": _frame_id(first)}
    return Choice(about, _columns(first, topic, name, rest))


def _frame_id(message: Any) -> str:
    return getattr(getattr(message, "header", None), "frame_id", "").lstrip("/")


def _first(bag: Bag, topic: str, count: int) -> list[Any]:
    decode = bag.decoder(topic)
    with closing(bag.messages([topic])) as stream:
        return [decode(data) for _, _, data in islice(stream, count)]


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any, bool]]:
    """Yield each number's path and value, and whether it is read only when it is named."""
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.name[0] != "_"]
        is_rotation = names == list("xyzw")
        for angle in messages.ANGLES if is_rotation else ():
            yield (*path, angle), 0.0, False
        for name in names:
            for inner, number, is_aside in _leaves(getattr(value, name), (*path, name)):
                yield inner, number, is_aside or is_rotation or name.endswith(_ASIDES)
    elif isinstance(value, list | np.ndarray):
        for index, item in enumerate(value[: _MAX_FIELDS + 1]):
            yield from _leaves(item, (*path, str(index)))
    elif isinstance(value, int | float | np.number | np.bool_):
        yield path, value, False


def _columns(message: Any, prefix: str, name: str, rest: str) -> list[Column]:
    """Return the numbers at or under a path, which may be a field's own or a column's name."""
    found = []
    for steps, value, is_aside in _leaves(message):
        full = "/".join(steps).removesuffix("()")
        short = "/".join([*(s for s in steps[:-1] if s not in _WRAPPERS), full.rpartition("/")[2]])
        is_whole = not isinstance(value, float | np.floating)
        found.append((full, short, is_aside, Column("", "/".join(steps), False, is_whole)))
    shorts = [short for _, short, is_aside, _ in found if not is_aside]
    are_distinct = len(set(shorts)) == len(shorts)
    usual, others = {}, {}
    for full, short, is_aside, column in found:
        others[full] = column._replace(name=f"{prefix}/{full}")
        if not is_aside:
            own = short if are_distinct else full
            usual[full] = usual[own] = column._replace(name=f"{prefix}/{own}")
    path = rest.replace("[", "/").replace("]", "")
    if path in usual or path in others:
        return [(usual.get(path) or others[path])._replace(name=name, is_named=True)]
    for known in (usual, others) if path else (usual,):
        keys = [key for key in known if not path or key.startswith(f"{path}/")]
        keys = keys or columns.matching(path, list(known))
        if chosen := list(dict.fromkeys(known[key] for key in keys)):
            if len(chosen) > _MAX_FIELDS:
                raise GASValueError(f"{name!r} has over {_MAX_FIELDS:,} numbers. Name a few.")
            return chosen
    offered = columns.listing(dict.fromkeys(column.name for column in usual.values()))
    raise GASValueError(f"{name!r} holds no number. Those of {prefix!r} are: {offered or 'none'}.")


def _image(first: Any, topic: str, size: Any) -> dict[str, Any]:
    pixels, encoding = messages.decoded(first, topic)
    height, width, channels = pixels.shape
    if isinstance(size, int):
        scale = min(size / max(height, width), 1)
        size = [max(round(side * scale), min(side, 8)) for side in (height, width)]
    is_bytes = pixels.dtype == np.uint8
    return {
        "kind": "image",
        "dtype": "uint8" if is_bytes else "float32",
        "shape": [*(size or (height, width)), *([min(channels, 3)] if is_bytes else [])],
        "source_shape": [height, width, channels],
        "encoding": encoding,
    }


def _scan(about: dict[str, Any], first: Any, name: str, beam: str) -> Choice:
    count, low, high = len(first.ranges), float(first.range_min), float(first.range_max)
    if not (count and 0 <= low < high < math.inf):
        raise GASValueError(
            f"{about['topic']!r} has {count} ranges from range_min {low:g} to range_max {high:g}, "
            "so a beam with no return cannot be told. Set those limits in the driver."
        )
    if beam and not (beam.isdecimal() and int(beam) < count):
        raise GASValueError(f"{name!r} is no beam of the scan. Give a number below {count}.")
    about |= {"kind": "scan", "dtype": "float32", "shape": [1 if beam else count]}
    about |= {"n_beams": count, "beams": [int(beam)] if beam else None}
    return Choice(about | {"range_min": low, "range_max": high, "fill": high})


def _joints(about: dict[str, Any], name: str, rest: str, firsts: list[Any], option: str) -> Choice:
    def fields(message: Any) -> list[str]:
        quantities = "position", "velocity", "effort"
        given = [each for each in quantities if len(getattr(message, each)) == len(message.name)]
        joints = sorted(message.name, key=columns.natural)
        return [f"{quantity}/{joint}" for quantity in given for joint in joints]

    def fitting(known: list[str]) -> list[str]:
        if rest:
            patterns = rest, f"{rest}/*", f"position/{rest}"
            return next(filter(None, (columns.matching(each, known) for each in patterns)), [])
        # An effort follows the command, and is no part of the state.
        states = [each for each in known if not each.startswith("effort/")]
        return known if option == "action" else states or known

    offers = [fields(message) for message in firsts]
    chosen = max(map(fitting, offers), key=len)
    if not chosen:
        known = dict.fromkeys(f"{about['topic']}/{each}" for offer in offers for each in offer)
        raise GASValueError(f"{name!r} is no joint's value. Choose from: {columns.listing(known)}.")
    if others := sorted({each for offer in offers for each in fitting(offer)} - set(chosen)):
        left = columns.listing(f"{about['topic']}/{each}" for each in others)
        warn(f"{left} come in messages of their own, and are left out. Name them to add them.")
    is_named = len(chosen) == 1 and bool(rest)
    found = [Column(f"{about['topic']}/{each}", each, is_named) for each in chosen]
    return Choice(about | {"kind": "joints", "dtype": "float64"}, found)


def _transform(about: dict[str, Any], name: str, rest: str, bag: Bag) -> Choice:
    topic, tree = about["topic"], messages.Transforms()
    static, ends = f"{topic}_static", None
    fixed = set()
    for message in _first(bag, static, _FIRST_TRANSFORMS) if bag.counts[static] else ():
        fixed.update(tree.add(message))
    decode = bag.decoder(topic)
    with closing(bag.messages([topic])) as stream:
        for count, (_, _, data) in enumerate(stream):
            n_frames = len(tree.frames())
            tree.add(decode(data))
            # Localisation may start late, so named frames are waited for.
            is_news = count < _FIRST_TRANSFORMS or len(tree.frames()) > n_frames
            if rest and is_news and (ends := _named_frames(tree, rest)):
                break
            if not rest and count >= _FIRST_TRANSFORMS:
                break
    if not (ends := ends if rest else _usual_frames(tree)):
        raise GASValueError(
            f"{name!r} names no two frames that a transform joins. Write '{topic}/PARENT/CHILD', "
            f"with two of: {columns.listing(tree.frames())}."
        )
    parent, child = ends
    links = [frame for line in tree.path(parent, child) or () for frame in line]
    prefix = f"{topic}/{parent}/{child}"
    about |= {"name": prefix, "kind": "transform", "dtype": "float64"}
    about |= {"frame": parent, "child": child, "static": static if fixed & {*links} else None}
    rest = rest[len(f"{parent}/{child}/") :]
    return Choice(about, _columns(_as_message(tree.lookup(parent, child)), prefix, name, rest))


def _named_frames(tree: messages.Transforms, rest: str) -> tuple[str, str] | None:
    """A frame's name may hold slashes, so the longest names that fit are taken."""
    frames = sorted(tree.frames(), key=len, reverse=True)
    for parent in (frame for frame in frames if rest.startswith(f"{frame}/")):
        for child in frames:
            if f"{rest}/".startswith(f"{parent}/{child}/") and tree.path(parent, child):
                return parent, child
    return None


def _usual_frames(tree: messages.Transforms) -> tuple[str, str] | None:
    """Return the root and the robot's body, or the ends of a tree that has no branches."""
    frames = tree.frames()
    bodies = [frame for body in _BODIES for frame in frames if frame.rpartition("/")[2] == body]
    lines = [line for line in map(tree.lineage, frames) if len(line) == len(frames)]
    line = next((line for line in [*map(tree.lineage, bodies), *lines] if len(line) > 1), None)
    return (line[-1], line[0]) if line else None


def _as_message(value: Any) -> Any:
    """Return nested namespaces as the dataclasses that rosbags makes."""
    if not hasattr(value, "__dict__"):
        return float(value)
    fields = {name: _as_message(each) for name, each in vars(value).items()}
    return dataclasses.make_dataclass("Message", fields)(**fields)
