"""One clock for sensors and commands that each come at times of their own, in seconds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gas_gym.data import arrays
from gas_gym.errors import GASValueError

OPENING_STEPS = 256  # The clock is set by this many steps at the start of a run.
_SLACK = 1e-6  # Times that are this near are the same time, rounded twice.
_SILENCE = 2.5  # In a sensor's usual long gaps, so that jitter or one lost message ends nothing.
_REPEATS, _ABSURD = 1.5, 50  # Steps for each reading of the fastest sensor.


@dataclass(frozen=True)
class Clock:
    """Tick k is at `origin + k / rate`."""

    origin: float
    rate: float

    @classmethod
    def set_by(cls, sensors: Sequence[np.ndarray], rate: float) -> "Clock":
        """Return the clock that ticks when these sensors' readings are freshest.

        Ticks amid a sensor's jitter would see one reading twice and then miss the next.
        """
        sensors = [times for times in sensors if len(times)]
        if not sensors:
            return cls(0.0, rate)
        start = max(times[0] for times in sensors)
        count = min(int((min(times[-1] for times in sensors) - start) * rate), OPENING_STEPS)
        if count < 2:
            return cls(start, rate)
        heard = np.concatenate([times[times >= start][:OPENING_STEPS] for times in sensors])
        phases = np.unique(np.append((heard - start + _SLACK) % (1 / rate), _SLACK)) - _SLACK
        phases = phases[:: math.ceil(len(phases) / OPENING_STEPS)]
        ticks = start + phases[:, None] + np.arange(count) / rate + _SLACK
        ages = sum(ticks - times[np.searchsorted(times, ticks, "right") - 1] for times in sensors)
        ages = np.mean(ages, axis=1)
        phase = phases[np.argmax(ages <= ages.min() + 2 * _SLACK * len(sensors))]
        return cls(start + (phase if phase > _SLACK else 0.0), rate)

    def tick_after(self, time: float) -> int:
        """Return the first tick that may know of something that happened at this time."""
        return math.ceil((time - self.origin - _SLACK) * self.rate)

    def ticks_after(self, times: np.ndarray) -> np.ndarray:
        return np.ceil((times - self.origin - _SLACK) * self.rate).astype(np.int64)

    def latest(self, times: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """Return the index of the last of some sorted times at or before each tick."""
        return np.searchsorted(self.ticks_after(times), ticks, "right") - 1

    def commanded(
        self, times: np.ndarray, values: np.ndarray, ticks: np.ndarray, is_exact: np.ndarray
    ) -> np.ndarray:
        """Return the mean of the commands, each held until the next, from each tick to the next.

        Columns that `is_exact` marks, such as choices, take the value in the middle of the step.
        """
        at = (times - self.origin) * self.rate
        at = np.where(np.abs(at - at.round()) <= _SLACK * self.rate, at.round(), at)

        def held(moments: np.ndarray) -> np.ndarray:
            return values[(np.searchsorted(at, moments, "right") - 1).clip(min=0)]

        # Each change within a step counts for the share of the step that is left.
        means, step = held(ticks).astype(np.float64), np.floor(at[1:])
        row = np.searchsorted(ticks, step).clip(max=len(ticks) - 1)
        within = np.flatnonzero((ticks[row] == step) & (at[1:] > step))
        shares = (step + 1 - at[1:])[within, None]
        np.add.at(means, row[within], (values[within + 1] - values[within]) * shares)
        return np.where(is_exact, held(ticks + 0.5), means)


class Timeline:
    """Finds the episodes of runs, and remembers what the user should hear about them."""

    def __init__(self, max_gap: float | None, max_bytes: float) -> None:
        self._max_gap, self._max_bytes = max_gap, max_bytes
        self._silences: dict[str, list[float]] = {}
        self._repeats: list[float] = []
        self._n_bytes = 0

    def episodes(
        self,
        clock: Clock,
        sensors: Mapping[str, np.ndarray],
        commands: Sequence[np.ndarray],
        row_bytes: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ticks at which every sensor is live, and which of them end an episode."""
        everything = [*sensors.values(), *commands]
        if not all(map(len, everything)):
            return np.zeros(0, np.int64), np.zeros(0, bool)
        period, end = 1 / clock.rate, max(times[-1] for times in everything)
        # The first command must cover most of the first step.
        first = max(clock.tick_after(times[0] - period / 2 + 2 * _SLACK) for times in commands)
        spans = [(np.array([first]), np.array([clock.tick_after(end + period / 2)]))]
        usual = []
        for name, times in sensors.items():
            gaps = np.diff(times)
            steps = gaps[gaps > 0] if gaps.any() else np.array([period])
            middle, long = np.quantile(steps, [0.5, 0.9], method="lower")
            cuts = np.flatnonzero(gaps > (self._max_gap or _SILENCE * max(long, period)) + _SLACK)
            self._silences.setdefault(name, []).extend(gaps[cuts])
            # Before a silence, a reading lasts only as long as one usually does.
            stops = np.append(times[cuts], times[-1]) + min(middle, self._max_gap or middle)
            if self._max_gap and end - times[-1] <= self._max_gap:
                stops[-1] = max(stops[-1], end + period / 2)
            elif end - times[-1] > (self._max_gap or _SILENCE * max(long, period)):
                self._silences[name].append(end - times[-1])
            starts = np.append(times[0], times[cuts + 1])
            spans.append((clock.ticks_after(starts), clock.ticks_after(stops)))
            usual += [middle] if gaps.any() else []
        starts, stops = _shared(spans)
        lengths = stops - starts
        self._judge(min(usual, default=period), clock.rate, int(lengths.sum()) * row_bytes)
        ends = lengths.cumsum()
        ticks = np.arange(lengths.sum()) + np.repeat(stops - ends, lengths)
        return ticks, np.isin(np.arange(1, len(ticks) + 1), ends)

    def report(self, n_rows: int) -> None:
        """Raise if no run had a step, and otherwise warn of what was lost."""
        silent = [
            f"{name!r} {len(gaps)} time(s), for up to {max(gaps):.3g} s"
            for name, gaps in self._silences.items()
            if gaps
        ]
        silence = (
            f"A sensor's silence ends the episode: {'; '.join(silent[:4])}. If it reports only "
            "when something changes, pass max_gap= with the seconds for which a reading holds."
        )
        if not n_rows:
            raise GASValueError(
                "No step has every sensor and a command. Choose streams that were recorded at the "
                "same time, and a rate= that fits several steps into a run."
                + f" {silence}"
                * bool(silent)
            )
        if silent:
            arrays.warn(silence)
        if self._repeats:
            arrays.warn(
                f"No sensor comes more than {1 / min(self._repeats):.3g} times a second, so "
                "observations repeat from step to step. Lower rate= to that."
            )

    def _judge(self, gap: float, rate: float, n_bytes: int) -> None:
        self._n_bytes += n_bytes
        if gap * rate > _ABSURD:
            raise GASValueError(
                f"rate={rate:g} is in steps a second, but the fastest sensor comes only every "
                f"{gap:.3g} s. Lower it, or give times in seconds."
            )
        if self._n_bytes > self._max_bytes:
            raise GASValueError(
                f"At rate={rate:g} the arrays take {self._n_bytes:,} bytes, past the limit of "
                f"{self._max_bytes:,} that max_bytes sets. Lower the rate, or raise the limit."
            )
        if gap * rate > _REPEATS:
            self._repeats.append(gap)


def _shared(spans: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the stretches of two ticks or more that lie within a span of each list."""
    starts = np.unique(np.concatenate([each for each, _ in spans]))
    stops = np.full(len(starts), np.iinfo(np.int64).max)
    for own_starts, own_stops in spans:
        at = np.searchsorted(own_starts, starts, "right") - 1
        stops = np.minimum(stops, np.where(at < 0, starts, own_stops[at]))
    return starts[stops - starts > 1], stops[stops - starts > 1]
