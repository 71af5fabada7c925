"""Progress bars, on standard error so that results can be piped."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from gas_gym.utils.text import plain


def is_watched() -> bool:
    """Return whether standard error is a terminal or a notebook's cell, and not a log."""
    return Console().is_jupyter or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def progress(label: str, total: int, *, show: bool, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield a function that advances a bar by a count, and may give it a new total."""
    if not show:
        yield lambda *_: None
        return
    name = TextColumn("{task.description}", markup=False)
    times = TimeElapsedColumn(), "spent,", TimeRemainingColumn(), "left"
    columns = name, BarColumn(20), MofNCompleteColumn(), *times
    # In a notebook rich would draw nothing without ipywidgets, but its terminal bar works there.
    console = Console(stderr=True, force_jupyter=False)
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(plain(label), total=total, completed=done)
        yield lambda count, total=None: bar.update(task, advance=count, total=total)
