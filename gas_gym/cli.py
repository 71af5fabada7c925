"""The `gas-gym` command. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import gas_gym
from gas_gym.config import GASConfig
from gas_gym.errors import GASError, GASValueError, GASWarning
from gas_gym.reporting import text
from gas_gym.utils.files import check_writable
from gas_gym.utils.text import plain

app = typer.Typer(
    help="Graph-Assisted Stitching: reach far goals from recorded trajectories.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

AgentFile = Annotated[Path, typer.Argument(help="A saved agent.")]
Seed = Annotated[int, typer.Option(min=0, help="Fixes the result.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Episodes = Annotated[int, typer.Option(min=1, help="Episodes for each task.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
EnvName = Annotated[str, typer.Option(help="An env id or an OGBench dataset's name.")]
AgentOut = Annotated[Path, typer.Option(help="The agent file to write.")]
Resume = Annotated[bool, typer.Option("--resume", help="Carry on from OUT.checkpoint.")]
LoadOptions = Annotated[
    list[str] | None,
    typer.Option("--load", metavar="KEY=VALUE", help="An option of load_dataset. May repeat."),
]
_FLAGS = "observation", "action", "episode", "time", "rate", "ignore", "angles"


def _columns(what: str) -> Any:
    return typer.Option(metavar="A,B", help=f"{what}, by names or patterns. May repeat.")


Observation = Annotated[list[str] | None, _columns("The columns or keys of the state")]
Action = Annotated[list[str] | None, _columns("The columns or keys of the action")]
Ignore = Annotated[list[str] | None, _columns("Columns of the state to leave out")]
Angles = Annotated[list[str] | None, _columns("Columns of the state that are angles")]
Episode = Annotated[str | None, typer.Option(help="The column that tells episodes apart.")]
Time = Annotated[str | None, typer.Option(help="The column that orders the rows.")]
Rate = Annotated[float | None, typer.Option(help="Steps a second, for a bag or with --time.")]


@app.command()
def demo(
    out: Annotated[Path, typer.Option(help="The folder for its files.")] = Path("gas-gym-demo"),
    maze: Annotated[str, typer.Option(help="medium, large or giant.")] = "giant",
    episodes: Episodes = 10,
    seed: Seed = 0,
    effort: Annotated[float, typer.Option(help="Trades time for quality.")] = 1.0,
) -> None:
    """Record scraps of a maze, learn to cross it, evaluate and draw. Nothing is downloaded."""
    config, name = GASConfig(effort=effort), f"pointmaze-{maze}-stitch-v0"
    data, saved, picture = out / f"{name}.npz", out / "maze.gas", out / "routes.png"
    gas_gym.record(name, data, seed=seed, validation=False, progress_bar=True)
    agent = gas_gym.GASAgent(data, config, seed=seed).learn(progress_bar=True)
    agent.save(saved)
    result = gas_gym.evaluate(agent, name, episodes, seed, progress_bar=True)
    gas_gym.plot(agent, name, picture)
    print(plain(f"Re-recorded data: {data}\nAgent: {saved}\nPicture: {picture}"))
    print(text.evaluation(result.summary()))


@app.command()
def record(
    name: Annotated[str, typer.Argument(help="Such as pointmaze-giant-stitch or scene-play.")],
    out: Annotated[Path, typer.Option(help="The .npz file to write.")],
    episodes: Annotated[int | None, typer.Option(min=1, help="Default: the recipe's.")] = None,
    seed: Seed = 0,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: all cores.")] = None,
) -> None:
    """Record a dataset in OGBench's format: one of OGBench's by its recipe, or the kitchen."""
    path = gas_gym.record(
        name, out, episodes=episodes, seed=seed, workers=workers, progress_bar=True
    )
    print(plain(f"Re-recorded {name} to {path}"))


@app.command()
def train(
    data: Annotated[list[str], typer.Argument(help="Files, bags, folders or datasets' names.")],
    out: AgentOut,
    env: Annotated[str | None, typer.Option(help="An env that gives the action space.")] = None,
    preset: Annotated[str | None, typer.Option(help="Such as paper/antmaze-giant-stitch.")] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A setting of GASConfig. May repeat."),
    ] = None,
    observation: Observation = None,
    action: Action = None,
    episode: Episode = None,
    time: Time = None,
    rate: Rate = None,
    ignore: Ignore = None,
    angles: Angles = None,
    load: LoadOptions = None,
    seed: Annotated[int | None, typer.Option(min=0, help="Default: a random one.")] = None,
    device: Device = "auto",
    resume: Resume = False,
) -> None:
    """Train an agent and save it. Checkpoints go to OUT.checkpoint until it is saved.

    Under torchrun, the processes share the episodes and each batch.
    """
    config = (GASConfig.preset(preset) if preset else GASConfig()).replace(**_pairs(settings))
    _check_output(out, *data)
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    options = _load_options(locals())

    from gas_gym.networks.distributed import joined

    def read() -> "gas_gym.Dataset":
        return _load(data[0] if len(data) == 1 else data, options)

    with joined(device, read) as (group, chosen):
        agent = gas_gym.GASAgent(read(), config, env=env, seed=seed, device=chosen)
        agent._join(group)
        with _resumable():
            agent.learn(progress_bar=True, checkpoint=checkpoint, resume=resume)
    if group.is_rank_zero:
        agent.save(out)
        checkpoint.unlink(missing_ok=True)
        print(plain(f"Saved {out}: {agent.planner}, seed {agent.seed}"))
    else:
        # Nothing is left to write, and Python's shutdown can abort beside gloo's threads.
        sys.stderr.flush()
        os._exit(0)


@app.command()
def practice(
    file: AgentFile,
    env: EnvName,
    steps: Annotated[int, typer.Option(min=1, help="The most steps to take in it.")],
    out: AgentOut,
    data: Annotated[str | None, typer.Option(help="The data that it learned from.")] = None,
    load: LoadOptions = None,
    device: Device = "auto",
    resume: Resume = False,
) -> None:
    """Improve an agent in its env. Checkpoints go to OUT.checkpoint until it is saved."""
    _check_output(out, file, *filter(None, [data]))
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    dataset = None if data is None else _load(data, _pairs(load))
    agent = gas_gym.GASAgent.load(file, device=device, dataset=dataset)
    with _resumable():
        agent.practice(env, steps, progress_bar=True, checkpoint=checkpoint, resume=resume)
    agent.save(out)
    checkpoint.unlink(missing_ok=True)
    print(plain(f"Saved {out}: {agent.planner}"))


@app.command("eval")
def evaluate(
    file: AgentFile,
    env: EnvName,
    episodes: Episodes = 50,
    seed: Seed = 0,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Default: the env's.")] = None,
    workers: Annotated[int, typer.Option(min=1, help="Processes; the result is the same.")] = 1,
    device: Device = "auto",
    as_json: AsJson = False,
    video: Annotated[
        Path | None, typer.Option(help="Film each task's first episode: .mp4 or .gif.")
    ] = None,
    failures: Annotated[
        Path | None, typer.Option(help="Write the failed episodes as a Rerun recording: .rrd.")
    ] = None,
) -> None:
    """Measure an agent's success rate, and its score in the kitchen."""
    if video:
        from gas_gym.reporting.video import check_video_file, write_video

        check_video_file(video)
        _check_output(video, file)
    if failures:
        from gas_gym.reporting.viewing import check_recording_file

        check_recording_file(failures)
        _check_output(failures, file)
    agent = gas_gym.GASAgent.load(file, device=device)
    result = gas_gym.evaluate(
        agent,
        env,
        episodes,
        seed,
        max_steps=max_steps,
        workers=workers,
        keep_trajectories="failed" if failures else False,
        progress_bar=True,
    )
    print(json.dumps(result.summary()) if as_json else text.evaluation(result.summary()))
    if video:
        firsts = [task.episodes[0] for task in result.tasks.values()]
        write_video(agent, env, firsts, video, max_steps=max_steps, progress_bar=True)
        typer.echo(plain(f"Filmed {video}"), err=True)
    if failures:
        gas_gym.view(agent, env, failures, evaluation=result, progress_bar=True)
        count = sum(not each.success for each in result.episodes)
        typer.echo(plain(f"Wrote {failures}, with {count} failed episode(s)"), err=True)


@app.command()
def inspect(
    file: Annotated[str, typer.Argument(help="A saved agent, or data as for train.")],
    observation: Observation = None,
    action: Action = None,
    episode: Episode = None,
    time: Time = None,
    rate: Rate = None,
    ignore: Ignore = None,
    angles: Angles = None,
    load: LoadOptions = None,
    as_json: AsJson = False,
    columns: Annotated[
        bool, typer.Option("--columns", help="For data, find each column's role. Takes seconds.")
    ] = False,
) -> None:
    """Show what an agent or a dataset holds, and how healthy it is, or a ROS bag's topics."""
    from gas_gym.data.ros.storage import find_bags
    from gas_gym.data.ros.survey import survey
    from gas_gym.saving.container import is_container

    if Path(file).suffix in (".gas", ".checkpoint") or is_container(file):
        summary = {"kind": "agent"} | gas_gym.GASAgent.load(file, device="cpu").summary()
    else:
        options = _load_options(locals())
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GASWarning)
            if not options and (bags := find_bags(file)):
                summary = survey(bags, file)
            else:
                data = _load(file, options)
                summary = {"kind": "dataset"} | data.summary()
                summary |= _outlook(data, columns)
        messages = (str(each.message) for each in caught if each.category is GASWarning)
        summary["warnings"] = list(dict.fromkeys(messages))
    show = text.bag if summary["kind"] == "bag" else text.contents
    print(json.dumps(summary) if as_json else show(summary))


@app.command()
def plot(
    file: AgentFile,
    out: Annotated[Path, typer.Option(help="The picture to write: .png, .pdf or .svg.")],
    env: Annotated[str | None, typer.Option(help="Also draw a route for each task.")] = None,
    seed: Seed = 0,
    coordinates: Annotated[
        str | None,
        typer.Option(metavar="X,Y", help="Two columns of the state, by number or name; or psi."),
    ] = None,
    things: Annotated[
        bool, typer.Option("--things", help="Draw the things that it sees in frames instead.")
    ] = False,
) -> None:
    """Draw an agent's graph, and its routes in an env."""
    _check_output(out, file)
    agent = gas_gym.GASAgent.load(file, device="cpu")
    if things:
        gas_gym.plot_things(agent, out=out)
    else:
        gas_gym.plot(agent, env, out, coordinates=_axes(coordinates), seed=seed)
    print(plain(f"Drew {out}"))


@app.command()
def view(
    file: AgentFile,
    env: Annotated[str | None, typer.Option(help="An env to play in.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(help="A log to replay, as for train. May repeat.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The .rrd file to write.")] = Path("view.rrd"),
    episodes: Annotated[
        int | None, typer.Option(min=1, help="Default: one for each task, or all of a log's.")
    ] = None,
    seed: Seed = 0,
    max_steps: Annotated[int | None, typer.Option(min=1, help="Default: the env's.")] = None,
    coordinates: Annotated[
        str | None, typer.Option(metavar="X,Y", help="The map's axes, as for plot.")
    ] = None,
    observation: Observation = None,
    action: Action = None,
    episode: Episode = None,
    time: Time = None,
    rate: Rate = None,
    ignore: Ignore = None,
    angles: Angles = None,
    load: LoadOptions = None,
    device: Device = "auto",
) -> None:
    """Write a Rerun recording of what an agent sees, plans and does, in an env or along a log."""
    options = _load_options(locals())
    if not (env or data):
        raise GASValueError("There is nothing to view. Give --env ID, or a log with --data FILE.")
    if options and not data:
        raise GASValueError(f"{next(iter(options))!r} is an option of a log. Give --data FILE too.")

    from gas_gym.reporting.viewing import check_recording_file

    _check_output(out, file, *data or ())
    check_recording_file(out)
    agent = gas_gym.GASAgent.load(file, device=device)
    log = _load(data[0] if len(data) == 1 else data, options) if data else None
    gas_gym.view(
        agent,
        env,
        out,
        data=log,
        episodes=episodes,
        seed=seed,
        max_steps=max_steps,
        coordinates=_axes(coordinates),
        progress_bar=True,
    )
    print(plain(f"Wrote {out}"))


@app.command()
def export(
    file: AgentFile, out: Annotated[Path, typer.Option(help="The folder for the files.")]
) -> None:
    """Write an agent as a Python package that needs no torch, with ONNX and GraphML files."""
    for path in gas_gym.GASAgent.load(file, device="cpu").export(out):
        print(plain(f"Wrote {path}"))


def _outlook(data: "gas_gym.Dataset", columns: bool) -> dict[str, Any]:
    """Return the kinds that training would pick, and with `columns` each column's role."""
    from gas_gym.resolve import outlook
    from gas_gym.training_data import TrainingData

    config = GASConfig() if columns else GASConfig(mend=False, dynamics_steps=0)
    try:
        agent = gas_gym.GASAgent(data, config, seed=0)
        assert agent._dataset is not None
        if columns:  # The roles are settled before ψ's first update.
            agent.learn_tdr(callback=lambda *_: agent._model.tdr is None)
        found = {"columns": agent.summary()["columns"]} if columns else {}
        return found | {"kinds": outlook(TrainingData(agent._model, agent._dataset, agent.device))}
    except GASValueError as error:
        warnings.warn(f"It cannot be learned from: {error}", GASWarning, stacklevel=1)
        return {}


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        typer.echo("Interrupted. Run the same command with --resume to carry on.", err=True)
        raise typer.Exit(130) from None


def _axes(coordinates: str | None) -> Any:
    if coordinates and "," in coordinates:
        return [_value(word.strip()) for word in coordinates.split(",")]
    return coordinates


def _check_output(out: Path, *inputs: str | Path) -> None:
    if out.resolve() in (Path(each).resolve() for each in inputs):
        raise GASValueError(f"That would overwrite the input {out}. Give another file name.")
    check_writable(out)


def _load_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `load_dataset` among a command's arguments."""
    options = _pairs(given["load"])
    for name in _FLAGS:
        if (value := given[name]) in (None, "", [], ()):
            continue
        if not isinstance(value, str | float):
            value = [word.strip() for item in value for word in item.split(",")]
        if name in ("ignore", "angles"):
            value = [int(word) if word.isdecimal() else word for word in value]
        options[name] = value
    return options


def _load(source: str | list[str], options: dict[str, Any]) -> "gas_gym.Dataset":
    try:
        return gas_gym.load_dataset(source, **options)
    except GASError as error:
        from gas_gym.data.options import Options

        names = dict.fromkeys(re.findall(r"(\w+)=", str(error)))
        flags = [
            f"{name}= is --{name}" if name in _FLAGS else f"{name}= is --load {name}=VALUE"
            for name in names
            if name in Options.__annotations__ and name not in options
        ]
        if not flags:
            raise
        raise GASValueError(f"{error}\nOn the command line, {', and '.join(flags)}.") from error


def _pairs(items: list[str] | None) -> dict[str, Any]:
    """Read KEY=VALUE items. A value is a number, true, false, none, a JSON list, or else text."""
    pairs = {}
    for item in items or []:
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            raise GASValueError(f"{item!r} is not of the form KEY=VALUE, such as horizon=8.")
        pairs[key.replace("-", "_")] = _value(value)
    return pairs


def _value(word: str) -> Any:
    def loosely(word: str) -> Any:
        return json.loads(word.lower().replace("none", "null"))

    for parse in (int, float, json.loads, loosely):
        try:
            return parse(word)
        except ValueError:
            continue
    return word


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {plain(message)}", file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    try:
        app(prog_name="gas-gym")
    except (GASError, OSError) as error:
        sys.exit(f"Error: {plain(error)}")
