"""LeRobot's folders, versions 2 and 3: Parquet tables, with each camera's frames in videos."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns
from gas_gym.data.formats.arrow import read_column, to_numpy
from gas_gym.data.formats.limits import Budget, parsing, read_json
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables import pictures
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.keys import ACTION_KEYS
from gas_gym.data.tables.lazy import Lazy
from gas_gym.errors import GASFileError, GASValueError
from gas_gym.utils.checks import need_extra

INFO = "meta/info.json"


def read_lerobot(folder: Path, options: Options, budget: Budget) -> Rows:
    need_extra("lerobot", "Reading a LeRobot folder", "pyarrow")
    options.refuse_to_join()
    stored = _Folder(folder, options, budget)
    depths = [] if options.observation else list(filter(stored.is_deep, stored.features))
    if depths:
        arrays.warn(
            f"Images hold 8 bits, so depth is set aside: {columns.listing(depths)}. To load its "
            "values as numbers, name it in observation=."
        )
    options = replace(
        options,
        observation=options.observation or ("observation.*",),
        action=options.action or tuple(key for key in ACTION_KEYS if key in stored.table)[:1],
        episode=options.episode or "episode_index",
        time=options.time or "frame_index",
    )
    table = Lazy([key for key in stored.table if key not in depths], stored.table.__getitem__)
    rows = read_table(table, replace(options, n_envs=1))
    n_rows, total = len(table["episode_index"]), stored.info.get("total_frames")
    if total not in (None, n_rows):
        arrays.warn(f"{folder} holds {n_rows:,} of the {total} frames that its {INFO} counts.")

    def names(wanted: Any, values: Any) -> columns.Names | None:
        """Return the names that the folder gives to these columns, if it names each one once."""
        keys = [key for each in wanted for key in columns.matching(each, list(table))]
        found = _flat([stored.features[key].get("names") for key in keys])
        is_flat = not isinstance(values, dict) and values.ndim < 3
        return tuple(found) if is_flat and len(set(found)) == len(found) == values[0].size else None

    own = names(options.observation, rows.observations) or rows.labels.column_names
    actions = names(options.action, rows.actions) or rows.labels.action_names
    return replace(rows, labels=columns.Labels(own, actions, period=rows.labels.period))


class _Folder:
    def __init__(self, folder: Path, options: Options, budget: Budget) -> None:
        self.folder, self.options, self.budget = folder, options, budget
        self.info = read_json(folder / INFO)
        self.version = version = str(self.info.get("codebase_version"))
        if not version.startswith(("v2.", "v3.")):
            raise GASValueError(f"LeRobot's {version!r} is not read. Convert it to v2.1 or v3.0.")
        self.features = self.info["features"]
        self.table = Lazy(self.features, self._read)

    def is_deep(self, name: str) -> bool:
        """Tell whether an entry is a camera whose one channel has more than 8 bits."""
        feature = self.features[name]
        is_grey = feature["dtype"] in ("video", "image") and 1 in feature["shape"]
        return is_grey and next(self._frames(name)).dtype != np.uint8

    def _from_files(self, part: str, read: Callable[[Any], Any]) -> Iterator[Any]:
        """Yield what `read` yields from each Parquet file."""
        import pyarrow.parquet

        paths = sorted((self.folder / part).rglob("*.parquet"))
        if not paths:
            raise GASFileError(f"{self.folder / part} has no Parquet files. Download them too.")
        for path in paths:
            with parsing(path, "a Parquet file"), pyarrow.parquet.ParquetFile(path) as file:
                yield from read(file)

    def _column(self, part: str, name: str) -> np.ndarray:
        import pyarrow as pa

        chunks = self._from_files(part, lambda file: read_column(file, name, self.budget).chunks)
        return to_numpy(pa.chunked_array(list(chunks)), name)

    def _read(self, name: str) -> np.ndarray:
        if self.features[name]["dtype"] not in ("video", "image"):
            return self._column("data", name)
        count, shape = len(self.table["episode_index"]), self.features[name]["shape"]
        frames = pictures.joined(self._frames(name), count, name, self.budget.spend)
        if frames.shape[1] * frames.shape[2] not in (shape[0] * shape[1], shape[-2] * shape[-1]):
            raise GASValueError(f"A frame of {name!r} is {frames.shape[1:]}, not {tuple(shape)}.")
        return frames

    def _frames(self, name: str) -> Iterator[np.ndarray]:
        """Yield a camera's frames, with three colours unless the folder declares one channel."""
        is_grey = 1 in self.features[name]["shape"]
        if self.features[name]["dtype"] == "video":
            return self._video_frames(name, is_grey)
        batches = self._from_files("data", lambda file: file.iter_batches(64, columns=[name]))
        files = (cell["bytes"] for batch in batches for cell in batch[name].to_pylist())
        return (np.atleast_3d(pictures.read_frame(file, name, rgb=not is_grey)) for file in files)

    def _video_frames(self, name: str, is_grey: bool) -> Iterator[np.ndarray]:
        need_extra("lerobot", f"Decoding {name!r}", "av")
        episodes, times = self.table["episode_index"], self.table["timestamp"].astype(np.float64)
        places = self._places(name, np.unique(episodes).tolist())
        rows = zip(episodes.tolist(), times.tolist(), strict=True)
        for path, own in itertools.groupby(rows, lambda row: places[row[0]][0]):
            wanted = [places[episode][1] + time for episode, time in own]
            with parsing(video := self._inside(path), "a video"):
                yield from _decode(video, wanted, self.info["fps"], is_grey)

    def _places(self, name: str, episodes: list[int]) -> dict[int, tuple[str, float]]:
        """Return each episode's video, and the second at which it starts there."""
        template = self.info["video_path"]
        if self.version.startswith("v2."):
            size = self.info["chunks_size"]
            return {
                at: (template.format(video_key=name, episode_chunk=at // size, episode_index=at), 0)
                for at in episodes
            }
        fields = [f"videos/{name}/{key}" for key in ("chunk_index", "file_index", "from_timestamp")]
        listed = [self._column("meta/episodes", key).tolist() for key in ("episode_index", *fields)]
        return {
            at: (template.format(video_key=name, chunk_index=chunk, file_index=file), start)
            for at, chunk, file, start in zip(*listed, strict=True)
        }

    def _inside(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise GASValueError(f"The video {name!r} is outside the folder, and is not followed.")
        if not (self.folder / name).is_file():
            advice = self.options.advice(observation="Or choose other entries with observation=.")
            raise GASFileError(f"The video {self.folder / name} is missing. Download it.{advice}")
        return self.folder / name


def _flat(names: Any) -> list[str]:
    """Return the names in nested lists and dicts. A dict may also give each name its index."""
    if isinstance(names, dict):
        is_indexed = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if is_indexed else list(names.values())
    if isinstance(names, list):
        return [name for each in names for name in _flat(each)]
    return [] if names is None else [str(names)]


def _decode(path: Path, times: list[float], fps: float, is_grey: bool) -> Iterator[np.ndarray]:
    """Yield the frame at each of these rising times."""
    import av

    # The format is fixed, since others are playlists that would open what they name.
    with path.open("rb") as file, av.open(file, "r", format="mp4") as video:
        frames = video.decode(video=0)
        for time in times:
            frame = next((each for each in frames if each.time > time - 0.5 / fps), None)
            if frame is None or frame.time > time + 0.5 / fps:
                raise GASValueError(f"{path.name} has no frame at {time:.3f} s. Copy it again.")
            bits = frame.format.components[0].bits
            form = "rgb24" if not is_grey else "gray" if bits <= 8 else f"gray{bits}le"
            yield np.atleast_3d(frame.to_ndarray(format=form))
