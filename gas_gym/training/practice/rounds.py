"""Practice goes in rounds: explore, learn from all that was recorded, and try the result."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gas_gym.data.dataset import Dataset
from gas_gym.errors import GASValueError, GASWarning, TooLittleDataError
from gas_gym.model import PRACTICE, Model
from gas_gym.saving.format import Progress, save_model
from gas_gym.training.callbacks import CallbackRunner
from gas_gym.training.held_data import with_parts
from gas_gym.training.practice.envs import Envs
from gas_gym.training.practice.episodes import Recorder
from gas_gym.training.practice.exploration import Exploration
from gas_gym.training.practice.learner import Learner
from gas_gym.training.practice.log import Log
from gas_gym.training.practice.trial import Trial, described, matches
from gas_gym.training.resume import open_checkpoint
from gas_gym.utils.files import PathLike
from gas_gym.utils.progress import progress

_MOST_ROUNDS, _STEPS_PER_ROUND = 3, 15_000
# Of the steps, for all of the trials together.
_TRIALS = 0.35
# A later trial may take this many times the steps of the first.
_OVERRUN = 1.25


class Practice:
    """One call of `practice`. The agent has each version in turn, and the best at the end."""

    def __init__(self, runner: CallbackRunner, envs: Envs, steps: int, cost: str | None) -> None:
        self.runner, self.agent, self.envs, self.cost = runner, runner.agent, envs, cost
        self.learner = Learner(self.agent, runner.model)
        index, keys = runner.model.goal_index, getattr(envs.observation_space, "spaces", {})
        in_images = runner.model.encoder.images and len(runner.model.encoder.shapes) > 1
        if index and not (len(index.columns) or in_images or "achieved_goal" in keys):
            raise GASValueError(
                "The agent's partial goals are not columns of its state, so practice needs an "
                "'achieved_goal' in the env's observations. Add one with a wrapper."
            )
        self.episodes: Dataset | None = None
        """Those that the best version has learned from."""
        self.given = self.best = self.current = runner.model
        self.steps, self.done, self.round = steps, 0, 0
        self.rounds = int(np.clip(steps // _STEPS_PER_ROUND, 1, _MOST_ROUNDS))
        self.trial_steps = int(_TRIALS * steps / (1 + _OVERRUN * self.rounds))
        if self.trial_steps < 2 * envs.size:
            raise GASValueError(f"{steps} steps are too few to practise with. Give thousands.")
        self.log, self.refusal = Log({}), ""
        self.earlier = self.given.practice_steps
        """The steps of practice before this one began, which may have been in an earlier call."""
        self.quotas: np.ndarray | None = None
        self.results, self.tried = np.empty((0, 3)), list[np.ndarray]()
        """Of the best version's trial, and of those of the versions that did worse."""

    @property
    def seed(self) -> int:
        return self.given.seed + self.earlier

    def open(self, path: PathLike | None, *, resume: bool) -> None:
        """Carry on from a checkpoint, or set one aside to start afresh."""
        found = open_checkpoint(path, self.given, resume=resume, any_seed=False)
        if found is None:
            return
        best, saved = found
        if saved is None or saved.stage != PRACTICE or saved.tensors["steps"] != self.steps:
            raise GASValueError(
                f"Cannot resume from {path}: it is not of {self.steps} steps of practice. "
                "Use the same steps, or start afresh without resuming."
            )
        if set(self.given.parts) - set(best.parts):
            raise GASValueError(
                f"Cannot resume from {path}: the agent has gained data since, which would be "
                "lost. Start afresh without resuming."
            )
        tensors, self.earlier = dict(saved.tensors), best.practice_steps
        self.done, self.round, _ = saved.done, int(tensors.pop("round")), tensors.pop("steps")
        self.results, quotas = (tensors.pop(name).numpy() for name in ("results", "quotas"))
        if len(quotas) != self.envs.size:
            raise GASValueError(
                f"Cannot resume from {path}: it ran {len(quotas)} envs. Use as many."
            )
        if ("costs" in tensors) != (self.cost is not None):
            raise GASValueError(f"Cannot resume from {path}: cost= has changed. Pass the same.")
        best.to(self.agent.device)
        self.best, self.quotas, self.log = replace(best, edits=()), quotas, Log(tensors)

    def run(self) -> None:
        shown = self.runner.progress_bar
        with progress("Practising", self.steps, show=shown, done=self.done) as self.advance:
            self.player = Recorder(self.envs, self.log, self.cost, self._on_step)
            try:
                self._take(self.best)
                if self.quotas is None:
                    self._try()
                while self.round < self.rounds and not self.player.stopped:
                    self._explore()
                    if not self.player.stopped:
                        self._learn_and_try()
            except BaseException as error:
                # A failed call changes nothing. Ctrl-C keeps what was gained, as a callback does.
                if isinstance(error, Exception):
                    self.best, self.episodes, self.done = self.given, None, 0
                    self.earlier = self.given.practice_steps
                raise
            finally:
                self._take(self.best, margin=False)
                if self.episodes is not None:
                    self.agent._data.add(self.best.parts[-1], self.episodes)
        self.runner.finish()
        if self.best is self.given and not self.player.stopped:
            why = "no version did as well" if len(self.results) else "no episode could finish"
            why += f" in its trials of {self.trial_steps:,} steps"
            if len(self.results) and self.tried:
                others = " and ".join(map(described, self.tried))
                why += (
                    f": the agent reached {described(self.results)}, and its new versions {others}"
                )
            if self.refusal:
                why = f"its episodes gave too little to learn from ({self.refusal})"
            warnings.warn(
                f"Practice left the agent as it was, since {why}. Give it more steps.",
                GASWarning,
                stacklevel=3,
            )

    def _take(self, model: Model, *, margin: bool = True) -> None:
        self.version, self.current = model, replace(model, practice_steps=self.earlier + self.done)
        self.agent._adopt(self.current)
        self.planner = self.agent.planner
        if margin and model.routes.is_modelled:
            # An agent that explores, or waits at a closed way, drifts further than a route allows.
            self.planner._router.margin = self.planner._router.horizon
            self.planner._router.edit(self.planner._changes)

    def _on_step(self, variables: dict[str, Any]) -> bool:
        self.done += self.envs.size
        self.current.practice_steps += self.envs.size
        self.advance(self.envs.size)
        self.runner.callbacks.update_locals(variables)
        return self.runner.callbacks.on_step()

    def _explore(self) -> None:
        left, seed = self.rounds - self.round, self.seed + 1 + self.round
        steps = int((self.steps - self.done) / left - _OVERRUN * self.trial_steps)
        lesson = Exploration(self.current, self.planner, self.envs.size, seed)
        self.player.play(self.current, self.planner, lesson, steps, seed, searches=False)

    def _learn_and_try(self) -> None:
        self.round += 1
        try:
            version, episodes = self.learner.next_version(self.log, self.planner)
        except TooLittleDataError as error:  # Such as that no object has moved yet.
            self.refusal = str(error)
            return
        self.refusal = ""
        self._take(with_parts(version, f"{PRACTICE} {self.given.seed + self.given.practice_steps}"))
        self._try()
        self.episodes = episodes if self.best is self.version else self.episodes

    def _try(self) -> None:
        trial = Trial(self.learner.first, self.envs.size, self.quotas, self.seed)
        steps = self.trial_steps if self.quotas is None else int(_OVERRUN * self.trial_steps)
        self.player.play(self.current, self.planner, trial, steps, self.seed)
        if self.player.stopped:
            return
        if self.quotas is None:
            self.quotas, self.results = trial.played, trial.results
        elif matches(trial.results, self.results):
            self.best, self.results, self.quotas = self.version, trial.results, trial.played
        else:
            self.tried.append(trial.results)
        count, nodes = len(trial.results), len(self.planner._graph.nodes)
        rate = trial.results[:, 1].sum() / max(count, 1)
        figures = {"success_rate": rate, "episodes": count, "nodes": nodes}
        self.runner.log("practice", figures, self.current.updates)
        self._save()

    def _save(self) -> None:
        if self.runner.checkpoint is None:
            return
        own = dict(steps=self.steps, round=self.round, results=self.results, quotas=self.quotas)
        arrays = {name: np.array(value) for name, value in own.items()} | self.log.joined()
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        best = replace(self.best, practice_steps=self.earlier).carrying(self.planner)
        save_model(self.runner.checkpoint, best, Progress(PRACTICE, self.done, tensors))
