"""Multiplies a matrix with thin, contiguous factors, of rank x rows and rank x columns."""

import torch
from torch import Tensor

from rondel import _core

_LEFT, _RIGHT, _EXPAND, _SUBTRACT = range(4)
_INSTRUCTIONS = _core.instruction_sets()[0]
_MOST_ROWS = 16
"""With more rows in a factor, the arithmetic outweighs the memory traffic, and torch is faster."""


def left_of(matrix: Tensor, right: Tensor) -> Tensor:
    if not _is_native(matrix, right):
        return right @ matrix.T
    _run(_LEFT, matrix, left := matrix.new_empty(len(right), len(matrix)), right)
    return left


def right_of(matrix: Tensor, left: Tensor) -> Tensor:
    if not _is_native(matrix, left):
        return left @ matrix
    _run(_RIGHT, matrix, left, right := matrix.new_empty(len(left), matrix.shape[1]))
    return right


def subtract(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    if _is_native(matrix, left):
        _run(_SUBTRACT, matrix, left, right)
    else:
        matrix.addmm_(left.T, right, alpha=-1)


def expand(matrix: Tensor, left: Tensor, right: Tensor) -> None:
    """Compute the result. The core does so, since CPUs of any make must agree on its bits."""
    if matrix.is_cuda:
        torch.mm(left.T, right, out=matrix)
    else:
        _run(_EXPAND, matrix, left, right)


def _is_native(matrix: Tensor, factor: Tensor) -> bool:
    return not matrix.is_cuda and len(factor) <= _MOST_ROWS


def _run(product: int, matrix: Tensor, left: Tensor, right: Tensor) -> None:
    (rows, columns), tensors = matrix.shape, (matrix, left, right)
    assert all(tensor.is_contiguous() and tensor.dtype == matrix.dtype for tensor in tensors)
    addresses, is_double = [t.data_ptr() for t in tensors], matrix.dtype == torch.float64
    _core.thin_product(_INSTRUCTIONS, product, is_double, addresses, rows, columns, len(left))
