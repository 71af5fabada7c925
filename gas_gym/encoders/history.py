"""The encoder for an observation that is not the whole state: speed is hidden, or motors are late.

A state is then what another encoder makes of the observation, its last change, and the latest
actions. An observation that comes with no history, such as a goal, is taken to be at rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from gas_gym.encoders.base import Encoder
from gas_gym.encoders.custom import CustomEncoder
from gas_gym.encoders.images.light import LightEncoder
from gas_gym.encoders.learned.kind import LearnedEncoder
from gas_gym.encoders.past import HistoryReading
from gas_gym.encoders.reading import Reading
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.training_data import TrainingData


def _fields(encoder: Encoder, kind: Any) -> dict[str, Any]:
    return {each.name: getattr(encoder, each.name) for each in fields(kind)}


@dataclass(frozen=True, kw_only=True)
class HistoryEncoder(HistoryReading, Encoder):
    name = "history"

    @cached_property
    def present(self) -> Encoder:
        """The encoder of the observation alone."""
        kind = type(self).__bases__[-1]
        return kind(**_fields(self, kind))

    # Learning

    def states(self, data: "TrainingData") -> Floats:
        """Each pass makes the rows' histories right for one more step back."""
        columns, past = self.present.states(data), self.history
        history = np.tile(past.rest, (len(columns), 1))
        for _ in range((len(past.rest) - len(past.periods)) // len(self.action_names)):
            given = history[:-1], columns[:-1], data.dataset.actions[:-1], columns[1:]
            history[1:] = past.following(*given)
            history[data.episode_ends[:-1]] = past.rest
        return self._states(columns, history)

    def own_goals(self, data: "TrainingData") -> Floats | None:
        return np.ascontiguousarray(data.states[:, : self.width])

    def for_tdr(self, used: Tensor) -> tuple[Tensor, int]:
        used[2 * self.width : self.size] = False  # Actions on their way are no place.
        return super().for_tdr(used)

    def after_step(self, before: Floats, actions: np.ndarray, predicted: Floats) -> Floats:
        size, past = self.width, self.history
        history, now = before[:, size:] / past.scale + past.rest, predicted[:, :size]
        return self._states(now, past.following(history, before[:, :size], actions, now))

    def saved(self, arrays: dict[str, Any]) -> dict[str, Any]:
        arrays |= {f"history.{name}": array for name, array in self.history._asdict().items()}
        return super().saved(arrays) | {"own_goals": self.has_own_goals}

    def portable(self) -> Reading:
        reading = super().portable()
        vars(reading)["present"] = self.present.portable()
        return reading

    # Acting

    def with_nodes(self, wanted: Floats, data: "TrainingData", *, added: bool = False) -> Self:
        return super().with_nodes(wanted[:, : self.width], data, added=added)

    def rows(self, entries: Mapping[str, Tensor]) -> Tensor:
        history = entries[self.key].float()
        rest, scale = (history.new_tensor(each) for each in (self.history.rest, self.history.scale))
        return torch.cat([super().rows(entries), (history - rest) * scale], dim=1)

    def steered_spaces(self, given: Mapping[str, spaces.Space[Any]] | None = None) -> Any:
        history = spaces.Box(-np.inf, np.inf, self.history.rest.shape)
        return super().steered_spaces(given) | {self.key: history}


class CustomHistoryEncoder(HistoryEncoder, CustomEncoder):
    """The user's extractor sees the observation, and the history goes beside its features."""

    name = "custom, with history"


class _FeatureHistory(HistoryEncoder):
    """A change in features is noisy, so only the policy sees it, and goals stay as they were."""

    @property
    def own_columns(self) -> slice:
        return slice(self.feature_size, self.width)

    def own_goals(self, data: "TrainingData") -> Floats | None:
        return self.present.own_goals(data)

    def for_tdr(self, used: Tensor) -> tuple[Tensor, int]:
        used[self.width : self.size] = False
        return super().for_tdr(used)


@dataclass(frozen=True)
class LightHistoryEncoder(_FeatureHistory, LightEncoder):
    name = "light, with history"


@dataclass(frozen=True)
class LearnedHistoryEncoder(_FeatureHistory, LearnedEncoder):
    name = "learned, with history"


def added_to(present: Encoder, **own: Any) -> HistoryEncoder:
    """Return the encoder of the same kind and networks, with a history."""
    kinds = LearnedHistoryEncoder, LightHistoryEncoder, CustomHistoryEncoder, HistoryEncoder
    kind = next(each for each in kinds if isinstance(present, each.__bases__[-1]))
    return kind(**_fields(present, kind.__bases__[-1]), **own)
