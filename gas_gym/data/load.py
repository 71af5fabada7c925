"""load_dataset: any recorded data, as a Dataset."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from gas_gym.data.arrays import ActionSpace
from gas_gym.data.columns import Choice, default_names
from gas_gym.data.dataset import Dataset
from gas_gym.data.goals import separate_goals
from gas_gym.data.jumps import handle_jumps
from gas_gym.data.kitchen import kitchen_positions
from gas_gym.data.options import DEFAULT_MAX_BYTES, AchievedGoal, Mark, Options
from gas_gym.data.rows import COSTS, FAILURES, concatenate, settle_precision
from gas_gym.data.sources.dispatch import read_source
from gas_gym.data.tables import marks, missing
from gas_gym.errors import GASValueError
from gas_gym.utils.files import PathLike


def load_dataset(
    source: Any,
    *,
    observation: str | Sequence[str] | None = None,
    action: str | Sequence[str] | None = None,
    episode: str | None = None,
    time: str | None = None,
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
            d3rlpy, robomimic); a folder of such files; a LeRobot folder or a zarr store; an
            OGBench name; a Minari id, folder or object; an SB3 replay buffer; a mapping with
            `observations`, `actions` and `terminals` and/or `timeouts`; a list of episodes or
            of steps; a Dataset; or a list of any of these.
        observation: The columns or keys that make up the state, by names or patterns ("q*").
        action: The columns or keys that make up the action.
        episode: The column whose value tells the episodes apart.
        time: The column that orders the rows. A gap in it ends an episode.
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
            the observations to their goals.
        action_space: The env's action space, where the source has none or a wrong one.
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
    if unknown:
        raise GASValueError(
            f"load_dataset has no option {', '.join(map(repr, unknown))}. "
            f"Its options are {', '.join(field.name for field in fields(Options))}."
        )
    options = Options(
        observation=observation,
        action=action,
        episode=episode,
        time=time,
        n_envs=n_envs,
        split_at_missing=split_at_missing,
        goal_key=goal_key,
        achieved_key=achieved_key,
        achieved_goal=achieved_goal,
        action_space=action_space,
        one_trajectory=one_trajectory,
        ignore_terminals=ignore_terminals,
        split_at_jumps=split_at_jumps,
        trim_kitchen=trim_kitchen,
        dataset_dir=dataset_dir,
        max_bytes=max_bytes,
        cost=cost,
        failure=failure,
    )
    if isinstance(source, Dataset) and achieved_goal is None and options == Options():
        given = {"ignore": ignore, "angles": angles}
        changes = {name: choice for name, choice in given.items() if choice is not None}
        return source._replace(**changes) if changes else source

    parts = read_source(source, options)
    if split_at_missing:
        parts = [missing.split_at_missing(rows) for rows in parts]
    parts = settle_precision(parts)
    names_columns = achieved_key is not None or achieved_goal is not None
    if trim_kitchen and not names_columns and not isinstance(source, Dataset):
        parts = [kitchen_positions(rows) for rows in parts]
    parts = [marks.settled(separate_goals(rows, options), options) for rows in parts]
    if split_at_jumps or (split_at_jumps is None and not isinstance(source, Dataset)):
        parts = [handle_jumps(rows, split=bool(split_at_jumps)) for rows in parts]
    rows = concatenate(parts)
    labels = rows.labels

    def remaining(names: tuple[str, ...]) -> list[int]:
        known = default_names(rows.observations) if names else []
        return [index for index, name in enumerate(known) if name in names]

    return Dataset(
        rows.observations,
        rows.actions,
        rows.episode_ends,
        achieved_goals=rows.achieved_goals,
        goal_key=rows.goal_key,
        action_space=rows.action_space,
        n_skipped=rows.n_skipped,
        column_names=labels.column_names,
        action_names=labels.action_names,
        ignore=remaining(labels.ignore) if ignore is None else ignore,
        angles=remaining(labels.angles) if angles is None else angles,
        costs=rows.marks.get(COSTS),
        failures=rows.marks.get(FAILURES),
    )
