"""Images stay uint8, and large ones stay on disk all the way into the Dataset."""

import io
import resource
import shutil
import tracemalloc
import zipfile
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

from gas_gym import GASAgent, GASConfig, collect, load_dataset
from gas_gym.data.arrays import is_image
from gas_gym.data.dataset import Dataset
from gas_gym.errors import GASFileError, GASValueError, GASWarning

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

ROWS, LENGTH = 1200, 100


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Makes a few MB count as large, and gives the folder that they are unpacked into."""
    monkeypatch.setattr("gas_gym.data.mapped.LARGE_BYTES", 2**19)
    monkeypatch.setattr("gas_gym.data.mapped.BLOCK_BYTES", 2**17)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def frames(n_rows=ROWS, shape=(64, 64, 3)):
    images = np.zeros((n_rows, *shape), np.uint8)
    images.reshape(n_rows, -1)[np.arange(n_rows), np.arange(n_rows)] = 200
    return images


def table_of(observations, n_rows=ROWS):
    ends = np.arange(1, n_rows + 1) % LENGTH == 0
    return {"observations": observations, "actions": np.ones((n_rows, 1)), "timeouts": ends}


def on_disk(array, path):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def npz(table, folder, save=np.savez, name="data.npz"):
    save(folder / name, **table)
    return folder / name


def hdf5(table, folder, **layout):
    with h5py.File(folder / "data.hdf5", "w", userblock_size=512) as file:
        for key, array in table.items():
            file.create_dataset(key, data=array, **(layout if key == "observations" else {}))
    return folder / "data.hdf5"


def minari_id(table, folder):
    load_dataset(table).save_minari("frames-v0")
    return "frames-v0"


def halves(table, folder):
    parts = [{key: np.split(array, 2)[half] for key, array in table.items()} for half in (0, 1)]
    return [npz(parts[0], folder), npz(parts[1], folder, np.savez_compressed, "more.npz")]


def transitions(table, folder):
    inner = np.flatnonzero(~table["timeouts"])
    images = table["observations"]
    pairs = {"observations": images[inner], "next_observations": images[inner + 1]}
    return npz(pairs | {"actions": table["actions"][inner]}, folder)


def with_one_row_episodes(table, folder):
    padded = {key: np.insert(array, [0, LENGTH], 1, axis=0) for key, array in table.items()}
    return npz(padded, folder)


def with_goals(table, folder):
    images = table.pop("observations")
    keys = ("observation", "achieved_goal", "desired_goal")
    return npz(table | {f"observations/{key}": images for key in keys}, folder)


def channels_moved(table, folder):
    first = on_disk(table["observations"].transpose(0, 3, 1, 2).copy(), folder / "own.npy")
    return table | {"observations": first.transpose(0, 2, 3, 1)}


FORMS = {
    "stored": npz,
    "compressed": lambda table, folder: npz(table, folder, np.savez_compressed),
    "hdf5": hdf5,
    "hdf5 chunks": lambda table, folder: hdf5(table, folder, chunks=(7, 64, 32, 3)),
    "open hdf5": lambda table, folder: h5py.File(hdf5(table, folder)),
    "minari": minari_id,
    "two files": halves,
    "transitions": transitions,
    "one-row episodes": with_one_row_episodes,
    "goals": with_goals,
    "strided": channels_moved,
}


@pytest.mark.parametrize("form", FORMS)
def test_large_images_are_never_held_whole(tmp_path, scratch, form):
    expected = load_dataset(table_of(frames()))
    source = FORMS[form](table_of(frames()), tmp_path)
    tracemalloc.start()
    try:
        with pytest.warns(GASWarning, match="^2 row") if "one-row" in form else nullcontext():
            data = load_dataset(source, max_bytes=2**21)
        summary = data.summary()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data == expected
    assert summary["observations"] == {"shape": [64, 64, 3], "dtype": "uint8", "min": 0, "max": 200}
    assert isinstance(data.observations, np.memmap)
    assert not data.observations.flags.writeable
    assert peak < data.observations.nbytes / 2
    assert not list(scratch.iterdir())


def test_plain_files_and_own_maps_need_no_other_room(tmp_path, scratch):
    scratch.rmdir()
    table = table_of(frames())
    own = table | {"observations": on_disk(frames(), tmp_path / "own.npy")}
    sources = {"data.npz": npz(table, tmp_path), "data.hdf5": hdf5(table, tmp_path), "own.npy": own}
    for name, source in sources.items():
        assert Path(load_dataset(source).observations.filename).name == name


def test_a_mapped_dataset_can_be_saved_over_its_own_file(tmp_path):
    data = load_dataset(npz(table_of(frames()), tmp_path))
    data.save(tmp_path / "data.npz")
    assert load_dataset(tmp_path / "data.npz") == data == load_dataset(table_of(frames()))


@pytest.mark.parametrize("n_rows", [ROWS, 100], ids=["same size", "shorter"])
@pytest.mark.parametrize("form", ["stored", "hdf5", "own", "batch"])
def test_a_mapped_file_that_is_rewritten(tmp_path, form, n_rows):
    def write(table):
        if form == "own":
            return table | {"observations": on_disk(table["observations"], tmp_path / "own.npy")}
        if form == "batch":
            return npz({k: v.reshape(-1, LENGTH, *v.shape[1:]) for k, v in table.items()}, tmp_path)
        return FORMS[form](table, tmp_path)

    data = load_dataset(write(table_of(frames())), n_envs=1)
    held, part, copied = data.observations, data.observations[-5:], data.observations[[-1]]
    write(table_of(255 - frames(n_rows), n_rows))
    for read in (
        lambda: np.asarray(data.observations),
        lambda: data.fingerprint,
        data.summary,
        lambda: data.save(tmp_path / "copy.npz"),
        lambda: held[np.array([ROWS - 1])],
        lambda: held[-1, 0, 0, 0],
        lambda: part + 1,
        lambda: part.max(),
        lambda: part.tobytes(),
        lambda: np.concatenate([copied, part]),
    ):
        with pytest.raises(GASFileError, match="changed after it was loaded"):
            read()
    assert copied.max() == 200 and not (tmp_path / "copy.npz").exists()


def test_training_notices_a_rewritten_file(tmp_path):
    def rewrite(*_):
        npz(table_of(frames(4), 4), tmp_path)
        return True

    config = GASConfig(image_steps=40, tdr_steps=40, batch_size=2, tdr_width=8)
    agent = GASAgent(npz(table_of(frames(700, (16, 16, 3)), 700), tmp_path), config, device="cpu")
    with pytest.raises(GASFileError, match="changed after it was loaded"):
        agent.learn_tdr(callback=rewrite)


def as_file(frame, kind):
    Image.fromarray(frame).save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("layout", ["padded", "aloha", "ragged", "strings", "npz", "mapping"])
def test_frames_that_are_stored_as_files(tmp_path, kind, layout):
    images = np.zeros((6, 24, 32, 3), np.uint8) + np.uint8([200, 90, 0])
    images[..., 2] = 20 * np.arange(6)[:, None, None]
    # ALOHA encodes with OpenCV, which takes the first channel for blue.
    files = [as_file(each[..., ::-1] if layout == "aloha" else each, kind) for each in images]
    padded = np.array(files, "S2700").view(np.uint8).reshape(6, 2700)
    source = table = table_of(padded, 6)
    if layout == "npz":
        source = npz(table, tmp_path)
    elif layout != "mapping":
        with h5py.File(source := hdf5(table, tmp_path), "a") as file:
            if layout == "aloha":
                file["compress_len"] = [list(map(len, files))]
            elif layout != "padded":
                del file["observations"]
                dtype = h5py.vlen_dtype(np.uint8) if layout == "ragged" else "S2700"
                stored = file.create_dataset("observations", (6,), dtype)
                for at, each in enumerate(files):
                    stored[at] = np.frombuffer(each, np.uint8) if layout == "ragged" else each
    loaded = load_dataset(source).observations
    assert loaded.dtype == np.uint8
    np.testing.assert_allclose(loaded.astype(int), images, atol=3)


@pytest.mark.parametrize("top", [1, 255])
@pytest.mark.parametrize("form", ["zarr", "hdf5", "npz"])
def test_float_images_in_files(tmp_path, form, top):
    table = table_of(np.float32(frames(200) / 255 * top), 200)
    if form == "zarr":
        root = pytest.importorskip("zarr").open_group(source := tmp_path / "a.zarr", mode="w")
        root["data/img"], root["data/action"] = table["observations"], table["actions"]
        root["meta/episode_ends"] = np.array([100, 200])
    else:
        source = (hdf5 if form == "hdf5" else npz)(table, tmp_path)
    options = {} if form == "npz" else {"max_bytes": table["observations"].nbytes // 2}
    assert load_dataset(source, **options) == load_dataset(table_of(frames(200), 200))


def test_depths_and_saved_floats_are_not_rounded(tmp_path):
    metres = 3 * np.random.default_rng(0).random((4, 32, 32, 1), np.float32)
    assert (load_dataset(hdf5(table_of(metres, 4), tmp_path)).observations == metres).all()
    data = Dataset(frames(4) / 255, np.ones(4), [4])
    data.save(tmp_path / "floats.npz")
    assert load_dataset(tmp_path / "floats.npz") == data


def test_data_that_does_not_fit_in_memory():
    huge = np.broadcast_to(np.float16(0), (2**20, 2**30))
    with pytest.raises(GASValueError, match="does not fit in memory"):
        load_dataset({"observations": huge, "actions": np.ones(2**20)}, one_trajectory=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_fortran_order(tmp_path, save):
    table = table_of(frames(100), 100)
    path = npz(table | {"observations": np.asfortranarray(frames(100))}, tmp_path, save)
    assert load_dataset(path) == load_dataset(table)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_pixel_is_noticed(tmp_path, save):
    path = npz(table_of(frames(100), 100), tmp_path, save)
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(GASFileError, match="corrupted"):
        load_dataset(path)


def test_no_room_is_not_blamed_on_the_download(tmp_path, scratch, monkeypatch):
    npz(table_of(frames(100), 100), tmp_path, np.savez_compressed, "pointmaze-large-stitch-v0.npz")
    usage = shutil.disk_usage(scratch)._replace(free=1000)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: usage)
    with pytest.raises(GASFileError, match=r"^Cannot keep.*1,228,800 bytes.*Set TMPDIR"):
        load_dataset("pointmaze-large-stitch-v0", dataset_dir=tmp_path)


def test_a_disk_that_fills_while_unpacking(tmp_path, scratch):
    path = npz(table_of(frames(100), 100), tmp_path, np.savez_compressed)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(GASFileError, match="Set TMPDIR"):
            load_dataset(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(scratch.iterdir())


def test_flat_images_may_compress_far_but_not_without_end(tmp_path):
    table = table_of(np.zeros((400, 64, 64, 3), np.uint8), 400)
    with zipfile.ZipFile(tmp_path / "flat.npz", "w", zipfile.ZIP_BZIP2) as archive:
        for key, array in table.items():
            with archive.open(f"{key}.npy", "w") as file:
                np.save(file, array)
    assert table["observations"].nbytes > 5000 * (tmp_path / "flat.npz").stat().st_size
    assert load_dataset(tmp_path / "flat.npz") == load_dataset(table)
    with h5py.File(tmp_path / "empty.hdf5", "w") as file:
        file.create_dataset("observations", (10**6, 64, 64, 3), "u1", chunks=True)
    with pytest.raises(GASValueError, match="declares shape"):
        load_dataset(tmp_path / "empty.hdf5")


@pytest.mark.parametrize("shape", [(16, 16), (16, 8, 1), (3, 16, 16), (2, 16, 16, 3)])
def test_layouts_are_kept(shape):
    data = load_dataset(table_of(frames(100, shape), 100))
    assert is_image(data.observations)
    np.testing.assert_array_equal(data.observations, frames(100, shape))


def test_goals_beside_images():
    images, xy = frames(100, (16, 16, 3)), np.linspace([0, 0], [1, 1], 100, dtype=np.float32)

    def load(achieved, **options):
        state = {"camera": images, "achieved_goal": achieved, "desired_goal": achieved}
        return load_dataset(table_of(state, 100), **options)

    copied, other = load(images.copy()), load(images[::-1])
    assert (list(copied.observations), copied.achieved_goals) == (["camera"], None)
    assert (list(other.observations), other.achieved_goals) == (["achieved_goal", "camera"], None)
    assert load(images, achieved_key="camera") == copied
    assert load_dataset(copied, achieved_key="achieved_goal") == copied
    np.testing.assert_array_equal(load(xy).achieved_goals, xy)
    with pytest.raises(GASValueError, match="gives images"):
        load(xy, achieved_goal=lambda state: state["camera"])
    with pytest.raises(GASValueError, match="observations are images"):
        load_dataset(table_of(images, 100), achieved_goal=[0, 1])


def test_parts_must_agree_on_being_images():
    episodes = [table_of(frames(4, (8, 8)).astype(kind), 4) for kind in (np.uint8, float)]
    with pytest.raises(GASValueError, match="uint8 throughout"):
        load_dataset(episodes)


class Counter(gymnasium.Env):
    """Shows the number of its step, in one buffer, and never ends."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.frame = np.zeros((64, 64, 3), np.uint8)
        return self.frame, {}

    def step(self, action):
        self.frame += 1
        return self.frame, 0.0, False, False, {}


def test_collect_keeps_images_on_disk():
    tracemalloc.start()
    try:
        data = collect(Counter(), steps=ROWS)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert data.episode_ends.tolist() == [ROWS + 1]
    np.testing.assert_array_equal(data.observations[:, -1, -1, -1], np.arange(ROWS + 1) % 256)
    assert peak < data.observations.nbytes / 2
