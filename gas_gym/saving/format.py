"""The saved format: a model as a manifest and named arrays. `docs/format.md` describes it."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.config import GASConfig
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.past import History
from gas_gym.errors import GASValueError
from gas_gym.model import PRACTICE, Check, Column, Model
from gas_gym.networks.policy_kwargs import OtherNetworksError, PolicyKwargs
from gas_gym.preprocessing.actions import MAX_CHOICES, ActionScale
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.outputs import Targets
from gas_gym.resolve import kinds_of, new_encoder, with_history
from gas_gym.saving.container import (
    MALFORMED,
    MAX_NESTING,
    Arrays,
    check_nesting,
    damaged,
    read_container,
    write_container,
)
from gas_gym.saving.forecast import read_forecast, saved_forecast
from gas_gym.saving.graph import graph_arrays, read_edits, read_graph, saved_edit
from gas_gym.saving.reader import Reader, own_state, saved_name
from gas_gym.utils.files import File
from gas_gym.utils.tolerance import Tolerance

_NONE_GIVEN = PolicyKwargs()
_count = Reader.count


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


def as_notes(notes: Any) -> dict[str, Any]:
    """Return a copy of the user's notes, or raise if a file could not keep them as they are."""
    with suppress(TypeError, ValueError, RecursionError):
        copy = json.loads(json.dumps(notes, allow_nan=False))
        check_nesting(copy, MAX_NESTING - 2)
        if isinstance(copy, dict) and copy == notes:
            return copy
    raise GASValueError(
        "notes must be a dict of text, finite numbers, lists and such dicts, with text as its keys "
        f"and at most {MAX_NESTING - 2} levels."
    )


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
    arrays |= graph_arrays(model)
    edits = [saved_edit(model, each, f"edits.{n}", arrays) for n, each in enumerate(model.edits)]
    if model.seen is not None:
        arrays["seen.states"] = model.seen
    if model.seen_steps is not None:
        arrays["seen.steps"] = model.seen_steps
    if model.targets:
        arrays |= {f"targets.{name}": array for name, array in model.targets._asdict().items()}
    arrays |= model.controller.saved(model)
    if model.correction is not None:
        arrays["actuators.output"] = model.correction
    encoder, tensors = model.encoder, dict[str, Tensor]()
    networks = encoder.extractor, model.tdr, model.route_network, model.actor
    for name, network in zip(("extractor", "tdr", "successors", "actor"), networks, strict=True):
        if network is not None:
            tensors |= {saved_name(f"{name}.{path}"): t for path, t in own_state(network).items()}
    if progress:
        tensors |= {f"progress.{name}": tensor for name, tensor in progress.tensors.items()}
    arrays |= {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    manifest = {
        "state": [[key, list(shape)] for key, shape in model.encoder.shapes.items()],
        "goal_key": model.encoder.goal_key,
        "images": encoder.images,
        **encoder.saved(arrays),
        "reasons": dict(sorted(model.reasons.items())),
        **(model.tdr.encoding if model.tdr else Encoding(0)).saved(),
        "names": encoder.names,
        "blanked": encoder.ignored,
        "action_names": model.action_names,
        "period": model.period,
        "topics": model.topics,
        "notes": as_notes(model.notes),
        "marks": model.marks,
        "parts": model.parts,
        "origins": {key: origin.ravel().tolist() for key, origin in encoder.origins.items()},
        "goal_origin": None if encoder.goal_origin is None else encoder.goal_origin.tolist(),
        "columns": [dataclasses.asdict(column) for column in model.columns],
        "tolerance": model.tolerance and model.tolerance.saved(),
        "edits": edits,
        "practice_steps": model.practice_steps,
        "cost_weight": model.cost_weight,
        "contacts": model.tdr.contacts if model.tdr else 0,
        "forecast": model.forecast and saved_forecast(model.forecast, arrays),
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
        reader = Reader(arrays)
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
    except MALFORMED as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from error


def _model(manifest: Mapping[str, Any], reader: Reader, policy_kwargs: PolicyKwargs) -> Model:
    config = GASConfig(**manifest["config"])
    model = Model(
        new_encoder(_entries(manifest), config, policy_kwargs),
        _actions(reader),
        GASConfig(**manifest["requested"]),
        config,
        _count(manifest["seed"]),
        str(manifest["fingerprint"]),
        *kinds_of(config),
        [str(stage) for stage in manifest["finished"]],
        _count(manifest["updates"]),
        [Check(**check) for check in manifest["health"]],
        policy_kwargs=policy_kwargs,
        practice_steps=_count(manifest.get("practice_steps", 0)),
        tolerance=manifest.get("tolerance") and Tolerance.restored(manifest["tolerance"]),
        columns=[Column(**column) for column in manifest.get("columns", ())],
        action_names=tuple(map(str, manifest.get("action_names") or ())) or None,
        reasons={str(slot): str(why) for slot, why in dict(manifest.get("reasons", {})).items()},
        period=manifest.get("period") and float(manifest["period"]),
        topics=manifest.get("topics") and dict(manifest["topics"]),
        notes=dict(manifest.get("notes", {})),
        marks=dict(manifest.get("marks", {})),
        parts=list(map(str, manifest.get("parts", ()))),
    )
    if "parts" not in manifest and any(check.name == "familiar" for check in model.health):
        model.parts = [model.fingerprint, PRACTICE if model.practice_steps else "added"]
    if forecast := manifest.get("forecast"):
        model.forecast = read_forecast(forecast, reader)
    model.encoder = model.encoder.restored(model, manifest, reader)
    if reader.names("history"):
        sizes = model.encoder.size, len(model.actions.low) * (config.history or 0)
        history = History.read(reader, *sizes)
        model.encoder = with_history(model, history, bool(manifest["own_goals"]))
    if reader.names("targets"):
        model.targets = _targets(reader, model.actions.size, model.encoder.size)
    if not (model.finished or reader.names("encoder")):
        return model
    size = model.encoder.size
    encoding = _encoding(manifest, size, reader)
    # The meta device allocates nothing, so sizes in the manifest cost nothing until the file's
    # own arrays have matched them.
    with torch.device("meta"):
        model.tdr = model.routes.blank_tdr(model, encoding, _count(manifest.get("contacts", 0)))
        if "policy" in model.finished or reader.names("actor"):
            model.actor = model.controller.blank_actor(model, config, torch.Generator())
    reader.fill(model.tdr, "tdr")
    model.tdr.requires_grad_("tdr" not in model.finished)
    if model.actor is not None:
        reader.fill(model.actor, "actor")
    for name in reader.names("actuators"):
        model.correction = reader.take(f"actuators.{name}", (2, model.actions.size))
        if name == "correction":  # Format 4 has it in the actor's last layer too.
            assert model.actor is not None
            factor, offset = torch.from_numpy(model.correction)
            model.actor.network.weights[-1].data.div_(factor)
            model.actor.network.biases[-1].data.div_(factor).add_(offset)
    if reader.names("seen"):  # format 1 has none
        model.seen = reader.take("seen.states", (None, size))
        if not len(model.seen):
            raise ValueError("the sample of states is empty")
        if "steps" in reader.names("seen"):
            model.seen_steps = reader.take("seen.steps", (None, size))[: len(model.seen)]
    if "graph" in model.finished:
        read_graph(model, model.tdr.size, reader)
        read_edits(model, manifest, reader)
        model.routes.restore(model, reader)
        model.controller.restore(model, reader)
    return model


def _entries(manifest: Mapping[str, Any]) -> Encoder:
    """Format 1 has no images, and formats 1 and 2 have no names or origins."""
    shapes = {str(key): tuple(map(_count, shape)) for key, shape in manifest["state"]}
    images = tuple(map(str, manifest.get("images", ())))
    encoder = Encoder(shapes, str(manifest["goal_key"]), images)
    names, goal = manifest.get("names"), manifest.get("goal_origin")
    if names and len(names) != encoder.size:
        raise ValueError("the columns' names do not fit the state")
    origins, ignored = dict(manifest.get("origins", {})).items(), manifest.get("blanked", ())
    if max(map(_count, ignored), default=-1) >= encoder.size:
        raise ValueError("an ignored column is not in the state")
    return dataclasses.replace(
        encoder,
        names=names and tuple(map(str, names)),
        ignored=tuple(ignored),
        origins={key: np.array(each, float).reshape(encoder.shapes[key]) for key, each in origins},
        goal_origin=goal and np.array(goal, float).ravel(),
    )


def _encoding(manifest: Mapping[str, Any], size: int, reader: Reader) -> Encoding:
    if size > len(reader.take("encoder.shift", (None,))):
        raise ValueError("the state is larger than ψ's input")
    return Encoding(
        size,
        [_count(start) for start in manifest["quaternions"]],
        [(_count(column), float(period)) for column, period in manifest.get("angles", ())],
        [(_count(at), list(map(float, values))) for at, values in manifest.get("categories", ())],
        [_count(column) for column in manifest.get("ignored", ())],
    )


def _actions(reader: Reader) -> ActionScale:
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
    low, high = (reader.take(f"actions.{end}", (size,)) for end in ("low", "high"))
    return ActionScale.of(space, low, high)


def _targets(reader: Reader, count: int, size: int) -> Targets:
    sines = reader.take("targets.sines", (count,), np.int64)
    numbers = [reader.take(f"targets.{name}", (count,)) for name in Targets._fields[2:]]
    if sines.max() >= size or numbers[-1].min() <= 0:
        raise ValueError("a target's column is not in the state, or its width is not positive")
    return Targets(reader.indices("targets.columns", (count,), size), sines, *numbers)
