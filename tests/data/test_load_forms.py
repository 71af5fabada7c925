"""The same trajectories give the same Dataset in every form; damaged files give GASError."""

import contextlib
import io
import json
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import h5py
import minari
import numpy as np
import ogbench
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer

from gas_gym.data.dataset import Dataset
from gas_gym.data.load import load_dataset
from gas_gym.errors import GASError, GASFileError, GASValueError, GASWarning

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")


def make_episodes(steps=(5, 3), width=3, discrete=False, seed=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "observations": rng.random((count + 1, width)),
            "actions": rng.integers(4, size=count) if discrete else rng.random((count, 2), "f"),
        }
        for count in steps
    ]


def as_table(episodes, flag="terminals"):
    return {
        "observations": np.concatenate([episode["observations"] for episode in episodes]),
        "actions": np.concatenate([[*each["actions"], each["actions"][0]] for each in episodes]),
        flag: np.concatenate([[0] * len(each["actions"]) + [1] for each in episodes]) == 1,
    }


def space_of(observations):
    if isinstance(observations, dict):
        return spaces.Dict({key: space_of(value) for key, value in observations.items()})
    if observations.ndim == 1:
        return spaces.Discrete(4)
    return spaces.Box(0, 255, observations.shape[1:], observations.dtype)


def to_minari(episodes, folder, data_format):
    buffers = []
    for episode in episodes:
        zeros = [False] * len(episode["actions"])
        buffers.append(
            EpisodeBuffer(**episode, rewards=zeros, terminations=zeros, truncations=zeros, infos={})
        )
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        return minari.create_dataset_from_buffers(
            "walks-v0",
            buffers,
            observation_space=space_of(episodes[0]["observations"]),
            action_space=space_of(episodes[0]["actions"]),
            data_format=data_format,
        )


def to_npz(episodes, folder):
    np.savez_compressed(folder / "data.npz", **as_table(episodes), qpos=np.zeros(3))
    return folder / "data.npz"


def to_d4rl(episodes, folder):
    table = as_table(episodes, "timeouts")
    with h5py.File(folder / "data.hdf5", "w") as file:
        for key, array in table.items():
            file.create_dataset(key, data=array, compression="gzip")
        file["terminals"] = np.zeros((len(table["actions"]), 1))
        file["metadata/algorithm"] = "random"
    return folder / "data.hdf5"


def to_ogbench(episodes, folder, compact):
    dtype = episodes[0]["actions"].dtype
    path = to_npz(episodes, folder)
    return ogbench.load_dataset(path, action_dtype=dtype, compact_dataset=compact)


def to_minari_folder(data_format):
    return lambda episodes, folder: (
        to_minari(episodes, folder, data_format).storage.data_path.parent
    )


FILES = {
    "npz": to_npz,
    "d4rl": to_d4rl,
    **{f"minari {kind}": to_minari_folder(kind) for kind in ("hdf5", "arrow", "parquet")},
}
FORMS = FILES | {
    "terminals": lambda episodes, _: as_table(episodes),
    "timeouts": lambda episodes, _: as_table(episodes, "timeouts"),
    "lists": lambda episodes, _: {key: a.tolist() for key, a in as_table(episodes).items()},
    "open npz": lambda episodes, folder: dict(np.load(to_npz(episodes, folder))),
    "ogbench plain": lambda episodes, folder: to_ogbench(episodes, folder, compact=False),
    "ogbench compact": lambda episodes, folder: to_ogbench(episodes, folder, compact=True),
    "episodes of T": lambda episodes, _: [as_table([episode]) for episode in episodes],
    "generator": lambda episodes, _: iter(episodes),
    "minari object": lambda episodes, folder: to_minari(episodes, folder, "hdf5"),
    "minari episodes": lambda episodes, folder: list(to_minari(episodes, folder, "arrow")),
    "several": lambda episodes, folder: [to_npz(episodes[:1], folder), episodes[1:]],
    "dataset first": lambda episodes, _: [load_dataset(episodes[:1]), *episodes[1:]],
}


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=4), st.integers(1, 3), st.booleans())
def test_every_form_gives_the_same_dataset(form, steps, width, discrete):
    episodes = make_episodes(steps, width, discrete)
    table = as_table(episodes)
    expected = Dataset(table["observations"], table["actions"], np.cumsum(np.add(steps, 1)))
    assert load_dataset(episodes) == expected
    with tempfile.TemporaryDirectory() as folder:
        assert load_dataset(FORMS[form](episodes, Path(folder))) == expected


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_id_with_nested_observations(tmp_path, monkeypatch, data_format):
    episodes = make_episodes()
    for episode in episodes:
        rows = episode["observations"]
        episode["observations"] = {
            "arm": {"joints": rows[:, :, None], "mode": np.arange(len(rows)) % 4},
            "achieved_goal": rows[:, :2],
            "desired_goal": rows[:, 1:],
        }
    stored = to_minari(episodes, tmp_path, data_format)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    data = load_dataset("walks-v0")
    assert data == load_dataset(episodes)
    assert list(data.observations) == ["achieved_goal", "arm/joints", "arm/mode"]
    assert data.action_space == stored.action_space
    subset = stored.filter_episodes(lambda episode: episode.id == 1)
    assert load_dataset(subset) == load_dataset(episodes[1:])


@pytest.mark.parametrize("form", ["minari hdf5", "minari arrow", "minari object"])
def test_minari_episode_with_as_many_observations_as_actions(tmp_path, form):
    episodes = make_episodes()
    episodes[0]["observations"] = episodes[0]["observations"][:-1]
    with pytest.warns(GASWarning, match="episode 0, have as many observations as actions"):
        data = load_dataset(FORMS[form](episodes, tmp_path))
    assert data.episode_ends.tolist() == [5, 9]
    np.testing.assert_array_equal(data.actions[5:8], episodes[1]["actions"])


def test_the_env_that_minari_metadata_names_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "named_by_metadata.py").write_text("Env = None")
    monkeypatch.syspath_prepend(tmp_path)
    folder = FILES["minari hdf5"](make_episodes(), tmp_path)
    metadata = json.loads((folder / "data/metadata.json").read_text())
    del metadata["observation_space"], metadata["action_space"]
    metadata["env_spec"] = EnvSpec("Named-v0", "named_by_metadata:Env").to_json()
    (folder / "data/metadata.json").write_text(json.dumps(metadata))
    assert load_dataset(folder) == load_dataset(make_episodes())
    assert "named_by_metadata" not in sys.modules


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("shape", [(32, 40, 3), (32, 32)])
def test_jpeg_frames_load_as_minari_decodes_them(tmp_path, data_format, shape):
    # Noise gives files of different lengths and flat frames do not, which HDF5 stores differently.
    noise = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    episodes = [
        {
            "observations": {"observation": frames, "achieved_goal": frames, "desired_goal": noise},
            "actions": np.ones(2, int),
        }
        for frames in (noise, np.zeros_like(noise))
    ]
    stored = to_minari(episodes, tmp_path, data_format)
    data = load_dataset(stored)
    assert data.observations.shape == (6, *shape)
    assert data == load_dataset(list(stored))
    assert data != load_dataset(episodes)


@pytest.fixture(scope="module", params=FILES)
def stored(request, tmp_path_factory):
    source = FILES[request.param](make_episodes(), tmp_path_factory.mktemp("stored"))
    files = sorted(path for path in [source, *source.rglob("*")] if path.is_file())
    return source, files


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_damaged_bytes_load_or_raise_gas_error(stored, data):
    source, files = stored
    path = data.draw(st.sampled_from(files))
    whole = path.read_bytes()
    at = data.draw(st.integers(0, len(whole) - 1))
    noise = data.draw(st.binary(max_size=4))
    path.write_bytes(whole[:at] + (noise and noise + whole[at + len(noise) :]))
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = load_dataset(source)
    except GASError as error:
        assert str(source) in str(error) or "row" in str(error)
    else:
        assert np.isfinite(loaded.observations).all()
        assert source.suffix != ".npz" or loaded == load_dataset(make_episodes())
    finally:
        path.write_bytes(whole)


KEYS = ["observations", "actions", "terminals", "timeouts", "valids", "next_observations"]
VALUES = st.recursive(
    st.none() | st.text(max_size=1) | st.lists(st.sampled_from([0, 1, np.nan]), max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.dictionaries(st.sampled_from([*KEYS, "achieved_goals"]), VALUES, max_size=2), st.booleans()
)
def test_any_mapping_loads_or_raises_gas_error(changes, in_list):
    table = {"observations": [0, 1, 2], "actions": [1, 1, 1], "timeouts": [0, 0, 1]} | changes
    with contextlib.suppress(GASError), warnings.catch_warnings(action="ignore"):
        assert load_dataset([table] if in_list else table).n_transitions > 0


@pytest.mark.parametrize("form", ["npz", "d4rl"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_called_that(tmp_path, form, share):
    path = FILES[form](make_episodes(), tmp_path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(GASFileError, match="truncated"):
        load_dataset(path)


@pytest.mark.parametrize("form", FILES)
def test_max_bytes(tmp_path, form):
    with pytest.raises(GASValueError, match="max_bytes"):
        load_dataset(FILES[form](make_episodes(), tmp_path), max_bytes=100)


def test_a_huge_declared_array_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 2)}
    )
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("observations.npy", header.getvalue())
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        file.create_dataset("observations", (10**9, 2), "f4", chunks=True)
    for name in ("data.npz", "data.hdf5"):
        with pytest.raises(GASValueError, match=r"declares shape \(1000000000, 2\)"):
            load_dataset(tmp_path / name)


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", observations=np.array([{}], dtype=object))
    with pytest.raises(GASValueError, match="pickle"):
        load_dataset(tmp_path / "data.npz")


@pytest.mark.parametrize("kind", ["external link", "soft link", "storage", "virtual", "cycle"])
def test_hdf5_that_points_elsewhere_is_refused(tmp_path, kind):
    other = str(to_d4rl(make_episodes(), tmp_path))
    with h5py.File(tmp_path / "points.hdf5", "w") as file:
        file["elsewhere"] = h5py.ExternalLink(other, "observations")
        if kind == "external link":
            file["observations"] = h5py.ExternalLink(other, "observations")
        elif kind == "soft link":
            file["observations"] = h5py.SoftLink("/elsewhere")
        elif kind == "storage":
            file.create_dataset("observations", (10,), "f4", external=[(other, 0, 40)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((10, 3), "f8")
            layout[:] = h5py.VirtualSource(other, "observations", (10, 3))
            file.create_virtual_dataset("observations", layout)
        else:
            group = file.create_group("observations")
            group["again"] = group
    with pytest.raises(GASValueError, match="nesting" if kind == "cycle" else "never followed"):
        load_dataset(tmp_path / "points.hdf5")
