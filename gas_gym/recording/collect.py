"""collect: recording a user's env."""

import copy
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from gas_gym.data import arrays
from gas_gym.data.dataset import Dataset
from gas_gym.data.load import load_dataset
from gas_gym.data.rows import COSTS, FAILURES, ObservationPile
from gas_gym.envs.goals import failed, step_cost
from gas_gym.envs.registry import make_registered
from gas_gym.envs.success import tolerance_of
from gas_gym.errors import GASValueError
from gas_gym.utils.checks import whole_number
from gas_gym.utils.progress import progress
from gas_gym.utils.types import detached

_MAX_PENDING = 128  # Steps held as the env gave them, goal and all.

# Takes an observation, and whether it starts an episode.
_Actor = Callable[[Any, bool], Any]


def collect(
    env: str | gymnasium.Env,
    policy: Any = None,
    steps: int = 100_000,
    seed: int | None = 0,
    *,
    goal_key: str | None = None,
    achieved_key: str | None = None,
    cost: str | None = None,
    progress_bar: bool = False,
) -> Dataset:
    """Record exactly `steps` transitions, resetting the env whenever an episode ends.

    An episode that terminates while its `info` denies success is marked as a failure. A goal env's
    own test of success is measured, and kept as the data's `tolerance`.

    Args:
        env: An env, or the id of one. An env that you pass stays open.
        policy: None for uniformly random actions, a function from an observation to an action,
            or anything with SB3's `predict`.
        steps: The number of transitions.
        seed: Seeds the first reset and the random actions.
        goal_key: As in `load_dataset`.
        achieved_key: As in `load_dataset`.
        cost: The key of each step's cost in `info`, or "-reward" for the negated reward.
        progress_bar: Show progress on standard error.

    Example:
        >>> collect("Pendulum-v1", steps=450)
        Dataset(3 episodes, 450 transitions, observations (3,), actions (1,))
    """
    steps = whole_number("steps", steps, 1)
    seed = None if seed is None else whole_number("seed", seed, 0)
    keys: dict[str, Any] = {"goal_key": goal_key, "achieved_key": achieved_key}
    if isinstance(env, str):
        with closing(make_registered(env)) as made:
            return collect(made, policy, steps, seed, **keys, cost=cost, progress_bar=progress_bar)
    if not isinstance(env, gymnasium.Env):
        raise GASValueError(f"collect takes one Gymnasium env or its id, not {env!r}.")
    _check_spaces(env, goal_key)
    act = _actor(policy, env.action_space, seed)
    space: Any = env.action_space
    keys.update(action_space=space, split_at_jumps=False)  # Every reset is known.
    pending: list[Any] = []
    actions: list[np.ndarray] = []
    marks: list[tuple[float, bool, bool]] = []  # A row's cost, failure, and being the last.
    is_first, pile = True, ObservationPile()
    with progress("Collecting", steps, show=progress_bar) as advance:
        for step in range(steps):
            if is_first:
                observation, _ = env.reset(seed=None if step else seed)
                pending.append(copy.deepcopy(observation))  # Envs reuse their buffers.
            action = _fit(act(observation, is_first), space)
            actions.append(action.copy())
            observation, reward, terminated, truncated, info = env.step(
                action.item() if isinstance(space, spaces.Discrete) else action
            )
            pending.append(copy.deepcopy(observation))
            marks.append((step_cost(cost, reward, info) or 0.0, failed(info, terminated), False))
            if step == 0:  # Report unusable keys or observations before the long part.
                load_dataset([{"observations": pending, "actions": actions}], **keys)
            is_first = bool(terminated or truncated or step == steps - 1)
            if is_first:
                actions.append(np.zeros_like(action))
                marks.append((0.0, False, True))
            if is_first or len(pending) >= _MAX_PENDING:
                pile.add(arrays.as_observations(pending, "observations", goal_key))
                pending = []
            advance(1)
    costs, failures, timeouts = np.transpose(marks)
    table = {"observations": pile.joined(), "actions": actions, "timeouts": timeouts}
    data = load_dataset(table | {FAILURES: failures, COSTS: costs if cost else None}, **keys)
    data.tolerance = tolerance_of(env, data.achieved_goals)
    return data


def _check_spaces(env: gymnasium.Env, goal_key: str | None) -> None:
    arrays.check_action_space(env.action_space)
    space = env.observation_space
    if space.shape is None and not isinstance(space, spaces.Dict):
        raise GASValueError(f"Observations must be arrays or a Dict, not {space}.")
    if isinstance(space, spaces.Dict) and goal_key not in (None, *space):
        raise GASValueError(f"goal_key={goal_key!r} is not among the keys {list(space)}.")


def _actor(policy: Any, space: spaces.Space, seed: int | None) -> _Actor:
    if policy is None:
        sampler = copy.deepcopy(space)
        # The env's own generator starts from `seed`: the same stream would tie actions to resets.
        sampler.seed(int(np.random.SeedSequence(seed).spawn(1)[0].generate_state(1)[0]))
        return lambda observation, is_first: sampler.sample()
    if hasattr(policy, "predict"):
        state = None

        def predict(observation: Any, is_first: bool) -> Any:
            nonlocal state
            action, state = policy.predict(
                observation, state=None if is_first else state, episode_start=np.array([is_first])
            )
            return action

        return predict
    if callable(policy):
        return lambda observation, is_first: policy(observation)
    raise GASValueError(
        f"policy must be None, a function of the observation or have predict(), not {policy!r}."
    )


def _fit(action: Any, space: arrays.ActionSpace) -> np.ndarray:
    """Return a copy of the action in the shape and dtype of its space."""
    try:
        given = np.array(detached(action), dtype=np.float64).reshape(space.shape or ())
    except (ValueError, TypeError) as error:
        raise GASValueError(f"The policy gave {action!r}, which does not fit {space}.") from error
    if bounds := arrays.choices(space):
        picks = given.ravel()
        is_valid = ((picks % 1 == 0) & (bounds[0] <= picks) & (picks <= bounds[1])).all()
    else:
        is_valid = np.isfinite(given).all()
    if not is_valid:
        raise GASValueError(f"The policy gave {action!r}, which is outside {space}.")
    return given.astype(space.dtype)
