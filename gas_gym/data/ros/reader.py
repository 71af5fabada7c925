"""Bags as Rows: each run's topics on one clock, laid out as an observation and an action."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns, precision
from gas_gym.data.columns import Labels
from gas_gym.data.formats.limits import Budget
from gas_gym.data.options import Options
from gas_gym.data.ros import messages, parts
from gas_gym.data.ros.listening import Pile, listen
from gas_gym.data.ros.origins import check_frames
from gas_gym.data.ros.storage import Bag, opened
from gas_gym.data.ros.survey import survey
from gas_gym.data.rows import Rows, naming
from gas_gym.data.streams.clock import Clock, Timeline
from gas_gym.errors import GASValueError

_ZERO = 1e-9


@dataclass
class _Track:
    """One part, through all the runs."""

    role: str
    choice: parts.Choice
    pile: Pile
    frames: set[str] = field(default_factory=set)
    # For each run, where its values start in the pile, and when each was heard.
    runs: list[tuple[int, np.ndarray]] = field(default_factory=list)


def read_bags(paths: Sequence[Path], options: Options) -> Rows:
    rate = _checked_rate(paths, options)
    timeline = Timeline(options.max_gap, options.max_bytes)
    tracks: list[_Track] = []
    runs: list[tuple[Clock, np.ndarray, np.ndarray]] = []
    unfit: list[GASValueError] = []
    for path in paths:
        with opened(path) as bag:
            try:
                with naming(str(path)):
                    tracks = _planned(bag, options, tracks)
            except GASValueError as error:
                unfit.append(error)
                continue
            with naming(str(path)):
                runs += _read_run(bag, tracks, rate, timeline)
    if len(unfit) == len(paths):
        raise unfit[0]
    if unfit:
        arrays.warn(f"{len(unfit)} of {len(paths)} bags are left out. The first is {unfit[0]}")
    timeline.report(sum(len(ticks) for _, ticks, _ in runs))
    return _as_rows(tracks, runs, options, rate)


def _checked_rate(paths: Sequence[Path], options: Options) -> float:
    named = {name for name in ("cost", "failure") if isinstance(getattr(options, name), str)}
    if odd := options.passed & {"episode", "time", "n_envs", "one_trajectory", *named}:
        raise GASValueError(
            f"{'=, '.join(sorted(odd))}= names what a bag does not have. Each bag is a run, and "
            "each message has the time at which it was recorded. Leave it out."
        )
    if options.rate and options.observation and options.action:
        return options.rate
    found = survey(paths[:1], str(paths[0]))
    lacking = [name for name in ("observation", "action", "rate") if not getattr(options, name)]
    topics = "; ".join(
        f"{name!r} ({topic['type']!r}, {topic['rate'] or 0:g} Hz)"
        for name, topic in list(found["topics"].items())[:60]
    )
    raise GASValueError(
        f"{paths[0]} is a ROS bag, which needs {'=, '.join(lacking)}=. Its topics are: "
        f"{topics or 'none'}."
        + (f" For example: {found['suggestion']['call']}." if found["suggestion"] else "")
    )


def _planned(bag: Bag, options: Options, tracks: list[_Track]) -> list[_Track]:
    """Return what to read. The first bag that fits settles it, and the others must agree."""
    if tracks:
        frames = [parts.frame_in(bag, track.pile.part) for track in tracks]
        for track, frame in zip(tracks, frames, strict=True):
            track.frames.add(frame)
        return tracks
    wanted: dict[str, Any] = {"observation": options.observation}
    goal = columns.as_list(options.achieved_goal)
    if goal and all(isinstance(name, str) and name.startswith("/") for name in goal):
        wanted["achieved_goal"] = goal
    wanted["action"] = options.action
    budget = Budget(math.inf, options.max_bytes)
    return [
        _Track(role, choice, Pile(choice.part(), budget), {choice.about.get("frame", "")})
        for role, names in wanted.items()
        for choice in parts.choose(names, role, bag, options)
    ]


def _read_run(
    bag: Bag, tracks: list[_Track], rate: float, timeline: Timeline
) -> list[tuple[Clock, np.ndarray, np.ndarray]]:
    """Return the run's clock, its ticks and which of them end an episode, unless it has none."""
    piles = [[t.pile for t in tracks if (t.role == "action") == acts] for acts in (False, True)]
    clock, streams = listen(bag, piles[0], piles[1], rate)
    sensors = {
        name: times
        for each in streams
        if not each.is_command
        for name, times in each.beats().items()
    }
    commands = [np.asarray(each.kept) for each in streams if each.is_command]
    in_memory = [track.pile.part for track in tracks if track.pile.part["dtype"] != "uint8"]
    row_bytes = sum(4 * math.prod(part["shape"]) for part in in_memory)
    ticks, is_last = timeline.episodes(clock, sensors, commands, row_bytes)
    if not len(ticks):
        empty = [each.part["name"] for each in streams if not each.kept]
        cause = f"it never gives {empty[0]!r}" if empty else "its topics share no two steps"
        arrays.warn(f"{bag.path} is left out, since {cause}.")
        return []
    for track, stream in zip(tracks, streams, strict=True):
        track.runs.append((stream.start, np.asarray(stream.kept)))
    return [(clock, ticks, is_last)]


def _as_rows(tracks: list[_Track], runs: list[Any], options: Options, rate: float) -> Rows:
    topics: dict[str, list[Any]] = {}
    values: dict[str, list[np.ndarray]] = {}
    for track in tracks:
        sampled, part = _sampled(track, runs, options)
        topics.setdefault(track.role, []).append(part)
        values.setdefault(track.role, []).append(sampled)

    def side_by_side(role: str) -> np.ndarray:
        return np.hstack(values[role]) if len(values[role]) > 1 else values[role][0]

    places = [place for _, place in messages.places(topics)]
    is_dict = isinstance(places[0], str)
    state: Any = dict(zip(places, values["observation"], strict=True)) if is_dict else None
    state = dict(sorted(state.items())) if is_dict else side_by_side("observation")
    angles = [
        f"{place}[{at}]" if isinstance(place, str) else f"observation[{place.start + at}]"
        for track, place in zip(tracks, places, strict=False)
        for at, column in enumerate(track.choice.columns)
        if column.is_angle
    ]
    are_whole = all(c.is_whole for t in tracks if t.role == "action" for c in t.choice.columns)
    actions = side_by_side("action")
    names = None if is_dict else _names(topics["observation"])
    return Rows(
        state,
        actions.astype(np.int64) if are_whole else actions,
        np.flatnonzero(np.concatenate([is_last for _, _, is_last in runs])) + 1,
        achieved_goals=side_by_side("achieved_goal") if "achieved_goal" in values else None,
        goal_key=options.goal_key or "desired_goal",
        action_space=options.action_space,
        labels=Labels(
            names, _names(topics["action"]), angles=tuple(angles), period=1 / rate, topics=topics
        ),
    )


def _sampled(track: _Track, runs: list[Any], options: Options) -> tuple[np.ndarray, dict[str, Any]]:
    """Return a part's value at each tick, and the part without the columns that say nothing."""
    choice, pairs = track.choice, list(zip(track.runs, runs, strict=True))
    rows = np.concatenate([at + clock.latest(t, ticks) for (at, t), (clock, ticks, _) in pairs])
    if not choice.columns:  # A scan or an image.
        return track.pile.array(rows), choice.part()
    stored = track.pile.array()
    if track.role != "action":
        check_frames(track.pile.part, stored, [start for start, _ in track.runs], track.frames)
    is_used = (np.abs(stored) > _ZERO).any(axis=0) | [each.is_named for each in choice.columns]
    if is_used.any():
        choice.columns = [choice.columns[at] for at in np.flatnonzero(is_used)]
        stored = stored[:, is_used]
    if track.role == "action":
        is_exact = np.array([each.is_whole or each.is_angle for each in choice.columns])
        is_exact |= arrays.choices(options.action_space) is not None
        means = [
            clock.commanded(times, stored[start : start + len(times)], ticks, is_exact)
            for (start, times), (clock, ticks, _) in pairs
        ]
        values = arrays.as_float32(np.concatenate(means))
    else:
        values = precision.settled(stored[rows])[0]
    if not (options.split_at_missing or arrays.is_finite(values)):
        row = arrays.bad_rows(values).argmax()
        raise GASValueError(
            f"{choice.columns[np.isfinite(values[row]).argmin()].name!r} has NaN or inf at step "
            f"{row}. Name other fields, or pass split_at_missing=True to cut the episode there."
        )
    return values, choice.part() | {"dtype": str(values.dtype)}


def _names(chosen: list[dict[str, Any]]) -> tuple[str, ...] | None:
    """Return the names of the columns. A lone scan or image needs none."""
    if len(chosen) == 1 and "columns" not in chosen[0]:
        return None
    return tuple(
        name
        for part in chosen
        for name in part.get("columns")
        or [f"{part['topic']}/ranges/{beam}" for beam in part["beams"] or range(part["n_beams"])]
    )
