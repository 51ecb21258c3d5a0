"""Checks of an option's type. Python would take `"no"` for true, and `True` for 1."""

import numbers
from typing import Any

import numpy as np


def flag(name: str, value: object) -> bool:
    if type(value) not in (bool, int, np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def factors(prescale: Any, postscale: Any) -> tuple[float, float]:
    """A tensor of one element is a number too."""
    if type(prescale) in (str, bytes, bool) or type(postscale) in (str, bytes, bool):
        raise ValueError(
            f"prescale_factor and postscale_factor must be numbers, but are {prescale!r} and "
            f"{postscale!r}"
        )
    return float(prescale), float(postscale)


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def count(name: str, value: Any, *, least: int = 1, most: int | None = None) -> int:
    """Return the option `name` as an int, if it is a whole number within the bounds."""
    if not is_whole(value) or value < least or (most is not None and value > most):
        bounds = f"of {least} or more" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be a whole number {bounds}, but is {value!r}")
    return int(value)


def fraction(name: str, value: Any) -> float:
    """Return the option `name` as a float, if it is above 0 and at most 1."""
    if not is_real(value) or not 0 < value <= 1:
        raise ValueError(f"{name} must be above 0 and at most 1, but is {value!r}")
    return float(value)
