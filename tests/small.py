"""Runs the manual's and the notebooks' code as it is written, with every budget turned down."""

import ast
import functools
import inspect

import gymnasium
from stable_baselines3 import PPO

import gas_gym
from gas_gym import GASAgent, GASConfig
from gas_gym.dynamics import forecast

# An agent that is trained so little warns, as it should.
UNTRAINED = "ignore:Health check|The goal is far from|Practice left"

_NETWORKS = {"batch_size": 16, "tdr_width": 32, "policy_width": 32, "critic_width": 16}
_UPDATES = {"tdr_steps": 20, "policy_steps": 10, "alpha": 1.0, "dynamics_steps": 5}


def _small_config(config):
    config = GASConfig.preset(config) if isinstance(config, str) else config or GASConfig()
    return config.replace(**_NETWORKS, **_UPDATES, image_steps=2, horizon=config.horizon or 4)


def _at_most(limit):
    return lambda value: min(value or limit, limit)


def turn_down(monkeypatch):
    """Shrink the arguments that set how much is recorded, trained and played."""

    def change(owner, name, **changes):
        function = getattr(owner, name)

        @functools.wraps(function)
        def small(*arguments, **options):
            call = inspect.signature(function).bind(*arguments, **options)
            call.apply_defaults()
            for key, shrink in changes.items():
                call.arguments[key] = shrink(call.arguments[key])
            return function(*call.args, **call.kwargs)

        monkeypatch.setattr(owner, name, small)

    monkeypatch.setattr(forecast, "EPISODES", 2)
    change(gas_gym, "record", episodes=_at_most(4), workers=_at_most(1))
    change(gas_gym, "collect", steps=_at_most(1000))
    change(gas_gym, "evaluate", episodes=_at_most(1), workers=_at_most(1))
    change(gymnasium.wrappers.TimeLimit, "__init__", max_episode_steps=_at_most(30))
    change(GASAgent, "__init__", config=_small_config)
    change(GASAgent, "learn_tdr", settings=lambda given: given | {"tdr_steps": 20})
    change(GASAgent, "learn_policy", settings=lambda given: given | {"policy_steps": 10})
    change(GASAgent, "practice", steps=_at_most(200))
    change(PPO, "__init__", n_steps=_at_most(64), n_epochs=_at_most(1))
    change(PPO, "learn", total_timesteps=_at_most(64))


def execute(code, name, namespace):
    """Run a block of code. Returns the value of its last line, as a notebook would show it."""
    block = ast.parse(code, name)
    last = block.body.pop() if block.body and isinstance(block.body[-1], ast.Expr) else None
    exec(compile(block, name, "exec"), namespace)
    return last and eval(compile(ast.Expression(last.value), name, "eval"), namespace)
