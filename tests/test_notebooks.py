import json
import re
from pathlib import Path

import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

from tests.small import UNTRAINED, execute, turn_down

EXAMPLES = Path(__file__).parents[1] / "examples"
PUSH_T = Path(__file__).parents[2] / "shared" / "real" / "pusht_human.zarr.zip"

pytestmark = pytest.mark.parametrize(
    "path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem
)


def code_cells(path):
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return [cell for cell in cells if cell["cell_type"] == "code"]


@pytest.mark.filterwarnings(UNTRAINED)
def test_it_runs_and_draws_each_picture_that_it_shows(path, tmp_path, monkeypatch):
    if "push_t" in path.name:
        pytest.importorskip("gym_pusht")
        if not PUSH_T.exists():
            pytest.skip("needs the human demonstrations")
        monkeypatch.setenv("PUSHT_DATA", str(PUSH_T))
    turn_down(monkeypatch)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    pyplot.switch_backend("agg")
    namespace, total = {}, 0
    for cell in code_cells(path):
        code = "".join(cell["source"])
        value = execute(code, f"{path.name}, {cell['id']}", namespace)
        drawn = len(pyplot.get_fignums()) or isinstance(value, Figure)
        assert drawn == sum("image/png" in output.get("data", ()) for output in cell["outputs"])
        total += drawn
        pyplot.close("all")
    assert total >= 2


def test_its_outputs_hold_no_error_and_no_local_path(path):
    for cell in code_cells(path):
        for output in cell["outputs"]:
            assert output["output_type"] != "error" and output.get("name") != "stderr"
            text = "".join(output.get("text") or output["data"]["text/plain"])
            assert not re.search(r"(?<![\w.])/\w+/", text)
