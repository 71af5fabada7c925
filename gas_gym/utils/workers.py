"""Worker processes, for evaluating and for recording.

They are plain subprocesses. `multiprocessing` would run the caller's script again, and an
executor's relay threads wait on the GIL while the caller steps its own share of the envs.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import cloudpickle

from gas_gym.errors import GASError

Answers = Generator[Any, None, None]

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
) | {"LP_NUM_THREADS": "0"}  # Mesa's software renderer counts its extra threads.
# Set aside before any import, since what an env prints must not land among the answers.
_START = f"import os; out = os.dup(1); os.dup2(2, 1); import {__name__} as m; m._main(out)"
_CLOSED_PIPE = OSError  # Not only BrokenPipeError: Windows gives EINVAL.


class Worker:
    """A process that runs `serve`, which is given the messages and yields an answer to each.

    `if_dead` is the error to raise if it ends early, with a place for its exit `{status}`.
    """

    def __init__(self, serve: Callable[[Iterator[Any]], Answers], if_dead: str) -> None:
        self._if_dead = if_dead
        search_path = os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD, "PYTHONPATH": search_path},
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends its workers
        )
        self.send(serve)

    def send(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(_CLOSED_PIPE):  # a dead worker shows when its answer is read
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> Any:
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise GASError(self._if_dead.format(status=self._process.wait())) from None

    def close(self) -> None:
        """Let it close its envs, unless it is stuck in one."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=5)
        self.kill()

    def kill(self) -> None:
        with suppress(_CLOSED_PIPE), self._process:
            self._process.kill()


def _main(out: int) -> None:
    """Answer messages until the parent goes away."""
    messages, pipe = _messages(), os.fdopen(out, "wb")
    with closing(next(messages)(messages)) as answers:
        for answer in map(cloudpickle.dumps, answers):
            try:
                pipe.write(answer)
                pipe.flush()
            except _CLOSED_PIPE:
                return


def _messages() -> Iterator[Any]:
    with suppress(EOFError):
        while True:
            yield pickle.load(sys.stdin.buffer)
