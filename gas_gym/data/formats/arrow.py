"""Parquet files and DataFrames, whose columns are read through Arrow."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data.formats.limits import Budget
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.lazy import Lazy
from gas_gym.errors import GASValueError
from gas_gym.utils.checks import need_extra

NO_VALUE = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"]
_TIME_OF_DAY = r"^\d\d:\d\d:\d\d(\.\d+)?$"


def is_frame(source: Any) -> bool:
    """Tell whether this is a table of pandas, Polars, Arrow or the like."""
    return hasattr(source, "__arrow_c_stream__") and hasattr(source, "columns")


def read_frame(frame: Any, options: Options) -> Rows:
    need_extra("tables", "Reading a DataFrame", "pyarrow")
    import pyarrow as pa

    if not hasattr(frame, "iloc"):
        table = pa.table(frame)
        return read_columns(table.column_names, table.column, options)

    # One at a time, since pandas' other columns may hold anything.
    levels = [name for name in frame.index.names if name is not None and name not in frame]
    series = [frame.index.get_level_values(name) for name in levels]
    series += [column for _, column in frame.items()]

    def column(index: int) -> Any:
        try:
            return pa.array(series[index], from_pandas=True)
        except pa.ArrowException:  # Mixed cells, or arrays of several axes.
            return series[index].tolist()

    return read_columns([str(each.name) for each in series], column, options)


def read_parquet(path: Path, options: Options, budget: Budget) -> Rows:
    need_extra("tables", "Reading Parquet", "pyarrow")
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path) as file:
        names = file.schema_arrow.names
        return read_columns(names, lambda index: read_column(file, names[index], budget), options)


def read_column(file: Any, name: str, budget: Budget) -> Any:
    """Return one column of an open Parquet file."""
    stored = file.metadata
    paths = [stored.schema.column(index).path for index in range(stored.num_columns)]
    own = [at for at, path in enumerate(paths) if path == name or path.startswith(f"{name}.list.")]
    for group in map(stored.row_group, range(stored.num_row_groups)):
        for chunk in map(group.column, own):
            budget.spend(name, (max(8 * chunk.num_values, chunk.total_uncompressed_size),))
    if not own:
        raise GASValueError(f"{name!r} holds records. Give each of their fields a column.")
    return file.read([name]).column(name)


def read_columns(
    names: Sequence[str], column: Callable[[int], Any], options: Options, decimal: str = "."
) -> Rows:
    """Read a log with a row for each step, from its columns' names and a way to get each."""

    def read(name: str) -> Any:
        if (count := names.count(name)) > 1:
            raise GASValueError(f"{count} columns are called {name!r}. Rename them.")
        values = column(names.index(name))
        return values if isinstance(values, list) else to_numpy(values, name, decimal)

    return read_table(Lazy(names, read), options, needs_ends=False)


def to_numpy(column: Any, name: str, decimal: str = ".") -> np.ndarray:
    """Return a column's values. Empty cells are NaN, NaT, None or, in whole numbers, masked."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, types = column.type, pa.types
    if isinstance(kind, pa.BaseExtensionType):
        column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        values = to_numpy(column.storage, name, decimal)
        if not isinstance(kind, pa.FixedShapeTensorType):
            return values
        axes = [0, *np.add(kind.permutation or range(len(kind.shape)), 1)]
        return values.reshape(len(column), *kind.shape).transpose(axes)
    if types.is_dictionary(kind):
        return to_numpy(column.cast(kind.value_type), name, decimal)
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return _from_text(column.cast(pa.large_string()), name, decimal)
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
        if len(lengths) != 1:
            raise GASValueError(f"The lists in {name!r} must have one length, not {lengths[:5]}.")
        values = to_numpy(pc.list_flatten(column), name)
        values = values.reshape(len(column) - column.null_count, *lengths, *values.shape[1:])
        if not column.null_count:
            return values
        whole = np.ma.masked_all((len(column), *values.shape[1:]), values.dtype)
        whole[np.asarray(column.is_valid())] = values
        return whole
    if types.is_time(kind):
        return np.asarray(column.cast(pa.time64("us")).cast(pa.int64())) / 1e6
    if types.is_null(kind) or types.is_decimal(kind):
        return np.asarray(column.cast(pa.float64()))
    if column.null_count and (types.is_integer(kind) or types.is_boolean(kind)):
        return np.ma.array(np.asarray(column.cast(pa.int64()).fill_null(0)), mask=column.is_null())
    return np.asarray(column)


def _from_text(column: Any, name: str, decimal: str) -> np.ndarray:
    """Return numbers if every cell is one, give or take spaces, and otherwise the text."""
    import pyarrow as pa
    import pyarrow.compute as pc

    # Labels repeat, so each distinct cell is looked at once.
    encoded = pc.dictionary_encode(column.fill_null(""))
    encoded = encoded.combine_chunks() if isinstance(encoded, pa.ChunkedArray) else encoded
    cells = pc.utf8_trim_whitespace(encoded.dictionary)
    cells = pc.if_else(pc.is_in(cells, pa.array(NO_VALUE, cells.type)), None, cells)
    if decimal != ".":
        # Beside decimal commas a point groups thousands, and must not pass for a decimal mark.
        marked = pc.replace_substring_regex(cells, "$", " (among decimal commas)")
        has_point = pc.match_substring_regex(cells, r"^[^.:]*\.[^.:]*$")  # A date has more.
        cells = pc.if_else(has_point, marked, pc.replace_substring(cells, decimal, "."))
    numbers = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    numbers = pc.replace_substring_regex(numbers, _TIME_OF_DAY, r"1970-01-01 \0")
    for kind in ("int64", "float64", "bool", pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        with suppress(pa.ArrowInvalid):
            return to_numpy(numbers.cast(kind).take(encoded.indices), name)
    return np.asarray(cells)[np.asarray(encoded.indices)]
