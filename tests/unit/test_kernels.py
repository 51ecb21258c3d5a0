"""The kernels of every instruction set that this processor has, against torch and NumPy."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from harness.operands import (
    CONVERT,
    FLOATS,
    INTEGERS,
    MAX,
    MEAN,
    MIN,
    PRODUCT,
    SUM,
    TYPES,
    any_bits,
    operands,
)

from rondel import _core

BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@pytest.fixture(params=_core.instruction_sets())
def run(request):
    def run(verb, first, second=None, to=None, **options):
        out = torch.empty(len(first), dtype=to or first.dtype)
        kinds = TYPES.index(first.dtype), TYPES.index(out.dtype)
        addresses = [tensor.data_ptr() for tensor in (out, first, second) if tensor is not None]
        _core.run_kernel(request.param, verb, *kinds, len(first), *addresses, **options)
        return out

    return run


def bits(tensor):
    return tensor.view(BITS[tensor.dtype.itemsize])


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("verb", "reference"),
    [(SUM, torch.add), (PRODUCT, torch.mul), (MIN, torch.minimum), (MAX, torch.maximum)],
)
def test_floats_round_once_and_commute_to_the_bit(run, dtype, verb, reference):
    a, b = operands(dtype)
    wide = torch.promote_types(dtype, torch.float32)
    got = run(verb, a, b)
    assert_equal(got, reference(a.to(wide), b.to(wide)).to(dtype))
    assert torch.equal(bits(got), bits(run(verb, b, a)))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize(
    ("verb", "reference"),
    [(SUM, np.add), (PRODUCT, np.multiply), (MIN, np.minimum), (MAX, np.maximum)],
)
def test_integers_wrap_round(run, dtype, verb, reference):
    a, b = any_bits(dtype, 1003, 0), any_bits(dtype, 1003, 1)
    np.testing.assert_array_equal(run(verb, a, b).numpy(), reference(a.numpy(), b.numpy()))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("weights", [(1, 1, 2), (2, 1, 3), (4, 3, 7)])
def test_a_mean_neither_overflows_nor_vanishes(run, dtype, weights):
    limits = torch.finfo(dtype)
    values = [limits.max, limits.min, limits.tiny * limits.eps, limits.tiny, 1.0, 0.0]
    same = torch.tensor(values, dtype=dtype).repeat(11)
    torch.testing.assert_close(
        run(MEAN, same, same, weights=weights), same, rtol=limits.eps, atol=0
    )

    a, b = (any_bits(dtype, 500, seed).nan_to_num().abs() for seed in (0, 1))
    first, second, divisor = weights
    exact = [
        float((Fraction(x) * first + Fraction(y) * second) / divisor)
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    torch.testing.assert_close(
        run(MEAN, a, b, weights=weights).double(),
        torch.tensor(exact, dtype=torch.float64),
        rtol=2 * limits.eps,
        atol=limits.tiny * limits.eps,
    )


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_of_every_16_bit_value(run, narrow):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(narrow)
    wide = run(CONVERT, every, to=torch.float32)
    assert_equal(wide, every.float())
    ties = (wide[:-1].double() + wide[1:].double()).div(2).float()
    for values in wide, ties, any_bits(torch.float32, 100_003, 0):
        assert_equal(run(CONVERT, values, to=narrow), values.to(narrow))


def test_integers_scale_towards_zero_and_stop_at_their_limits(run):
    values = torch.tensor([-100, -7, -1, 0, 1, 7, 100], dtype=torch.int8)
    assert run(CONVERT, values, factor=0.5).tolist() == [-50, -3, 0, 0, 0, 3, 50]
    assert run(CONVERT, values, factor=3.0).tolist() == [-128, -21, -3, 0, 3, 21, 127]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_length_and_alignment(run, dtype):
    a, b = (operand[100:1300] for operand in operands(dtype))
    whole = run(SUM, a, b)
    for start, count in [(s, c) for s in (0, 1, 3) for c in (*range(70), 511, 512, 513, 1025)]:
        part = slice(start, start + count)
        assert torch.equal(run(SUM, a[part], b[part]), whole[part])


def test_flushing_subnormals_in_torch_changes_nothing(run):
    tiny = torch.full((100,), 1e-42)
    expected = bits(tiny + tiny)
    torch.set_flush_denormal(True)
    try:
        got = run(SUM, tiny, tiny)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(bits(got), expected) and expected.all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 16, 4), (33, 131, 3), (20, 70, 9), (3, 7, 8)])
def test_thin_products_are_right_and_alike_with_every_instruction_set(dtype, shape):
    rows, columns, rank = shape
    generator = torch.Generator().manual_seed(rows)
    shapes = (rows, columns), (rank, rows), (rank, columns)
    m, left, right = given = [torch.randn(s, generator=generator).double() for s in shapes]
    outcomes = (1, right @ m.T), (2, left @ m), (0, left.T @ right), (0, m - left.T @ right)
    for product, (place, value) in enumerate(outcomes):
        expected = [(value if n == place else given[n]).to(dtype) for n in range(3)]
        results = []
        for name in _core.instruction_sets():
            tensors = [tensor.to(dtype, copy=True) for tensor in given]
            addresses = [tensor.data_ptr() for tensor in tensors]
            _core.thin_product(name, product, dtype == torch.float64, addresses, *shape)
            torch.testing.assert_close(tensors, expected)
            results.append(bits(tensors[place]))
        assert all(torch.equal(results[0], other) for other in results)
