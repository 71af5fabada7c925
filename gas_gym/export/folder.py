"""The files of an export."""

from pathlib import Path

import numpy as np

from gas_gym.errors import GASValueError
from gas_gym.export.graphml import as_graphml
from gas_gym.export.tracing import as_onnx
from gas_gym.model import Model
from gas_gym.networks.portable import Psi, Traced
from gas_gym.utils.checks import need_extra
from gas_gym.utils.files import PathLike, as_path, check_writable, write_together

_OPTIONAL: tuple[str, ...] = (
    "chunk.onnx",
    "events.onnx",
    "features.onnx",
    "goal.onnx",
    "locate.onnx",
)
_OPTIONAL += "action.onnx", "embed.onnx", "state.onnx", "manoeuvres.npz", "manoeuvres.py"


def export(model: Model, folder: PathLike) -> list[Path]:
    """Write the files, once all of them have been made."""
    if model.actor is None or model.graph is None:
        raise GASValueError("Exporting needs a graph and a policy. Call learn() first.")
    need_extra("export", "Exporting", "onnx", "onnxscript")
    # Tracing would take a batch of 1 to be the only size.
    state = {
        key: np.zeros((2, *(space.shape or ())), space.dtype)
        for key, space in model.encoder.steered_spaces().items()
    }
    direction = np.ones((2, model.config.latent_size), np.float32)
    own, settings = model.routes.exports(model)
    networks = {"psi.onnx": Traced(Psi(model), state, "embedding")}
    networks |= (
        model.encoder.exports(state) | model.controller.exports(model, state, direction) | own
    )
    folder, files = as_path(folder), model.controller.files(model)
    paths = [folder / name for name in ("graph.graphml", *networks, *files)]
    for path in paths:
        check_writable(path)
    contents = [as_graphml(model, settings), *map(as_onnx, networks.values()), *files.values()]
    # Only beside an earlier export's graph is a file of one of these names known to be ours.
    stale = [
        folder / name for name in _OPTIONAL if paths[0].exists() and folder / name not in paths
    ]
    write_together(dict(zip(paths, contents, strict=True)), stale)
    return paths
