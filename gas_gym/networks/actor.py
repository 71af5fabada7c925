"""The low-level actor: from a state and a direction in ψ to an action."""

import torch
from torch import Tensor, nn

from gas_gym.config import GASConfig
from gas_gym.networks.tdr import Encoder
from gas_gym.preprocessing.rotations import with_matrices
from gas_gym.torch_layers.extractors import Eyes, network_behind


class Actor(nn.Module):
    """Gives the mean of an action in [-1, 1], or the logits of a discrete one."""

    shift: Tensor
    scale: Tensor

    def __init__(
        self,
        encoder: Encoder,
        action_size: int,
        config: GASConfig,
        generator: torch.Generator,
        eyes: Eyes | None = None,
    ) -> None:
        super().__init__()
        assert config.policy_width is not None
        input_size = len(encoder.shift)
        self.encoder, self.pulls_back = encoder, config.pull_back
        self.feature_size = input_size * (1 + config.pull_back) + config.latent_size
        sizes = [self.feature_size, *[config.policy_width] * config.depth, action_size]
        self.reads_pixels = bool(eyes and eyes.end_to_end)
        self.network = network_behind(
            eyes,
            config,
            1,
            sizes,
            generator,
            layer_norm=False,
            last_scale=0.01,
            spread=float(config.inputs != "raw"),
        )
        self.register_buffer("shift", torch.zeros(input_size))
        self.register_buffer("scale", torch.ones(input_size))

    def features(
        self, states: Tensor, directions: Tensor, hidden_dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return what the actor and the critics see, shape (batch, feature size)."""
        if self.reads_pixels:
            return torch.cat([states, directions], dim=-1)
        inputs = with_matrices(states, self.encoder.quaternions)
        parts = [(inputs - self.shift) * self.scale, directions]
        if self.pulls_back:
            # A direction in ψ means something else at every place. Pulled back, it does not.
            moves = directions[:, : self.encoder.size]
            way = self.encoder.pull_back(inputs, moves, hidden_dtype)
            parts.append(3 * way * moves.norm(dim=-1, keepdim=True))
        return torch.cat(parts, dim=-1)

    def forward(self, states: Tensor, directions: Tensor) -> Tensor:
        """Return outputs of shape (batch, action size)."""
        return self.network(self.features(states, directions))[0]
