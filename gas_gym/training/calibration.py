"""Deriving each setting that was left unset, from the data alone."""

import numpy as np

from gas_gym._kernels.neighbours import leader_labels, nearest
from gas_gym.config import GASConfig, fill
from gas_gym.data.sampling import Trajectories, evenly
from gas_gym.modes import Mode
from gas_gym.networks.tdr import TDR
from gas_gym.utils.types import Floats

_HORIZONS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128)
_DYNAMICS_UPDATES = 2000
_PROBE_STEPS = 24
_PROBE_ROWS = 30_000
_NODE_BUDGET = 4000
_SMALL_WORLD_NODES = 450
_COVERED_SHARE = 0.9
# In values. With more, critics that are trained this briefly make the actor slower than cloning.
_MOST_CRITIC_ACTIONS = 4


def _updates(count: float, config: GASConfig, data: Trajectories, most: float = np.inf) -> int:
    """Scale a number of updates by the effort, and down for data that is soon learned by heart."""
    small = np.clip(np.sqrt(len(data.rows) * data.shares / 200_000), 0.3, 1)
    return max(1, round(round(min(count * small, most), -2) * config.effort))


def for_dynamics(config: GASConfig) -> GASConfig:
    """A run whose ψ is cut short by hand is a trial, which its judge should not outlast."""
    updates = min(round(_DYNAMICS_UPDATES * config.effort**0.5), config.tdr_steps or 10**9)
    return fill(config, dynamics_steps=updates)


def for_light_encoder(config: GASConfig, data: Trajectories) -> GASConfig:
    """The more values an action has, the more of a frame's detail it takes to choose one."""
    size = data.actions[0].numel()
    updates = _updates(np.clip(100 * size**2, 1000, 12_000), config, data)
    return fill(config, inputs="slow", image_details=min(6 * size, 64), image_steps=updates)


def for_tdr(config: GASConfig, data: Trajectories, *, extent: float, inputs: int) -> GASConfig:
    """Size ψ for a world `extent` steps across, described by this many `inputs`."""
    updates = 3 * min(inputs, 4) * extent + 600 * inputs
    return fill(
        config,
        arrival=2.0,
        tdr_expectile=0.95,
        near_goals=5.0,
        discount=round(1 - 1 / float(np.clip(extent, 100, 200)), 4),
        tdr_width=128 if inputs <= 12 else 256,
        tdr_steps=_updates(np.clip(updates, 4000, 30_000), config, data),
    )


def with_horizon(config: GASConfig, data: Trajectories, embeddings: Floats) -> GASConfig:
    """Choose the shortest `H` that trajectories often cover and that gives a dense graph."""
    if config.horizon is not None:
        return config
    rows = evenly(data.rows, _PROBE_ROWS)
    here, later = (
        embeddings[each.cpu().numpy()] for each in (rows, data.later(rows, _PROBE_STEPS))
    )
    if len(np.unique(here.round(3) @ np.sqrt(np.arange(1, 1 + here.shape[1])))) <= min(
        _NODE_BUDGET, len(here) / 5
    ):
        return config.replace(horizon=1)  # The states repeat exactly, so each can be a node.
    usual = min(8, np.quantile(np.linalg.norm(later - here, axis=1), 0.9))
    unseen = embeddings[evenly(data.held_out_rows, 2000).cpu().numpy()]
    for horizon in _HORIZONS:
        # Shorter than usual is worth its detail only in a small world.
        budget = _NODE_BUDGET if horizon >= usual else _SMALL_WORLD_NODES
        labels = leader_labels(here, horizon / 2, budget)
        leaders = here[labels >= 0][np.unique(labels[labels >= 0], return_index=True)[1]]
        if (nearest(unseen, leaders)[1] <= horizon / 2).mean() >= _COVERED_SHARE:
            break
    return config.replace(horizon=horizon)


def for_chunks(config: GASConfig, data: Trajectories, tdr: TDR, *, possible: bool) -> GASConfig:
    """Handling objects takes chunks. Elsewhere the paper's actor does as well, and is quicker."""
    wanted = possible and config.search and config.objective != "ddpg+bc"
    config = fill(config, chunk=8 if wanted else 1)
    if config.chunk == 1:
        return config
    # Switches need no precision: there is nothing to carry to a place.
    updates = (330 if tdr.contacts else 165) * np.cbrt(len(data.rows) * data.shares)
    steps = max(1, round(round(updates, -2) * config.effort))
    return fill(
        config, samples=16, objective="bc", policy_width=256, critic_width=128, policy_steps=steps
    )


def for_policy(config: GASConfig, data: Trajectories, mode: Mode) -> GASConfig:
    """Size the policy for the number of values that it reads and sets."""
    horizon = config.horizon
    assert horizon is not None
    size = data.states.shape[1] + 4 * data.actions[0].numel()
    updates, most = mode.policy_updates(size, horizon)
    # One step leaves critics nothing to add. Setting their weight asks for them.
    is_weighted = config.alpha is not None or config.q_scale == "value"
    has_critics = horizon > 1 and (data.actions[0].numel() <= _MOST_CRITIC_ACTIONS or is_weighted)
    return fill(
        config,
        objective=mode.objective if has_critics and not config.odometry else "bc",
        policy_width=128 if size <= 24 else 256,
        critic_width=64 if size <= 24 else 128,
        policy_steps=_updates(updates, config, data, most),
        policy_discount=round(1 - 1 / (2.5 * horizon), 4),
    )


def with_alpha(config: GASConfig, noise: float, data: Trajectories) -> GASConfig:
    """Let the critics move an action only as far as the data has explored around it.

    With `q_scale="slope"`, the actor settles about 1/alpha from the cloned action.

    Args:
        noise: How far the data's actions lie from what a short run of cloning predicts.
    """
    shift = max(noise, 0.01) / np.sqrt(data.actions[0].numel())
    return fill(config, alpha=float(f"{1 / shift:.2g}"))
