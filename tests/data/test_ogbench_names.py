import io
import urllib.error
import urllib.response

import numpy as np
import pytest

from gas_gym.data.dataset import Dataset
from gas_gym.data.load import load_dataset
from gas_gym.envs.registry import make_registered
from gas_gym.errors import GASFileError

NAME = "pointmaze-medium-stitch-v0"
DATA = Dataset(np.arange(6), np.ones(6), [3, 6])


class Server:
    """Stands in for urlopen. With no content, there is no network."""

    def __init__(self):
        self.requests, self.content, self.missing_bytes = [], None, 0

    def __call__(self, url, timeout):
        self.requests.append(url)
        if self.content is None:
            raise urllib.error.URLError("no network")
        headers = {"Content-Length": str(len(self.content) + self.missing_bytes)}
        return urllib.response.addinfourl(io.BytesIO(self.content), headers, url)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    monkeypatch.setattr("ogbench.utils.DEFAULT_DATASET_DIR", str(tmp_path / "ogbench"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("urllib.request.urlopen", stand_in := Server())
    return stand_in


@pytest.fixture
def content(tmp_path):
    DATA.save(tmp_path / "served.npz")
    return (tmp_path / "served.npz").read_bytes()


def test_a_file_in_the_folder_needs_no_network(tmp_path, server):
    DATA.save(tmp_path / "ogbench" / f"{NAME}.npz")
    assert load_dataset(NAME) == DATA
    assert load_dataset("pointmaze-medium-stitch-singletask-task2-v0") == DATA
    assert server.requests == []


@pytest.mark.parametrize(
    ("name", "id", "oracle"),
    [
        (NAME, "pointmaze-medium-v0", False),
        ("pointmaze-medium", "pointmaze-medium-v0", False),
        ("pointmaze-medium-navigate-oraclerep", "pointmaze-medium-v0", True),
        (
            "pointmaze-large-stitch-singletask-task2-v0",
            "pointmaze-large-singletask-task2-v0",
            False,
        ),
    ],
)
def test_a_datasets_name_gives_its_env(name, id, oracle):
    with make_registered(name) as env:
        assert (env.spec.id, env.spec.kwargs.get("use_oracle_rep", False)) == (id, oracle)


def test_downloads_once_and_prints_nothing(tmp_path, server, content, capsys):
    server.content = content
    for _ in range(2):
        assert load_dataset(NAME, dataset_dir=tmp_path / "mine") == DATA
    assert [url.rpartition("/")[2] for url in server.requests] == [f"{NAME}.npz"]
    assert (tmp_path / "mine" / f"{NAME}.npz").read_bytes() == content
    assert capsys.readouterr().out == ""


def test_a_failed_download_says_what_to_do(tmp_path):
    with pytest.raises(GASFileError, match=f"no network.*gas-gym record {NAME} --out") as error:
        load_dataset(NAME)
    assert f"put it at {tmp_path / 'ogbench' / NAME}.npz" in str(error.value)


def test_a_truncated_download_is_named_and_not_kept(tmp_path, server, content):
    server.content, server.missing_bytes = content[:-100], 100
    with pytest.raises(GASFileError, match="truncated"):
        load_dataset(NAME)
    assert list((tmp_path / "ogbench").iterdir()) == []


def test_a_file_that_ogbench_left_truncated(tmp_path, content):
    (tmp_path / f"{NAME}.npz").write_bytes(content[:-100])
    with pytest.raises(GASFileError, match=r"truncated download\. Delete it"):
        load_dataset(NAME, dataset_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (f"{NAME}.npz", "no such file"),
        ("logs/run.hdf5", "no such file"),
        ("pointmaze-huge-stitch-v0", "no OGBench dataset name"),
        ("lab/walks-v0", "minari download lab/walks-v0"),
        ("", "Cannot find"),
    ],
)
def test_other_names_start_no_download(server, name, message):
    with pytest.raises(GASFileError, match=message):
        load_dataset(name)
    assert server.requests == []
