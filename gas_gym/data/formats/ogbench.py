"""OGBench's dataset names: where their files are kept, and fetching the missing ones."""

import http.client
import re
import urllib.request
from pathlib import Path

import gymnasium

from gas_gym.errors import GASFileError
from gas_gym.utils.files import PathLike, atomic_write
from gas_gym.utils.progress import is_watched, progress

_NAME = re.compile(
    r"(?P<env>.*?)(-(?P<kind>navigate|stitch|explore|play|noisy))?(?P<oracle>-oraclerep)?"
    r"(?P<task>-singletask(-task\d)?)?(-(?P<version>v\d+))?",
    re.DOTALL,
)
_TIMEOUT_SECONDS = 30


def parse_name(name: str) -> dict[str, str]:
    """Split the name of an OGBench dataset or env. Each part that it lacks is empty."""
    parts = _NAME.fullmatch(name)
    assert parts, "every part is optional"
    return parts.groupdict("")


def ogbench_path(name: str, folder: PathLike | None) -> Path | None:
    """Return where the dataset's file belongs, or None if OGBench has no such name."""
    parts = parse_name(name)
    if not (parts["kind"] and parts["version"]):
        return None
    import ogbench.utils

    if f"{parts['env']}-{parts['version']}" not in gymnasium.registry:
        return None
    folder = Path(folder or ogbench.utils.DEFAULT_DATASET_DIR).expanduser()
    # The single-task and oracle variants share the file of the plain name.
    return folder / f"{parts['env']}-{parts['kind']}-{parts['version']}.npz"


def download(path: Path) -> None:
    """Fetch the file that `ogbench_path` names, whole or not at all."""
    import ogbench.utils

    # OGBench's own download has no timeout, prints to standard output and keeps truncated files.
    url = f"{ogbench.utils.DATASET_URL}/{path.name}"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            expected = int(response.headers.get("Content-Length", 0))
            with (
                atomic_write(path) as file,
                progress(path.name, expected, show=is_watched()) as advance,
            ):
                while chunk := response.read(2**20):
                    advance(file.write(chunk))
                if file.tell() < expected:
                    raise http.client.HTTPException(
                        f"the download was truncated at {file.tell():,} of {expected:,} bytes"
                    )
    except (OSError, http.client.HTTPException) as error:
        raise GASFileError(
            f"Cannot download {path.stem} ({error.__cause__ or error}). {how_to_get(path)}"
        ) from error


def how_to_get(path: Path) -> str:
    import ogbench.utils

    return (
        f"Fetch {ogbench.utils.DATASET_URL}/{path.name} and put it at {path}, "
        f"or record one instead: gas-gym record {path.stem} --out {path.name}"
    )
