"""Teaching the network: the things from their labels, and the body from the actions alone."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym.config import GASConfig
from gas_gym.data.sampling import Trajectories, choose, evenly, uniform
from gas_gym.encoders.things.body import MOST_STEPS, Responses
from gas_gym.encoders.things.clips import Read
from gas_gym.encoders.things.finding import Labels
from gas_gym.encoders.things.reader import Reader
from gas_gym.networks.trainer import Trainer

_SHARE_OF_BATCH = 8
_WARM_UP = 100
# In a value's spreads.
_HIDDEN_ERROR = 0.3


class ThingTrainer(Trainer):
    name = "encoder"
    stream = 17
    fixed = False
    rate_factor, weight_decay = 3.0, 0.05

    def __init__(
        self,
        reader: Reader,
        read: Read,
        labels: Labels,
        data: Trajectories,
        actions: Tensor,
        config: GASConfig,
        seed: int,
    ) -> None:
        assert config.encoder_steps
        device, steps = data.rows.device, config.encoder_steps
        self.reader, self.read, self.data = reader, read, data
        self.values, self.weights, self.hidden = (each.to(device) for each in labels)
        self.responses = Responses(actions)
        super().__init__(reader.network, nn.Module(), config, steps=steps, seed=seed, device=device)

    def _learning_rate(self) -> float:
        return super()._learning_rate() * min(1, (1 + self.done) / min(_WARM_UP, self.steps))

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        shape = shape[0], -(-shape[1] // _SHARE_OF_BATCH)
        rows = choose(self.data.rows, shape, generator)
        return rows, self.data.later(rows, 1 + (MOST_STEPS * uniform(shape, generator)).long())

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        both, reader = torch.cat(batch), self.reader
        frames = self.read(both.cpu()).to(self.device)
        points, values, doubts, bodies = reader.estimates(frames, self.hidden_dtype)
        wanted, weights = self.values[both], self.weights[both]
        errors = (values - wanted).abs() / reader.spreads
        flips = functional.binary_cross_entropy_with_logits(values, wanted, reduction="none")
        misses = torch.where(reader.switches, flips, errors)
        errors = torch.where(reader.switches, (values.sigmoid() - wanted).abs(), errors)
        # What lies hidden is uncertain, however well the network has learned the data by heart.
        errors = torch.maximum(errors.detach(), 1e-3 + _HIDDEN_ERROR * self.hidden[both])
        places = (points - wanted[:, reader.places]).abs() / reader.spreads[reader.places]
        slips = self.responses.errors(bodies, *batch)[0]
        return {
            "thing_loss": 4 * (weights * misses).mean(dim=0).sum(),
            "point_loss": (weights[:, reader.places] * places).mean(dim=0).sum(),
            "doubt_loss": 0.05 * (doubts + errors * (-doubts).exp()).mean(dim=0).sum(),
            # In the logarithm, a response that does not fit the body hardly counts.
            "body_loss": 0.1 * (0.01 + slips.mean(dim=0)).log().sum(),
        }


@torch.no_grad()
def body_shares(reader: Reader, read: Read, data: Trajectories, actions: Tensor) -> Tensor:
    """Return the share of the moves that the network sees, by response and action, if held out."""
    rows = evenly(data.held_out_rows, 1000)
    later = data.later(rows, MOST_STEPS // 3)
    blocks = torch.cat([rows, later]).cpu().split(250)
    bodies = torch.cat([reader.estimates(read(each).to(rows.device))[3] for each in blocks])
    errors, moves = Responses(actions).errors(bodies, rows, later)
    shares = 1 - errors.mean(dim=0) / (moves - moves.median(dim=0).values).abs().mean(
        dim=0
    ).clamp_min(1e-6)
    return shares
