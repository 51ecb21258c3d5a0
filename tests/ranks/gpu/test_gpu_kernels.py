"""A GPU's kernels give the CPU's bits. tests/unit/test_kernels.py checks the CPU's."""

import itertools

import pytest
import torch
from harness.layouts import GPUS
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
from rondel.torch._comm.tensors import ADAPTER

pytestmark = [pytest.mark.layouts(GPUS[-1]), pytest.mark.gpu("standin", "cuda")]


def size_of(kind):
    return 16 if kind == "int128" else kind.itemsize


def inputs_of(kind):
    """Two operands as bytes, several tiles long."""
    if kind in FLOATS:
        return [operand.view(torch.uint8) for operand in operands(kind)]
    return [any_bits(torch.uint8, 9001 * size_of(kind), seed) for seed in (0, 1)]


@pytest.fixture
def same_bits(device):
    def run(processor, verb, kind, to, count, inputs, skips, options):
        out = torch.zeros(
            (skips[0] + count + 1) * size_of(to), dtype=torch.uint8, device=inputs[0].device
        )
        kinds = zip((out, *inputs), skips, (to, kind, kind), strict=True)
        addresses = [tensor.data_ptr() + skip * size_of(of) for tensor, skip, of in kinds]
        codes = TYPES.index(kind), TYPES.index(to)
        _core.run_kernel(
            processor or ADAPTER.stream(out), verb, *codes, count, *addresses, **options
        )
        return out.cpu()

    def check(verb, kind, to=None, count=None, skips=(0, 0, 0), inputs=None, **options):
        __tracebackhide__ = True
        inputs = inputs or inputs_of(kind)
        case = verb, kind, to or kind, count or len(inputs[0]) // size_of(kind)
        expected = run(_core.instruction_sets()[0], *case, inputs, skips, options)
        got = run(None, *case, [tensor.to(device) for tensor in inputs], skips, options)
        assert torch.equal(got, expected), (case, skips, options)

    return check


@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_reductions(same_bits, kind):
    for verb in SUM, PRODUCT, MIN, MAX:
        same_bits(verb, kind)
    for weights in [(1, 1, 2), (2, 1, 3), (4, 3, 7)] if kind in FLOATS else []:
        same_bits(MEAN, kind, weights=weights)


@pytest.mark.parametrize("factor", [1.0, 0.3, -7.0])
def test_scaling_and_casts(same_bits, factor):
    for kind, to in itertools.product(FLOATS, FLOATS):
        same_bits(CONVERT, kind, to, factor=factor)
    for kind in INTEGERS:
        wide = "int128" if kind.itemsize == 8 else torch.int64
        same_bits(CONVERT, kind, factor=factor)
        same_bits(CONVERT, kind, wide, factor=factor)
        same_bits(CONVERT, wide, kind, factor=factor, weights=(1, 1, 3))


@pytest.mark.parametrize("kind", [torch.uint8, torch.float16, torch.float64], ids=str)
def test_every_alignment_at_the_borders_of_vectors_and_tiles(same_bits, kind):
    lanes, inputs = 16 // kind.itemsize, inputs_of(kind)
    counts = [n * lanes + extra for n in (1, 256, 512) for extra in (-1, 0, 1)]
    for count, skips in itertools.product(
        counts, [(0, 0, 0), (1, 0, 0), (0, 2, 0), (0, 0, 3), (4, 4, 4)]
    ):
        for verb in SUM, CONVERT:
            same_bits(verb, kind, count=count, skips=skips, inputs=inputs)


def test_a_kernel_that_does_not_exist_is_refused(device):
    tensor = torch.zeros(4, dtype=torch.int32, device=device)
    code, addresses = TYPES.index(torch.int32), [tensor.data_ptr()] * 3
    with pytest.raises(RuntimeError, match="no kernel"):
        _core.run_kernel(ADAPTER.stream(tensor), MEAN, code, code, 4, *addresses)
