"""The files of an export."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from gas_gym.encoders.spaces import default_direction_key
from gas_gym.errors import GASValueError
from gas_gym.export.freezing import frozen
from gas_gym.export.graphml import as_graphml
from gas_gym.export.sources import sources
from gas_gym.export.tracing import as_onnx
from gas_gym.model import Model
from gas_gym.networks.inference import eager_tdr
from gas_gym.networks.portable import Act, Psi, Traced, portable
from gas_gym.saving.format import load_model, save_model
from gas_gym.utils.checks import need_extra
from gas_gym.utils.files import PathLike, as_path, check_writable, write_together

_INSIDE = "_gas"
_INIT = b'''"""An agent that gas_gym has exported. It needs NumPy, SciPy and onnxruntime.

The code in _gas is gas_gym's, under the MIT licence.
"""

from ._gas.export.runtime import Agent, GASError, GASWarning, Goal, Transforms

__all__ = ["Agent", "GASError", "GASWarning", "Goal", "Transforms"]
'''


def export(model: Model, folder: PathLike) -> list[Path]:
    """Write the files, once all of them have been made."""
    if model.actor is None or model.graph is None:
        raise GASValueError("Exporting needs a graph and a policy. Call learn() first.")
    need_extra("export", "Exporting", "onnx", "onnxscript")
    folder = as_path(folder)
    for name in ("__init__.py", "graph.graphml", "psi.onnx", "actor.onnx"):
        check_writable(folder / name)
    if (
        first := folder / "__init__.py"
    ).exists() and f".{_INSIDE}.".encode() not in first.read_bytes():
        raise GASValueError(
            f"{folder} is already a Python package, and an export would replace its __init__.py. "
            "Export to a folder of its own."
        )
    # A saved agent is on the CPU, and its edits hold no code of the user's.
    save_model(saved := io.BytesIO(), model)
    model = load_model(io.BytesIO(saved.getvalue()), model.policy_kwargs)
    # Tracing would take a batch of 1 to be the only size.
    state = {
        key: np.zeros((2, *(space.shape or ())), space.dtype)
        for key, space in model.encoder.steered_spaces().items()
    }
    steered = state | {default_direction_key(state): np.ones((2, model.config.latent_size), "f")}
    files = {
        "__init__.py": _INIT,
        "graph.graphml": as_graphml(model),
        "psi.onnx": as_onnx(Traced(Psi(model), state, "embedding")),
        "actor.onnx": as_onnx(Traced(Act(model), steered, "action")),
    }
    data, modules = frozen(_parts(model, state))
    inside = data | sources(["gas_gym.export.runtime", *modules])
    contents = {folder / name: content for name, content in files.items()}
    contents |= {folder / _INSIDE / name: content for name, content in inside.items()}
    stale = [path for path in (folder / _INSIDE).rglob("*.*") if path not in contents]
    write_together(contents, stale)
    return [*(folder / name for name in files), folder / _INSIDE]


def _parts(model: Model, state: dict[str, np.ndarray]) -> SimpleNamespace:
    """Return all that `step` needs, with every network behind a `Bridge`."""
    assert model.actor is not None
    edits, model.edits, encoder = model.edits, (), model.encoder
    planner = model.planner()
    model.actor.tdr = portable(model.tdr)
    planner._router.tdr = eager_tdr(model.actor.tdr)
    # Planning once fills the graph's caches, which would otherwise delay the first action.
    graph = planner._graph
    graph.costs_to_goal(graph.options[1], np.zeros(len(graph.nodes)))
    _ = graph.arrays, graph.option_lengths
    rows = encoder.rows({key: torch.from_numpy(each) for key, each in state.items()})
    sizes = encoder.actor_rows(rows).shape[1], model.config.latent_size
    return SimpleNamespace(
        encoder=encoder.portable(),
        router=planner._router,
        steer=planner._rule,
        pilot=planner._pilot,
        edits=edits,
        play=model.controller.exported_player(model.actor, *sizes),
        restore=model.restore,
        seed=model.seed,
        period=model.period,
        topics=model.topics,
        action_names=model.action_names,
        notes=model.notes,
    )
