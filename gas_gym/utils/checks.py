"""Checks of arguments that several public functions share."""

from numbers import Integral

from gas_gym.errors import GASValueError


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GASValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
