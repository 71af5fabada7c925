"""load_dataset: any recorded data, as a Dataset."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.data import precision
from gas_gym.data.arrays import ActionSpace
from gas_gym.data.columns import Choice, default_names
from gas_gym.data.dataset import Dataset
from gas_gym.data.goals import separate_goals
from gas_gym.data.jumps import handle_jumps
from gas_gym.data.kitchen import kitchen_positions
from gas_gym.data.options import DEFAULT_MAX_BYTES, AchievedGoal, Mark, Options
from gas_gym.data.rows import COSTS, FAILURES, Rows, concatenate, warn_of_dropped
from gas_gym.data.sources.dispatch import read_source
from gas_gym.data.tables import amounts, marks, missing
from gas_gym.errors import GASValueError
from gas_gym.utils.files import PathLike


def load_dataset(
    source: Any,
    *,
    observation: str | Sequence[str] | None = None,
    action: str | Sequence[str] | None = None,
    episode: str | None = None,
    time: str | None = None,
    rate: float | None = None,
    max_gap: float | None = None,
    image_size: int | Sequence[int] | None = None,
    ignore: Choice | None = None,
    angles: Choice | None = None,
    cost: Mark | None = None,
    failure: Mark | None = None,
    goal_key: str | None = None,
    achieved_key: str | None = None,
    achieved_goal: AchievedGoal | None = None,
    action_space: ActionSpace | None = None,
    one_trajectory: bool = False,
    ignore_terminals: bool = False,
    split_at_jumps: bool | None = None,
    split_at_missing: bool = False,
    n_envs: int | None = None,
    trim_kitchen: bool = True,
    dataset_dir: PathLike | None = None,
    max_bytes: int = DEFAULT_MAX_BYTES,
    **unknown: Any,
) -> Dataset:
    """Read recorded trajectories. The same trajectories give the same Dataset in every form.

    Args:
        source: A CSV, TSV or Parquet file or a DataFrame; an .npz or HDF5 file (OGBench, D4RL,
            d3rlpy, robomimic, ManiSkill); a ROS bag; a folder of those; a LeRobot folder or a zarr
            store; an OGBench name; a Minari id, folder or object; an SB3 replay buffer; a mapping
            with `observations`, `actions` and `terminals` and/or `timeouts`; a list of episodes or
            of steps; a Dataset; or a list of any of these.
        observation: The columns or keys that make up the state, by names or patterns ("q*").
            For a bag, topics or their fields, such as "/scan" or "/odom/x".
        action: The columns or keys that make up the action.
        episode: The column whose value tells the episodes apart.
        time: The column that orders the rows. A gap in it ends an episode.
        rate: Steps a second, for a bag or for a table whose columns come on different rows. An
            observation is the latest at each step, and an action the mean until the next.
        max_gap: With `rate`, the seconds after which a sensor counts as silent, which ends the
            episode. By default each sensor is judged by its own usual gaps.
        image_size: What a bag's frames are shrunk to: their longer side, or (height, width).
        ignore: Columns of the state to leave out of learning: indices, names, patterns or Dict
            keys. Unnamed columns are called "observation[0]" or "key[0]".
        angles: Columns of the state that are angles, given in the same way.
        cost: Each step's cost: a key or a column's name ("-rewards" negates one), the index of a
            column of the state, or a function of all the observations and all the actions.
        failure: Which steps end in failure, such as a crash, given in the same way. By default
            they are the terminations, if those lie in states that no episode goes on from.
        goal_key: The key of the goal in Dict observations, if not "desired_goal".
        achieved_key: The key that holds the goal each state meets, if not "achieved_goal".
        achieved_goal: The same for flat data: column indices or names, or a function from all
            the observations to their goals. A bag's fields need not be in the observation.
        action_space: The env's action space, where the source has none or a wrong one. Without
            one, a column of whole numbers is discrete unless its effects follow its order.
        one_trajectory: Ignore the flags: the rows are one unbroken run.
        ignore_terminals: End episodes at `timeouts` only.
        split_at_jumps: What to do where the state jumps inside an episode. None warns, True
            ends the episode there, and False does not look.
        split_at_missing: Cut an episode at a row with a NaN or an empty cell, and go on.
        n_envs: How many envs ran side by side, in arrays of (steps, envs, ...) or in rows that
            take turns.
        trim_kitchen: Keep only the 30 positions of data from the Franka kitchen, as `make_env`
            does. False keeps its velocities or goal too, and so does either `achieved_` option.
        dataset_dir: Where OGBench's files are kept, if not in OGBench's own folder.
        max_bytes: The most that the arrays of one file may take.

    Example:
        >>> load_dataset({
        ...     "observations": [[0.0], [0.1], [0.2], [5.0], [5.1]],
        ...     "actions": [[1.0]] * 5,
        ...     "timeouts": [0, 0, 1, 0, 1],
        ... })
        Dataset(2 episodes, 3 transitions, observations (1,), actions (1,))
    """
    options = Options.checked(dict(locals()))
    if isinstance(source, Dataset) and options.passed <= {"ignore", "angles"}:
        changes = {name: getattr(options, name) for name in options.passed}
        return source._replace(**changes) if changes else source
    try:
        return _as_dataset(_read(source, options), options)
    except MemoryError as error:
        raise GASValueError(
            "The data does not fit in memory. Load fewer of its episodes or columns, and store "
            "images as uint8, which stay on disk."
        ) from error


def _read(source: Any, options: Options) -> Rows:
    parts = read_source(source, options)
    if options.split_at_missing:
        parts = [missing.split_at_missing(rows) for rows in parts]
    states = precision.settled(*(rows.observations for rows in parts))
    parts = [replace(rows, observations=state) for rows, state in zip(parts, states, strict=True)]
    if options.trim_kitchen and not options.passed & {"achieved_key", "achieved_goal"}:
        parts = [kitchen_positions(rows) for rows in parts]
    parts = [marks.settled(separate_goals(rows, options), options) for rows in parts]
    split = options.split_at_jumps
    if split or (split is None and not isinstance(source, Dataset)):
        parts = [handle_jumps(rows, split=bool(split)) for rows in parts]
    rows = concatenate(parts)
    is_lone = np.diff(rows.episode_ends, prepend=0) == 1
    if is_lone.all():
        cuts = sorted(options.passed & {"episode", "time", "split_at_jumps", "split_at_missing"})
        cause = f" once it is cut by {'=, '.join(cuts)}=" * bool(cuts)
        advice = "If its flags do not mark resets, load it with one_trajectory=True."
        raise GASValueError(
            f"The data holds no transition: each of its episodes has only one row{cause}."
            + ("" if "episode" in cuts else options.advice(one_trajectory=advice))
        )
    lone = rows.source_rows(rows.episode_ends[is_lone] - 1)
    warn_of_dropped(lone, "each is an episode of its own, and so holds no transition")
    return rows


def _as_dataset(rows: Rows, options: Options) -> Dataset:
    def marked(given: Choice | None, names: tuple[str, ...]) -> Choice:
        known = default_names(rows.observations) if names else []
        return [at for at, name in enumerate(known) if name in names] if given is None else given

    return Dataset(
        rows.observations,
        rows.actions.astype(np.float32) if amounts.are_amounts(rows) else rows.actions,
        rows.episode_ends,
        achieved_goals=rows.achieved_goals,
        goal_key=rows.goal_key,
        action_space=rows.action_space,
        n_skipped=rows.n_skipped,
        column_names=rows.labels.column_names,
        action_names=rows.labels.action_names,
        ignore=marked(options.ignore, rows.labels.ignore),
        angles=marked(options.angles, rows.labels.angles),
        costs=rows.marks.get(COSTS),
        failures=rows.marks.get(FAILURES),
        tolerance=None
        if options.passed & {"achieved_goal", "achieved_key"}
        else rows.labels.tolerance,
        period=rows.labels.period,
        topics=rows.labels.topics,
    )
