"""The low-level policy as a Stable-Baselines3 policy."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule

from gas_gym._kernels.jit import uncompiled_at_first
from gas_gym.acting.planner import Planner
from gas_gym.config import GASConfig
from gas_gym.controllers.base import Player
from gas_gym.controllers.players import NOISE
from gas_gym.data.arrays import holds_images
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.spaces import find_direction, steered_space
from gas_gym.errors import GASValueError, GASWarning
from gas_gym.model import Model
from gas_gym.networks.architecture import UserModule
from gas_gym.networks.fused import unfused
from gas_gym.networks.policy_kwargs import PolicyKwargs
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.observations import as_numbers, as_rows
from gas_gym.presets import END_TO_END
from gas_gym.resolve import new_model
from gas_gym.saving.format import load_model, save_model
from gas_gym.torch_utils import choose_device, seeded
from gas_gym.utils.files import File
from gas_gym.utils.locks import Lock, locked

_CHECK_EVERY = 16
_NO_DIRECTION = (
    "The policy needs observations with a 'direction'. Wrap the env in GASPlannerWrapper, or call "
    "the agent's predict, which plans too."
)


class GASPolicy(BasePolicy):
    """The low-level policy, which acts on `GASPlannerWrapper`'s observations.

    `GASAgent.policy` and `load` give a trained one. The constructor gives an untrained one.

    Args:
        observation_space: The wrapper's: a Dict with the state's entries and `direction`.
        action_space: A bounded Box, Discrete, MultiDiscrete or MultiBinary.
        lr_schedule: If given, the policy gets an `optimizer` at its starting rate.
        net_arch: The hidden layers' widths, as a list or under the key "pi".
        features_extractor_class: A `BaseFeaturesExtractor`, for the state or for each image.
        features_extractor_kwargs: Its arguments after the space.
        normalize_images: Whether it gets images from 0 to 1, rather than to 255.
        optimizer_class: As in SB3.
        optimizer_kwargs: As in SB3.
        direction_key: The wrapper's, if it was given one.
    """

    def __init__(
        self,
        observation_space: Any = None,
        action_space: Any = None,
        lr_schedule: Schedule | None = None,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        direction_key: str | None = None,
    ) -> None:
        if isinstance(model := observation_space, Model):
            entries = model.encoder.steered_spaces()
            observation_space = steered_space(entries, model.config.latent_size)
        else:
            given = {
                "net_arch": net_arch,
                "features_extractor_class": features_extractor_class,
                "features_extractor_kwargs": features_extractor_kwargs,
                "normalize_images": normalize_images,
            }
            networks = PolicyKwargs.read(given)
            model = _untrained(observation_space, action_space, networks, direction_key)
        if model.actor is None:
            raise GASValueError(
                "The agent has no policy yet. Call learn() or learn_policy() first."
            )
        networks = model.policy_kwargs
        super().__init__(
            observation_space,
            model.actions.space,
            networks.features_extractor_class or FlattenExtractor,
            dict(networks.features_extractor_kwargs),
            normalize_images=networks.normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        self.actor, self._model, self.image_extractor = model.actor, model, model.encoder.extractor
        own = [each for each in model.actor.network.modules() if isinstance(each, UserModule)]
        self.features_extractor = own[0].custom if own else None  # type: ignore[assignment]
        self._weights = list(model.actor.network.parameters())
        self.net_arch = [each.shape[1] for each in model.actor.network.weights[1:]]
        self._compiled: tuple[object, Player] | None = None
        self._lock = Lock()
        self._planner: Planner | None = None
        self._calls, self._has_warned = [0], False  # A module is slow to set attributes.
        self._random = np.random.default_rng(model.seed)
        if lr_schedule is not None:
            options: Any = {"lr": lr_schedule(1)} | self.optimizer_kwargs
            self.optimizer = optimizer_class(self._weights, **options)

    @uncompiled_at_first
    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the action for one steered observation, or the actions for a batch."""
        encoder, size = self._model.encoder, self._model.config.latent_size
        states, batched = encoder.flatten(observation)
        found = as_rows(as_numbers(self._direction(observation), "direction"), (size,))
        if found is None or len(directions := found[0]) != len(states):
            raise GASValueError(
                f"Each observation needs a direction of shape ({size},). "
                "Wrap the env with this agent's own planner."
            )
        if self._is_time_to_check() and not np.allclose(np.square(directions).sum(1), 1, atol=0.1):
            self._warn_once("The direction is not a unit vector")
        inputs, random = encoder.for_actor(observation, states), self._noise(deterministic)
        given = inputs, directions, None, tuple(state or ()), episode_start, random
        outputs, memory = self._player()(*given)
        actions = self._model.restore(outputs, states)
        return (actions if batched or found[1] else actions[0]), memory or state

    def _direction(self, observation: Any) -> Any:
        found = find_direction(observation, self._model.encoder, self._model.config.latent_size)
        if found is None:
            raise GASValueError(_NO_DIRECTION)
        return found

    @locked
    def _is_time_to_check(self) -> bool:
        """Inputs are checked on one call in so many, and until there has been a warning."""
        self._calls[0] += 1
        return self._calls[0] % _CHECK_EVERY == 1 and not self._has_warned

    def _warn_once(self, problem: str) -> None:
        self._has_warned = True
        warnings.warn(
            f"{problem}, so the action cannot be trusted. The agent scales its own inputs: give it "
            "observations in the data's units and order, with no VecNormalize or "
            "NormalizeObservation. If they are, record data there.",
            GASWarning,
            stacklevel=4,
        )

    def _noise(self, deterministic: bool) -> np.random.Generator | None:
        return None if deterministic else self._random

    def _player(self) -> Player:
        """Copy the weights again if they have changed, as they do between a callback's calls."""
        weights = self._weights
        stamp = self._model.updates, weights[0].data_ptr(), [each._version for each in weights]
        if self._compiled is None or self._compiled[0] != stamp:
            self._compiled = stamp, self._model.controller.player(self.actor)
        return self._compiled[1]

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        """Return a batch's actions in the env's units, on the policy's device, with gradients."""
        encoder, directions = self._model.encoder, self._direction(observation)
        states = encoder.actor_rows(encoder.rows(encoder.entries(observation)))
        with unfused():
            outputs = self.actor(states, directions.float())
        if not deterministic:
            noise = self._random.standard_normal(outputs.shape, np.float32)
            outputs = outputs + NOISE * outputs.new_tensor(noise)
        return self._model.restore_tensor(outputs, states)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        return self(observation, deterministic)

    def save(self, path: File) -> None:
        """Write the policy's whole agent, with the edits now in force and with no pickle."""
        save_model(path, self._model.carrying(self._planner))

    @classmethod
    def load(
        cls,
        path: File,
        device: torch.device | str = "auto",
        *,
        policy_kwargs: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read the policy of a saved agent. No code in the file can run."""
        model = load_model(path, PolicyKwargs.read(policy_kwargs))
        model.to(choose_device(device))
        return cls(model)


def _untrained(
    observation_space: Any, action_space: Any, policy_kwargs: PolicyKwargs, key: str | None
) -> Model:
    """Return a model with a new actor. It takes raw inputs, since there is no data to scale by."""
    entries = dict(observation_space) if isinstance(observation_space, spaces.Dict) else {}
    key = key or max(filter(re.compile("direction_*").fullmatch, entries), default="direction")
    if key not in entries:
        raise GASValueError(_NO_DIRECTION)
    size = entries.pop(key).shape[0]  # type: ignore[index]
    shapes = {key: entries[key].shape or (1,) for key in sorted(entries)}
    images = tuple(key for key in shapes if holds_images((0, *shapes[key]), entries[key].dtype))
    config = GASConfig(
        inputs="raw", pull_back=False, latent_size=size, tdr_width=1, policy_width=256
    )
    config = config.replace(**END_TO_END) if images else config
    seed, actions = int(torch.randint(2**31, ())), ActionScale.spanning(action_space)
    model = new_model(Encoder(shapes, images=images), actions, config, policy_kwargs, seed)
    model.encoder = model.encoder.untrained(model, generator := seeded(seed))
    model.tdr = model.new_tdr(Encoding(model.encoder.size), generator).requires_grad_(False)
    model.actor = model.controller.blank_actor(model, config, generator)
    return model
