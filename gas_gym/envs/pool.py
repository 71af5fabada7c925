"""Envs side by side, shared out among this process and others.

Only the envs move: the agent stays here and sees the same batches however they are shared out.
"""

import pickle
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np

from gas_gym.envs.goals import succeeded
from gas_gym.envs.kitchen import subtask_score
from gas_gym.envs.make import global_random
from gas_gym.errors import GASError, GASValueError
from gas_gym.utils.workers import Answers, Worker

Env = gymnasium.Env[Any, Any]

_LARGEST_INFO = 256
_DEAD = "An evaluating process ended with status {status}. Use fewer workers if memory ran out."


class Reset(NamedTuple):
    """The order to start an episode. Any other order is an action."""

    task: int | None
    seed: int
    max_steps: int


class Outcome(NamedTuple):
    observation: Any
    ended: bool = False
    success: bool = False
    score: float | None = None
    terminated: bool = False
    last_info: dict[str, Any] | None = None
    """Only at an episode's last step, whether the env ended it or `max_steps` did."""


def _plain(value: Any) -> Any:
    """Return a value that another process, and JSON, can take."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        is_small = value.size <= _LARGEST_INFO
        return _plain(value.tolist()) if is_small else f"an array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value if isinstance(value, str | int | float | None) else type(value).__name__


class _Share:
    """Some of the envs, each under its slot's number.

    Each episode has its own global generators, so that an env that draws on them does not depend
    on which others are in its process.
    """

    def __init__(self, envs: dict[int, Env]) -> None:
        self.envs = envs
        self._numpys: dict[int, np.random.BitGenerator] = {}
        self._pythons: dict[int, tuple[Any, ...]] = {}
        self._steps_left: dict[int, int] = {}

    def carry_out(self, slot: int, order: Any) -> Outcome:
        env = self.envs[slot]
        if isinstance(order, Reset):
            self._steps_left[slot] = order.max_steps
            options = {"task_id": order.task} if order.task else None
            return Outcome(env.reset(seed=order.seed, options=options)[0])
        observation, _, terminated, truncated, info = env.step(order)
        self._steps_left[slot] -= 1
        ended, success = bool(terminated or truncated), succeeded(info, terminated, truncated)
        last = _plain(info) if ended or not self._steps_left[slot] else None
        return Outcome(observation, ended, success, subtask_score(info), bool(terminated), last)

    def run(self, orders: Mapping[int, Any]) -> dict[int, Outcome]:
        callers = random.getstate()
        try:
            return {slot: self._run(slot, order) for slot, order in orders.items()}
        finally:
            random.setstate(callers)

    def _run(self, slot: int, order: Any) -> Outcome:
        if isinstance(order, Reset):
            self._numpys[slot] = np.random.MT19937([order.seed, 1])
            random.seed(order.seed)
        else:
            random.setstate(self._pythons[slot])
        with global_random(self._numpys[slot]):
            outcome = self.carry_out(slot, order)
        self._pythons[slot] = random.getstate()
        return outcome


class EnvPool:
    """`size` envs: `first`, then more from `make`. Whatever it starts, it adds to `stack`."""

    def __init__(
        self, first: Env, make: Callable[[], Env], size: int, workers: int, stack: ExitStack
    ) -> None:
        self.size, self._count = size, min(workers, size)
        self._workers = []
        for share in range(1, self._count):
            worker = Worker(partial(_serve, _pickled(make), range(share, size, self._count)), _DEAD)
            stack.callback(worker.close)
            self._workers.append(worker)
            worker.send({})  # Its answer tells whether it could make its envs.
        slots = range(self._count, size, self._count)
        self._own = _Share({0: first} | {slot: stack.enter_context(make()) for slot in slots})
        for worker in self._workers:
            _receive(worker)

    def run(self, orders: Mapping[int, Any]) -> dict[int, Outcome]:
        """Carry out an order in each of some slots."""
        if self.size == 1:  # It may be the caller's own env, who may have seeded the generators.
            return {slot: self._own.carry_out(slot, order) for slot, order in orders.items()}
        own, *others = (
            {slot: order for slot, order in orders.items() if slot % self._count == share}
            for share in range(self._count)
        )
        busy = [pair for pair in zip(self._workers, others, strict=True) if pair[1]]
        for worker, share in busy:
            worker.send(share)
        outcomes = self._own.run(own)
        for worker, _ in busy:
            outcomes |= _receive(worker)
        return outcomes


def _pickled(make: Callable[[], Env]) -> bytes:
    try:
        return cloudpickle.dumps(make)
    except Exception as error:  # Each object that cannot be pickled fails in its own way.
        raise GASValueError(
            f"Cannot send the way to make the env to another process ({error}). Give a function "
            "that creates all that the env needs, or use workers=1."
        ) from error


def _receive(worker: Worker) -> dict[int, Outcome]:
    answer, warned = worker.receive()
    for message, category in warned:
        warnings.warn(message, category, stacklevel=1)
    if isinstance(answer, str):
        raise GASError(
            f"The env failed in another process. If it works with workers=1, give a function "
            f"that imports or registers all that it needs, then makes it.\n\n{answer}"
        )
    return answer


def _serve(pickled_make: bytes, slots: range, messages: Iterator[Mapping[int, Any]]) -> Answers:
    """In a worker: make a share of the envs, then carry out orders."""
    with ExitStack() as stack:
        share = None
        for orders in messages:
            with warnings.catch_warnings(record=True) as caught:
                try:
                    if share is None:
                        make = pickle.loads(pickled_make)
                        share = _Share({slot: stack.enter_context(make()) for slot in slots})
                        caught.clear()  # The parent has seen these, from its own envs.
                    answer: Any = share.run(orders)
                except Exception:
                    answer = traceback.format_exc()
            yield answer, [(str(each.message), each.category) for each in caught]
