"""Callbacks, logs, checkpoints and divergence."""

import csv
import re
import sys

import numpy as np
import pytest
from stable_baselines3.common.callbacks import (
    BaseCallback,
    CheckpointCallback,
    EvalCallback,
    LogEveryNTimesteps,
    ProgressBarCallback,
)
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor

from gas_gym import Dataset, GASAgent, GASDivergedError, GASError, GASWarning, collect
from gas_gym.training import callbacks
from tests.rooms import INSTANT, UNHEALTHY, room

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)

CONFIG = INSTANT.replace(tdr_steps=130, policy_steps=120, alpha=None, horizon=None)


class At(BaseCallback):
    def __init__(self, update, action):
        super().__init__()
        self.update, self.action = update, action

    def _on_step(self):
        return self.action(self.model) if self.num_timesteps == self.update else True


def interrupt(agent):
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def unbroken(scraps, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "a.gas"
    GASAgent(scraps, CONFIG, seed=3, device="cpu").learn().save(path)
    return path.read_bytes()


@pytest.mark.parametrize("action", [interrupt, lambda agent: False], ids=["ctrl-c", "stopped"])
@pytest.mark.parametrize("update", [1, 107, 130, 131, 250])
def test_resuming_ends_with_the_same_file(scraps, unbroken, tmp_path, monkeypatch, update, action):
    checkpoint = tmp_path / "checkpoint"
    with monkeypatch.context() as patch:
        patch.setattr(callbacks, "CHECKPOINT_SECONDS", 0.1)
        broken = GASAgent(scraps, CONFIG, seed=3, device="cpu")
        try:
            broken.learn(callback=At(update, action), checkpoint=checkpoint)
        except KeyboardInterrupt:
            assert action is interrupt
    assert broken.num_timesteps == update
    counter = At(0, None)
    resumed = GASAgent(scraps, CONFIG, seed=3, device="cpu")
    resumed.learn(callback=counter, checkpoint=checkpoint, resume=True).save(tmp_path / "a.gas")
    assert (tmp_path / "a.gas").read_bytes() == unbroken
    if action is not interrupt:
        assert counter.n_calls == 250 - update


def test_a_stage_with_nothing_left_to_learn_ends_as_if_planned_that_short(scraps, tmp_path):
    noise = np.random.default_rng(0).permutation(scraps.actions)
    data = Dataset(scraps.observations, noise, scraps.episode_ends)
    config = INSTANT.replace(objective="bc", policy_steps=None)

    def agent(**changes):
        return GASAgent(data, config.replace(**changes), seed=3, device="cpu")

    def actions(agent):
        return agent.predict(data.observations[:9], goal=data.observations[-9:], deterministic=True)

    broken = agent().learn(callback=At(330, lambda _: False), checkpoint=tmp_path / "checkpoint")
    whole = agent().learn()
    planned, made = broken.config.policy_steps, whole.config.policy_steps
    assert planned / 2 <= made < planned and whole.num_timesteps == 30 + made
    resumed = agent().learn(checkpoint=tmp_path / "checkpoint", resume=True)
    for other in (resumed, agent(policy_steps=made).learn()):
        assert np.array_equal(actions(other)[0], actions(whole)[0])


@pytest.mark.parametrize(
    ("changes", "share"),
    [({}, 1), ({"learning_rate": 1e-9}, 0.5), ({"learning_rate": 1e-9, "tdr_steps": 800}, 1)],
    ids=["improving", "level", "level, but set by the user"],
)
def test_the_tdr_is_cut_short_only_if_its_updates_are_derived_and_it_is_level(
    scraps, changes, share
):
    config = INSTANT.replace(**{"tdr_steps": None, "effort": 0.5} | changes)
    agent, planned = GASAgent(scraps, config, seed=0, device="cpu"), []
    agent.learn_tdr(callback=lambda *_: not planned.append(agent.config.tdr_steps))
    assert len(planned) == agent.config.tdr_steps
    assert share * planned[0] <= len(planned) < share * planned[0] + 200


@pytest.mark.parametrize(
    ("noise", "alpha", "objective"), [(0, None, "ddpg+bc"), (2, None, "bc"), (2, 2, "ddpg+bc")]
)
def test_critics_need_actions_that_explain_their_steps_or_a_weight(noise, alpha, objective):
    random = np.random.default_rng(0)
    actions = random.uniform(-1, 1, (20, 50, 6))
    steps = actions[..., :2] + random.normal(0, noise, (20, 50, 2))
    states = steps.cumsum(axis=1) - steps
    walks = [{"observations": s, "actions": a} for s, a in zip(states, actions, strict=True)]
    agent = GASAgent(walks, INSTANT.replace(alpha=alpha), seed=0).learn()
    assert agent.config.objective == objective


@pytest.mark.parametrize(
    ("terminal", "given", "shown"), [(True, None, True), (False, None, False), (True, False, False)]
)
def test_progress_shows_by_default_on_a_terminal(terminal, given, shown, few, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    GASAgent(few, INSTANT, seed=0).learn(progress_bar=given)
    assert bool(re.search("Learning the policy.* left", capsys.readouterr().err)) == shown


def test_resuming_another_run_is_refused_naming_what_differs(scraps, tmp_path):
    path = tmp_path / "checkpoint"
    GASAgent(scraps, INSTANT, seed=3).learn(checkpoint=path, resume=True)
    saved = path.read_bytes()
    for data, config, seed, message in [
        (scraps, INSTANT.replace(horizon=5), 3, "horizon was 4.0 and is now 5.0"),
        (scraps, INSTANT, 4, "seed was 3 and is now 4"),
        (collect(room(), steps=100), INSTANT, 3, "data"),
    ]:
        with pytest.raises(GASError, match=message):
            GASAgent(data, config, seed=seed).learn(checkpoint=path, resume=True)
    assert path.read_bytes() == saved
    assert GASAgent(scraps, INSTANT).learn(checkpoint=path, resume=True).seed == 3


def test_an_unwritable_checkpoint_fails_before_training(scraps, tmp_path):
    (tmp_path / "file").touch()
    agent = GASAgent(scraps, INSTANT)
    with pytest.raises(GASError, match="Cannot write"):
        agent.learn(checkpoint=tmp_path / "file" / "checkpoint")
    assert agent.num_timesteps == 0


def test_divergence_stops_and_keeps_the_last_good_checkpoint(
    scraps, unbroken, tmp_path, monkeypatch
):
    def poison(agent):
        next(agent.policy.actor.network.parameters()).data.fill_(float("nan"))
        return True

    monkeypatch.setattr(callbacks, "CHECKPOINT_SECONDS", 0.1)
    path = tmp_path / "checkpoint"
    with pytest.raises(GASDivergedError, match="policy diverged"):
        GASAgent(scraps, CONFIG, seed=3, device="cpu").learn(
            callback=At(180, poison), checkpoint=path
        )
    assert 130 <= GASAgent.load(path).num_timesteps < 180
    GASAgent(scraps, CONFIG, seed=3, device="cpu").learn(checkpoint=path, resume=True)
    assert path.read_bytes() == unbroken


def test_a_wild_learning_rate_is_named(scraps):
    with pytest.raises(GASDivergedError, match="learning_rate"):
        GASAgent(scraps, INSTANT.replace(learning_rate=1e30), seed=0).learn()


def test_sb3_callbacks_and_loggers(scraps, unbroken, tmp_path):
    agent = GASAgent(scraps, CONFIG, env=room(), seed=3, device="cpu")
    agent.set_logger(configure(str(tmp_path), ["csv", "tensorboard"]))
    evaluating = EvalCallback(
        Monitor(room(steps=5)), eval_freq=50, n_eval_episodes=2, verbose=0,
        best_model_save_path=tmp_path, log_path=tmp_path,
    )  # fmt: skip
    agent.learn(callback=[evaluating, CheckpointCallback(100, tmp_path)]).save(tmp_path / "a.gas")

    assert evaluating.evaluations_timesteps == [180, 230]
    assert GASAgent.load(tmp_path / "best_model").predict([1, 1], goal=[2, 2])[0].shape == (2,)
    assert GASAgent.load(tmp_path / "rl_model_100_steps.zip").num_timesteps == 100
    with (tmp_path / "progress.csv").open() as file:
        columns = set(next(csv.reader(file)))
    assert {"train/tdr_loss", "train/actor_loss", "eval/mean_reward", "health/stretch"} <= columns
    assert list(tmp_path.glob("events.out.tfevents*"))
    assert (tmp_path / "a.gas").read_bytes() == unbroken


def test_eval_callback_needs_no_training_env(scraps):
    evaluating = EvalCallback(Monitor(room(steps=5)), eval_freq=30, n_eval_episodes=1, verbose=0)
    GASAgent(scraps, INSTANT, seed=0).learn(callback=evaluating)
    assert evaluating.last_mean_reward == 0


def test_sb3s_logging_and_progress_callbacks(scraps, capsys):
    agent = GASAgent(scraps, INSTANT, seed=0)
    agent.learn(callback=[LogEveryNTimesteps(10), lambda locals_, globals_: True])
    assert agent.num_timesteps == 60 and not capsys.readouterr().err
    agent.learn_policy(callback=ProgressBarCallback.__new__(ProgressBarCallback))  # Needs no tqdm.
    assert agent.num_timesteps == 60 and "Learning the policy" in capsys.readouterr().err


def test_an_interrupted_redo_keeps_the_trained_agent(scraps, agent_file, tmp_path):
    agent = GASAgent.load(agent_file, dataset=scraps)
    for redo, update in [(agent.learn_policy, agent.config.tdr_steps + 2), (agent.learn_tdr, 2)]:
        with pytest.raises(KeyboardInterrupt):
            redo(callback=At(update, interrupt), learning_rate=0.1)
        agent.save(tmp_path / "a.gas")
        assert (tmp_path / "a.gas").read_bytes() == agent_file.read_bytes()


def test_an_unfinished_checkpoint_is_neither_lost_nor_continued_on_other_data(scraps, tmp_path):
    path = tmp_path / "run"
    GASAgent(scraps, INSTANT, seed=0).learn(callback=At(5, lambda agent: False), checkpoint=path)
    with pytest.raises(GASError, match="data"):
        GASAgent.load(path, dataset=collect(room(), steps=100)).learn(checkpoint=path, resume=True)
    with pytest.warns(GASWarning, match=r"run\.old"):
        GASAgent(scraps, INSTANT, seed=0).learn(checkpoint=path)
    assert GASAgent.load(tmp_path / "run.old").num_timesteps == 5
