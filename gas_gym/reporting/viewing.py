"""`view`: a Rerun recording of what an agent sees, plans and does, step by step."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium

from gas_gym._kernels.jit import wait_for_compiler
from gas_gym.data.load import load_dataset
from gas_gym.encoders.spaces import default_direction_key
from gas_gym.envs.goals import is_steered
from gas_gym.envs.make import make_env
from gas_gym.errors import GASValueError
from gas_gym.reporting.evaluation import Evaluation, evaluate
from gas_gym.reporting.maps import Coordinates, Map
from gas_gym.reporting.replay import Decision, logged_tracks, played_tracks, replay
from gas_gym.utils.checks import need_extra, whole_number
from gas_gym.utils.files import PathLike, as_path, check_writable
from gas_gym.utils.progress import progress


def check_recording_file(out: PathLike) -> None:
    """Raise now if `out` could not be written later."""
    if as_path(out).suffix.lower() != ".rrd":
        raise GASValueError(f"Cannot write the recording {out}: its name must end in .rrd.")
    need_extra("view", "Writing a Rerun recording", "rerun")
    from gas_gym.reporting.timeline import new_stream

    new_stream()
    check_writable(out)


def view(
    agent: Any,
    env: str | gymnasium.Env[Any, Any] | None = None,
    out: PathLike = "view.rrd",
    *,
    data: Any = None,
    evaluation: Evaluation | None = None,
    episodes: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    coordinates: Coordinates = None,
    progress_bar: bool = False,
) -> Path:
    """Write a Rerun recording of the graph, route, subgoal, sensor, action and stalls.

    Give `env`, `data` or `evaluation`. It needs the `view` extra, and only writes the file.

    Args:
        agent: A `GASAgent` that has learned.
        env: An id or an env to play in. Beside `data` or `evaluation` it is not played, and only
            chooses the map's axes, as for `plot`.
        out: The .rrd file to write.
        data: A log: anything that `load_dataset` takes. Each episode's rows are replayed through
            the agent towards its last row, with the logged action beside the agent's.
        evaluation: What `evaluate` returned. The episodes whose trajectories it kept are replayed.
        episodes: How many for each of the env's tasks, by default one. Of a log or an evaluation,
            the first so many, by default all.
        seed: As for `evaluate`.
        max_steps: As for `evaluate`.
        coordinates: The map's axes, as for `plot`.
        progress_bar: Show progress on standard error.

    Returns:
        The file's path.
    """
    _check_request(agent, env, data, evaluation)
    episodes = None if episodes is None else whole_number("episodes", episodes, 1)
    out = as_path(out)
    for source in data if isinstance(data, list | tuple) else [data]:
        if isinstance(source, str | os.PathLike) and as_path(source).resolve() == out.resolve():
            raise GASValueError(f"That would overwrite the input {out}. Give another file name.")
    check_recording_file(out)
    from gas_gym.reporting.timeline import Timeline, new_stream, saved_to

    encoder = agent._model.encoder
    with ExitStack() as made:
        if isinstance(env, str):
            env = made.enter_context(make_env(env, goal_key=encoder.goal_key))
        if env is not None and is_steered(env, default_direction_key(encoder.shapes)):
            raise GASValueError("view needs the goal. Give the env without GASPlannerWrapper.")
        chart = Map(agent, coordinates, env)
        if data is not None:
            tracks = logged_tracks(agent, load_dataset(data), episodes)
        elif evaluation is not None:
            tracks = played_tracks(agent, evaluation.episodes)[:episodes]
        else:
            assert env is not None
            # One env at a time, so that the replay rounds as the episode did.
            options: dict[str, Any] = {"max_steps": max_steps, "progress_bar": progress_bar}
            played = evaluate(agent, env, episodes or 1, seed, keep_trajectories=True, **options)
            tracks = played_tracks(agent, played.episodes)

    wait_for_compiler()
    stream, rows = new_stream(), sum(len(track.actions) + 1 for track in tracks)
    with saved_to(stream, out), progress("Replaying", rows, show=progress_bar) as advance:
        timeline = Timeline(stream, agent, chart)
        for number, track in enumerate(tracks, start=1):
            timeline.add(number, track, _counted(replay(agent, track), advance))
        timeline.arrange()
    return out


def _check_request(agent: Any, env: Any, data: Any, evaluation: Any) -> None:
    if not hasattr(agent, "_check_env"):
        raise GASValueError(f"agent must be a GASAgent, not {type(agent).__name__}.")
    if not isinstance(env, str | gymnasium.Env | None):
        raise GASValueError(
            f"env must be an id or one Gymnasium env, not {type(env).__name__}. A log goes in "
            "data=, and what evaluate returns in evaluation=."
        )
    if not isinstance(evaluation, Evaluation | None):
        raise GASValueError("evaluation must be what evaluate returns.")
    if env is None and data is None and evaluation is None:
        raise GASValueError("There is nothing to view. Give env=, data= or evaluation=.")
    if data is not None and evaluation is not None:
        raise GASValueError("Give data= or evaluation=, not both.")
    played = evaluation.episodes if evaluation else ()
    if not all(each.success for each in played) and not any(each.trajectory for each in played):
        raise GASValueError(
            'The evaluation kept no episode. Evaluate with keep_trajectories="failed", or True.'
        )


def _counted(decisions: Iterator[Decision], advance: Callable[[int], Any]) -> Iterator[Decision]:
    for decision in decisions:
        yield decision
        advance(1)
