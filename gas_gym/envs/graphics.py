"""Finding an OpenGL library for MuJoCo, which draws the frames of OGBench's visual envs."""

import ctypes.util
import gc
import importlib
import os
import sys
import threading
from functools import cache

from gas_gym.errors import GASFileError


@cache
def start_graphics() -> None:
    """Make sure that MuJoCo can render, or raise. With no display, choose EGL or else OSMesa."""
    named = os.environ.get("MUJOCO_GL")
    headless = sys.platform == "linux" and not os.environ.get("DISPLAY")
    chosen = headless and not named
    backend = ("egl" if ctypes.util.find_library("EGL") else "osmesa") if chosen else named
    try:
        import mujoco

        # MuJoCo reads MUJOCO_GL only when it is first imported, which may have been long ago.
        contexts = sys.modules[mujoco.Renderer.__module__].gl_context
        if chosen:
            contexts.GLContext = importlib.import_module(f"mujoco.{backend}").GLContext
        mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8).close()
    except Exception as error:  # Each GL binding fails in its own way.
        raise GASFileError(
            f"MuJoCo cannot render with {backend or 'the display'} ({error}). Install EGL (Debian "
            "and Ubuntu: apt install libegl1 libgl1-mesa-dri) and leave MUJOCO_GL unset, or "
            "install OSMesa (apt install libosmesa6) and set MUJOCO_GL=osmesa."
        ) from error
    if chosen:
        os.environ["MUJOCO_GL"] = str(backend)  # for worker processes
    # Earlier than any atexit handler: dm_control's, whenever it was registered, shuts EGL down.
    threading._register_atexit(_close_all, mujoco.Renderer)  # type: ignore[attr-defined]


def _close_all(renderer: type) -> None:
    """OGBench never closes a renderer, and each that outlives EGL prints a traceback."""
    for each in gc.get_objects():
        if issubclass(type(each), renderer):
            each.close()
