"""Other tools' formats: the same trajectories give the same Dataset in each."""

import io
import json
import pickle
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces

from gas_gym import Dataset, GASError, GASWarning, load_dataset

pd = pytest.importorskip("pandas")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
zarr = pytest.importorskip("zarr")
av = pytest.importorskip("av")

pytestmark = pytest.mark.filterwarnings("error::gas_gym.errors.GASWarning")

REAL = Path(__file__).parents[3] / "shared/real"
COUNT, STEPS = 12, 8  # More than ten episodes, so that demo_10 must follow demo_9.
RANDOM = np.random.default_rng(0)
STATES = RANDOM.normal(size=(COUNT, 1, 3)) + RANDOM.normal(0, 0.05, (COUNT, STEPS + 1, 3)).cumsum(1)
ACTIONS = RANDOM.uniform(-1, 1, (COUNT, STEPS + 1, 2)).astype(np.float32)
ROWS, MOVES = STATES.reshape(-1, 3), ACTIONS.reshape(-1, 2)
RUN, TICK = np.divmod(np.arange(len(ROWS)), STEPS + 1)
LAST = TICK == STEPS
EXPECTED = Dataset(ROWS, MOVES, np.flatnonzero(LAST) + 1)
NAMES = {"observation": ["x", "y", "z"], "action": "u*", "episode": "run"}
FRAMES = np.broadcast_to(
    (2 * np.arange(len(ROWS), dtype=np.uint8))[:, None, None, None], (len(ROWS), 32, 32, 3)
)


def frame():
    values = np.c_[ROWS, MOVES]
    return pd.DataFrame(values, columns=["x", "y", "z", "u0", "u1"]).assign(run=RUN, t=TICK / 10)


def csv(folder, name="log.csv", sep=","):
    frame().to_csv(folder / name, sep=sep, index=False)
    return folder / name, NAMES


def parquet(folder):
    frame().to_parquet(folder / "log.parquet")
    return folder / "log.parquet", NAMES


def partitioned(folder):
    frame().to_parquet(folder, partition_cols=["run"])
    return folder, NAMES


def csv_folder(folder):
    for run, rows in frame().groupby("run"):
        rows.to_csv(folder / f"run{run}.csv")
    return folder, NAMES | {"episode": None}


def write_video(path, frames, codec="libx264rgb", form="rgb24"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as video:
        stream = video.add_stream(codec, rate=10, options={"crf": "0"})
        stream.width, stream.height, stream.pix_fmt = 32, 32, form
        for pixels in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.copy(), format=form)))
        video.mux(stream.encode())


def lerobot(folder, version, camera=None, action="action"):
    table = {
        "observation.state": list(ROWS.astype(np.float32)),
        action: list(MOVES),
        "timestamp": np.float32(TICK / 10),
        "frame_index": TICK,
        "episode_index": RUN,
        "next.done": TICK >= STEPS - 2,
    }
    features = {name: {"dtype": "float32", "shape": [1], "names": None} for name in table}
    features["observation.state"] |= {"shape": [3], "names": {"motors": ["x", "y", "z"]}}
    features[action] |= {"shape": [2], "names": ["u0", "u1"]}
    key = "observation.images.top"
    if camera:
        features[key] = {"dtype": camera, "shape": [32, 32, 3]}
    if camera == "image":
        from PIL import Image

        files = [io.BytesIO() for _ in FRAMES]
        for pixels, file in zip(FRAMES, files, strict=True):
            Image.fromarray(pixels.copy()).save(file, "PNG")
        table[key] = [{"bytes": file.getvalue(), "path": None} for file in files]
    info = {"codebase_version": version, "fps": 10, "chunks_size": 1000, "features": features}
    (folder / "data/chunk-000").mkdir(parents=True)
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    if version == "v2.1":
        files, name = RUN, "episode_{:06d}"
        video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    else:
        files, name = RUN // 6, "file-{:03d}"
        video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        runs = np.arange(COUNT)
        episodes = {
            "episode_index": runs,
            f"videos/{key}/chunk_index": 0 * runs,
            f"videos/{key}/file_index": runs // 6,
            f"videos/{key}/from_timestamp": runs % 6 * (STEPS + 1) / 10,
        }
        pq.write_table(pa.table(episodes), folder / "meta/episodes/chunk-000/file-000.parquet")
    for at in np.unique(files):
        part = pa.table(table).filter(files == at)
        pq.write_table(part, folder / f"data/chunk-000/{name.format(at)}.parquet")
        if camera == "video":
            where = {"episode_chunk": 0, "chunk_index": 0, "episode_index": at, "file_index": at}
            write_video(folder / video.format(video_key=key, **where), FRAMES[files == at])
    info |= {"video_path": video, "total_frames": len(ROWS)}
    (folder / "meta/info.json").write_text(json.dumps(info))
    return folder, {}


def robomimic(folder):
    with h5py.File(folder / "demos.hdf5", "w") as file:
        for index, (states, actions) in enumerate(zip(STATES, ACTIONS, strict=True)):
            demo = file.create_group(f"data/demo_{index}")
            demo["actions"], demo["dones"] = actions[:-1], np.arange(STEPS) > 3
            for group, rows in (("obs", states[:-1]), ("next_obs", states[1:])):
                demo[f"{group}/eef_pos"], demo[f"{group}/object"] = rows, 2 * rows
                demo[f"{group}/task"] = ["lift"] * STEPS
        file["mask/train"] = [b"demo_0"]
    return folder / "demos.hdf5", {"observation": "eef_pos"}


def grouped(folder, state="obs", name="traj_{}"):
    with h5py.File(folder / "trajectory.h5", "w") as file:
        for index, (states, actions) in enumerate(zip(STATES, ACTIONS, strict=True)):
            episode = file.create_group(name.format(index))
            episode[state], episode["actions"] = states, actions[:-1]
            episode["env_states/actors/cube"] = 2 * states
            episode["terminated"] = episode["success"] = np.arange(STEPS) > 5
            episode["truncated"] = np.zeros(STEPS, bool)
    return folder / "trajectory.h5", {}


def padded(extra=0, key="mask", mark=lambda real: real, before=0, mode="constant"):
    """Episodes with T or T + 1 observations, filled up with 3 more steps."""

    def pad(array, mode=mode):
        return np.pad(array, [(0, 0), (before, 3 - before), (0, 0)][: array.ndim], mode)

    actions = ACTIONS[:, : STEPS + 1 - extra]
    real = pad(np.ones(actions.shape[:2], bool), "constant")
    return {"observations": pad(STATES), "actions": pad(actions), key: mark(real)}


def extension_columns(folder):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(ROWS)
    runs = pd.period_range("2024-01", periods=COUNT, freq="M")[RUN]
    table = pa.table({"observations": tensors, "actions": list(MOVES), "run": pa.array(runs)})
    pq.write_table(table, folder / "log.parquet", row_group_size=50)
    return folder / "log.parquet", {"episode": "run"}


def zarr_store(folder, version=2):
    root = zarr.open_group(folder / "demos.zarr", mode="w", zarr_format=version)
    root["data/state"], root["data/keypoint"], root["data/action"] = ROWS, 2 * ROWS, MOVES
    root["meta/episode_ends"] = EXPECTED.episode_ends
    return folder / "demos.zarr", {"observation": ["state"]}


def zarr_zip(folder):
    _, options = zarr_store(folder)
    return shutil.make_archive(folder / "zipped", "zip", folder, "demos.zarr"), options


def hdf5(folder, content):
    with h5py.File(folder / "data.h5", "w") as file:
        file.update(content)
    return folder / "data.h5", {}


def npz(folder, **content):
    np.savez(folder / "data.npz", **content)
    return folder / "data.npz", {}


def npz_folder(folder, exorl):
    for index, (states, actions) in enumerate(zip(STATES, ACTIONS[:, :-1], strict=True)):
        episode = {"observations": states, "actions": actions}
        if exorl:
            actions = np.insert(actions, 0, 0, axis=0)
            episode = {"observation": states, "action": actions, "discount": np.ones(STEPS + 1)}
        np.savez_compressed(folder / f"episode_{index}_{STEPS}.npz", **episode)
    return folder, {}


def by_time(array, n_envs=3):
    """Return (steps, envs, ...), each env playing its episodes in turn."""
    return array.reshape(n_envs, -1, *array.shape[1:]).swapaxes(0, 1)


def replay_buffer(kind="ReplayBuffer", wrap=5, scale=1, **options):
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.buffers import ReplayBuffer

    box, action_space = spaces.Box(-9, 9, (3,)), spaces.Box(-scale, scale, (2,))
    keys = ("observation", "achieved_goal", "desired_goal")
    size = 3 * (COUNT // 3 * STEPS + (0 if wrap else 5))
    if kind == "ReplayBuffer":
        buffer = ReplayBuffer(size, box, action_space, "cpu", 3, **options)
    else:
        space = spaces.Dict(dict.fromkeys(keys, box))
        buffer = HerReplayBuffer(size, space, action_space, None, "cpu", 3)
    arrays = ROWS[~LAST], ROWS[TICK > 0], MOVES[~LAST], TICK[~LAST] == STEPS - 1
    steps = list(zip(*map(by_time, arrays), strict=True))
    for before, after, action, done in steps[:wrap] + steps:
        if kind != "ReplayBuffer":
            before, after = dict.fromkeys(keys, before), dict.fromkeys(keys, after)
        buffer.add(before, after, action, np.zeros(3), done, [{}] * 3)
    return buffer


def step_dicts(state, action, flag, rows=ROWS):
    return [{state: s, action: a, flag: d} for s, a, d in zip(rows, MOVES, LAST, strict=True)]


FLAT = {"observations": ROWS, "actions": MOVES, "terminals": LAST}
TIME_MAJOR = {key: by_time(array) for key, array in FLAT.items()}
INTERLEAVED = {key: array.reshape(-1, *array.shape[2:]) for key, array in TIME_MAJOR.items()}
FORMS = {
    "csv": csv,
    "tsv": lambda folder: csv(folder, "log.tsv", "\t"),
    "parquet": parquet,
    "csv folder": csv_folder,
    "partitioned parquet": partitioned,
    "structured array": lambda _: (frame().to_records(), NAMES),
    "pandas": lambda _: (frame().set_index("run"), NAMES),
    "arrow": lambda _: (pa.table(frame()), NAMES),
    "shuffled": lambda _: (frame().sample(frac=1, random_state=0), NAMES | {"time": "t"}),
    "lerobot 2.1": lambda folder: lerobot(folder, "v2.1"),
    "lerobot 3": lambda folder: lerobot(folder, "v3.0"),
    "lerobot with actions": lambda folder: lerobot(folder, "v2.1", action="actions"),
    "robomimic": robomimic,
    "maniskill": grouped,
    "maniskill with a dict": lambda folder: grouped(folder, "obs/observation"),
    "maniskill by name": lambda folder: (grouped(folder, "obs/a/q")[0], {"observation": "a/*"}),
    "groups": lambda folder: grouped(folder, "observations", "data/run {}"),
    "extension columns": extension_columns,
    "padded": lambda _: (padded(), {}),
    "padded T + 1": lambda _: (padded(1), {}),
    "padded in front": lambda _: (padded(1, "attention_mask", np.float32, before=2), {}),
    "padded with copies": lambda _: (padded(mode="edge"), {}),
    "padding marked": lambda _: (padded(mark=lambda real: ~real[..., None]), {}),
    "padded to lengths": lambda _: (padded(1, "lengths", lambda real: real.sum(1)), {}),
    "padded episodes": lambda _: (
        [{k: v[at] for k, v in padded(1).items()} for at in RUN[LAST]],
        {},
    ),
    "masks that are no padding": lambda _: (
        FLAT | {"masks": ~LAST, "actions": EXPECTED.actions},
        {},
    ),
    "obs with next_observations": lambda _: (
        {"obs": ROWS[~LAST], "next_observations": ROWS[TICK > 0], "actions": MOVES[~LAST]},
        {},
    ),
    "obs with dones in runs": lambda _: (
        [
            {"obs": s, "actions": a, "dones": TICK[:9] > 5}
            for s, a in zip(STATES, ACTIONS, strict=True)
        ],
        {},
    ),
    "episodes of columns": lambda _: (
        [dict(zip("xyz", s.T, strict=True), u=a) for s, a in zip(STATES, ACTIONS, strict=True)],
        NAMES | {"episode": None},
    ),
    "zarr 2": zarr_store,
    "zarr 3": lambda folder: zarr_store(folder, 3),
    "zarr zip": zarr_zip,
    "d3rlpy 1": lambda folder: hdf5(
        folder, FLAT | {"terminals": 0.0 * LAST, "episode_terminals": 1.0 * LAST, "version": "1.0"}
    ),
    "d3rlpy 2": lambda folder: hdf5(
        folder,
        {"columns": ["observations", "actions"], "num_episodes": COUNT}
        | {f"observations_{at}": each for at, each in enumerate(STATES)}
        | {f"actions_{at}": each for at, each in enumerate(ACTIONS)},
    ),
    "expert npz": lambda folder: npz(folder, obs=ROWS, actions=MOVES, episode_starts=TICK == 0),
    "T + 1 npz": lambda folder: npz(
        folder, observations=ROWS, actions=MOVES[~LAST], terminals=TICK[~LAST] == STEPS - 1
    ),
    "exorl": lambda folder: npz_folder(folder, exorl=True),
    "npz folder": lambda folder: npz_folder(folder, exorl=False),
    "buffer": lambda _: (replay_buffer(wrap=0), {}),
    "wrapped buffer": lambda _: (replay_buffer(), {}),
    "batch": lambda _: ({"observations": STATES, "actions": ACTIONS}, {}),
    "batch of T + 1": lambda _: ({"observations": STATES, "actions": ACTIONS[:, :-1]}, {}),
    "batch with flags": lambda _: (
        {"obs": STATES, "actions": ACTIONS[:, :-1], "dones": LAST.reshape(COUNT, -1)[:, 1:]},
        {},
    ),
    "batch with a flag each": lambda _: (
        {"observations": STATES, "actions": ACTIONS, "terminals": np.ones(COUNT)},
        {},
    ),
    "time-major": lambda _: (TIME_MAJOR, {"n_envs": 3}),
    "interleaved": lambda _: (INTERLEAVED, {"n_envs": 3}),
    "steps": lambda _: (step_dicts("obs", "action", "done"), {}),
    "plural steps": lambda _: (step_dicts("observations", "actions", "terminals"), {}),
    "episodes of steps": lambda _: (
        [step_dicts("observation", "action", "reward")[at : at + 9] for at in range(0, 108, 9)],
        {},
    ),
    "records": lambda _: (frame().to_dict("records"), NAMES),
    "episode_index": lambda _: (
        {"observations": ROWS, "actions": MOVES, "episode_index": RUN},
        {"episode": "episode_index"},
    ),
    "doubled terminals": lambda _: (FLAT | {"terminals": TICK >= STEPS - 1}, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_dataset(form, tmp_path):
    source, options = FORMS[form](tmp_path)
    data = load_dataset(source, **options)
    assert (data, data.n_skipped) == (EXPECTED, 0)


@pytest.mark.parametrize(
    "form", ["csv", "parquet", "lerobot 3", "robomimic", "zarr zip", "d3rlpy 2", "exorl"]
)
def test_max_bytes(form, tmp_path):
    source, options = FORMS[form](tmp_path)
    with pytest.raises(GASError, match="max_bytes"):
        load_dataset(source, **options, max_bytes=1000)


@pytest.mark.skipif(not REAL.exists(), reason="the real files are absent")
@pytest.mark.parametrize(
    ("name", "options", "episodes", "rows"),
    [
        ("pusht_human.zarr.zip", {"observation": "state"}, 206, 25_650),
        ("minari/D4RL/door/human-v2", {}, 25, 6_729 + 25),
        ("pendulum_random_v1.1.0.h5", {}, 500, 99_500),
        ("expert_pendulum.npz", {}, 100, 20_000),
    ],
)
def test_real_files(name, options, episodes, rows):
    data = load_dataset(REAL / name, **options)
    assert (data.n_episodes, data.n_rows) == (episodes, rows)


@pytest.mark.parametrize(
    ("version", "camera"), [("v2.1", "video"), ("v3.0", "video"), ("v3.0", "image")]
)
def test_lerobot_frames_and_names(tmp_path, version, camera):
    lerobot(tmp_path, version, camera)
    frames = load_dataset(tmp_path).observations["observation.images.top"]
    np.testing.assert_array_equal(frames, FRAMES)
    if camera == "video":
        shutil.rmtree(tmp_path / "videos")
        with pytest.raises(GASError, match=r"missing.*observation="):
            load_dataset(tmp_path)
    data = load_dataset(tmp_path, observation="observation.state", angles="z")
    assert (data.column_names, data.action_names) == (("x", "y", "z"), ("u0", "u1"))
    assert data.angles == (2,)


@pytest.mark.parametrize(
    "names", [[["x", "y", "z"]], {"y": 1, "x": 0, "z": 2}, {"arm": {"a": ["x", "y"]}, "grip": "z"}]
)
def test_lerobot_names_in_other_shapes(tmp_path, names):
    info = json.loads((path := lerobot(tmp_path, "v2.1")[0] / "meta/info.json").read_text())
    info["features"]["observation.state"]["names"] = names
    path.write_text(json.dumps(info))
    assert load_dataset(tmp_path).column_names == ("x", "y", "z")


@pytest.mark.parametrize("camera", ["image", "video"])
@pytest.mark.parametrize("bits", [8, 12])
def test_lerobot_depth(tmp_path, camera, bits):
    from PIL import Image

    depths = FRAMES[..., 0].astype(np.uint8 if bits == 8 else np.uint16) << (bits - 8)
    info = json.loads((path := lerobot(tmp_path, "v3.0", camera)[0] / "meta/info.json").read_text())
    info["features"][key := "observation.images.top"]["shape"] = [32, 32, 1]
    path.write_text(json.dumps(info))
    files = sorted(tmp_path.glob("data/*/*" if camera == "image" else "videos/*/*/*"))
    for file, frames in zip(files, np.split(depths, 2), strict=True):
        if camera == "video":
            write_video(file, frames, "ffv1", "gray" if bits == 8 else "gray12le")
            continue
        streams = [io.BytesIO() for _ in frames]
        for pixels, stream in zip(frames, streams, strict=True):
            Image.fromarray(pixels).save(stream, "PNG")
        cells = [[{"bytes": stream.getvalue()} for stream in streams]]
        pq.write_table(pq.read_table(file).drop_columns(key).append_column(key, cells), file)
    if bits > 8:
        with pytest.warns(GASWarning, match=f"set aside: '{key}'"):
            assert load_dataset(tmp_path) == EXPECTED
    loaded = load_dataset(tmp_path, observation=None if bits == 8 else ["observation.*"])
    np.testing.assert_array_equal(loaded.observations[key], depths[..., None])


@pytest.mark.parametrize("name", ["episode_000007.parquet", "episode_000003.mp4"])
def test_lerobot_names_a_file_that_is_cut_off(tmp_path, name):
    (path,) = lerobot(tmp_path, "v2.1", "video" if "mp4" in name else None)[0].rglob(name)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(GASError, match=f"{name}: it is truncated"):
        load_dataset(tmp_path)


def test_an_episode_group_that_lacks_its_actions_is_named(tmp_path):
    with h5py.File(path := grouped(tmp_path)[0], "a") as file:
        del file["traj_10/actions"]
    with pytest.raises(GASError, match="traj_10: The data lacks 'actions'"):
        load_dataset(path)


@pytest.mark.parametrize("form", ["list", "batch"])
def test_episodes_of_one_length_with_entries_of_several_shapes(form):
    source = {"position": STATES[:5, :, :2], "yaw": STATES[:5, :, 2], "action": ACTIONS[:5]}
    if form == "list":
        source = [{key: each[at] for key, each in source.items()} for at in range(5)]
    state = {"position": ROWS[:45, :2], "yaw": ROWS[:45, 2]}
    expected = Dataset(state, MOVES[:45], EXPECTED.episode_ends[:5])
    assert load_dataset(source, observation=["position", "yaw"]) == expected


def test_episodes_of_one_length_with_single_columns():
    episodes = [{"x": np.arange(20.0) + 50 * at, "u": np.ones(20)} for at in range(5)]
    assert load_dataset(episodes, observation="x", action="u").episode_ends[-1] == 100


def test_padded_episodes_of_different_lengths():
    lengths = np.arange(COUNT) % 4 + 5
    real = np.arange(STEPS) < lengths[:, None]
    batch = {
        "observations": STATES * (np.arange(STEPS + 1) <= lengths[:, None])[..., None],
        "actions": ACTIONS[:, :-1] * real[..., None],
        "terminals": np.arange(STEPS) >= lengths[:, None] - 1,
        "mask": real,
    }
    episodes = [
        {"observations": STATES[at, : n + 1], "actions": ACTIONS[at, :n]}
        for at, n in enumerate(lengths)
    ]
    assert load_dataset(batch) == load_dataset(episodes)


@pytest.mark.parametrize(
    ("form", "listed"),
    [
        ("csv", "'x', 'y', 'z', 'u0'"),
        ("robomimic", "'eef_pos', 'object'"),
        ("zarr zip", "'keypoint', 'state'"),
    ],
)
def test_with_no_names_the_error_lists_them(tmp_path, form, listed):
    with pytest.raises(GASError, match=rf"{listed}.*load_dataset\(source, observation=\["):
        load_dataset(FORMS[form](tmp_path)[0])


def test_several_keys_give_a_dict_without_the_text(tmp_path):
    with pytest.warns(GASWarning, match="set aside: 'task'"):
        data = load_dataset(robomimic(tmp_path)[0], observation=["eef_*", "object", "ta*"])
    assert data == EXPECTED._replace(observations={"eef_pos": ROWS, "object": 2 * ROWS})
    with pytest.warns(GASWarning, match="set aside: 'task'"):
        state = {"observation": ROWS, "task": ["lift"] * len(ROWS)}
        assert load_dataset(FLAT | {"observations": state}) == EXPECTED


def test_tensors_that_require_grad():
    import torch

    states = torch.tensor(ROWS, requires_grad=True)
    for rows in (states, list(states)):
        assert Dataset(rows, MOVES, EXPECTED.episode_ends) == EXPECTED
    assert load_dataset(step_dicts("obs", "action", "done", states)) == EXPECTED
    rounded = Dataset(states.bfloat16(), MOVES, EXPECTED.episode_ends)
    np.testing.assert_allclose(rounded.observations, ROWS, rtol=0.01)


def test_a_her_buffer_gives_achieved_goals():
    assert load_dataset(replay_buffer("her")) == EXPECTED._replace(achieved_goals=ROWS)


def test_a_buffers_actions_are_scaled_back():
    actions = load_dataset(replay_buffer(scale=2)).actions
    np.testing.assert_allclose(actions, 2 * EXPECTED.actions, atol=1e-6)


def test_a_buffer_that_saves_memory_has_lost_its_final_observations():
    buffer = replay_buffer(wrap=0, optimize_memory_usage=True, handle_timeout_termination=False)
    assert load_dataset(buffer) == Dataset(ROWS[~LAST], MOVES[~LAST], np.arange(8, 97, 8))


@pytest.mark.parametrize(
    "source",
    [
        TIME_MAJOR,
        INTERLEAVED,
        [{"obs": s, "actions": a} for s, a in zip(by_time(ROWS), by_time(MOVES), strict=True)],
    ],
    ids=["time-major", "interleaved", "steps"],
)
def test_envs_side_by_side_are_not_misread(source):
    with pytest.raises(GASError, match="pass n_envs=3"):
        load_dataset(source)


def test_a_pickled_zarr_array_is_refused(tmp_path):
    path, options = zarr_store(tmp_path)
    header = path / "data/state/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(GASError, match="pickled"):
        load_dataset(path, **options)
    assert load_dataset(path, observation="keypoint").n_episodes == COUNT


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("buffer.pkl", pickle.dumps([1]), "a pickle"),
        ("data.npz", pickle.dumps([1]), "a pickle"),
        ("log.xlsx", b"PK\x03\x04", "a spreadsheet"),
        ("log.csv.gz", b"\x1f\x8b", "an archive"),
        ("log.jsonl", b"{}", "JSON"),
        ("data.hdf5", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("data.bin", b"\0\1", "format that is not read"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(GASError, match=message) as caught:
        load_dataset(tmp_path / name)
    assert "corrupted" not in str(caught.value)


def test_a_folder_of_such_files_names_them(tmp_path):
    (tmp_path / "run0.pkl").touch()
    with pytest.raises(GASError, match=r"'\.pkl' files are in formats that are not read"):
        load_dataset(tmp_path)


def test_odd_sources_give_errors(tmp_path):
    header = io.BytesIO()
    declared = {"descr": "<q9", "fortran_order": False, "shape": (1,)}
    np.lib.format.write_array_header_1_0(header, declared)
    with zipfile.ZipFile(tmp_path / "odd.npz", "w") as archive:
        archive.writestr("observations.npy", header.getvalue())
    long = "x" * 300
    for source in (tmp_path / "odd.npz", io.BytesIO(b"a"), long, f"{long}-v0", "~nobody0/a", "\0"):
        with pytest.raises(GASError):
            load_dataset(source)


def test_a_format_imports_only_its_own_library(tmp_path):
    code = "import sys, gas_gym; gas_gym.load_dataset(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", code, npz(tmp_path, **FLAT)[0]]
    modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "pandas", "pyarrow", "zarr", "av"} & set(modules)
