"""Drawing nearly the same frames as OGBench's visual envs in a fraction of the time.

In software, most of a frame's time goes to a shadow map of 4096 x 4096 texels, and most of the rest
to triangles that are smaller than a pixel. `docs/recording.md` has the profile.
"""

from typing import Any

import mujoco
import numpy as np
from ogbench.locomaze.ant import AntEnv
from ogbench.manipspace.envs.manipspace_env import ManipSpaceEnv
from OpenGL import GL

_ANT_SHADOW_TEXELS = 160
_ARM_SHADOW_TEXELS = 1024
# In metres. A pixel is several times as wide.
_MESH_CELL = 0.003
_SLICES, _STACKS = 12, 6
# In metres. The floor is lit corner by corner, so much wider tiles change its shading.
_ANT_FLOOR_TILE, _ARM_FLOOR_TILE = 1.0, 0.05
# The ant's camera sees no wall whose centre is further than this along either axis.
_SIGHT = 8.0
_HIDDEN_GROUP = 5
# A capsule's top, bottom and tube, by their places among MuJoCo's built-in display lists. Each is
# two rings, and a ring is a radius, a height and the upward part of its normal.
_CAPSULE = {1: ((0, 1, 1), (1, 0, 0)), 2: ((1, 0, 0), (0, -1, -1)), 4: ((1, 1, 0), (1, -1, 0))}


def quicken(env: Any, *, always: bool = False) -> None:
    """Speed up an unwrapped visual env. Unless `always`, leave one that a GPU draws as it is."""
    is_ant = isinstance(env, AntEnv)
    if not (is_ant or isinstance(env, ManipSpaceEnv)):
        return
    if not (always or _in_software()):
        return
    if is_ant:
        env.custom_renderer.close()
        env.custom_renderer = _AntRenderer(env.model, env.height, env.width)
    else:
        start = env._initialize_renderer

        def start_with_less_detail() -> None:
            _lower_quality(env.model, _ARM_SHADOW_TEXELS, _ARM_FLOOR_TILE)
            _coarsen_meshes(env.model)
            start()

        env._initialize_renderer = start_with_less_detail
        # Reading the observation space draws a frame, so there may be a renderer already.
        if env._renderer is not None:
            env._renderer.close()
            env._renderer = None


def _lower_quality(model: Any, shadow_texels: int, floor_tile: float) -> None:
    quality = model.vis.quality
    quality.shadowsize, quality.numslices, quality.numstacks = shadow_texels, _SLICES, _STACKS
    model.geom_size[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value, 2] = floor_tile


def _coarsen_meshes(model: Any) -> None:
    """Merge the corners that share a cell, and drop the faces that collapse.

    Contacts use a mesh's vertices and its hull, which stay as they are.
    """
    for mesh in range(model.nmesh):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        cells = np.floor(vertices / _MESH_CELL).astype(np.int64)
        _, firsts, groups = np.unique(cells, axis=0, return_index=True, return_inverse=True)
        start = model.mesh_faceadr[mesh]
        faces = model.mesh_face[start:][: model.mesh_facenum[mesh]]
        faces[:] = firsts[groups.ravel()][faces]
        kept = np.flatnonzero((faces != np.roll(faces, 1, axis=1)).all(axis=1))
        for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            table[start:][: len(kept)] = table[start + kept]
        model.mesh_facenum[mesh] = len(kept)


def _coarsen_capsules(context: Any) -> None:
    """Draw each part as one band of faces. MuJoCo stacks as many along a tube as round a ball."""
    for part, rings in _CAPSULE.items():
        GL.glNewList(context.baseBuiltin + part, GL.GL_COMPILE)
        GL.glBegin(GL.GL_QUAD_STRIP)
        for turn in np.exp(2j * np.pi * np.linspace(0, 1, _SLICES + 1)):
            for radius, height, upward in rings:
                GL.glNormal3f(radius * turn.real, radius * turn.imag, upward)
                GL.glVertex3f(radius * turn.real, radius * turn.imag, height)
        GL.glEnd()
        GL.glEndList()


def _in_software() -> bool:
    with mujoco.Renderer(mujoco.MjModel.from_xml_string("<mujoco/>"), 8, 8):
        return any(name in GL.glGetString(GL.GL_RENDERER) for name in (b"llvmpipe", b"softpipe"))


class _AntRenderer(mujoco.Renderer):
    """Casts shadows around the ant alone, in texels of the usual size.

    The light shines straight down, so nothing else has a shadow that can be seen.
    """

    def __init__(self, model: Any, height: int, width: int) -> None:
        quality, frame = model.vis.quality, model.vis.global_
        # MuJoCo leaves a border of one texel.
        self._texel = 2 * model.stat.extent * model.vis.map.shadowclip / (quality.shadowsize - 2)
        model.vis.map.shadowclip *= (_ANT_SHADOW_TEXELS - 2) / (quality.shadowsize - 2)
        _lower_quality(model, _ANT_SHADOW_TEXELS, _ANT_FLOOR_TILE)
        frame.offheight, frame.offwidth = height, width
        super().__init__(model, height, width)
        _coarsen_capsules(self._mjr_context)
        self.scene.flags[mujoco.mjtRndFlag.mjRND_SKYBOX] = False
        self._walls = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_BOX.value)

    def update_scene(self, data: Any, *args: Any, **kwargs: Any) -> None:
        centre = data.subtree_com[1, :2]
        far = np.abs(self.model.geom_pos[self._walls, :2] - centre).max(axis=1) > _SIGHT
        self.model.geom_group[self._walls] = _HIDDEN_GROUP * far
        super().update_scene(data, *args, **kwargs)
        light = self.scene.lights[self.scene.nlight - 1]
        light.pos[:2] = np.round(centre / self._texel) * self._texel
