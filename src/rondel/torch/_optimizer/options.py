"""Checks the arguments of `DistributedOptimizer`."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rondel import _checks, _core
from rondel._collectives import specs
from rondel._collectives.specs import Average
from rondel._runtime import world
from rondel.torch._comm.tensors import ADAPTER, parameters_of
from rondel.torch._reducer.allreduce import Reduction


def reduction(
    op: int, predivide: float, algorithm: str | None, compression: Any, sparse_as_dense: bool
) -> Reduction:
    if not (_checks.is_real(predivide) and math.isfinite(predivide) and predivide > 0):
        raise ValueError(f"gradient_predivide_factor must be above 0, but is {predivide!r}")
    if predivide != 1 and op != Average:
        raise ValueError("gradient_predivide_factor needs op=Average")
    if algorithm is None:
        algorithm = world.known().settings.algorithm
    specs.reduction(_core.Kind.ALLREDUCE, ADAPTER, torch.float32, op, 1.0, 1.0, algorithm, "")
    factors = 1 / float(predivide), float(predivide)
    as_dense = _checks.flag("sparse_as_dense", sparse_as_dense)
    return Reduction(op, *factors, algorithm, compression, as_dense)


def groups(given: Any, num_groups: int) -> dict[int, int] | int | None:
    """A count of groups, or by a parameter's id the number of its group."""
    if num_groups != 0:
        warnings.warn("num_groups is deprecated: pass groups", DeprecationWarning, stacklevel=3)
        given = num_groups if given is None else given
    if given is None:
        return None
    if not isinstance(given, list | tuple):
        require_count("groups, unless it is a list of lists of parameters,", given)
        return int(given)
    numbers: dict[int, int] = {}
    for number, group in enumerate(given):
        is_list = isinstance(group, Iterable) and not isinstance(group, Tensor)
        for parameter in group if is_list else [None]:
            if not isinstance(parameter, Tensor):
                raise ValueError(
                    f"groups must hold lists of parameters, but number {number} is none"
                )
            if id(parameter) in numbers:
                raise ValueError(f"a parameter of shape {list(parameter.shape)} is twice in groups")
            numbers[id(parameter)] = number
    return numbers


def require_count(name: str, value: Any) -> None:
    if not _checks.is_whole(value) or value < 1:
        raise ValueError(f"{name} must be a whole number above 0, but is {value!r}")


def names(optimizer: Optimizer, named: Iterable[tuple[str, Tensor]] | None) -> dict[int, str]:
    if named is None:
        return {}
    pairs = list(named)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples, as model.named_parameters() does"
        )
    if repeated := [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]:
        raise ValueError(f"names in named_parameters must be unique, but these repeat: {repeated}")
    found = {id(parameter): str(name) for name, parameter in pairs}
    parameters = parameters_of(optimizer)
    if missing := [index for index, p in enumerate(parameters) if id(p) not in found]:
        raise ValueError(
            f"named_parameters is missing {len(missing)} of the optimizer's parameters, such as "
            f"number {missing[0]}, of shape {list(parameters[missing[0]].shape)}"
        )
    return found
