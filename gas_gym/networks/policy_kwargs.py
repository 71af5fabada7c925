"""SB3's `policy_kwargs`: the user's own features extractor, and the sizes of the hidden layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

from gas_gym.errors import GASValueError


class OtherNetworksError(GASValueError):
    """A sound file was made with other `policy_kwargs` than the caller gives."""


@dataclass(frozen=True)
class PolicyKwargs:
    net_arch: Mapping[str, list[int]] = field(default_factory=dict)
    """The hidden layers of "pi" (the actor), "qf" (the critics and the value) and "tdr"."""
    features_extractor_class: type[BaseFeaturesExtractor] | None = None
    features_extractor_kwargs: Mapping[str, Any] = field(default_factory=dict)
    normalize_images: bool = True

    @classmethod
    def read(cls, given: Mapping[str, Any] | None) -> "PolicyKwargs":
        names, given = [each.name for each in fields(cls)], {} if given is None else given
        if not isinstance(given, Mapping) or given.keys() - names:
            raise GASValueError(
                f"policy_kwargs must be a dict with any of the keys {names}, not {given!r}."
            )
        read = cls(**{name: value for name, value in given.items() if value is not None})
        kind = read.features_extractor_class
        if kind and not (isinstance(kind, type) and issubclass(kind, BaseFeaturesExtractor)):
            raise GASValueError(
                "features_extractor_class must be a subclass of SB3's BaseFeaturesExtractor, not "
                f"{kind!r}. Pass the class itself, and its arguments as features_extractor_kwargs."
            )
        return replace(read, net_arch=_by_network(read.net_arch))

    def saved(self) -> dict[str, Any]:
        """Return what a file keeps. The class's name is only ever shown, never imported."""
        kind = self.features_extractor_class
        return {
            "net_arch": self.net_arch,
            "features_extractor_class": kind and kind.__name__,
            "normalize_images": bool(self.normalize_images),
        }

    def for_saved(self, saved: Mapping[str, Any]) -> "PolicyKwargs":
        """Return a file's own, with the extractor that the caller gave."""
        name, net_arch = saved["features_extractor_class"], _by_network(saved["net_arch"])
        if name and not self.features_extractor_class:
            raise OtherNetworksError(
                f"The agent has a features extractor of its own, {name!r}, and a file holds no "
                "code. Load it with GASAgent.load(path, policy_kwargs=...), as it was made."
            )
        if (self.features_extractor_class and not name) or self.net_arch not in ({}, net_arch):
            raise OtherNetworksError(
                f"The agent was made with other policy_kwargs: {saved}. Pass those, or none."
            )
        return replace(self, net_arch=net_arch, normalize_images=bool(saved["normalize_images"]))

    def new_extractor(self, space: spaces.Space[Any], generator: torch.Generator) -> Any:
        """Make the user's extractor. It draws on torch's global generator, which is put back."""
        assert self.features_extractor_class is not None
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(torch.randint(2**31, (), generator=generator)))
            return self.features_extractor_class(space, **self.features_extractor_kwargs).eval()


def _by_network(net_arch: Any) -> dict[str, list[int]]:
    named = net_arch if isinstance(net_arch, Mapping) else dict.fromkeys(("pi", "qf"), net_arch)
    for name, sizes in named.items():
        layers = sizes if isinstance(sizes, list | tuple) else []
        fits = all(isinstance(size, Integral) and 1 <= int(size) <= 4096 for size in layers)
        if not (name in ("pi", "qf", "tdr") and fits and 1 <= len(layers) <= 16):
            raise GASValueError(
                "net_arch must be a list of 1 to 16 widths from 1 to 4,096, or a dict of such "
                f"lists for 'pi', 'qf' and 'tdr', not {net_arch!r}."
            )
    return {name: list(map(int, sizes)) for name, sizes in named.items()}
