"""Checks of an option's type. Python would take `"no"` for true, and `True` for 1."""

import numbers

import numpy as np


def flag(name: str, value: object) -> bool:
    if type(value) not in (bool, int, np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
