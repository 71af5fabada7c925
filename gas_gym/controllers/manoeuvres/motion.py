"""Learning the two small networks that the search rolls manoeuvres through."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gas_gym._kernels.lookup import Lookup
from gas_gym.config import GASConfig
from gas_gym.controllers.manoeuvres.search import Motion, Network
from gas_gym.data.sampling import choose, evenly, normal, uniform, weighted
from gas_gym.dynamics.roles import dynamics_of
from gas_gym.networks.trainer import Trainer
from gas_gym.torch_utils import on_device, seeded
from gas_gym.training_data import TrainingData

# With the unit that carries the biases, a layer is 64 wide.
_WIDTH, _LEARNING_RATE, _ROWS = 63, 6e-3, 100_000
# For each update of the dynamics.
_UPDATES, _WARM_UP = 2.5, 0.2
# Off the data begins this far past that share of held-out steps, in log-odds, and at most this much
# farther for a driver who hits things.
_FAMILIAR, _MARGIN, _CARELESS = 0.99, 0.5, 1.5
_OCTAVES, _FINEST = 8, 1.5
# In usual steps: an error that counts as none, and one that shows that something was in the way.
_SMALL, _SURPRISE = 0.05, 0.3
# A stray leaves the data for this many steps. A replay lasts three times as long.
_STRAY_STEPS, _STRAY_ROWS, _HELD_SHARE, _BLUR = 8, 12_000, 0.1, 0.25
# Strays are shaken by this many steps to find empty places, where the log-odds must reach `_FAR`.
_SHAKE, _FAR = 1.0, 4.0
_BEFORE_FAILURE, _MOST_REPEATS = 4, 8

Steps = tuple[Tensor, Tensor]
"""States, and the action in each."""


class _Network(nn.Module):
    """`Network`, for learning. A `sharp` one has waves down to the size of a step."""

    frequencies: Tensor
    phases: Tensor
    shift: Tensor
    scale: Tensor

    def __init__(self, data: TrainingData, units: Tensor, outputs: int, *, sharp: bool) -> None:
        super().__init__()
        encoding, statistics, waves = data.tdr.encoding, data.statistics(), []
        scale = statistics.standardise.cpu()
        scale[[*encoding.ignored, *encoding.angles]] = 0
        for column, unit in enumerate(units.tolist()):
            period = encoding.angles.get(column)
            lowest = 2 * math.pi / period if period else 2 * float(scale[column])
            rates = [lowest * 2**octave for octave in range(_OCTAVES if sharp else 0)]
            rates = [rate for rate in rates if 0 < rate * unit < _FINEST]
            waves += [(column, rate) for rate in rates or ([lowest] if period else [])]
        frequencies = torch.zeros(len(units), len(waves))
        for index, (column, rate) in enumerate(waves):
            frequencies[column, index] = rate
        self.register_buffer("frequencies", frequencies.repeat(1, 2))
        self.register_buffer("phases", torch.tensor([0, math.pi / 2]).repeat_interleave(len(waves)))
        self.register_buffer("shift", statistics.mean.cpu())
        self.register_buffer("scale", scale)
        sizes = [len(units) + data.model.actions.size + 2 * len(waves), _WIDTH, _WIDTH, outputs]
        generator = seeded(data.model.seed, 7, int(sharp))
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, width in itertools.pairwise(sizes):
            self.weights.append((2 * uniform((inputs, width), generator) - 1) / math.sqrt(inputs))
            self.biases.append((2 * uniform((width,), generator) - 1) / math.sqrt(inputs))
        self.to(data.device)

    def forward(self, states: Tensor, actions: Tensor) -> Tensor:
        waves = torch.addmm(self.phases, states, self.frequencies).sin()
        hidden = torch.cat([(states - self.shift) * self.scale, 2 * actions, waves], dim=1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            hidden = torch.addmm(bias, hidden.relu() if layer else hidden, weight)
        return hidden

    @torch.no_grad()
    def frozen(self, units: Tensor | float = 1.0) -> Network:
        size, (first, *weights), biases = len(self.shift), self.weights, list(self.biases)
        of_state, of_action, of_waves = first.tensor_split([size, len(first) - len(self.phases)])
        of_state = of_state * self.scale[:, None]
        biases[0] = biases[0] - self.shift @ of_state
        weights = [self.frequencies, torch.cat([of_state, 2 * of_action, of_waves]), *weights]
        parts = [
            torch.cat([w, b[None]]) for w, b in zip(weights, [self.phases, *biases], strict=True)
        ]
        parts = [*(functional.pad(each, (0, 1)) for each in parts[:-1]), parts[-1] * units]
        parts[0][-1, -1], parts[1][-1, -1], parts[2][-1, -1] = math.pi / 2, 1, 1
        return Network(*(each.T.cpu().numpy().copy() for each in parts))


class _Fit(Trainer):
    """Each update takes a batch from each pool of rows, and the first batch's `wanted` values."""

    name, stream = "model of the motion", 7

    def __init__(
        self,
        data: TrainingData,
        network: _Network,
        share: float,
        rows: tuple[Tensor, Tensor, Tensor],
        pools: list[Tensor],
        loss: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        config = GASConfig(learning_rate=_LEARNING_RATE, precision="float32")
        steps = max(1, round(share * (data.model.config.dynamics_steps or 0)))
        options = {"steps": steps, "seed": data.model.seed, "device": data.device}
        super().__init__(network, nn.Module(), config, **options)  # type: ignore[arg-type]
        self.rows, self.pools, self.loss = rows, pools, loss

    def sample(self, shape: tuple[int, int], generator: torch.Generator) -> tuple[Tensor, ...]:
        return (torch.stack([choose(pool, shape, generator) for pool in self.pools], dim=-1),)

    def prepare(self, *batch: Tensor) -> tuple[Tensor, ...]:
        (rows,), (states, actions, wanted) = batch, self.rows
        return states[rows], actions[rows], wanted[rows[:, 0]]

    def compute_losses(self, *batch: Tensor) -> dict[str, Tensor]:
        states, actions, wanted = batch
        told = self.networks(states.flatten(0, 1), actions.flatten(0, 1))
        return {"motion_loss": self.loss(told.unflatten(0, states.shape[:2]), wanted)}


class _Learner:
    def __init__(self, data: TrainingData, units: np.ndarray) -> None:
        self.data, self.held, self.units = (
            data,
            data.dynamics_trajectories,
            on_device(units, data.device),
        )
        self.moves = (data.statistics().step > 0).float()
        self.moves[list(data.tdr.encoding.ignored)] = 0
        self.generator = seeded(data.model.seed, 7, device=data.device)
        self.rows = evenly(self.held.rows, _ROWS)
        self.change = _Network(data, self.units, len(units), sharp=False)
        self.hazard = _Network(data, self.units, 3, sharp=True)

    def _changes(self, rows: Tensor) -> Tensor:
        changes = dynamics_of(self.data).change(self.held.states[rows], self.held.states[rows + 1])
        return changes / self.units * self.moves

    def _stepped(self, states: Tensor, actions: Tensor) -> Tensor:
        return states + self.change(states, actions) * self.units * self.moves

    def _surprises(self, rows: Tensor) -> Tensor:
        told = self.change(self.held.states[rows], self.held.actions[rows]) * self.moves
        return (told - self._changes(rows)).norm(dim=1) > _SURPRISE * self.moves.sum().sqrt()

    def learn_change(self) -> None:
        """Fit free motion, which is smooth. The second loss lets go of steps that hit things."""
        data, rows = self.data, self.rows
        # A random driver spends most of its time against walls, so each node counts alike.
        nodes = data.graph.lookup.nearest(data.embeddings[rows.cpu().numpy()])[0]
        shares = on_device(1 / np.bincount(nodes)[nodes], data.device).cumsum(0)
        pools = [weighted(shares, (2 * _ROWS,), self.generator)]
        given = self.held.states[rows], self.held.actions[rows], self._changes(rows)

        def error(told: Tensor, wanted: Tensor) -> Tensor:
            return (told[:, 0] - wanted).abs().mean(dim=1)

        _Fit(data, self.change, _WARM_UP, given, pools, lambda *x: error(*x).mean()).run_to_end()
        fit = _Fit(
            data, self.change, _UPDATES, given, pools, lambda *x: (error(*x) + _SMALL).log().mean()
        )
        fit.run_to_end("Learning the motion", show=data.progress_bar)

    @torch.no_grad()
    def _replayed(self, pool: Tensor) -> list[Steps]:
        """Return the data's states as the model reaches them, with its drift, and the actions."""
        rows = choose(pool, (_STRAY_ROWS,), self.generator)
        states, found = self.held.states[rows], []
        for _ in range(3 * _STRAY_STEPS):
            found.append((states, self.held.actions[rows]))
            goes_on = ~self._surprises(rows) & (rows + 1 < self.held.last_rows[rows])
            states, rows = self._stepped(*found[-1])[goes_on], rows[goes_on] + 1
        return found

    @torch.no_grad()
    def _strays(self, starts: Tensor) -> list[Steps]:
        """Return where other episodes' actions lead in the model, through any wall.

        They differ from the data only where its driver had cause to act otherwise, or could not go
        on. A few hold one action instead, to reach what the driver never tried.
        """
        shape, found = (_STRAY_ROWS,), []
        states, rows = (choose(each, shape, self.generator) for each in (starts, self.rows))
        held = 3 * uniform((*shape, self.data.model.actions.size), self.generator) - 1.5
        holds = uniform((*shape, 1), self.generator) < _HELD_SHARE
        for _ in range(_STRAY_STEPS):
            taken = torch.where(holds, held.clamp(-1, 1), self.held.actions[rows])
            states = self._stepped(states, taken)
            rows = torch.minimum(rows + 1, self.held.last_rows[rows] - 1)
            found.append((states, torch.where(holds, taken, self.held.actions[rows])))
        return found

    def _outside(self, parts: list[Steps]) -> Steps:
        """Return steps near some strays whose place is empty of data. They mark corners well."""
        data, (states, actions) = self.data, map(torch.cat, zip(*parts, strict=True))
        states = states + _SHAKE * self.units * normal(states.shape, self.generator)
        known, unseen, places = (
            data.places(each.cpu().numpy())
            for each in (
                self.held.states[self.rows],
                self.held.states[evenly(self.held.held_out_rows, 2000)],
                states,
            )
        )
        lookup = Lookup.over(known)
        gap = 2 * float(np.quantile(lookup.nearest(unseen)[1], _FAMILIAR))
        is_out = on_device(lookup.nearest(places, gap)[0] < 0, data.device)
        return states[is_out], actions[is_out]

    def learn_hazard(self) -> None:
        data, rows, replayed = self.data, self.rows, self._replayed(self.rows)
        strays = self._strays(torch.cat([states for states, _ in replayed[: 2 * _STRAY_STEPS]]))
        failed = torch.zeros(data.dataset.n_rows, dtype=torch.bool, device=data.device)
        if data.dataset.failures is not None:
            failed = on_device(data.dataset.failures, data.device)
            # Failures are rare, so the steps up to each are repeated.
            ends = self.held.last_rows[rows]
            before = rows[failed[ends - 1] & (ends - rows <= _BEFORE_FAILURE)]
            repeats = min(_MOST_REPEATS, len(rows) // (4 * len(before) + 1))
            rows = torch.cat([rows, before.repeat(repeats)])
        outside = self._outside(strays)
        parts = [[(self.held.states[rows], self.held.actions[rows])], replayed, strays]
        parts += [[outside]] if len(outside[0]) else []
        states, actions = map(torch.cat, zip(*itertools.chain(*parts), strict=True))
        # Where columns are tied, as a cosine and a sine are, any error would look unlike the data.
        blurred = states[len(rows) :]
        blurred += _BLUR * self.units * normal(blurred.shape, self.generator)
        sizes = [sum(len(each) for each, _ in part) for part in parts]
        pools = list(torch.arange(len(states), device=data.device).split(sizes))
        with torch.no_grad():
            wanted = torch.stack([failed[rows], self._surprises(rows)], dim=1)

        def loss(told: Tensor, wanted: Tensor) -> Tensor:
            events = functional.binary_cross_entropy_with_logits(told[:, 0, :2], wanted)
            alike, unlike = functional.softplus(told[:, :2, 2]), functional.softplus(-told[:, 2, 2])
            far = functional.softplus(_FAR - told[:, 3:, 2]).sum(dim=1)
            return 4 * events + alike.mean() + unlike.mean() + far.mean()

        fit = _Fit(data, self.hazard, _UPDATES, (states, actions, wanted.float()), pools, loss)
        fit.run_to_end("Learning the hazards", show=data.progress_bar)
        self._calibrate(wanted[: len(self.rows)].any(dim=1))

    @torch.no_grad()
    def _calibrate(self, troubled: Tensor) -> None:
        """Put 0 in the third log-odds where a state begins to count as off the data.

        Held-out episodes must pass. Beyond that, a driver who never hits anything has been avoiding
        things, while one who does has shown where they are, and other gaps are then only chance.
        """
        replayed, lasts = self._replayed(self.held.held_out_rows), self.held.last_rows[self.rows]
        odds = torch.cat([self.hazard(*each)[:, 2] for each in replayed])
        careless = len(lasts[troubled].unique()) / len(lasts.unique())
        self.hazard.biases[-1][2] -= odds.quantile(_FAMILIAR) + _MARGIN + _CARELESS * careless


def learned_motion(data: TrainingData) -> Motion:
    gauge = data.model.gauge()
    learner = _Learner(data, gauge.units)
    learner.learn_change()
    learner.learn_hazard()
    change = learner.change.frozen(learner.units * learner.moves)
    return Motion(change, learner.hazard.frozen(), gauge.periods, gauge.units)
