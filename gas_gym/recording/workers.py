"""Playing chunks in this process or in several others."""

import os
import sys
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue

import numpy as np

from gas_gym.envs.graphics import start_graphics
from gas_gym.recording.simulation.recipes import RECIPES
from gas_gym.recording.simulation.simulator import Chunk, Simulator
from gas_gym.utils.workers import Answers, Worker

Played = Generator[tuple[Chunk, np.ndarray], None, None]

_DEAD = (
    "A recording process ended with status {status}. "
    "Run the same command to resume, with fewer workers if memory ran out."
)


def count_cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def play_chunks(name: str, chunks: list[Chunk], workers: int) -> Played:
    """Yield each chunk with its episodes, in any order. Closing the generator ends the workers."""
    if workers == 1:
        callers_state = np.random.get_state()  # noqa: NPY002
        try:
            yield from zip(chunks, _serve(name, iter(chunks)), strict=True)
        finally:
            np.random.set_state(callers_state)  # noqa: NPY002
        return
    idle: SimpleQueue[Worker] = SimpleQueue()

    def play(chunk: Chunk) -> tuple[Chunk, np.ndarray]:
        worker = idle.get()
        try:
            worker.send(chunk)
            return chunk, worker.receive()
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(workers)
        # Runs last: a thread returns only once its worker has answered or ended.
        stack.callback(threads.shutdown, cancel_futures=True)
        for _ in range(min(workers, len(chunks))):
            worker = Worker(partial(_serve, name), _DEAD)
            stack.callback(worker.kill)
            idle.put(worker)
        for future in as_completed([threads.submit(play, chunk) for chunk in chunks]):
            yield future.result()


def _serve(name: str, chunks: Iterator[Chunk]) -> Answers:
    """Play each chunk that comes."""
    if RECIPES[name].visual:
        start_graphics()
    yield from map(Simulator(RECIPES[name]).play, chunks)
