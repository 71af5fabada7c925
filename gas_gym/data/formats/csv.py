"""CSV and TSV files, as programs and spreadsheets write them.

The dialect is found here, since no library's sniffer gets past both titles and decimal commas.
"""

import csv
import functools
import re
import statistics
from collections.abc import Sequence
from copy import copy
from itertools import islice
from pathlib import Path
from typing import Any

from gas_gym.data import columns
from gas_gym.data.formats.arrow import NO_VALUE, read_columns
from gas_gym.data.formats.limits import Budget
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.errors import GASValueError
from gas_gym.utils.checks import need_extra

_SEPARATORS = ",;\t| "
_HEADER_LINES = 100  # The header is looked for in this many lines,
_SAMPLE_LINES = 1000  # and the decimal mark in this many.
_MAX_LINE = 2**20
_WORD = re.compile(r"(?!(nan|inf|true|false|na)$)\W*[^\W\d]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?([\d.,]*\d[.,]?(e[-+]?\d+)?|nan|inf)", re.IGNORECASE)
_FRACTION = re.compile(r"[-+]?\d+[.,]\d+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def read_csv(path: Path, options: Options, budget: Budget) -> Rows:
    need_extra("tables", "Reading CSV", "pyarrow")
    copy(budget).spend("the text", (path.stat().st_size,))
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = list(islice(iter(lambda: file.readline(_MAX_LINE), ""), _SAMPLE_LINES))
    except UnicodeDecodeError as error:
        raise GASValueError('The text is not UTF-8. Save it again as "CSV UTF-8".') from error
    separator, n_lines, names = _find_header(lines, options)
    below = [[cell.strip() for cell in row] for row in _cells(lines[n_lines:], separator)]
    n_lines, decimal = n_lines + _are_units(*below[:2]), _decimal_mark(below)
    table = _read_rows(path, separator, lines[:n_lines], len(names), decimal)
    budget.spend("the cells", (table.nbytes,))
    return read_columns(names, table.column, options, decimal)


def _cells(lines: Sequence[str], separator: str) -> Any:
    """Return a reader of rows, without the "#" that savetxt puts before a header."""
    lines = [line.removeprefix("#") for line in lines]
    if separator == " ":
        lines = [" ".join(line.split()) for line in lines]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _find_header(lines: Sequence[str], options: Options) -> tuple[str, int, list[str]]:
    """Return the separator, the lines up to the header's last, and the columns' names.

    The header is the first row with the most of the user's names, then with as many cells as most
    rows have, and then with the most words.
    """
    wanted = [*(options.observation or ()), *(options.action or ()), options.episode, options.time]
    best, header = (0, False, False, 0), None
    for separator in _SEPARATORS:
        width = statistics.mode([*filter(None, map(len, _cells(lines, separator))), 0])
        for row in (reader := _cells(lines[:_HEADER_LINES], separator)):
            cells = [cell.strip() for cell in row]
            words = [cell for cell in cells if _WORD.match(cell)]
            named = sum(n in cells or bool(columns.matching(n, words)) for n in wanted if n)
            score = named, len(cells) == width, separator != " ", len(set(words))
            is_header = len(cells) > 1 and (named or len(set(words)) > 1)
            if is_header and (separator != " " or len(cells) == width) and score > best:
                best, header = score, (separator, reader.line_num, cells)
    if header is None:
        raise GASValueError(
            f"No header row is in the first {_HEADER_LINES} lines. Put the columns' names above "
            "them, and separate cells by commas, semicolons, tabs, bars or spaces."
        )
    return header


def _are_units(first: Sequence[str] = (), second: Sequence[str] = ()) -> bool:
    """Tell whether the first row has no number, and has a word where the second has a number."""
    words = {cell for cell, below in zip(first, second, strict=False) if _NUMBER.fullmatch(below)}
    return not any(map(_NUMBER.fullmatch, first)) and not words <= set(NO_VALUE)


def _decimal_mark(rows: list[list[str]]) -> str:
    cells = [cell for row in rows for cell in row]
    fractions = list(filter(_FRACTION.fullmatch, cells))
    commas = [cell for cell in fractions if "," in cell]
    # If 1,234 might be a thousand and more, its column stays text, which is refused by name.
    is_clear = 2 * len(commas) >= len(fractions) and not all(map(_THOUSANDS.fullmatch, commas))
    return "," if is_clear else "."


def _read_rows(path: Path, separator: str, above: Sequence[str], width: int, decimal: str) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc
    import pyarrow.csv as pv

    text = path.read_bytes()
    if separator == " ":  # Arrow takes no runs of spaces.
        text = b"\n".join(b" ".join(line.split()) for line in text.splitlines())
    # Allowing for line breaks in cells slows the read, and only a quoted cell has any.
    quoted = text.find(b'"', sum(map(len, above))) >= 0
    uneven = []

    def judge(row: Any) -> str:
        if row.text.strip(f'{separator} \t"')[:1] in ("", "#"):
            return "skip"
        uneven.append(row)
        return "error"

    try:
        table = pv.read_csv(
            pa.BufferReader(text),
            pv.ReadOptions(skip_rows=len(above), column_names=[*map(str, range(width))]),
            pv.ParseOptions(
                delimiter=separator, newlines_in_values=quoted, invalid_row_handler=judge
            ),
            pv.ConvertOptions(null_values=[""], strings_can_be_null=True, decimal_point=decimal),
        )
    except pa.ArrowInvalid as error:
        if not uneven:
            raise GASValueError(f"The rows below the header cannot be read: {error}.") from error
        raise GASValueError(
            f"The line {uneven[0].text[:80]!r} has {uneven[0].actual_columns} cell(s), but the "
            f"header has {width}. Remove notes and cut-off lines, and give every row all its cells."
        ) from error
    if not all(column.null_count for column in table.columns):
        return table
    is_filled = functools.reduce(pc.or_, (column.is_valid() for column in table.columns))
    return table.filter(is_filled)
