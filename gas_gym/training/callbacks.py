"""Running a trainer for a user: progress bars, SB3's callbacks and logger, and checkpoints."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from stable_baselines3.common.callbacks import (
    BaseCallback,
    CallbackList,
    ConvertCallback,
    EvalCallback,
    EventCallback,
    ProgressBarCallback,
)
from stable_baselines3.common.vec_env import VecEnv

from gas_gym.errors import GASValueError, GASWarning
from gas_gym.model import Check, Model
from gas_gym.networks.distributed import ProcessGroup
from gas_gym.networks.trainer import Trainer
from gas_gym.saving.format import Progress, save_model
from gas_gym.utils.files import PathLike
from gas_gym.utils.progress import progress

CHECKPOINT_SECONDS = 15.0

Callbacks = BaseCallback | Callable[..., bool] | list[Any] | None


def _each(callback: Callbacks) -> Iterator[BaseCallback]:
    if isinstance(callback, list | tuple | CallbackList):
        for item in callback.callbacks if isinstance(callback, CallbackList) else callback:
            yield from _each(item)
    elif isinstance(callback, BaseCallback):
        yield callback
    elif callable(callback):
        yield ConvertCallback(callback)
    elif callback is not None:
        raise GASValueError(
            f"callback must be an SB3 callback, a function or a list of them, not {callback!r}."
        )


def evaluation_env(callback: Callbacks) -> VecEnv | None:
    """Return the env of the first `EvalCallback` among these callbacks and those they trigger."""
    for each in _each(callback):
        if isinstance(each, EvalCallback):
            return each.eval_env
        if isinstance(each, EventCallback) and (env := evaluation_env(each.callback)):
            return env
    return None


class CallbackRunner:
    """Serves one call of `learn`. `agent` is what callbacks see as their model."""

    def __init__(
        self,
        agent: Any,
        model: Model,
        callback: Callbacks,
        progress_bar: bool,
        checkpoint: PathLike | None,
        group: ProcessGroup,
    ) -> None:
        self.agent, self.model, self.group = agent, model, group
        # SB3's bar needs the total at the start, before it is derived, so ours stands in for it.
        given = list(_each(callback))
        others = [each for each in given if not isinstance(each, ProgressBarCallback)]
        self.progress_bar = group.is_rank_zero and (progress_bar or others != given)
        self.checkpoint = checkpoint if group.is_rank_zero else None
        self.callbacks = CallbackList(others)
        self.callbacks.init_callback(agent)
        self.callbacks.on_training_start({"self": agent}, {})

    @property
    def _timesteps(self) -> int:
        return self.model.updates + self.agent._model.practice_steps

    def train(
        self, stage: str, trainer: Trainer, resumed: Progress | None, budget: str | None = None
    ) -> bool:
        """Run a trainer to its end. Returns False if a callback stopped it.

        Args:
            budget: The setting that holds its updates. Unless the user set it, it may be cut.
        """
        if resumed:
            trainer.restore(resumed.done, resumed.state(trainer.state()))
            trainer.best.copy_(resumed.tensors.get("best", trainer.best))
        trainer.group = self.group
        self.group.broadcast_tensors(trainer.state().values())
        can_act = stage == "policy" and self.model.graph is not None
        callbacks = [
            each for each in self.callbacks.callbacks if can_act or not evaluation_env(each)
        ]
        logger, saved_at = self.agent.logger, time.monotonic()
        label = f"Learning the {trainer.name}"
        with progress(label, trainer.steps, show=self.progress_bar, done=trainer.done) as advance:
            for checked in trainer.run():
                self.model.updates += 1
                if checked and budget and getattr(self.model.requested, budget) is None:
                    trainer.shorten_if_level()
                    self.model.config = self.model.config.replace(**{budget: trainer.steps})
                advance(1, trainer.steps)
                if checked:
                    for name, loss in trainer.losses.items():
                        logger.record(f"train/{name}", loss)
                    logger.record("time/total_timesteps", self._timesteps)
                    logger.dump(self._timesteps)
                # A list, so that every callback sees the step even when one stops the run.
                go_on = all([callback.on_step() for callback in callbacks])
                if not go_on or time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    trainer.check_finite()
                    state = trainer.state() | {"best": trainer.best}
                    self.save(Progress.of(stage, trainer.done, state))
                    saved_at = time.monotonic()
                if not go_on:
                    return False
        return True

    def without_callbacks(self, model: Model) -> "CallbackRunner":
        """Return a runner for training that is only a part of what the callbacks follow."""
        return CallbackRunner(self.agent, model, None, False, None, self.group)

    def save(self, unfinished: Progress | None = None) -> None:
        if self.checkpoint is not None:
            save_model(self.checkpoint, self.model.carrying(self.agent._planner), unfinished)

    def report(self, checks: list[Check]) -> None:
        for check in checks:
            self.agent.logger.record(f"health/{check.name}", check.value)
            if check.problem:
                warnings.warn(check.problem, GASWarning, stacklevel=5)
        self.agent.logger.dump(self._timesteps)

    def finish(self) -> None:
        self.callbacks.on_training_end()
