"""The files of an export."""

from pathlib import Path

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.export.graphml import as_graphml
from gas_gym.export.matching import Match
from gas_gym.export.networks import Act, Chunk, Events, Psi
from gas_gym.export.tracing import as_onnx
from gas_gym.model import Model
from gas_gym.networks.chunks import ChunkActor
from gas_gym.preprocessing.spaces import default_direction_key
from gas_gym.utils.extras import need_extra
from gas_gym.utils.files import PathLike, as_path, check_writable, write_together


def export(model: Model, folder: PathLike) -> list[Path]:
    """Write the files, once all of them have been made."""
    if model.actor is None or model.graph is None:
        raise GASValueError("Exporting needs a graph and a policy. Call learn() first.")
    need_extra("export", "Exporting", "onnx", "onnxscript")
    if model.edits and model.successors:
        raise GASValueError(
            "The exported search cannot hold the planner's edits, so its routes would pass through "
            "what is avoided. Undo them (planner.edits lists them) to export without them."
        )
    folder = as_path(folder)
    chunks, matches = isinstance(model.actor, ChunkActor), model.goal_index and not model.successors
    extras = {"chunk.onnx": chunks, "events.onnx": model.successors, "goal.onnx": matches}
    names = ["graph.graphml", "psi.onnx", "actor.onnx", *filter(extras.get, extras)]
    paths = [folder / name for name in names]
    for path in paths:
        check_writable(path)

    # Tracing would take a batch of 1 to be the only size.
    state = {
        key: np.zeros((2, *(space.shape or ())), space.dtype)
        for key, space in model.layout.steered_spaces().items()
    }
    direction = np.ones((2, model.config.latent_size), np.float32)
    contents = [
        as_graphml(model),
        as_onnx(Psi(model), state, "embedding"),
        as_onnx(Act(model), state | {default_direction_key(state): direction}, "action"),
    ]
    if chunks:
        prefix = "_" * max(map(len, state)) if any(key.startswith("last_") for key in state) else ""
        both = state | {f"{prefix}last_{key}": value for key, value in state.items()}
        contents.append(
            as_onnx(Chunk(model), both | {default_direction_key(both): direction}, "actions")
        )
    if model.successors:
        rows = dict.fromkeys(
            ["state", "start", "goal"], np.zeros((2, model.layout.size), np.float32)
        )
        contents.append(as_onnx(Events(model.successors), rows, "successors"))
    elif model.goal_index:
        match = Match(model)
        goal = model.goal_index.goals[0] if match.image is None else state[match.image][0]
        goal = goal if match.origin is None else goal + match.origin
        contents.append(as_onnx(match, {"goal": goal}, "embeddings", batched=False))
    # Only beside an earlier export's graph is a file of one of these names known to be ours.
    stale = [folder / name for name in extras if paths[0].exists() and name not in names]
    write_together(dict(zip(paths, contents, strict=True)), stale)
    return paths
