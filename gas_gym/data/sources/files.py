"""Telling a file's or a folder's format, and reading it."""

import math
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import h5py

from gas_gym.data import arrays, columns
from gas_gym.data.formats import lerobot, zarr
from gas_gym.data.formats.arrow import read_parquet
from gas_gym.data.formats.csv import read_csv
from gas_gym.data.formats.hdf5 import read_hdf5
from gas_gym.data.formats.limits import Budget, bytes_in, parsing
from gas_gym.data.formats.npz import read_npz
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows, concatenate, naming
from gas_gym.errors import GASFileError, GASValueError

_SUFFIXES = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".pq": "parquet", ".npz": "npz"}
_SUFFIXES |= dict.fromkeys((".hdf5", ".h5", ".hdf"), "hdf5")
_READERS: dict[str, tuple[Callable[..., Rows], str]] = {
    "csv": (read_csv, "a CSV file"),
    "parquet": (read_parquet, "a Parquet file"),
    "npz": (read_npz, "an .npz file"),
    "hdf5": (read_hdf5, "an HDF5 file"),
    "zarr": (zarr.read_zarr, "a zarr store"),
    "lerobot": (lerobot.read_lerobot, "a LeRobot dataset"),
}
_AS_MAPPING = "Read it yourself, and pass its arrays as a mapping."
_PICKLE = "a pickle", "Pickle can run code. If you trust it, load it yourself and pass the object."
# What a file is and what to do about it, by a pattern for its suffix or for its first bytes.
_UNREAD = [
    (r"pkl|pickle|pt|pth|joblib", rb"\x80[\x02-\x05]", *_PICKLE),
    (r"xlsx?|xlsm|ods", rb"\xd0\xcf\x11\xe0", "a spreadsheet", 'Save it as "CSV UTF-8".'),
    (r"gz|tgz|bz2|xz|zst|7z|tar|zip", rb"\x1f\x8b", "an archive", "Unpack it first."),
    (r"tfrecords?(-.*)?", None, "a TFRecord", _AS_MAPPING),
    (r"jsonl?|ndjson", None, "JSON", "Parse it, and pass the mapping or the list of steps."),
    (r"npy", rb"\x93NUMPY", "a single NumPy array", _AS_MAPPING),
    (r"mat", rb"MATLAB", "a MATLAB file", _AS_MAPPING),
    (r"feather|arrow", rb"ARROW1", "an Arrow file", "Read it yourself, and pass the table."),
    (r"gas|checkpoint", None, "a saved agent", "Open it with GASAgent.load."),
    (None, rb"version https://git-lfs", "a Git LFS pointer", "Fetch the data: git lfs pull"),
]


def read_path(path: Path, options: Options, *, needs_ends: bool = True) -> Rows:
    with parsing(path, "a file or folder of data"):
        kind = _format_of(path, options)
        paths = [] if kind else _data_files(path)
    if kind is None:
        return concatenate(_read_files(paths, options))
    read, description = _READERS[kind]
    more = {"needs_ends": needs_ends} if kind in ("npz", "hdf5") else {}
    with naming(str(path)), parsing(path, description):
        return read(path, options, Budget(bytes_in(path), options.max_bytes), **more)


def _read_files(paths: list[Path], options: Options) -> Iterator[Rows]:
    budget = Budget(math.inf, options.max_bytes)
    for path in paths:
        # A table that is partitioned by its episodes keeps that column in its folders' names.
        is_partition = path.parent.name.startswith(f"{options.episode}=")
        own = replace(options, episode=None) if is_partition else options
        rows = read_path(path, own, needs_ends=False)
        for array in (rows.actions, *arrays.entries(rows.observations).values()):
            if not arrays.is_image(array):
                budget.spend(str(path), array.shape, array.dtype)
        yield rows


def has_data_files(folder: Path) -> bool:
    return any(path.suffix.lower() in _SUFFIXES for path in folder.glob("[!._]*"))


def _data_files(folder: Path) -> list[Path]:
    """Return the data files in a folder, or else in its subfolders, with run2 before run10."""
    for pattern in ("[!._]*", "[!._]*/[!._]*"):
        paths = [p for p in folder.glob(pattern) if p.suffix.lower() in _SUFFIXES and p.is_file()]
        kinds = sorted({_SUFFIXES[path.suffix.lower()] for path in paths})
        if len(kinds) > 1:
            raise GASValueError(
                f"{folder} has {' and '.join(kinds)} files, which may be copies of one another. "
                "Pass a list of those that you want."
            )
        if paths:
            return sorted(paths, key=columns.natural)
    others = columns.listing(sorted({path.suffix for path in folder.glob("[!._]*.*")}))
    raise GASFileError(
        f"{folder} is no Minari dataset, LeRobot folder or zarr store, and has no CSV, TSV, "
        "Parquet, .npz or HDF5 files and no ROS bags."
        + (others and f" Its {others} files are in formats that are not read.")
    )


def _format_of(path: Path, options: Options) -> str | None:
    """Go by the content where it has a signature, and then by the name. A plain folder has none."""
    if path.is_dir():
        is_zarr = any((path / name).exists() for name in zarr.MARKERS)
        return "lerobot" if (path / lerobot.INFO).exists() else "zarr" if is_zarr else None
    with path.open("rb") as file:
        start = file.read(32)
    suffix = path.suffix.lower()
    if start.startswith(b"PAR1"):
        return "parquet"
    if h5py.is_hdf5(path):
        return "hdf5"
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            members = [Path(name) for name in archive.namelist()]
        if any(member.name in zarr.MARKERS for member in members):
            return "zarr"
        if any(member.suffix == ".npy" for member in members):
            return "npz"
    for names, signature, what, advice in _UNREAD:
        is_named = names and re.fullmatch(names, suffix[1:])
        if is_named or (signature and re.match(signature, start)):
            raise GASFileError(f"{path} is {what}, a format that is not read. {advice}")
    if suffix in _SUFFIXES:
        return _SUFFIXES[suffix]
    if suffix in (".txt", ".log", ".dat") or (options.observation and b"\0" not in start):
        return "csv"
    known = "CSV, TSV, Parquet, .npz, HDF5, zarr and ROS bags"
    raise GASFileError(f"{path} is in a format that is not read. Those read are {known}.")
