"""`GASAgent`: holds the parts together."""

import dataclasses
import secrets
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gas_gym._kernels.jit import hurried
from gas_gym.config import GASConfig
from gas_gym.data.dataset import Dataset
from gas_gym.data.load import load_dataset
from gas_gym.envs.attached import (
    Attached,
    attach,
    check_can_evaluate,
    check_gives_goal,
    fit_to_goals,
)
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.export.folder import export
from gas_gym.model import STAGES, Check, Column, Forecast, Model, layout_of
from gas_gym.planning.planner import Planner
from gas_gym.planning.state import PlannerState
from gas_gym.policies import GASPolicy
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.glitches import mended
from gas_gym.preprocessing.spaces import check_env_fits, find_direction
from gas_gym.presets import END_TO_END
from gas_gym.reporting.summary import describe, summarise
from gas_gym.saving.format import Progress, load_model, save_model
from gas_gym.torch_layers.policy_kwargs import PolicyKwargs
from gas_gym.torch_utils import choose_device
from gas_gym.training.callbacks import CallbackRunner, Callbacks, evaluation_env
from gas_gym.training.distributed import SINGLE_PROCESS, ProcessGroup
from gas_gym.training.extend import extended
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
        seed: Fixes the result for a given version, machine and thread count.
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
        if seed is not None and not (isinstance(seed, Integral) and seed >= 0):
            raise GASValueError(f"seed must be a whole number from 0 up, or None, not {seed!r}.")
        networks = PolicyKwargs.read(policy_kwargs)
        chosen, attached = choose_device(device), attach(env)
        data = _read(dataset, attached, config)
        if networks.features_extractor_class and layout_of(data, config).images:
            config = config.replace(**END_TO_END)
        layout = layout_of(data, config)
        actions = ActionScale.fit(
            np.delete(data.actions, data.episode_ends - 1, axis=0),
            attached.action_space if attached else data.action_space,
        )
        drawn = secrets.randbelow(2**31) if seed is None else int(seed)
        model = Model(layout, actions, config, config, drawn, data.fingerprint)
        model.policy_kwargs = networks
        self._hold(model, data, attached, chosen)
        check_gives_goal(attached, data, layout)
        self._any_seed = seed is None

    def _hold(
        self, model: Model, dataset: Dataset | None, env: Attached | None, device: torch.device
    ) -> None:
        self._dataset, self._env, self.device = dataset, env, device
        self._any_seed, self._group, self._lock = False, SINGLE_PROCESS, Lock()
        self.logger = Logger(folder=None, output_formats=[])
        self._adopt(model)
        if env is not None:
            self._check_env(env.observation_space, env.action_space)

    def _adopt(self, model: Model) -> None:
        model.to(self.device)
        self._model = model
        self._planner: Planner | None = None
        self._policy: GASPolicy | None = None

    def _join(self, group: ProcessGroup) -> None:
        """Learn as one of the processes that torchrun started, from a share of the data."""
        if group.size > 1 and self._dataset is not None:
            group.split(self.config.batch_size)
            self._group, self._dataset = group, group.share(self._dataset)
            self._model.seed = group.broadcast(self._model.seed)

    def _check_env(self, observation_space: Any, action_space: Any) -> None:
        check_env_fits(self._model.layout, observation_space)
        self._model.actions.check(action_space)

    @property
    def config(self) -> GASConfig:
        """The settings, with each derived value filled in once its stage has begun."""
        return self._model.config

    @property
    def seed(self) -> int:
        return self._model.seed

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

    def forecast(self) -> Forecast:
        """Estimate the success rate with no env, from episodes inside a model of the data.

        `learn()` ends by making it and `save` keeps it. It knows nothing of later edits or data.
        """
        if self._model.forecast is None:
            forecast_anew(self._model, self._dataset, self.device)
        assert self._model.forecast is not None
        return self._model.forecast

    @property
    @locked
    def planner(self) -> Planner:
        if self._planner is None or self._planner._graph is not self._model.graph:
            self._planner = self._model.planner()
        return self._planner

    @property
    @locked
    def policy(self) -> GASPolicy:
        """The low-level policy, which acts on `GASPlannerWrapper`'s observations."""
        if self._policy is None or self._policy.actor is not self._model.actor:
            self._policy = GASPolicy(self._model)
        return self._policy

    def learn(
        self,
        *,
        callback: Callbacks = None,
        progress_bar: bool = False,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Self:
        """Run each of the three stages that has not finished yet.

        Args:
            callback: SB3 callbacks, called after every update. `EvalCallback` waits for the policy.
            progress_bar: Show progress on standard error.
            checkpoint: A file to write about every 15 seconds and after each stage.
            resume: Carry on from `checkpoint`, or start afresh if it does not exist.
        """
        fingerprint = (self._dataset or self._model).fingerprint
        wanted = dataclasses.replace(self._model, fingerprint=fingerprint)
        saved, unfinished = self._group.on_rank_zero(
            lambda: open_checkpoint(checkpoint, wanted, resume=resume, any_seed=self._any_seed)
        ) or (None, None)
        if saved is not None:
            self._adopt(saved)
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
        self, *, callback: Callbacks = None, progress_bar: bool = False, **settings: Any
    ) -> Self:
        """Learn ψ afresh, with any `settings` changed. The graph and the policy are dropped."""
        return self._run(["tdr"], settings, callback, progress_bar)

    def build_graph(self, *, progress_bar: bool = False, **settings: Any) -> Self:
        """Build the graph on the current ψ, with any of the graph's `settings` changed."""
        return self._run(["graph"], settings, None, progress_bar)

    def learn_policy(
        self, *, callback: Callbacks = None, progress_bar: bool = False, **settings: Any
    ) -> Self:
        """Learn the policy afresh on the current ψ, with any of its `settings` changed."""
        return self._run(["policy"], settings, callback, progress_bar)

    def extend(self, dataset: Any, *, fine_tune: bool = False, progress_bar: bool = False) -> Self:
        """Add new trajectories' nodes and edges to the graph. The old data is not needed.

        It warns if they lie outside what ψ has seen. The planner, its edits and its wrappers carry
        on with the larger graph.

        Args:
            dataset: Anything that `load_dataset` takes.
            fine_tune: First train ψ and the policy on the new data, holding them to what they did
                elsewhere. It takes about a third of the updates that learning did.
            progress_bar: Show fine-tuning's progress on standard error.
        """
        planner, model = self.planner, dataclasses.replace(self._model, edits=())
        data = _read(dataset, self._env, model.config)
        runner = CallbackRunner(self, model, None, progress_bar, None, SINGLE_PROCESS)
        model = extended(model, data, self.device, runner if fine_tune else None)
        self._replace_model(planner, model)
        if problem := model.health[-1].problem:
            warnings.warn(problem, GASWarning, stacklevel=2)
        return self

    def practice(
        self,
        env: Any,
        steps: int,
        *,
        callback: Callbacks = None,
        progress_bar: bool = False,
        checkpoint: PathLike | None = None,
        resume: bool = False,
    ) -> Self:
        """Improve in an env: explore, learn the edges' outcomes, extend the graph and fine-tune.

        Each version is tried on the same episodes, and the best is kept, which may be the one that
        was given. The original data is used if the agent holds it. Exploring takes random actions.

        Args:
            env: An env, an id, a Gymnasium vector env or an SB3 VecEnv.
            steps: The most steps to take, over all of the envs.
            callback: SB3 callbacks, called after every step of the envs.
            progress_bar: Show progress on standard error.
            checkpoint: A file to write after each round. It also loads as the best agent so far.
            resume: Carry on from `checkpoint`, or start afresh if it does not exist.
        """
        planner, model = self.planner, dataclasses.replace(self.policy._model, edits=())
        steps = whole_number("steps", steps, 1)
        if not (resume and checkpoint):
            open_checkpoint(checkpoint, model, resume=resume, any_seed=False)
        check_can_evaluate(evaluation_env(callback), model.layout)
        self._env = self._env or evaluation_env(callback)
        with ExitStack() as made:
            envs = open_envs(env, model.layout, made)
            self._check_env(envs.observation_space, envs.action_space)
            runner = CallbackRunner(self, model, callback, progress_bar, checkpoint, SINGLE_PROCESS)
            adopt = partial(self._replace_model, planner)
            practice = Practice(runner, self._dataset, envs, steps, adopt)
            if resume and checkpoint:
                practice.resume(checkpoint)
            practice.run()
        return self

    def _replace_model(self, planner: Planner, model: Model) -> Planner:
        """Whoever holds the planner carries on with the new model's, and with the same edits."""
        planner._become(model.planner())
        self._model, self._policy = model, None
        return planner

    def _run(
        self,
        names: list[str],
        settings: dict[str, Any],
        callback: Callbacks,
        progress_bar: bool,
        checkpoint: PathLike | None = None,
        unfinished: Progress | None = None,
    ) -> Self:
        if not names:
            return self
        if self._dataset is None:
            raise GASValueError("Learning needs data. Use GASAgent.load(path, dataset=...).")
        if "policy" in names:
            check_can_evaluate(evaluation_env(callback), self._model.layout)
        # EvalCallback insists that its model has an env, though it only ever uses its own.
        self._env = self._env or evaluation_env(callback)
        runner = CallbackRunner(self, self._model, callback, progress_bar, checkpoint, self._group)
        self._model.cost_weight = self._model.carrying(self._planner).cost_weight
        self._planner, self._policy, self._model.edits = None, None, ()
        run_stages(names, settings, self._dataset, self.device, runner, unfinished)
        return self

    @hurried
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        *,
        goal: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return `(action, state)` for one observation or a batch, as SB3's models do.

        The goal is `goal`, which may be a test on observations, else the observation's
        `desired_goal`. An observation from `GASPlannerWrapper` brings its direction instead.
        `state` is the episode's memory: pass it back, or drop it to have every step decided afresh.
        """
        policy = self.policy
        size = self._model.config.latent_size
        if goal is None and find_direction(observation, self._model.layout, size) is not None:
            return policy.predict(observation, state, episode_start, deterministic)
        planner, layout = self.planner, self._model.layout
        memory, history = PlannerState.split(state)
        observation, history = layout.with_history(observation, history, episode_start)
        states, batched = layout.flatten(observation)
        goals = planner._read_goals(observation, goal, len(states))
        if memory is None and goals.is_tour and not np.all(episode_start):
            raise GASValueError(
                "A tour's finished goals live in `state`. Begin an episode with "
                "episode_start=True, then pass back the state that predict returns."
            )
        steering = planner._steer(states, goals, memory, episode_start)
        if not steering.near_data:
            warnings.warn(
                "The goal is far from all of the data, so it may not be reached. Check its units, "
                "or record data near it. planner.plan(observation, goal) tests a goal.",
                GASWarning,
                stacklevel=3,
            )
        if policy._is_time_to_check() and not planner._router.near_data(states).all():
            policy._warn_once("The observation is far from all of the data")
        actions, history = policy._act(
            observation,
            states,
            steering.directions,
            deterministic,
            steering.embedded,
            history,
            episode_start,
        )
        batched = layout.is_batch(batched, episode_start)
        state = (*steering.memory, *history) if history else steering.memory
        return (actions if batched else actions[0]), state

    def save(self, path: File) -> None:
        """Write one file, atomically, or to a stream. It is enough to act, after any stage."""
        save_model(path, self._model.carrying(self._planner))

    def export(self, folder: PathLike) -> list[Path]:
        """Write ψ and the actor as ONNX, and the graph as GraphML. Returns the files' paths."""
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
        attached = attach(env)
        data = None if dataset is None else _read(dataset, attached, model.config)
        if data is not None:
            model.check_fits(data)
        agent = cls.__new__(cls)
        agent._hold(model, data, attached, chosen)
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
        for shared in (self._dataset, self._env, self.logger, self._group):
            memo.setdefault(id(shared), shared)
        if self._planner is not None:
            self._planner._copy(memo)
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"GASAgent({describe(self._model)})"


def _read(dataset: Any, env: Attached | None, config: GASConfig) -> Dataset:
    return mended(fit_to_goals(load_dataset(dataset), env), config)
