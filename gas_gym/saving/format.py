"""The saved format: a model as a manifest and named arrays. `docs/format.md` describes it."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.graph.goal_index import Coverage, GoalIndex
from gas_gym.graph.graph import NodeGraph
from gas_gym.model import Check, Column, Forecast, Model
from gas_gym.networks.tdr import LinearTDR
from gas_gym.objects.successors import ARRAYS, Successors
from gas_gym.preprocessing.actions import MAX_CHOICES, ActionScale
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.images import ImageLayout, make_layout
from gas_gym.preprocessing.observations import StateLayout
from gas_gym.saving.container import Arrays, damaged, read_container, write_container
from gas_gym.saving.names import FIELDS, saved_name
from gas_gym.torch_layers.cnns import UserModule
from gas_gym.torch_layers.policy_kwargs import OtherNetworksError, PolicyKwargs
from gas_gym.utils.files import File
from gas_gym.utils.types import Indices

_NONE_GIVEN = PolicyKwargs()


class Progress(NamedTuple):
    """How far an unfinished stage has come."""

    stage: str
    done: int
    tensors: Mapping[str, Tensor]
    """Under their saved names."""

    @classmethod
    def of(cls, stage: str, done: int, state: Mapping[str, Tensor]) -> "Progress":
        return cls(stage, done, {saved_name(path): tensor for path, tensor in state.items()})

    def state(self, paths: Iterable[str]) -> dict[str, Tensor]:
        return {path: self.tensors[saved_name(path)] for path in paths}


def save_model(path: File, model: Model, progress: Progress | None = None) -> None:
    """Write an agent file. With `progress`, training can resume from it."""
    space = model.actions.space
    arrays: Arrays = {"actions.low": model.actions.low, "actions.high": model.actions.high}
    if isinstance(space, spaces.MultiBinary):
        arrays["actions.binary"] = np.array(space.n, np.int64)
    elif isinstance(space, spaces.MultiDiscrete):
        arrays["actions.counts"], arrays["actions.starts"] = space.nvec, space.start
    elif isinstance(space, spaces.Discrete):
        arrays["actions.choices"] = np.array([space.start, space.start + space.n - 1], space.dtype)
    else:
        arrays["actions.bounds"] = np.stack([space.low, space.high])
    for name, fields in FIELDS.items():
        if part := getattr(model, name):
            arrays |= {f"{name}.{field}": np.asarray(getattr(part, field)) for field in fields}
    if model.seen is not None:
        arrays["seen.states"] = model.seen
    layout = model.layout
    if isinstance(layout, ImageLayout) and layout.frame_states is not None:
        arrays["album.states"] = layout.frame_states
        arrays |= {f"album.{n}": layout.node_frames[key] for n, key in enumerate(layout.images)}
    tensors: dict[str, Tensor] = {}
    for name, network in (
        ("extractor", layout.extractor),
        ("tdr", model.tdr),
        ("successors", model.successors),
        ("actor", model.actor),
    ):
        if network is not None:
            tensors |= {saved_name(f"{name}.{path}"): t for path, t in _own_state(network).items()}
    if progress:
        tensors |= {f"progress.{name}": tensor for name, tensor in progress.tensors.items()}
    arrays |= {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    manifest = {
        "state": [[key, list(shape)] for key, shape in model.layout.shapes.items()],
        "goal_key": model.layout.goal_key,
        "images": layout.images,
        **(model.tdr.encoding if model.tdr else Encoding(0)).saved(),
        "names": layout.names,
        "origins": {key: origin.ravel().tolist() for key, origin in layout.origins.items()},
        "goal_origin": None if layout.goal_origin is None else layout.goal_origin.tolist(),
        "columns": [dataclasses.asdict(column) for column in model.columns],
        "rehearsed": model.rehearsed,
        "contacts": model.tdr.contacts if model.tdr else 0,
        "forecast": model.forecast and dataclasses.asdict(model.forecast),
        "requested": dataclasses.asdict(model.requested),
        "config": dataclasses.asdict(model.config),
        "policy_kwargs": model.policy_kwargs.saved(),
        "seed": model.seed,
        "fingerprint": model.fingerprint,
        "finished": model.finished,
        "updates": model.updates,
        "health": [dataclasses.asdict(check) for check in model.health],
        "progress": progress and {"stage": progress.stage, "done": progress.done},
    }
    write_container(path, manifest, arrays)


def load_model(path: File, policy_kwargs: PolicyKwargs = _NONE_GIVEN) -> Model:
    return load_checkpoint(path, policy_kwargs)[0]


def load_checkpoint(path: File, policy_kwargs: PolicyKwargs) -> tuple[Model, Progress | None]:
    """Read an agent file onto the CPU."""
    manifest, arrays = read_container(path)
    try:
        reader = _Reader(arrays)
        # Formats 1 and 2 have none.
        policy_kwargs = policy_kwargs.for_saved(manifest.get("policy_kwargs", _NONE_GIVEN.saved()))
        model, progress = _model(manifest, reader, policy_kwargs), manifest["progress"]
        if progress is None:
            return model, None
        tensors = {
            name: torch.from_numpy(reader.take(f"progress.{name}", dtype=None))
            for name in reader.names("progress")
        }
        return model, Progress(str(progress["stage"]), _count(progress["done"]), tensors)
    except OtherNetworksError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AssertionError,
        RuntimeError,
        ArithmeticError,
    ) as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from error


def _own_state(network: nn.Module) -> dict[str, Tensor]:
    """Return a network's tensors, less those of the ψ that an actor holds."""
    return {path: t for path, t in network.state_dict().items() if not path.startswith("tdr.")}


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


class _Reader:
    """Hands out a file's arrays, each checked against what the manifest implies."""

    def __init__(self, arrays: Arrays) -> None:
        self.arrays = arrays

    def names(self, part: str) -> list[str]:
        return [name.partition(".")[2] for name in self.arrays if name.startswith(f"{part}.")]

    def take(
        self, name: str, shape: tuple[int | None, ...] | None = None, dtype: Any = np.float32
    ) -> NDArray[Any]:
        array = self.arrays[name]
        fits = shape is None or (
            array.ndim == len(shape)
            and all(want in (None, have) for want, have in zip(shape, array.shape, strict=True))
        )
        if not (fits and (dtype is None or array.dtype == dtype) and np.isfinite(array).all()):
            raise ValueError(f"{name} has the wrong shape or type, or is not finite")
        return array

    def indices(self, name: str, shape: tuple[int | None, ...], limit: int) -> Indices:
        array = self.take(name, shape, np.int64)
        if ((array < 0) | (array >= limit)).any():
            raise ValueError(f"{name} holds an index that is out of range")
        return array

    def fill(self, network: nn.Module, name: str) -> None:
        """Give real tensors to a network that was built without any."""
        state, is_users = {}, any(isinstance(each, UserModule) for each in network.modules())
        for path, tensor in _own_state(network).items():
            saved, shape = saved_name(f"{name}.{path}"), tuple(tensor.shape)
            if is_users and np.shape(self.arrays.get(saved, ())) != shape:
                raise OtherNetworksError(
                    f"The file has no tensor {saved} of shape {shape}, so its features extractor "
                    "is another. Pass the class and the arguments that it was made with."
                )
            dtype = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            state[path] = torch.from_numpy(self.take(saved, shape, dtype))
        network.load_state_dict(state, assign=True, strict=False)


def _model(manifest: Mapping[str, Any], reader: _Reader, policy_kwargs: PolicyKwargs) -> Model:
    shapes = {str(key): tuple(map(_count, shape)) for key, shape in manifest["state"]}
    images = tuple(map(str, manifest.get("images", ())))  # format 1 has none
    config = GASConfig(**manifest["config"])
    model = Model(
        _labelled(make_layout(shapes, str(manifest["goal_key"]), images, config), manifest),
        _actions(reader),
        GASConfig(**manifest["requested"]),
        config,
        _count(manifest["seed"]),
        str(manifest["fingerprint"]),
        [str(stage) for stage in manifest["finished"]],
        _count(manifest["updates"]),
        [Check(**check) for check in manifest["health"]],
        policy_kwargs=policy_kwargs,
        rehearsed=bool(manifest.get("rehearsed")),
        columns=[Column(**column) for column in manifest.get("columns", ())],
    )
    if forecast := manifest.get("forecast"):
        failures = {
            str(cause): _count(count) for cause, count in dict(forecast["failures"]).items()
        }
        model.forecast = Forecast(_count(forecast["successes"]), failures)
        assert model.forecast.episodes
    if isinstance(model.layout, ImageLayout) and (model.finished or reader.names("eyes")):
        model.layout = _image_layout(model.layout, model, reader)
    if not (model.finished or reader.names("encoder")):
        return model
    size = model.layout.size
    encoding = _encoding(manifest, size, reader)
    # The meta device allocates nothing, so sizes in the manifest cost nothing until the file's
    # own arrays have matched them.
    with torch.device("meta"):
        if config.search:
            model.tdr = LinearTDR(encoding, config.latent_size - 1, _count(manifest["contacts"]))
        else:
            model.tdr = model.new_tdr(encoding, torch.Generator())
        if "policy" in model.finished or reader.names("actor"):
            model.actor = model.new_actor(config, torch.Generator())
    reader.fill(model.tdr, "tdr")
    model.tdr.requires_grad_("tdr" not in model.finished)
    if model.actor is not None:
        reader.fill(model.actor, "actor")
    if reader.names("seen"):  # format 1 has none
        model.seen = reader.take("seen.states", (None, size))
        if not len(model.seen):
            raise ValueError("the sample of states is empty")
    if "graph" in model.finished:
        _read_graph(model, model.tdr.size, reader)
        if isinstance(model.tdr, LinearTDR):
            model.successors = _successors(model.tdr, reader)
    return model


def _successors(tdr: LinearTDR, reader: _Reader) -> Successors:
    assert tdr.unit > 0 and -1 <= tdr.owners.min() <= tdr.owners.max() < tdr.size
    arrays = {name: torch.from_numpy(reader.take(f"successors.{name}")) for name in ARRAYS}
    with torch.device("meta"):
        successors = Successors(tdr, arrays, torch.Generator())
    reader.fill(successors, "successors")
    # Arrays whose shapes do not fit each other fail here.
    pose = successors.poses[:1]
    successors.requires_grad_(False)(pose, pose)
    return successors


def _labelled(layout: StateLayout, manifest: Mapping[str, Any]) -> StateLayout:
    """Add the names and the origins, which formats 1 and 2 lack."""
    names, goal = manifest.get("names"), manifest.get("goal_origin")
    if names and len(names) != layout.size:
        raise ValueError("the columns' names do not fit the state")
    origins = dict(manifest.get("origins", {})).items()
    return dataclasses.replace(
        layout,
        names=names and tuple(map(str, names)),
        origins={key: np.array(each, float).reshape(layout.shapes[key]) for key, each in origins},
        goal_origin=goal and np.array(goal, float).ravel(),
    )


def _encoding(manifest: Mapping[str, Any], size: int, reader: _Reader) -> Encoding:
    if size > len(reader.take("encoder.shift", (None,))):
        raise ValueError("the state is larger than ψ's input")
    return Encoding(
        size,
        [_count(start) for start in manifest["quaternions"]],
        [(_count(column), float(period)) for column, period in manifest.get("angles", ())],
        [(_count(at), list(map(float, values))) for at, values in manifest.get("categories", ())],
        [_count(column) for column in manifest.get("ignored", ())],
    )


def _image_layout(layout: ImageLayout, model: Model, reader: _Reader) -> ImageLayout:
    with torch.device("meta"):
        extractor = layout.new_extractor(model.config, model.policy_kwargs, torch.Generator())
    reader.fill(extractor, "extractor")
    layout = dataclasses.replace(layout, extractor=extractor.requires_grad_(False))
    if "graph" not in model.finished:
        return layout
    states = reader.take("album.states", (None, layout.size))
    frames = {
        key: reader.take(f"album.{index}", (max(len(states), 1), *layout.shapes[key]), np.uint8)
        for index, key in enumerate(layout.images)
    }
    return dataclasses.replace(layout, frame_states=states, node_frames=frames)


def _actions(reader: _Reader) -> ActionScale:
    space: spaces.Space[Any]
    if "binary" in reader.names("actions"):
        space = spaces.MultiBinary(reader.take("actions.binary", dtype=np.int64).tolist())
        size = math.prod(space.shape)
    elif "counts" in reader.names("actions"):
        counts, starts = reader.arrays["actions.counts"], reader.arrays["actions.starts"]
        space, size = spaces.MultiDiscrete(counts, counts.dtype, start=starts), counts.size
    elif "choices" in reader.names("actions"):
        choices = reader.arrays["actions.choices"]
        first, last = map(int, choices)
        if last - first >= MAX_CHOICES:
            raise ValueError(f"it declares more than {MAX_CHOICES} discrete actions")
        space, size = spaces.Discrete(last + 1 - first, start=first, dtype=choices.dtype.type), 1
    else:
        bounds = reader.arrays["actions.bounds"]
        space = spaces.Box(bounds[0, ...], bounds[1, ...], dtype=bounds.dtype.type)
        size = space.low.size
    return ActionScale.of(
        space, *(reader.take(f"actions.{end}", (size,)) for end in ("low", "high"))
    )


def _read_graph(model: Model, size: int, reader: _Reader) -> None:
    nodes, state_size = reader.take("graph.nodes", (None, size)), model.layout.size
    edges = reader.indices("graph.edges", (None, 2), len(nodes))
    weights = reader.take("graph.weights", (len(edges),))
    if (
        not (len(nodes) and model.config.horizon)
        or (np.diff(edges[:, 0]) < 0).any()
        or (weights <= 0).any()
    ):
        raise ValueError("the graph is empty, unsorted or has weights that are not positive")
    states = reader.take("graph.states", (len(nodes), state_size))
    support = reader.take("graph.support", (len(edges),), np.int64)
    model.graph = NodeGraph(nodes, states, edges, weights, support)
    if "pace" in reader.names("graph"):  # format 1 has none
        pace = float(reader.take("graph.pace", (), np.float64))
        if pace <= 0:
            raise ValueError("the graph's pace is not positive")
        model.graph = dataclasses.replace(model.graph, pace=pace)
    model.coverage = Coverage(
        reader.take("coverage.scale", (state_size,)),
        float(reader.take("coverage.reach", (), np.float64)),
    )
    if reader.names("goal_index"):
        goals = reader.take("goal_index.goals", (None, None))
        columns = reader.indices("goal_index.columns", (None,), state_size)
        if not goals.size or len(columns) not in (0, goals.shape[1]):
            raise ValueError("the index of goals is empty, or its columns do not fit")
        model.goal_index = GoalIndex(
            goals,
            reader.take("goal_index.states", (len(goals), state_size)),
            reader.take("goal_index.speeds", (len(goals),)),
            reader.indices("goal_index.anchors", (len(goals),), len(nodes)),
            columns,
            reader.take("goal_index.scale", goals.shape[1:]),
            float(reader.take("goal_index.reach", (), np.float64)),
        )
