"""Playing chunks in this process or in several others.

The workers are plain subprocesses. `multiprocessing` would import the caller's script again,
and torch with it.
"""

import json
import math
import os
import subprocess
import sys
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from gas_gym.errors import GASError
from gas_gym.recording.simulation.recipes import RECIPES
from gas_gym.recording.simulation.simulator import Chunk, Simulator

Played = Generator[tuple[Chunk, np.ndarray], None, None]

_ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"
) | {"LP_NUM_THREADS": "0"}  # Mesa's software renderer


def count_cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def play_chunks(name: str, chunks: list[Chunk], workers: int) -> Played:
    """Yield each chunk with its episodes, in any order. Closing the generator ends the workers."""
    if workers > 1:
        yield from _play_in_workers(name, chunks, workers)
    else:
        yield from _play_here(name, chunks)


def _play_here(name: str, chunks: list[Chunk]) -> Played:
    callers_state = np.random.get_state()  # noqa: NPY002
    try:
        simulator = Simulator(RECIPES[name])
        for chunk in chunks:
            yield chunk, simulator.play(chunk)
    finally:
        np.random.set_state(callers_state)  # noqa: NPY002


def _play_in_workers(name: str, chunks: list[Chunk], workers: int) -> Played:
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def play(chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        worker = idle.get()
        try:
            return chunk, worker.play(chunk)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(workers)
        # Runs last: a thread returns only once its worker has answered or ended.
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(min(workers, len(chunks))):
            worker = _Worker(name)
            stack.callback(worker.end)
            idle.put(worker)
        for future in as_completed([threads.submit(play, chunk) for chunk in chunks]):
            yield future.result()


class _Worker:
    def __init__(self, name: str) -> None:
        self._recipe = RECIPES[name]
        search_path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "simulation.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD, "PYTHONPATH": search_path},
            start_new_session=True,  # Ctrl-C reaches only the parent, which ends its workers
        )

    def play(self, chunk: Chunk) -> np.ndarray:
        assert self._process.stdin and self._process.stdout
        shape = chunk.shape(self._recipe)
        size = math.prod(shape) * self._recipe.row.itemsize
        with suppress(BrokenPipeError):  # a dead worker shows below, as a short answer
            self._process.stdin.write(f"{json.dumps(chunk)}\n".encode())
            self._process.stdin.flush()
        answer = self._process.stdout.read(size)
        if len(answer) < size:
            raise GASError(
                f"A recording process ended with status {self._process.wait()}. "
                "Run the same command to resume, with fewer workers if memory ran out."
            )
        return np.frombuffer(answer, self._recipe.row).reshape(shape)

    def end(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
