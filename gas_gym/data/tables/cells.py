"""A column's cells as numbers: plain ones, dates and times."""

import re
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from gas_gym.data import arrays
from gas_gym.errors import GASValueError
from gas_gym.utils.checks import need_extra


def is_number(cell: Any) -> bool:
    with suppress(TypeError, ValueError):
        return float(cell) is not None
    return False


def as_numbers(values: Any, name: str) -> Any:
    """Return an array of numbers, with dates and durations in seconds."""
    if arrays.is_text(values):
        cells = np.ravel(values).tolist()
        row = next((at for at, cell in enumerate(cells) if cell and not is_number(cell)), 0)
        raise GASValueError(
            f"{name!r} must hold numbers, but has the text {str(cells[row])[:40]!r} at row {row}. "
            "Write plain numbers, with one kind of decimal mark and no units or thousands "
            "separators, and times as 2024-01-31 12:00:00.5. Remove notes, totals and repeated "
            "headers."
        )
    if isinstance(values, np.ndarray) and values.dtype.kind in "mM":
        values = np.divide(values - np.zeros((), values.dtype), np.timedelta64(1, "s"))
    return arrays.as_declared(values, name)


def as_column(values: Any, name: str, option: str) -> np.ndarray:
    """Return the column of `episode=` or `time=`."""
    if option == "episode" and arrays.is_text(values):
        marks = np.atleast_1d(np.ma.filled(values, ""))
    else:
        marks = as_numbers(_dates(values, name) if arrays.is_text(values) else values, name)
    return marks[:, 0] if marks.shape[1:] == (1,) else marks


def is_in_seconds(values: Any, name: str) -> bool:
    """Tell whether the column of `time=` has a known unit: as dates have, or by its name."""
    is_dated = arrays.is_text(values) or getattr(getattr(values, "dtype", 0), "kind", "f") in "mM"
    return is_dated or bool(re.search(r"([\W_]s|(^|[\W_])sec(ond)?s?)\W*$", name, re.IGNORECASE))


def _dates(values: Any, name: str) -> Any:
    """Return text as dates if pandas reads all of it in exactly one way, or else as it is."""
    need_extra("tables", "Reading dates", "pandas")
    import pandas as pd  # type: ignore[import-untyped]

    cells, readings = pd.Series(np.ravel(np.ma.filled(values, "")), dtype=object), []
    written = cells[cells.notna() & (cells != "")].astype(str).tolist()
    with warnings.catch_warnings(action="ignore"):  # It warns of each order that does not fit.
        # From both ends, since "May" does not tell whether months are cut short.
        guess, ends = pd.tseries.api.guess_datetime_format, written[:1] + written[-1:]
        forms = {guess(cell, dayfirst=first) for cell in ends for first in (False, True)}
    for form in forms:
        # Nobody writes the year, then the day, then the month.
        if form and "%d" in form and not re.match("%Y.?%d", form):
            with suppress(ValueError, TypeError):
                readings.append(pd.to_datetime(cells, format=form, utc=True).dt.tz_localize(None))
    if not all(readings[0].equals(other) for other in readings[1:]):
        raise GASValueError(
            f"{name!r} has dates such as {written[0]!r}, where the day or the month may come "
            "first. Write them as 2024-01-31."
        )
    return readings[0].to_numpy() if readings else values
