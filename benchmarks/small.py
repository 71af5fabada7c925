"""Every budget turned down, to see that the tables run. The figures then mean nothing."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from gymnasium.wrappers import TimeLimit

from benchmarks import datasets, manipulation, presets, tables
from benchmarks.baselines import table as baselines
from benchmarks.chance import table as chance
from benchmarks.generality import arriving, sensing
from benchmarks.generality import table as generality
from benchmarks.measure import Result
from benchmarks.things import table as things
from gas_gym import GASAgent, GASConfig, GASWarning, make_env
from gas_gym.dynamics import forecast
from gas_gym.encoders.images import cnns
from gas_gym.envs.make import count_tasks
from gas_gym.recording.simulation.recipes import RECIPES, Recipe

_NETWORKS = {"batch_size": 16, "tdr_width": 32, "policy_width": 32, "critic_width": 16}
_UPDATES = {"tdr_steps": 12, "policy_steps": 4, "image_steps": 2, "dynamics_steps": 2}


# Making an env, or drawing its first frame, takes longer than all the rest of a row.
@functools.cache
def _first_task(name: str) -> Any:
    env: Any = make_env(name)
    env.task_id = 1 if count_tasks(env) else None
    return env


def _recipe(recipe: Recipe) -> Recipe:
    if recipe.visual:
        return replace(recipe, episodes=1, rows=12)
    return replace(recipe, episodes=3, rows=50)


def _config(config: GASConfig | None) -> GASConfig:
    config = config or GASConfig()
    return config.replace(**_NETWORKS, **_UPDATES, horizon=config.horizon or 4)


def _changed(owner: Any, name: str, **changes: Callable[[Any], Any]) -> Any:
    """Return a patch that passes some of a function's arguments through `changes`."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def small(*arguments: Any, **options: Any) -> Any:
        call = inspect.signature(function).bind(*arguments, **options)
        call.apply_defaults()
        call.arguments |= {key: change(call.arguments[key]) for key, change in changes.items()}
        return function(*call.args, **call.kwargs)

    return mock.patch.object(owner, name, small)


def run_small(row: tables.Row, seed: int, work: Path) -> Result:
    """Run a row in this process, keeping its data and agents in `work`."""
    recipes = {name: _recipe(recipe) for name, recipe in RECIPES.items()}
    evaluating = {
        "env": lambda env: _first_task(env) if isinstance(env, str) else env,
        "episodes": lambda _: 1,
        "max_steps": lambda _: 2,
    }
    patches = [
        mock.patch.object(datasets, "WORK", work),
        mock.patch.dict(RECIPES, recipes),
        _changed(datasets, "record", episodes=lambda _: None, workers=lambda _: 1),
        *(_changed(each, "collect", steps=lambda _: 200) for each in (chance, manipulation)),
        mock.patch.object(generality, "ROWS", 2200),
        mock.patch.object(sensing, "ROWS", 400),
        mock.patch.multiple(things, PLAYED=6, HELD_OUT=1, DEMONSTRATIONS=5),
        _changed(arriving, "collect", steps=lambda _: 400),
        mock.patch.object(generality, "_step_errors", lambda *_: ()),
        mock.patch.object(cnns, "_MOST_COARSE_SIDE", 8),
        mock.patch.object(forecast, "EPISODES", 2),
        _changed(TimeLimit, "__init__", max_episode_steps=lambda _: 20),
        _changed(GASAgent, "__init__", config=_config),
        _changed(GASAgent, "practice", steps=lambda _: 60),
        _changed(baselines, "_run", seconds=lambda _: 0.05),
        *(
            _changed(each, "evaluate", **evaluating)
            for each in (
                arriving,
                chance,
                baselines,
                generality,
                manipulation,
                presets,
                sensing,
                tables,
            )
        ),
    ]
    # The agents are barely trained, and fail their health checks.
    with ExitStack() as stack, warnings.catch_warnings(action="ignore", category=GASWarning):
        for patch in patches:
            stack.enter_context(patch)
        return row.run(seed)
