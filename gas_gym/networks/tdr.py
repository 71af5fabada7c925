"""ψ: the network that maps a state to a point, so that distance is steps."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.networks.architecture import PLAIN, Architecture, fit_extractors
from gas_gym.preprocessing.encoding import Encoding
from gas_gym.preprocessing.statistics import InputStatistics
from gas_gym.utils.types import Floats

_ROWS_AT_ONCE = 4096
# The root mean square of the scaled inputs. Above 1, ψ starts out with finer detail.
_INPUT_SPREADS = {"raw": 0.0, "objects": 1.0, "slow": 3.0, "scaled": 3.0}


class TDR(nn.Module):
    """ψ with its inputs' encoding and scaling. Training stacks several; the first is ψ."""

    shift: Tensor
    scale: Tensor
    """What each centred input is multiplied by: 0 for an input that ψ ignores."""
    step: Tensor
    """The size of each input's change over one step."""
    contacts = 0
    """How many of the first axes are those of objects that can lie anywhere."""

    def __init__(
        self,
        encoding: Encoding,
        config: GASConfig,
        generator: torch.Generator,
        architecture: Architecture = PLAIN,
    ) -> None:
        super().__init__()
        assert config.tdr_width is not None and config.inputs is not None
        # With `arrival`, the last axis of a direction is not one of ψ's: see `to_direction`.
        self.size = config.latent_size - bool(config.arrival)
        self.encoding, self.state_size, inputs = encoding, encoding.size, len(encoding.sources)
        sizes = [inputs, *[config.tdr_width] * config.depth, self.size]
        self.spread = _INPUT_SPREADS[config.inputs]
        self.network = architecture.mlp(
            "tdr", config.tdr_encoders, sizes, generator, layer_norm=True, spread=self.spread
        )
        # Distances run to hundreds of steps, which small weights would take long to reach.
        self.gain = 10.0 if self.spread else 1.0
        self.register_buffer("shift", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(inputs))
        self.register_buffer("step", torch.ones(inputs))

    def scale_inputs(self, statistics: InputStatistics, used: Tensor, sample: Tensor) -> None:
        """Fit the scaling to the data, of which `sample` holds some states."""
        if not self.network.is_plain:
            # A user's extractor takes the state in its own units, so its features are scaled.
            self.scale.copy_(used)
            self.scale[self.state_size :] *= self.spread or 1.0
            self.step.copy_(statistics.step)
            fit_extractors(self, self.encoding(sample) * used, self.spread or 1.0)
        elif self.spread:
            self.shift.copy_(statistics.mean)
            self.scale.copy_(self.spread * statistics.weighted(used))
            self.step.copy_(statistics.step)

    @property
    def is_plain(self) -> bool:
        """Whether it is one MLP, which `inference` can compile."""
        return self.network.is_plain

    @property
    def seen_columns(self) -> Tensor:
        """Whether ψ sees each column of the state as it stands, which no encoded one is."""
        return self.scale[: self.state_size] * self.encoding.kept != 0

    @property
    def ignored_columns(self) -> list[int]:
        """The columns of the state that have no effect on ψ."""
        seen = self.seen_columns.cpu().numpy()
        extras = self.scale[self.state_size :].cpu().numpy() != 0
        seen[self.encoding.sources[self.state_size :][extras]] = True
        for start in self.encoding.quaternions:
            seen[start : start + 4] = seen[start]
        return np.flatnonzero(~seen).tolist()

    def column_steps(self) -> Floats:
        """Return each column's usual change in a step. A category's is far less than any change."""
        encoding, steps = self.encoding, self.step.cpu().numpy()
        squares = np.bincount(encoding.sources, np.square(steps))
        for column, period in encoding.angles.items():
            squares[column] *= (period / (2 * np.pi)) ** 2
        for start in encoding.quaternions:  # A matrix's entries move about 8 ** 0.5 times as far.
            squares[start : start + 4] = squares[start] / 32
        squares[list(encoding.categories)] = 1 / 64
        return np.sqrt(np.where(squares > 0, squares, 1e-6), dtype=np.float32)

    def forward(self, states: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
        """Map (batch, state size) to (encoders, batch, size)."""
        return self.points(self.inputs(states), hidden_dtype)

    def inputs(self, states: Tensor) -> Tensor:
        """The first part of `forward`, which has nothing to learn."""
        return (self.encoding(states) - self.shift) * self.scale

    def points(self, inputs: Tensor, hidden_dtype: torch.dtype = torch.float32) -> Tensor:
        return self.gain * self.network(inputs, hidden_dtype)

    @torch.no_grad()
    def embed(self, states: Floats) -> Floats:
        """Return ψ of any number of states."""
        embeddings = np.empty((len(states), self.size), np.float32)
        for start in range(0, len(states), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            block = torch.tensor(states[rows], device=self.shift.device)
            torch.from_numpy(embeddings[rows]).copy_(self(block)[0])
        return embeddings

    def pull_back(
        self, inputs: Tensor, moves: Tensor, hidden_dtype: torch.dtype = torch.float32
    ) -> Tensor:
        """Return the unit vector of Jᵀ·move, in steps: which way `inputs` should go."""
        gradient = self.network.input_gradient(
            (inputs - self.shift) * self.scale, moves, hidden_dtype
        )
        return functional.normalize(gradient * (self.scale * self.step), dim=-1)


def to_direction(moves: Tensor, arrival: float | None) -> Tensor:
    """Return the unit direction for each move in ψ.

    With `arrival` > 0 the move gains a last axis of that length. That axis takes over as the
    subgoal comes near, so a unit vector can also say "slow down" and "stay".
    """
    if arrival:
        moves = functional.pad(moves, (0, 1), value=arrival)
    else:
        # No move at all has no direction, and any unit vector will do.
        moves = torch.where(moves.any(dim=-1, keepdim=True), moves, 1.0)
    return functional.normalize(moves, dim=-1)
