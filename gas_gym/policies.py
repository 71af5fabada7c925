"""The low-level policy as a Stable-Baselines3 policy."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import PyTorchObs

from gas_gym.errors import GASValueError
from gas_gym.model import Model
from gas_gym.networks.inference import Embedded, FastActor
from gas_gym.preprocessing.observations import as_numbers, as_rows
from gas_gym.preprocessing.spaces import steered_space
from gas_gym.saving.format import load_model, save_model
from gas_gym.torch_utils import choose_device
from gas_gym.utils.files import PathLike
from gas_gym.utils.types import Floats

# Of half the data's range of actions, or of a logit.
_NOISE = 0.05


class GASPolicy(BasePolicy):
    """Acts on `GASPlannerWrapper`'s observations. Get one from `GASAgent.policy` or `load`."""

    def __init__(self, model: Model) -> None:
        if model.actor is None:
            raise GASValueError(
                "The agent has no policy yet. Call learn() or learn_policy() first."
            )
        entries = model.layout.steered_spaces()
        super().__init__(steered_space(entries, model.config.latent_size), model.actions.space)
        self.actor, self._model = model.actor, model
        self._reads_pixels = model.actor.reads_pixels
        self._weights = list(model.actor.network.parameters())
        self._fast: tuple[object, FastActor] | None = None
        self._random = np.random.default_rng(model.seed)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the action for one steered observation, or the actions for a batch."""
        states, batched = self._model.layout.flatten(observation)
        if not (isinstance(observation, Mapping) and "direction" in observation):
            raise GASValueError(
                "The policy needs observations with a 'direction'. Wrap the env in "
                "GASPlannerWrapper, or call the agent's predict, which plans too."
            )
        size = self._model.config.latent_size
        directions = as_rows(as_numbers(observation["direction"], "direction"), (size,))
        if directions is None or len(directions[0]) != len(states):
            raise GASValueError(
                f"Each observation needs a direction of shape ({size},). "
                "Wrap the env with this agent's own planner."
            )
        actions = self._act(observation, states, directions[0], deterministic)
        return (actions if batched or directions[1] else actions[0]), state

    def _act(
        self,
        observation: Any,
        states: Floats,
        directions: Floats,
        deterministic: bool,
        embedded: Embedded | None = None,
    ) -> np.ndarray:
        """`embedded` saves running ψ again, if the planner has just done so."""
        if self._reads_pixels:
            arrays = self._model.layout.for_actor(observation, states), directions
            with torch.no_grad():
                tensors = (torch.tensor(each, device=self.actor.shift.device) for each in arrays)
                outputs = self.actor(*tensors).cpu().numpy()
        else:
            fast = self._fast_actor()
            outputs = fast.run(embedded or fast.encoder.run(states), directions)
        if not deterministic:
            outputs = outputs + _NOISE * self._random.standard_normal(outputs.shape, np.float32)
        return self._model.actions.restore(outputs)

    def _fast_actor(self) -> FastActor:
        """Copy the weights again if they have changed, as they do between a callback's calls."""
        weights = self._weights
        stamp = self._model.updates, weights[0].data_ptr(), [each._version for each in weights]
        if self._fast is None or self._fast[0] != stamp:
            self._fast = stamp, FastActor(self.actor)
        return self._fast[1]

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        assert isinstance(observation, dict)
        arrays = {key: value.detach().cpu().numpy() for key, value in observation.items()}
        actions, _ = self.predict(arrays, deterministic=deterministic)
        return torch.as_tensor(actions, device=self.device)

    def forward(self, observation: PyTorchObs, deterministic: bool = False) -> torch.Tensor:
        return self._predict(observation, deterministic)

    def save(self, path: PathLike) -> None:
        """Write the policy's whole agent, with no pickle."""
        save_model(path, self._model)

    @classmethod
    def load(cls, path: PathLike, device: torch.device | str = "auto") -> Self:
        """Read the policy of a saved agent. No code in the file can run."""
        model = load_model(path)
        model.to(choose_device(device))
        return cls(model)
