"""Seeded inputs that differ on every rank, and what a collective must make of them.

Any rank can compute any other's input, so references need no communication. They are worked out
in float64 or Python's integers.
"""

import numpy as np
import torch

from rondel import Average, BitwiseAnd, BitwiseOr, BitwiseXor, Max, Min, Product, Sum

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = (torch.complex64, torch.complex128)
BITWISE = {BitwiseAnd: np.bitwise_and, BitwiseOr: np.bitwise_or, BitwiseXor: np.bitwise_xor}
DTYPES = (*FLOATS, *SIGNED, *UNSIGNED, torch.bool, *COMPLEX)


def name_of(dtype):
    return str(dtype).removeprefix("torch.")


def reductions(dtype):
    """Those that mean something for the type."""
    if dtype.is_complex:
        return Sum, Average
    bitwise = () if dtype.is_floating_point else BITWISE
    return Sum, Min, Max, Product, *[Average] * (dtype is not torch.bool), *bitwise


def sample(rank, shape, dtype=torch.float32, seed=0):
    """One rank's input, on the CPU. Integers span their type; floats are 0.5 to 2 from zero."""
    random = np.random.default_rng([seed, rank])

    def floats():
        values = random.uniform(-1.5, 1.5, shape)
        return values + np.copysign(0.5, values)

    if dtype.is_complex:
        values = floats() + 1j * floats()
    elif dtype.is_floating_point:
        values = floats()
    elif dtype is torch.bool:
        values = random.random(shape) < 0.5
    else:
        limits = torch.iinfo(dtype)
        values = random.integers(limits.min, limits.max, shape, name_of(dtype), endpoint=True)
    return torch.from_numpy(np.asarray(values)).to(dtype)


def samples(size, shape, dtype=torch.float32, seed=0):
    """Every rank's input."""
    return [sample(rank, shape, dtype, seed) for rank in range(size)]


def on_cpu(array):
    """Any result as a tensor on the CPU."""
    if hasattr(array, "get"):  # CuPy's may have negative strides, which torch cannot import
        array = array.get()
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array.copy())
    tensor = array.detach() if torch.is_tensor(array) else torch.from_dlpack(array)
    return tensor.resolve_conj().resolve_neg().cpu()


def share(rows, rank, size):
    """The rows that reducescatter gives to a rank."""
    counts = [rows // size + (other < rows % size) for other in range(size)]
    return slice(sum(counts[:rank]), sum(counts[: rank + 1]))


def assert_equal(result, expected, note=""):
    __tracebackhide__ = True
    result, expected = on_cpu(result), on_cpu(expected)
    _assert_same_kind(result, expected, note)
    _assert_within(_widen(result), _widen(expected), None, note)


def assert_reduced(result, inputs, op, note="", factor=1.0):
    """`result` is `factor` times the reduction of `inputs`, exact but for a float's rounding."""
    __tracebackhide__ = True
    result, dtype, size = on_cpu(result), inputs[0].dtype, len(inputs)
    note = f"{op!r} {note}"
    _assert_same_kind(result, inputs[0], note)
    stack = np.stack([_widen(tensor) for tensor in inputs])
    tolerance = None
    if op in BITWISE:
        expected = BITWISE[op].reduce(stack)
    elif dtype is torch.bool:
        expected = stack.any(0) if op in (Sum, Max) else stack.all(0)
    elif op in (Min, Max):
        expected = stack.min(0) if op == Min else stack.max(0)
    elif dtype.is_floating_point or dtype.is_complex:
        combine = {Sum: np.sum, Average: np.mean, Product: np.prod}[op]
        expected = factor * combine(stack, 0)
        roundings = size - 1 if factor == 1 else size + 1
        tolerance = roundings * torch.finfo(dtype).eps * abs(factor) * combine(abs(stack), 0)
        if op == Average:
            tolerance *= 2  # Each step divides as well.
    else:
        expected = _reduce_integers(stack.astype(object), op, torch.iinfo(dtype))
    _assert_within(_widen(result), expected, tolerance, note)


def _reduce_integers(stack, op, limits):
    exact = stack.prod(0) if op == Product else stack.sum(0)
    if op == Average:
        return np.sign(exact) * (abs(exact) // len(stack))
    return (exact - limits.min) % 2**limits.bits + limits.min


def _widen(tensor):
    if tensor.is_floating_point() or tensor.is_complex():
        tensor = tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return tensor.numpy().reshape(-1)


def _assert_same_kind(result, expected, note):
    __tracebackhide__ = True
    got, wanted = (result.dtype, list(result.shape)), (expected.dtype, list(expected.shape))
    assert got == wanted, f"{note}: got {got}, expected {wanted}"


def _assert_within(result, expected, tolerance, note):
    __tracebackhide__ = True
    right = result == expected if tolerance is None else abs(result - expected) <= tolerance
    wrong = np.flatnonzero(~right)
    assert not wrong.size, (
        f"{note}: {wrong.size} of {result.size} elements are wrong. "
        f"Element {wrong[0]} is {result[wrong[0]]}, expected {expected[wrong[0]]}"
    )
