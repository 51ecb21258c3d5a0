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
