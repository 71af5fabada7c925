"""Saved `EnvSpec`s name `gas_gym.kitchen:Kitchen`."""

from gas_gym.envs.kitchen import Kitchen

__all__ = ["Kitchen"]
