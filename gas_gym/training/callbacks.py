"""Running a trainer for a user: progress bars, SB3's callbacks and logger, and checkpoints."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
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
from gas_gym.networks.trainer import Trainer
from gas_gym.saving.format import Progress, save_model
from gas_gym.utils.files import PathLike
from gas_gym.utils.progress import is_watched, progress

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
        callback: Callbacks = None,
        progress_bar: bool | None = False,
        checkpoint: PathLike | None = None,
    ) -> None:
        self.agent, self.model, self.group = agent, model, agent._group
        # SB3's bar needs the total at the start, before it is derived, so ours stands in for it.
        listed = list(_each(callback))
        self.given = [each for each in listed if not isinstance(each, ProgressBarCallback)]
        wanted = is_watched() if progress_bar is None else progress_bar
        self.progress_bar = self.group.is_rank_zero and (wanted or self.given != listed)
        self.checkpoint = checkpoint if self.group.is_rank_zero else None
        self.callbacks = CallbackList(self.given)
        self.callbacks.init_callback(agent)
        self.callbacks.on_training_start({"self": agent}, {})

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
        callbacks = [each for each in self.given if can_act or not evaluation_env(each)]
        label, saved_at = f"Learning the {trainer.name}", time.monotonic()
        with progress(label, trainer.steps, show=self.progress_bar, done=trainer.done) as advance:
            for checked in trainer.run():
                self.model.updates += 1
                if checked and budget and getattr(self.model.requested, budget) is None:
                    trainer.shorten_if_level()
                    self.model.config = self.model.config.replace(**{budget: trainer.steps})
                advance(1, trainer.steps)
                if checked:
                    self.log("train", trainer.losses, self.model.updates)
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

    def save(self, unfinished: Progress | None = None) -> None:
        if self.checkpoint is not None:
            save_model(self.checkpoint, self.model.carrying(self.agent._planner), unfinished)

    def log(self, section: str, values: Mapping[str, Any], updates: int) -> None:
        """Write out some values, at the step that counts these updates and all of practice."""
        step = updates + self.agent._model.practice_steps
        for name, value in values.items():
            self.agent.logger.record(f"{section}/{name}", value)
        self.agent.logger.record("time/total_timesteps", step)
        self.agent.logger.dump(step)

    def report(self, checks: list[Check]) -> None:
        self.log("health", {check.name: check.value for check in checks}, self.model.updates)
        for problem in filter(None, (check.problem for check in checks)):
            warnings.warn(problem, GASWarning, stacklevel=5)

    def finish(self) -> None:
        self.callbacks.on_training_end()
