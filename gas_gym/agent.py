"""`GASAgent`: holds the parts together."""

import secrets
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gas_gym._kernels.jit import uncompiled_at_first
from gas_gym.acting.edits import OTHER_TDR
from gas_gym.acting.planner import Planner
from gas_gym.acting.step import predicted
from gas_gym.config import GASConfig
from gas_gym.data.dataset import Dataset
from gas_gym.data.load import load_dataset
from gas_gym.encoders.spaces import check_env_fits, find_direction
from gas_gym.envs import attached
from gas_gym.envs.success import tolerance_of
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.export.folder import export
from gas_gym.model import STAGES, Check, Column, Forecast, Model
from gas_gym.networks.distributed import SINGLE_PROCESS, ProcessGroup
from gas_gym.networks.policy_kwargs import PolicyKwargs
from gas_gym.policies import GASPolicy
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.glitches import mended
from gas_gym.reporting.summary import describe, summarise
from gas_gym.resolve import entries_of, new_model, with_extractor
from gas_gym.saving.format import Progress, as_notes, load_model, save_model
from gas_gym.torch_utils import choose_device
from gas_gym.training.callbacks import CallbackRunner, Callbacks, evaluation_env
from gas_gym.training.extend import extended
from gas_gym.training.held_data import HeldData, blanked, conformed, marks_of, with_parts
from gas_gym.training.pipeline import forecast_anew, run_stages
from gas_gym.training.practice.envs import open_envs
from gas_gym.training.practice.rounds import Practice
from gas_gym.training.resume import open_checkpoint
from gas_gym.utils.checks import whole_number
from gas_gym.utils.files import File, PathLike
from gas_gym.utils.locks import Lock, locked


class GASAgent:
    """Learns from recorded trajectories to reach any goal that they connect.

    Args:
        dataset: Anything that `load_dataset` takes.
        config: The settings, or a preset's name. By default they are derived from the data.
        env: An env, a VecEnv or an id. It supplies the action space and serves callbacks.
            Only `practice` takes steps in an env.
        seed: On a CPU, fixes the result for a given version, machine and thread count. On a GPU
            it fixes the random numbers, but sums may round differently from run to run.
        device: "auto" takes CUDA when there is one.
        policy_kwargs: As in SB3: `features_extractor_class`, `features_extractor_kwargs`,
            `normalize_images` and `net_arch`. ψ, the actor and the critics each get an extractor.

    Example:
        >>> steps = np.random.default_rng(0).uniform(-1, 1, (20, 50, 2))
        >>> walks = [{"observations": s.cumsum(axis=0) - s, "actions": s} for s in steps]
        >>> config = GASConfig(tdr_steps=400, policy_steps=100)
        >>> agent = GASAgent(walks, config, seed=0).learn()
        >>> action, state = agent.predict(np.array([0.0, 0.0]), goal=np.array([4.0, 0.0]))
        >>> bool(action[0] > 0)
        True
    """

    def __init__(
        self,
        dataset: Any,
        config: GASConfig | str | None = None,
        *,
        env: Any = None,
        seed: int | None = None,
        device: torch.device | str = "auto",
        policy_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        config = GASConfig.preset(config) if isinstance(config, str) else config or GASConfig()
        if not isinstance(config, GASConfig):
            raise GASValueError(
                f"config must be a GASConfig or a preset's name, not {type(config).__name__}. "
                "Pass an env as env=."
            )
        drawn = secrets.randbelow(2**31) if seed is None else whole_number("seed", seed, 0)
        networks = PolicyKwargs.read(policy_kwargs)
        chosen, env = choose_device(device), attached.attach(env)
        data = _prepared(load_dataset(dataset), env, config)
        entries = entries_of(data)
        config = with_extractor(config, entries, networks)
        actions = ActionScale.fit(data._rows().taken(), (env or data).action_space)
        model = new_model(entries, actions, config, networks, drawn)
        model.fingerprint, model.marks = data.fingerprint, marks_of(data)
        model.tolerance = tolerance_of(env, data.achieved_goals) or data.tolerance
        model.action_names, model.period, model.topics = data.action_names, data.period, data.topics
        self._hold(model, data, env, chosen)
        attached.check_gives_goal(env, data, model.encoder)
        self._any_seed = seed is None

    def _hold(self, model: Model, dataset: Dataset | None, env: Any, device: torch.device) -> None:
        self._data, self._env, self.device = HeldData(dataset, model), env, device
        self._any_seed, self._group, self._lock = False, SINGLE_PROCESS, Lock()
        self.logger = Logger(folder=None, output_formats=[])
        model.to(device)
        self._model = model
        self._planner: Planner | None = None
        self._policy: GASPolicy | None = None
        if env is not None:
            self._check_env(env.observation_space, env.action_space)

    @locked
    def _adopt(self, model: Model) -> None:
        """Make a model the agent's own. The planner follows it, with the same edits."""
        model.to(self.device)
        if self._planner is not None and model.graph is not None:
            model.edits = ()
            self._planner._become(model.planner())
        self._model, self._policy = model, None

    def _working_copy(self) -> Model:
        """Return a model to change, which leaves the agent as it is until it is adopted."""
        model = self._model
        model.carrying(self.planner if model.edits else self._planner)  # Raises if it cannot.
        return replace(model, edits=(), finished=[*model.finished], health=[*model.health])

    @property
    def _dataset(self) -> Dataset | None:
        return self._data.whole(self._model, self.device)

    def _join(self, group: ProcessGroup) -> None:
        """Learn as one of the processes that torchrun started, from a share of the data."""
        if group.size > 1 and self._dataset is not None and (read := group.read_all):
            group.split(self.config.batch_size)
            self._data = HeldData(group.share(self._dataset), self._model)
            self._group = replace(group, read_all=lambda: _prepared(read(), self._env, self.config))
            self._model.seed = group.broadcast(self._model.seed)

    def _check_env(self, observation_space: Any, action_space: Any) -> None:
        check_env_fits(self._model.encoder, observation_space)
        self._model.actions.check(action_space)

    @property
    def config(self) -> GASConfig:
        """The settings, with each derived value filled in once its stage has begun."""
        return self._model.config

    @property
    def seed(self) -> int:
        return self._model.seed

    @property
    def period(self) -> float | None:
        """The seconds from one step to the next in the data, if they are known."""
        return self._model.period

    @property
    def notes(self) -> dict[str, Any]:
        """Your own dict of JSON values, such as the robot's name. `save` and `export` keep it."""
        return self._model.notes

    @notes.setter
    def notes(self, notes: dict[str, Any]) -> None:
        self._model.notes = as_notes(notes)

    @property
    def num_timesteps(self) -> int:
        """The updates so far, and any steps of practice. SB3's callbacks and logs count in it."""
        return self._model.updates + self._model.practice_steps

    @property
    def health(self) -> list[Check]:
        """The checks made after each stage. A failed one has a `problem`, and has warned."""
        return list(self._model.health)

    @property
    def columns(self) -> list[Column]:
        """Each column's `name`, its `role` and the `evidence` for it, once ψ has been learned."""
        return self._model.described_columns()

    def forecast(self, tolerance: Any = None) -> Forecast:
        """Estimate the success rate with no env, from episodes in a model or a replay of the data.

        `learn()` ends by making it and `save` keeps it. It knows nothing of later edits or data.

        Args:
            tolerance: In the goal's units, as `Goal` takes it. By default it is the env's own test,
                else a few steps. The result states it.
        """
        if self._model.forecast is None:
            forecast_anew(self._model, self._dataset, self.device)
        assert self._model.forecast is not None
        return self._model.forecast if tolerance is None else self._model.forecast.within(tolerance)

    def arrived(self, observation: Any, goal: Any = None, *, tolerance: Any = None) -> Any:
        """Return whether an observation meets its goal, as `Planner.arrived` does."""
        return self.planner.arrived(observation, goal, tolerance=tolerance)

    @property
    @locked
    def planner(self) -> Planner:
        if self._planner is None or self._model.graph is None:
            self._planner = self._model.planner()
        elif self._planner._graph is not self._model.graph:
            self._adopt(self._model)
        return self._planner

    @property
    @locked
    def policy(self) -> GASPolicy:
        """The low-level policy, which acts on `GASPlannerWrapper`'s observations."""
        if self._policy is None or self._policy.actor is not self._model.actor:
            planner = None if self._model.graph is None else self.planner  # It may drop the policy.
            self._policy = GASPolicy(self._model)
            self._policy._planner = planner
        return self._policy

    def learn(
        self,
        *,
        callback: Callbacks = None,
        progress_bar: bool | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Self:
        """Run each of the three stages that has not finished yet.

        Args:
            callback: SB3 callbacks, called after every update. `EvalCallback` waits for the policy.
            progress_bar: Show progress on standard error. By default, if a person can see it.
            checkpoint: A file to write about every 15 seconds and after each stage.
            resume: Carry on from `checkpoint`, or start afresh if it does not exist.
        """
        wanted, saved, unfinished = self._working_copy(), None, None
        if (data := self._dataset) is not None:
            wanted.fingerprint, wanted.marks = data.fingerprint, marks_of(data)
        if resume or len(wanted.finished) < len(STAGES):
            saved, unfinished = self._group.on_rank_zero(
                lambda: open_checkpoint(checkpoint, wanted, resume=resume, any_seed=self._any_seed)
            ) or (None, None)
        if saved is not None and len(saved.finished) >= len(wanted.finished) < len(STAGES):
            self._adopt(replace(saved, notes=saved.notes | wanted.notes))
        else:
            unfinished = None
        stages = [stage for stage in STAGES if stage not in self._model.finished]
        if not (stages or resume):
            warnings.warn(
                "Every stage has finished, so learn() has nothing to do. To redo a stage, call "
                "learn_tdr(), build_graph() or learn_policy().",
                GASWarning,
                stacklevel=2,
            )
        return self._run(stages, {}, callback, progress_bar, checkpoint, unfinished)

    def learn_tdr(
        self, *, callback: Callbacks = None, progress_bar: bool | None = None, **settings: Any
    ) -> Self:
        """Learn ψ afresh, with any `settings` changed. The graph and the policy are dropped."""
        return self._run(["tdr"], settings, callback, progress_bar)

    def build_graph(self, *, progress_bar: bool | None = None, **settings: Any) -> Self:
        """Build the graph on the current ψ, with any of the graph's `settings` changed."""
        return self._run(["graph"], settings, None, progress_bar)

    def learn_policy(
        self, *, callback: Callbacks = None, progress_bar: bool | None = None, **settings: Any
    ) -> Self:
        """Learn the policy afresh on the current ψ, with any of its `settings` changed."""
        return self._run(["policy"], settings, callback, progress_bar)

    def extend(
        self, dataset: Any, *, fine_tune: bool = False, progress_bar: bool | None = None
    ) -> Self:
        """Add new trajectories' nodes and edges to the graph. The old data is not needed.

        It warns if they lie outside what ψ has seen. The planner, its edits and its wrappers carry
        on with the larger graph.

        Args:
            dataset: Anything that `load_dataset` takes.
            fine_tune: First train ψ and the policy on the new data, holding them to what they did
                elsewhere. It takes about a third of the updates that learning did.
            progress_bar: Show fine-tuning's progress, as `learn` does.
        """
        model, _ = self._working_copy(), self.planner
        data = _prepared(conformed(load_dataset(dataset), model), self._env, model.config)
        runner = CallbackRunner(self, model, progress_bar=progress_bar) if fine_tune else None
        model = extended(model, data, self.device, runner)
        self._adopt(with_parts(model, *sorted(self._data.covers), data.fingerprint))
        self._data.add(data.fingerprint, data)
        if problem := model.health[-1].problem:
            warnings.warn(problem, GASWarning, stacklevel=2)
        return self

    def practice(
        self,
        env: Any,
        steps: int,
        *,
        cost: str | None = None,
        callback: Callbacks = None,
        progress_bar: bool | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Self:
        """Improve in an env: explore, learn the edges' outcomes, extend the graph and fine-tune.

        Each version is tried on the same episodes, and the best is kept, which may be the one that
        was given. The original data is used if the agent holds it. Exploring takes random actions.

        Args:
            env: An env, an id, a Gymnasium vector env or an SB3 VecEnv.
            steps: The most steps to take, over all of the envs.
            cost: The key of `info` that holds each step's cost, or "-reward", as for `collect`.
            callback: SB3 callbacks, called after every step of the envs.
            progress_bar: Show progress on standard error. By default, if a person can see it.
            checkpoint: A file to write after each round. It also loads as the best agent so far.
            resume: Carry on from `checkpoint`, or start afresh if it does not exist.
        """
        model, _, _ = self._working_copy(), self.planner, self.policy
        steps = whole_number("steps", steps, 1)
        attached.check_can_evaluate(evaluation_env(callback), model.encoder)
        with ExitStack() as made:
            envs = open_envs(env, model.encoder, made)
            self._check_env(envs.observation_space, envs.action_space)
            made.callback(setattr, self, "_env", self._env)
            self._env = envs.for_callbacks() if callback else None
            runner = CallbackRunner(self, model, callback, progress_bar, checkpoint)
            practice = Practice(runner, envs, steps, cost)
            practice.open(checkpoint, resume=resume)
            practice.run()
        return self

    def _run(
        self,
        names: list[str],
        settings: dict[str, Any],
        callback: Callbacks,
        progress_bar: bool | None,
        checkpoint: PathLike | None = None,
        unfinished: Progress | None = None,
    ) -> Self:
        if not names:
            return self
        before, model = self._model, self._working_copy()
        self._data.check_complete(model)
        if "tdr" in names and self._planner is not None and self._planner.edits:
            raise GASValueError(OTHER_TDR)
        if "policy" in names:
            attached.check_can_evaluate(evaluation_env(callback), model.encoder)
        data, is_redo, finished = self._dataset, names[0] in before.finished, False
        assert data is not None
        # EvalCallback insists that its model has an env, though it only ever uses its own.
        self._env = self._env or evaluation_env(callback)
        # Callbacks see the work as it goes. The planner stays as it is until it has a new graph.
        self._model, self._policy = model, None
        try:
            runner = CallbackRunner(self, model, callback, progress_bar, checkpoint)
            finished = run_stages(runner, data, names, settings, unfinished)
            runner.finish()
        finally:
            # A redo that does not finish must not cost what it was to replace.
            self._adopt(model if finished or not is_redo else before)
        if is_redo and not finished:
            warnings.warn(
                f"A callback stopped the {names[0]} stage, so the agent keeps what it had. To keep "
                "a stage as far as it came, save the agent from the callback.",
                GASWarning,
                stacklevel=3,
            )
        return self

    @uncompiled_at_first
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        goal: Any = None,
        tolerance: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return `(action, state)` for one observation or a batch, as SB3's models do.

        The goal is `goal`, which may be a test on observations, else the observation's
        `desired_goal`. An observation from `GASPlannerWrapper` brings its direction instead.
        `state` is the episode's memory: pass it back, or drop it to have every step decided afresh.
        `tolerance` is the goal's, as `Goal` takes it.
        """
        policy = self.policy
        size = self._model.config.latent_size
        if goal is None and find_direction(observation, self._model.encoder, size) is not None:
            return policy.predict(observation, state, episode_start, deterministic)
        planner, encoder = self.planner, self._model.encoder
        slots = self._model.slots(planner, policy._player(), policy._noise(deterministic))
        given = observation, state, episode_start, goal, tolerance
        actions, state, states = predicted(slots, encoder, *given)
        if policy._is_time_to_check() and not planner._router.near_data(states).all():
            policy._warn_once("The observation is far from all of the data")
        return actions, state

    def save(self, path: File) -> None:
        """Write one file, atomically, or to a stream. It is enough to act, after any stage."""
        save_model(path, self._model.carrying(self._planner))

    def export(self, folder: PathLike) -> list[Path]:
        """Write a Python package whose `Agent` acts as this one does, with no torch.

        The folder also has ψ and the actor as ONNX, and the graph as GraphML. Returns its paths.
        """
        return export(self._model.carrying(self._planner), folder)

    @classmethod
    def load(
        cls,
        path: File,
        env: Any = None,
        device: torch.device | str = "auto",
        *,
        dataset: Any = None,
        policy_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read a saved agent. With `dataset`, it can redo a stage.

        No code in the file can run, so an agent with its own extractor needs its `policy_kwargs`.
        """
        chosen, model = choose_device(device), load_model(path, PolicyKwargs.read(policy_kwargs))
        env = attached.attach(env)
        data = None if dataset is None else conformed(load_dataset(dataset), model)
        agent = cls.__new__(cls)
        agent._hold(model, data and _prepared(data, env, model.config), env, chosen)
        return agent

    def summary(self) -> dict[str, Any]:
        """Return what the agent holds, its settings and its health, as plain values."""
        return summarise(self._model)

    def set_logger(self, logger: Logger) -> None:
        """Log to an SB3 logger, such as `configure(folder, ["csv", "tensorboard"])`."""
        self.logger = logger

    def dump_logs(self) -> None:
        """Write out what has been logged, for SB3's callbacks."""
        self.logger.dump(self.num_timesteps)

    def get_env(self) -> VecEnv | None:
        """Return the env that was given, for SB3's callbacks."""
        env = self._env
        return env if env is None or isinstance(env, VecEnv) else DummyVecEnv([lambda: env])

    def get_vec_normalize_env(self) -> None:
        """Return None, for SB3's callbacks: the agent scales its own inputs."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy all that was learned, and the planner's edits. Data, env and logger are shared."""
        twin = memo[id(self)] = object.__new__(type(self))
        for shared in (self._env, self.logger, self._group):
            memo.setdefault(id(shared), shared)
        if self._planner is not None:
            self._planner._copy(memo)
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"GASAgent({describe(self._model)})"


def _prepared(dataset: Dataset, env: attached.Attached | None, config: GASConfig) -> Dataset:
    dataset = attached.fit_to_goals(dataset, env)
    result = mended(blanked(dataset), config)
    result.fingerprint = dataset.fingerprint  # A checkpoint is of the data as it was given.
    return result
