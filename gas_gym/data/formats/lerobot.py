"""LeRobot's folders, versions 2 and 3: Parquet tables, with each camera's frames in videos."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data import arrays, columns, mapped
from gas_gym.data.formats.arrow import read_column, to_numpy
from gas_gym.data.formats.limits import Budget, bytes_in, parsing, read_json
from gas_gym.data.options import Options
from gas_gym.data.rows import Rows
from gas_gym.data.tables.episodes import read_table
from gas_gym.data.tables.lazy import Lazy
from gas_gym.errors import GASFileError, GASValueError, GASWarning
from gas_gym.utils.extras import need_extra

INFO = "meta/info.json"


def read_lerobot(folder: Path, options: Options) -> Rows:
    need_extra("lerobot", "Reading a LeRobot folder", "pyarrow")
    with parsing(folder, "a LeRobot dataset"):
        stored = _Folder(folder, options.max_bytes)
        options = replace(
            options,
            observation=options.observation or "observation.*",
            action=options.action or "action",
            episode=options.episode or "episode_index",
            time=options.time or "frame_index",
            n_envs=1,
        )
        rows = read_table(stored.table, options)
        names = (
            stored.names(options.observation, rows.observations) or rows.labels.column_names,
            stored.names(options.action, rows.actions) or rows.labels.action_names,
        )
        n_rows, total = len(stored.table["episode_index"]), stored.info.get("total_frames")
        if total not in (None, n_rows):
            warnings.warn(
                f"{folder} holds {n_rows:,} frames, but its {INFO} counts {total}. If you want "
                "them all, download or copy it again.",
                GASWarning,
                stacklevel=2,
            )
        return replace(rows, labels=columns.Labels(*names))


class _Folder:
    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self.info = read_json(folder / INFO)
        self.version = str(self.info.get("codebase_version"))
        if not self.version.startswith(("v2.", "v3.")):
            raise GASValueError(
                f"LeRobot's format {self.version!r} is not read. Convert it to v2.1 or v3.0."
            )
        self.features = self.info["features"]
        self.budget = Budget(bytes_in(folder), max_bytes)
        self.table = Lazy(self.features, self._read)

    def names(self, wanted: Any, values: arrays.Observations) -> columns.Names | None:
        """Return the names that the folder gives to these columns, if it names each one once."""
        names: list[Any] = []
        for key in (key for each in wanted for key in columns.matching(each, list(self.features))):
            own = self.features[key].get("names") or []
            names += itertools.chain(*own.values()) if isinstance(own, dict) else own
        if isinstance(values, dict) or values.ndim > 2:
            return None
        return tuple(map(str, names)) if len(set(names)) == len(names) == values[0].size else None

    def _files(self, part: str) -> Iterator[Any]:
        import pyarrow.parquet

        paths = sorted((self.folder / part).rglob("*.parquet"))
        if not paths:
            raise GASFileError(f"{self.folder / part} has no Parquet files. Download them too.")
        for path in paths:
            with pyarrow.parquet.ParquetFile(path) as file:
                yield file

    def _column(self, part: str, name: str) -> np.ndarray:
        import pyarrow as pa

        pieces = [read_column(file, name, self.budget) for file in self._files(part)]
        return to_numpy(pa.chunked_array([c for piece in pieces for c in piece.chunks]), name)

    def _read(self, name: str) -> np.ndarray:
        kind = self.features[name]["dtype"]
        if kind not in ("video", "image"):
            return self._column("data", name)
        shape = (len(self.table["episode_index"]), *self.features[name]["shape"])
        self.budget.spend(name, shape, np.dtype("uint8"))

        def checked(frame: np.ndarray) -> np.ndarray:
            if frame.size != math.prod(shape[1:]):
                raise GASValueError(f"A frame of {name!r} is {frame.shape}, not {shape[1:]}.")
            return frame[None]

        frames = self._video_frames(name) if kind == "video" else self._image_frames(name)
        return mapped.gather(map(checked, frames), shape)

    def _image_frames(self, name: str) -> Iterator[np.ndarray]:
        from PIL import Image

        for file in self._files("data"):
            for batch in file.iter_batches(64, columns=[name]):
                for cell in batch[name].to_pylist():
                    with Image.open(io.BytesIO(cell["bytes"]), formats=["PNG", "JPEG"]) as image:
                        yield np.asarray(image.convert("RGB"))

    def _video_frames(self, name: str) -> Iterator[np.ndarray]:
        need_extra("lerobot", f"Decoding {name!r} (which observation= can leave out)", "av")
        episodes, times = self.table["episode_index"], self.table["timestamp"].astype(np.float64)
        places = self._places(name, np.unique(episodes).tolist())
        rows = zip(episodes.tolist(), times.tolist(), strict=True)
        for path, own in itertools.groupby(rows, lambda row: places[row[0]][0]):
            wanted = [places[episode][1] + time for episode, time in own]
            yield from _decode(self._inside(path), wanted, self.info["fps"])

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
            raise GASFileError(
                f"The video {self.folder / name} is missing. Download it too, or leave the camera "
                'out with observation="observation.state".'
            )
        return self.folder / name


def _decode(path: Path, times: list[float], fps: float) -> Iterator[np.ndarray]:
    """Yield the frame at each of these rising times."""
    import av

    # The format is fixed, since others are playlists that would open what they name.
    with path.open("rb") as file, av.open(file, "r", format="mp4") as video:
        frames = video.decode(video=0)
        for time in times:
            frame = next((each for each in frames if each.time > time - 0.5 / fps), None)
            if frame is None or frame.time > time + 0.5 / fps:
                raise GASValueError(f"{path.name} has no frame at {time:.3f} s. Copy it again.")
            yield frame.to_ndarray(format="rgb24")
