"""Importing an exported package, and holding it to the agent that it came from."""

import importlib.util
import itertools
import sys
from types import SimpleNamespace

import numpy as np
import pytest

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

_NUMBERS = itertools.count()


def imported(folder):
    spec = importlib.util.spec_from_file_location(f"robot{next(_NUMBERS)}", folder / "__init__.py")
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    # xdist imports a warning's class in its main process, which has no such package.
    for name in [name for name in sys.modules if name.startswith(f"{spec.name}.")]:
        getattr(sys.modules[name], "GASWarning", SimpleNamespace()).__module__ = "gas_gym.errors"
    return package


def exported(agent, folder, *, traced=True):
    """Return the package's agent. Tracing takes seconds, so what that does not run is left out.

    Unless `traced`, the networks stay in torch too, and only the code around them is the package's.
    """
    bridges = []

    def keep(bridge):
        bridges.append(bridge)
        return bytes([len(bridges) - 1])

    def session(path, *_):
        bridge = bridges[path.read_bytes()[0]]

        def run(_, feed):
            assert [each.shape[1:] for each in feed.values()] == list(bridge.shapes)
            return [bridge(*feed.values())]

        inputs = [SimpleNamespace(name=at) for at in range(len(bridge.shapes))]
        return SimpleNamespace(get_inputs=lambda: inputs, run=run)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gas_gym.export.folder.as_onnx", lambda _: b"")
        if not traced:
            patch.setattr("gas_gym.export.freezing.bridge_as_onnx", keep)
            patch.setattr(onnxruntime, "InferenceSession", session)
        agent.export(folder)
        return imported(folder).Agent()


def gaps(agent, package, env, steps=1000, *, goal=None, own_goal=None, seed=0):
    """Let the package drive. Returns how far each action is from `predict`'s, and the last info."""
    seen, states, found = env.reset(seed=seed)[0], [None, None], []
    for step in range(steps):
        expected, states[0] = agent.predict(seen, states[0], step == 0, True, goal=goal)
        own = goal if own_goal is None else own_goal
        action, states[1] = package.predict(seen, states[1], step == 0, True, goal=own)
        assert (action.dtype, action.shape) == (expected.dtype, expected.shape)
        found.append(np.abs(action.astype(float) - expected).max())
        seen, _, *ends, info = env.step(action)
        if any(ends):
            break
    return np.array(found), info


def assert_alike(agent, package, pairs):
    """Compare the first actions for some (observation, goal) pairs."""
    expected, found = (
        np.array([each.predict(seen, None, True, True, goal=goal)[0] for seen, goal in pairs])
        for each in (agent, package)
    )
    assert found.dtype == expected.dtype and len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
