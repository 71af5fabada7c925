"""One pass over a bag, which decodes and keeps only the messages that some step will see."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gas_gym.data import mapped
from gas_gym.data.formats.limits import Budget
from gas_gym.data.ros import messages
from gas_gym.data.ros.messages import Part
from gas_gym.data.ros.salvage import Message
from gas_gym.data.ros.storage import Bag
from gas_gym.data.streams.clock import OPENING_STEPS, Clock
from gas_gym.errors import GASValueError

_OPENING_BYTES = 4 * 2**20
_BLOCK_BYTES = 2**20


class Pile:
    """The values of one part from every run, end to end. Large images go to disk."""

    def __init__(self, part: Part, budget: Budget) -> None:
        self.part, self.count = part, 0
        self._budget = budget
        self._bytes = bytearray()  # It grows in place, where joining arrays would need a copy.
        self._spool: mapped.Spool | None = None
        self._rows: list[Any] = []
        # A number in a list takes several times its size in an array.
        self._block = mapped.rows_per_block((0, *part["shape"], 32), _BLOCK_BYTES)
        self._is_image = part["dtype"] == "uint8"

    def add(self, values: Any) -> None:
        self._rows.append(values)
        self.count += 1
        if len(self._rows) >= self._block:
            self._flush()

    def array(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Give up all the values, or those of some rows in rising order, with no second copy."""
        self._flush()
        if self._spool:
            stored = self._spool.array()
            if rows is not None and (np.diff(rows) == 1).all():
                return stored[rows[0] : rows[-1] + 1]
            return stored if rows is None else mapped.take(stored, rows)
        if rows is None:
            return self._drained()
        self._bytes += bytes(max(len(rows) - self.count, 0) * (len(self._bytes) // self.count))
        stored, places = self._drained(), np.arange(len(rows))
        # In these orders, no row is written over before it has been read.
        for moved in (places[rows > places], places[rows < places][::-1]):
            for some in mapped.blocks(moved, self._block):
                stored[some] = stored[rows[some]]
        return stored[: len(rows)] if 2 * len(rows) > len(stored) else stored[: len(rows)].copy()

    def _drained(self) -> np.ndarray:
        content, self._bytes = self._bytes, bytearray()
        return np.frombuffer(content, self.part["dtype"]).reshape(-1, *self.part["shape"])

    def _flush(self) -> None:
        if rows := self._rows:
            if isinstance(rows[0], list):
                block = np.fromiter(chain.from_iterable(rows), float).reshape(len(rows), -1)
            else:
                block = np.array(rows) if len(rows) > 1 else rows[0][None]
            block = messages.finished(self.part, block)
            if not self._is_image:
                self._budget.spend(self.part["name"], block.shape, block.dtype)
            self._bytes += block.data
            if self._spool or (self._is_image and mapped.is_large([len(self._bytes)])):
                self._spool = self._spool or mapped.Spool()
                self._spool.add(self._drained())
            rows.clear()


class Stream:
    """What one run gives for one part. A sensor keeps only its last message before each tick."""

    def __init__(self, pile: Pile, decoders: dict[str, Any], *, is_command: bool) -> None:
        self.pile, self.part, self.start = pile, pile.part, pile.count
        self.is_command = is_command
        self.kept = array("d")
        """When each value in the pile was heard."""
        self._heard = array("d")
        self._decoders, self._read = decoders, messages.reader(pile.part)
        self._decode = decoders[pile.part["topic"]]
        self._waiting: Any = None
        self._time, self._tick = 0.0, 0

    def hear(self, topic: str, time: float, tick: int, data: Any) -> None:
        if self.is_command:
            self.pile.add(self._values(data))
            self.kept.append(time)
            return
        if tick > self._tick or len(self._heard) == 1:  # The first shows where the run starts.
            self.flush()
        self._waiting, self._time, self._tick = data, time, tick
        self._heard.append(time)

    def flush(self) -> None:
        if self._waiting is not None:
            self.pile.add(self._values(self._waiting))
            self.kept.append(self._time)
            self._waiting = None

    def beats(self) -> dict[str, np.ndarray]:
        """Return the times of each source that must not fall silent."""
        return {self.part["name"]: np.asarray(self._heard)}

    def _values(self, data: Any) -> Any:
        try:
            return self._read(self._decode(data))
        except IndexError as error:
            raise GASValueError(
                f"A list in {self.part['topic']!r} is shorter than in its first message. Name "
                "only the fields that every message has."
            ) from error


class _Joints(Stream):
    """Several publishers may share the topic, each with joints of its own."""

    def hear(self, topic: str, time: float, tick: int, data: Any) -> None:
        try:
            values = self._read(self._decode(data))
        except LookupError:
            return
        super().hear(topic, time, tick, values)

    def _values(self, data: Any) -> Any:
        return data


class _Transform(Stream):
    """Each link between the two frames is a sensor of its own."""

    def __init__(self, pile: Pile, decoders: dict[str, Any], *, is_command: bool) -> None:
        super().__init__(pile, decoders, is_command=is_command)
        self._tree = messages.Transforms()
        self._moves: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._links: set[str] = set()

    def hear(self, topic: str, time: float, tick: int, data: Any) -> None:
        if tick > self._tick or len(self._heard) == 1:
            self.flush()
        moved = self._tree.add(self._decoders[topic](data))
        if is_new := not self._links:
            path = self._tree.path(self.part["frame"], self.part["child"])
            self._links = set(chain(*path or ()))
        if links := self._links if is_new else self._links.intersection(moved):
            super().hear(topic, time, tick, self._tree)
            for frame in links.intersection(moved) if topic == self.part["topic"] else ():
                self._moves[frame].append(time)

    def beats(self) -> dict[str, np.ndarray]:
        moving = {frame: times for frame, times in self._moves.items() if len(times) > 1}
        named = {f"{self.part['topic']} of {frame}": times for frame, times in moving.items()}
        return {name: np.asarray(times) for name, times in named.items()} or super().beats()

    def _values(self, data: Any) -> Any:
        return self._read(data)


def listen(
    bag: Bag, sensors: Sequence[Pile], commands: Sequence[Pile], rate: float
) -> tuple[Clock, list[Stream]]:
    """Add a run's values to the piles, and return its clock and a stream for each pile."""
    piles = [*sensors, *commands]
    topics = {topic for pile in piles for topic in messages.sources(pile.part)}
    decoders = {topic: bag.decoder(topic) for topic in sorted(topics)}
    for topic, count in Counter(pile.part["topic"] for pile in piles).items():
        decoders[topic] = _remembering(decoders[topic]) if count > 1 else decoders[topic]
    streams, listeners = [], defaultdict(list)
    for pile in piles:
        kind = {"joints": _Joints, "transform": _Transform}.get(pile.part["kind"], Stream)
        streams.append(stream := kind(pile, decoders, is_command=pile in commands))
        for topic in messages.sources(pile.part):
            listeners[topic].append(stream.hear)

    source: Iterator[Message] = bag.messages(topics)
    opening = _opening(source, rate)
    zero, time = opening[0][1] if opening else 0, 0.0
    heard = [
        np.sort([(stamp - zero) / 1e9 for topic, stamp, _ in opening if topic == name])
        for name in {pile.part["topic"] for pile in sensors}
    ]
    clock = Clock.set_by(heard, rate)
    tick = clock.tick_after(time)
    source = chain(iter(opening), source)
    del opening  # So that it is freed once it has been gone through.
    for topic, stamp, data in source:
        # One that is out of order counts from when it came.
        if (own := (stamp - zero) / 1e9) > time:
            time, tick = own, clock.tick_after(own)
        for hear in listeners[topic]:
            hear(topic, time, tick, data)
    for stream in streams:
        stream.flush()
    return clock, streams


def _opening(source: Iterator[Message], rate: float) -> list[Message]:
    opening, n_bytes = [], 0
    for message in source:
        opening.append(message)
        n_bytes += len(message[2]) + 128
        if n_bytes > _OPENING_BYTES or message[1] - opening[0][1] > OPENING_STEPS / rate * 1e9:
            break
    return opening


def _remembering(decode: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Decode a message only once, though several parts read it."""
    last: list[Any] = [None, None]

    def decoded(data: Any) -> Any:
        if data is not last[0]:
            last[:] = data, decode(data)
        return last[1]

    return decoded
