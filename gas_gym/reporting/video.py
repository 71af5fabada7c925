"""A video of episodes: the env's own picture beside the map, with the current subgoal drawn in."""

import itertools
import math
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageOps

from gas_gym.data.frames import frame_of
from gas_gym.envs.graphics import start_graphics
from gas_gym.envs.make import make_env
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.reporting.evaluation import Episode
from gas_gym.reporting.maps import Map
from gas_gym.reporting.rollout import Moment, play, route_tried
from gas_gym.utils.checks import need_extra
from gas_gym.utils.files import PathLike, atomic_write, check_writable
from gas_gym.utils.progress import progress

_SIDE = 384  # Of each panel, in pixels. H.264 wants multiples of 16.
_BAR = 32
_INSET = _SIDE // 4
_FPS = 20
_MAX_FRAMES = 200  # For each episode. Longer ones are sped up, since rendering is slow.
_HELD_FRAMES = _FPS // 2
_SUBGOAL_COLOUR = "darkorange"


def check_video_file(out: PathLike) -> None:
    """Raise now if `out` could not be written later."""
    suffix = Path(out).suffix.lower()
    if suffix not in (".mp4", ".gif"):
        raise GASValueError(f"Cannot write the video {out}: its name must end in .mp4 or .gif.")
    if suffix == ".mp4":
        need_extra("video", "Writing an .mp4, unlike a .gif,", "imageio_ffmpeg")
    check_writable(out)


def write_video(
    agent: Any,
    env_id: str,
    episodes: Sequence[Episode],
    out: PathLike,
    *,
    max_steps: int | None = None,
    progress_bar: bool = False,
) -> None:
    """Play evaluated episodes again from their seeds, and film them one after another."""
    check_video_file(out)
    with (
        closing(_Camera(env_id, agent._model.encoder.goal_key)) as camera,
        progress("Filming", len(episodes), show=progress_bar) as advance,
    ):
        chart = Map(agent, env=camera.env)

        def frames() -> Iterator[Image.Image]:
            for episode in episodes:
                yield from _film(agent, camera, chart, episode, max_steps)
                advance(1)

        (_write_gif if Path(out).suffix.lower() == ".gif" else _write_mp4)(frames(), out)


class _Camera:
    """An env, and its picture where it has one."""

    def __init__(self, env_id: str, goal_key: str) -> None:
        self.env = make_env(env_id, goal_key=goal_key)
        self._renders = "rgb_array" in self.env.metadata.get("render_modes", ())
        try:
            if self._renders and self.env.render_mode != "rgb_array":
                with closing(self.env):
                    self.env = make_env(env_id, goal_key=goal_key, render_mode="rgb_array")
            if self._renders:
                self.env.reset(seed=0)
                if type(getattr(self.env.unwrapped, "model", None)).__name__ == "MjModel":
                    start_graphics()
                Image.fromarray(np.asarray(self.env.render()))
        except Exception as error:  # Each renderer fails in its own way.
            self.env.close()
            self.env, self._renders = make_env(env_id, goal_key=goal_key), False
            warnings.warn(
                f"The video goes without the env's own picture, since it cannot render: {error}",
                GASWarning,
                stacklevel=2,
            )

    def shoot(self, moment: Moment) -> Any:
        return self.env.render() if self._renders else frame_of(moment.observation)

    def close(self) -> None:
        self.env.close()


class _MapPanel:
    """One episode's map. The graph is drawn once, and the moving parts over it."""

    def __init__(self, chart: Map, waypoints: list[Any], first: Moment) -> None:
        figure = Figure(figsize=(_SIDE / 64, _SIDE / 64), dpi=64, layout="constrained")
        self._chart, self._canvas, axes = chart, FigureCanvasAgg(figure), figure.add_subplot()
        chart.draw(axes)
        axes.plot(*chart.place(waypoints).T, "o", markersize=4, color="C0", label="plan")
        edged: dict[str, Any] = {"markeredgecolor": "black", "linestyle": ""}
        self._track: list[np.ndarray] = []
        start, goal = chart.place([first.observation]), chart.place_goal(first.goal, waypoints)
        self._moving = [
            *axes.plot(*start.T, color="C3", linewidth=2),
            *axes.plot(*goal.T, marker="*", ms=20, color="C2", label="goal", **edged),
            *axes.plot([], [], marker="D", ms=11, color=_SUBGOAL_COLOUR, label="subgoal", **edged),
            *axes.plot(*start.T, marker="o", ms=11, color="C3", label="agent", **edged),
        ]
        self._waypoints = waypoints
        figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=12)
        for line in self._moving:
            line.set_animated(True)
        self._canvas.draw()
        self._background = self._canvas.copy_from_bbox(figure.bbox)

    def draw(self, moment: Moment) -> Image.Image:
        here, subgoal = self._chart.place([moment.observation, moment.subgoal])
        self._track.append(here)
        goal = self._chart.place_goal(moment.goal, self._waypoints)
        self._canvas.restore_region(self._background)
        places = np.array(self._track), goal, subgoal[None], here[None]
        for line, points in zip(self._moving, places, strict=True):
            line.set_data(*points.T)
            self._canvas.figure.draw_artist(line)
        return Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")


def _film(
    agent: Any, camera: _Camera, chart: Map, episode: Episode, max_steps: int | None
) -> Iterator[Image.Image]:
    every = math.ceil(episode.length / _MAX_FRAMES)
    for moment in play(agent, camera.env, episode.task, episode.seed, max_steps):
        if moment.step == 0:
            panel = _MapPanel(chart, route_tried(agent.planner, moment), moment)
        if moment.step % every and not moment.outcome:
            continue
        panels = [panel.draw(moment)]
        if (scene := camera.shoot(moment)) is not None:
            panels.insert(0, _scene_panel(scene, frame_of(moment.subgoal)))
        frame = Image.new("RGB", (_SIDE * len(panels), _BAR + _SIDE), "white")
        for index, part in enumerate(panels):
            frame.paste(part, (index * _SIDE, _BAR))
        caption = f"Task {episode.task or 1}: {moment.outcome or f'step {moment.step}'}"
        ImageDraw.Draw(frame).text((8, 6), caption, "black", font_size=18)
        yield from [frame] * (_HELD_FRAMES if moment.outcome else 1)


def _scene_panel(scene: np.ndarray, subgoal: np.ndarray | None) -> Image.Image:
    def fitted(pixels: np.ndarray, side: int) -> Image.Image:
        image = Image.fromarray(pixels).convert("RGB")
        is_small = 2 * max(image.size) <= side
        method = Image.Resampling.NEAREST if is_small else Image.Resampling.BILINEAR
        return ImageOps.pad(image, (side, side), method, color="white")

    panel = fitted(scene, _SIDE)
    if subgoal is not None:
        inset = ImageOps.expand(fitted(subgoal, _INSET), (3, 3, 3, 18), _SUBGOAL_COLOUR)
        ImageDraw.Draw(inset).text((4, _INSET + 4), "subgoal", "black", font_size=13)
        panel.paste(inset, (_SIDE - inset.width, 0))
    return panel


def _write_gif(frames: Iterator[Image.Image], out: PathLike) -> None:
    # Every frame is held until the end, so each is first cut to a byte for each pixel.
    small = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    timing = {"duration": 1000 // _FPS, "loop": 0}
    with atomic_write(out) as file:
        next(small).save(file, "GIF", save_all=True, append_images=small, optimize=False, **timing)


def _write_mp4(frames: Iterator[Image.Image], out: PathLike) -> None:
    from imageio_ffmpeg import write_frames

    first = next(frames)
    # ffmpeg needs a file name with the right suffix, and seeks in the file.
    with atomic_write(out) as file, tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.mp4")
        with closing(write_frames(str(draft), first.size, fps=_FPS)) as writer:
            writer.send(None)
            for frame in itertools.chain([first], frames):
                writer.send(frame.tobytes())
        with draft.open("rb") as written:
            shutil.copyfileobj(written, file)
