"""The files of an export."""

from pathlib import Path

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.export.graphml import as_graphml
from gas_gym.export.matching import Match
from gas_gym.export.networks import Act, Psi
from gas_gym.export.tracing import as_onnx
from gas_gym.model import Model
from gas_gym.preprocessing.spaces import default_direction_key
from gas_gym.utils.extras import need_extra
from gas_gym.utils.files import PathLike, as_path, atomic_write, check_writable


def export(model: Model, folder: PathLike) -> list[Path]:
    """Write the files, once all of them have been made."""
    if model.actor is None or model.graph is None:
        raise GASValueError("Exporting needs a graph and a policy. Call learn() first.")
    need_extra("export", "Exporting", "onnx", "onnxscript")
    folder = as_path(folder)
    names = ["graph.graphml", "psi.onnx", "actor.onnx", *["goal.onnx"] * bool(model.goal_index)]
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
    if model.goal_index:
        match = Match(model)
        goal = model.goal_index.goals[0] if match.image is None else state[match.image][0]
        goal = goal if match.origin is None else goal + match.origin
        contents.append(as_onnx(match, {"goal": goal}, "embeddings", batched=False))
    for path, content in zip(paths, contents, strict=True):
        with atomic_write(path) as file:
            file.write(content)
    return paths
