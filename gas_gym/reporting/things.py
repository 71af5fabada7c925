"""A picture of what the encoder of things sees in some frames."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gas_gym.encoders.things.clips import shrunk
from gas_gym.encoders.things.columns import LOOSE, TURNING
from gas_gym.errors import GASValueError
from gas_gym.reporting.plots import Picture, picture_format, write_picture
from gas_gym.utils.files import PathLike
from gas_gym.utils.types import Floats

_ROWS, _COLUMNS = 3, 4


def plot_things(agent: Any, observations: Any = None, out: PathLike | None = None) -> Figure:
    """Draw on some frames where the agent sees each thing, and each slider's and switch's value.

    Each frame is read on its own, as a goal is. A dotted ring shows how unsure a place is.

    Args:
        agent: A `GASAgent` whose state is things.
        observations: A frame or a batch of them, of which 12 are drawn. By default they are frames
            of the data that the agent has kept.
        out: A .png, .pdf or .svg file to write.
    """
    encoder = getattr(getattr(agent, "_model", None), "encoder", None)
    if encoder is None or not (agent.config.things and agent._model.graph):
        raise GASValueError(
            "plot_things needs an agent that has learned, and found things in its images. "
            "agent.summary()['kinds'] says which encoder it has."
        )
    kind = out and picture_format(out)
    given = encoder.album.entries if observations is None else observations
    images = given[encoder.camera] if isinstance(given, dict) else given
    frames = encoder.form.read(images, "observation")[0]
    chosen = np.linspace(0, len(frames) - 1, min(len(frames), _ROWS * _COLUMNS)).astype(int)
    frames, readings = shrunk(torch.tensor(frames[chosen])), encoder.extractor.look(frames[chosen])
    rows, columns = -(-len(frames) // _COLUMNS), min(len(frames), _COLUMNS)
    figure = Picture(figsize=(max(3 * columns, 6), 0.5 + 3 * rows), layout="constrained")
    for at, (frame, reading) in enumerate(zip(frames, readings, strict=True)):
        axes = figure.add_subplot(rows, columns, at + 1)
        axes.imshow(frame.numpy(), interpolation="nearest")
        axes.set(xticks=[], yticks=[], autoscale_on=False)
        _mark(axes, encoder, reading)
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=6, frameon=False)
    if out and kind:
        write_picture(figure, out, kind)
    return figure


def _mark(axes: Axes, encoder: Any, reading: Floats) -> None:
    layout, anchors = encoder.layout, encoder.extractor.anchors.tolist()
    values, margins = reading[: 2 * len(layout.owners)].reshape(2, -1)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 40))
    for at, (name, kind) in enumerate(zip(layout.things, layout.kinds, strict=True)):
        own, colour, is_loose = values[layout.owners == at], f"C{at}", kind in (LOOSE, TURNING)
        x, y = own[:2] if is_loose else anchors[at]
        style: dict[str, Any] = {"color": colour, "markeredgecolor": "white", "label": name}
        axes.plot(x, y, "o" if is_loose else "s", **style)
        if is_loose:
            ring = circle * margins[layout.owners == at][:2].max()
            axes.plot(x + ring.real, y + ring.imag, ":", color=colour)
        else:
            box = {"facecolor": "white", "edgecolor": colour, "pad": 1}
            axes.annotate(
                f"{abs(own[0]):.1f}", (x, y), (5, 5), textcoords="offset points", size=7, bbox=box
            )
        if kind == TURNING:
            axes.plot([x, x + 10 * own[2]], [y, y + 10 * own[3]], color=colour)
